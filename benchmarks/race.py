"""Time the contenders in turns. Each has a process of its own, because a CUDA fault ends the process that has it."""

import multiprocessing
import random
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import host, hugging_face, workloads
from benchmarks.contenders import CONTENDERS
from benchmarks.timing import gpu_milliseconds, host_milliseconds
from benchmarks.workloads import FILL_THE_GPU

WORKLOADS = workloads.WORKLOADS | hugging_face.WORKLOADS
WRONG_ABOVE = 0.05
"""A relative error. Rounding in bfloat16 stays well below it."""
PATIENCE_SECONDS = 900


class Entry:
    """One contender on one workload. It lives in the child process."""

    def __init__(self, workload: str, contender: str):
        torch.manual_seed(0)
        self.workload, self.contender = WORKLOADS[workload][1](), contender
        self.runner, self.bytes_copied = CONTENDERS[contender](self.workload.model)
        self.step = self.workload.stepper(self.runner)

    def compile(self) -> dict:
        start = time.perf_counter()
        self.workload.gradients(self.runner)
        torch.cuda.synchronize()
        return {"first_call_s": time.perf_counter() - start}

    def check(self) -> dict:
        # Eager goes first. Its first attention changes a setting of torch's, after which graphs are captured again.
        expected = self.workload.gradients(self.workload.model)
        for _ in range(3):  # Contenders with CUDA graphs replay only after a warm-up.
            self.workload.gradients(self.runner)
        pairs = zip(self.workload.gradients(self.runner), expected)
        errors = torch.stack([_relative_error(*pair) for pair in pairs])
        error = errors.nan_to_num(nan=1e9, posinf=1e9).max().item()
        del pairs, expected
        self.step()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step()
        return {
            "error": error,
            "wrong": error > WRONG_ABOVE,
            "peak_mib": (torch.cuda.max_memory_allocated() - before) / 2**20,
            "reserved_mib": torch.cuda.max_memory_reserved() / 2**20,
            "bytes_copied": self.bytes_copied(),
            "tokens": self.workload.tokens,
        }

    def profile(self) -> dict:
        """This comes last, because a process that has used the profiler may launch kernels more slowly."""
        host_ms = host_milliseconds(self.step, self.workload.calls)
        split = host.split(self.runner, self.step, 3 * self.workload.calls) if self.contender == "contracts" else None
        with profile(activities=[ProfilerActivity.CUDA]) as profiled:
            self.step()
            torch.cuda.synchronize()
        kernels = [event for event in profiled.events() if event.device_type.name == "CUDA"]
        by_name = Counter()
        for kernel in kernels:
            by_name[kernel.name[:100]] += kernel.device_time / 1000
        return {
            "host_ms": host_ms,
            "host_split_ms": split,
            "kernels": len(kernels),
            "kernel_ms": sum(by_name.values()),
            "longest_kernels_ms": {name: round(ms, 4) for name, ms in by_name.most_common(12)},
        }

    def time(self) -> dict:
        return {"ms": gpu_milliseconds(self.step, self.workload.calls)}


def _relative_error(actual, expected) -> torch.Tensor:
    squares = [torch.stack([(a.float() - e.float()).norm(), e.float().norm()]) ** 2 for a, e in zip(actual, expected)]
    difference, size = sum(squares).detach().sqrt()
    return difference / size


def _serve(connection, make: Callable, *names: str) -> None:
    warnings.simplefilter("ignore")
    try:
        entry = make(*names)
        while True:
            reply = getattr(entry, connection.recv())()
            torch.cuda.empty_cache()
            connection.send(reply)
    except Exception as error:
        connection.send({"fault": f"{type(error).__name__}: {str(error).strip().splitlines()[:1]}"})


class _Child:
    def __init__(self, make: Callable, *names: str):
        context = multiprocessing.get_context("spawn")
        self.connection, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, make, *names))
        self.process.start()
        other_end.close()
        self.result: dict = {"rounds_ms": []}

    def ask(self, command: str) -> None:
        if "fault" not in self.result and self.process.is_alive():
            self.connection.send(command)

    def listen(self) -> None:
        if "fault" in self.result:
            return
        try:
            reply = self.connection.recv() if self.connection.poll(PATIENCE_SECONDS) else {"fault": "no answer"}
        except (EOFError, ConnectionError):
            reply = {"fault": "the process died"}
        self.result["rounds_ms"] += [reply.pop("ms")] if "ms" in reply else []
        self.result.update(reply)


def race(
    fields: Mapping[str, Sequence[str]], rounds: int, advance: Callable[[], None], make: Callable = Entry
) -> dict[str, dict[str, dict]]:
    """Return results by workload and contender. They compile side by side if they fit, then run one at a time."""
    children = {(w, c): _Child(make, w, c) for w, contenders in fields.items() for c in contenders}
    try:
        for (workload, _), child in children.items():
            if workload not in FILL_THE_GPU:
                child.ask("compile")
        for (workload, _), child in children.items():
            if workload in FILL_THE_GPU:
                child.ask("compile")
            child.listen()
            advance()
        shuffler = random.Random(0)
        for workload, contenders in fields.items():
            for command in ["check", *["time"] * rounds, "profile"]:
                # The GPU's clock depends on what ran just before, so each round has another order.
                for contender in shuffler.sample(contenders, len(contenders)):
                    children[workload, contender].ask(command)
                    children[workload, contender].listen()
                    advance()
    finally:
        for child in children.values():
            child.process.kill()
            child.process.join()
    for result in (child.result for child in children.values()):
        if times := result["rounds_ms"]:
            result.update(ms=statistics.median(times), spread_ms=max(times) - min(times))
    return {w: {c: children[w, c].result for c in contenders} for w, contenders in fields.items()}
