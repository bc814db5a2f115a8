"""Time the contenders in turns. Each has a process of its own, because a CUDA fault ends the process that has it."""

import gc
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import accuracy, headline, host, processes, workloads
from benchmarks.contenders import CONTENDERS, needs_nvfuser
from benchmarks.timing import gpu_milliseconds, host_milliseconds
from benchmarks.workloads import FILL_THE_GPU

WORKLOADS = headline.WORKLOADS | workloads.WORKLOADS
WARM_UP_CALLS = 12
"""Contenders with CUDA graphs replay in both passes well before the last of these."""
PATIENCE_SECONDS = 600


def _allocate_workspaces() -> None:
    """cuBLAS keeps one for each thread. Taken later from a large freed block, it would keep all of that reserved."""
    square = torch.ones(16, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    torch.addmm(square[0], square @ square, square).sum().backward()


class Entry:
    """One contender on one workload. It lives in the child process, and its methods are called in this order."""

    def __init__(self, workload: str, contender: str):
        _allocate_workspaces()
        torch.manual_seed(0)
        self.workload, self.contender = WORKLOADS[workload][1](), contender
        self.runner, self.facts = CONTENDERS[contender](self.workload)
        self.step = self.workload.stepper(self.runner)

    def prepare(self) -> dict:
        """Run eager. Its first attention changes a setting of torch's, after which graphs would be captured again."""
        self.workload.gradients(self.workload.model)
        return {"tokens": self.workload.tokens}

    def compile(self) -> dict:
        start = time.perf_counter()
        self.workload.gradients(self.runner)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        gc.collect()
        return {"first_call_s": seconds}

    def warm_up(self) -> dict:
        """Reach the steady state, and read its memory. This needs an idle GPU: speed decides what is captured."""
        free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
        for _ in range(WARM_UP_CALLS):
            self.step()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        for _ in range(3):
            self.step()
        return {
            "warm_up_s": seconds,
            "free_mib": free / 2**20,
            "peak_mib": (torch.cuda.max_memory_allocated() - before) / 2**20,
            "reserved_mib": torch.cuda.max_memory_reserved() / 2**20,
        }

    def check(self) -> dict:
        return accuracy.against_eager(self.workload, self.runner)

    def time(self) -> dict:
        return {"ms": gpu_milliseconds(self.step, self.workload.calls)}

    def time_host(self) -> dict:
        return {"host_ms": host_milliseconds(self.step, min(self.workload.calls, 20)), **self.facts()}

    def start_profiler(self) -> dict:
        """This comes after all timing, because a process that has used the profiler may launch kernels more slowly."""
        self.profiler = profile(activities=[ProfilerActivity.CUDA])
        self.profiler.start()
        return {}

    def profile_kernels(self) -> dict:
        self.step()
        torch.cuda.synchronize()
        self.profiler.stop()
        times, launches = Counter(), Counter()
        for event in self.profiler.events():
            if event.device_type.name == "CUDA":
                times[event.name[:100]] += event.device_time / 1000
                launches[event.name[:100]] += 1
        longest = {name: {"ms": round(ms, 4), "launches": launches[name]} for name, ms in times.most_common(25)}
        return {"kernels": launches.total(), "kernel_ms": times.total(), "longest_kernels_ms": longest}

    def profile_host(self) -> dict:
        if not self.contender.startswith("contracts"):
            return {}
        return {"host_profile": host.busiest_functions(self.step, min(self.workload.calls, 20))}


def _serve(connection, caches: str, make: Callable, workload: str, contender: str) -> None:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", TRITON_CACHE_DIR=f"{caches}/triton")
    try:
        processes.prepare_child(needs_nvfuser(contender))
        entry, reply = make(workload, contender), {}
        while True:
            torch.cuda.empty_cache()
            connection.send(reply)
            reply = getattr(entry, connection.recv())()
    except Exception:
        connection.send({"fault": traceback.format_exc()})


class Child:
    """An entry's process. It answers once when it is ready, and then once for each command."""

    def __init__(self, make: Callable, *names: str, beside: "Child | None" = None):
        self.caches = beside.caches if beside else tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.owns_caches = beside is None
        self.connection, other_end = multiprocessing.Pipe()
        self.process = processes.start(_serve, other_end, self.caches.name, make, *names)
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
            self.process.join(5)
            reply = {"fault": f"the process died with code {self.process.exitcode}"}
        self.result["rounds_ms"] += [reply.pop("ms")] if "ms" in reply else []
        self.result.update(reply)
        if "fault" in reply:
            end([self])


def side_by_side(children: Sequence[Child], command: str) -> None:
    for child in children:
        child.ask(command)
    for child in children:
        child.listen()


def end(children: Sequence[Child]) -> None:
    for child in children:
        child.process.kill()
    for child in children:
        child.process.join()
        if child.owns_caches:
            child.caches.cleanup()


def _compile(fields: Mapping[str, Sequence[Child]]) -> None:
    """Compile side by side what fits. Eager takes the most memory, so only one workload at a time runs it."""
    compiling = []
    for workload, children in fields.items():
        for child in children:
            child.listen()
        if workload in FILL_THE_GPU:
            for child in children:
                side_by_side([child], "prepare")
                side_by_side([child], "compile")
            continue
        side_by_side(children, "prepare")
        for child in children:
            child.ask("compile")
        compiling += children
    for child in compiling:
        child.listen()


def _compile_again(pairs: Sequence[tuple[Child, Child]]) -> None:
    """Time the first call of a second process, which has the caches that the first has filled."""
    _compile({str(number): [second] for number, (_, second) in enumerate(pairs)})
    for first, second in pairs:
        first.result["second_process_s"] = second.result.get("first_call_s")
    end([second for _, second in pairs])


def _measure(children: Sequence[Child], rounds: int) -> None:
    shuffler = random.Random(0)

    def in_turns(*commands: str) -> None:
        for command in commands:
            # The GPU's clock depends on what ran just before, so each round has another order.
            for child in shuffler.sample(children, len(children)):
                side_by_side([child], command)

    in_turns("warm_up", "check", *["time"] * rounds, "time_host")
    side_by_side(children, "start_profiler")
    in_turns("profile_kernels", "profile_host")
    for child in children:
        if times := child.result["rounds_ms"]:
            child.result.update(ms=statistics.median(times), spread_ms=max(times) - min(times))


def race(
    fields: Mapping[str, Sequence[str]], rounds: int, make: Callable = Entry
) -> Iterator[tuple[str, dict[str, dict]]]:
    """Yield each workload's results by contender. All compile side by side, and then run one at a time."""
    children, pairs = {workload: [] for workload in fields}, []
    try:
        for workload, contenders in fields.items():
            children[workload].extend(Child(make, workload, contender) for contender in contenders)
            for contender, child in zip(contenders, children[workload]):
                if contender == "contracts" and workload not in FILL_THE_GPU:
                    pairs.append((child, Child(make, workload, contender, beside=child)))
        _compile(children)
        _compile_again(pairs)
        for workload, field in children.items():
            _measure(field, rounds)
            end(field)
            yield workload, {contender: child.result for contender, child in zip(fields[workload], field)}
    finally:
        end([*(second for _, second in pairs), *(child for field in children.values() for child in field)])
