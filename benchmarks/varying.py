"""Lengths that vary: training on batches that are each padded to their longest, and `generate` with a growing cache."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import psutil
import torch

from benchmarks import accuracy, headline, host
from benchmarks.contenders import CONTENDERS
from benchmarks.race import Child, end, side_by_side

BATCHES, UNSEEN, TOKENS, PROMPT = 50, 10, 128, 32
CONTENDING = ("torch.compile", "contracts")


def _seconds(function: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _compilations() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


class Training:
    """A row of the headline table, with lengths from a quarter of its own up to that."""

    def __init__(self, row: str, contender: str):
        torch.manual_seed(0)
        build = headline.WORKLOADS[row][1]
        self.workload, longest = build(), build.keywords["length"]
        self.feed = partial(build.args[1], self.workload.model.config, build.keywords["batch"])
        self.runner, self.facts = CONTENDERS[contender](self.workload)
        self.lengths = range(longest // 4, longest + 1)
        batches = list(map(self._batch, random.Random(0).sample(self.lengths, BATCHES + UNSEEN)))
        self.batches, self.unseen = batches[:BATCHES], batches[BATCHES:]

    def _batch(self, length: int) -> dict:
        with torch.device("cuda"):
            return self.feed(length)

    def _step(self, batch: dict) -> None:
        self.workload.keywords = batch
        self.workload.gradients(self.runner)

    def run(self) -> None:
        for batch in self.batches:
            self._step(batch)

    def compile(self) -> dict:
        return {"with_compiling_s": _seconds(self.run), "compilations": _compilations()}

    def time(self) -> dict:
        return {"ms": _seconds(self.run) * 1000}

    def try_new_lengths(self) -> dict:
        """Compare the first step at each of some unseen lengths with the median of the next three."""
        gc.collect()
        times = [[_seconds(partial(self._step, batch)) for _ in range(4)] for batch in self.unseen]
        ratios = [first / statistics.median(others) for first, *others in times]
        return {"new_length_median": statistics.median(ratios), "new_length_worst": max(ratios)}

    def check(self) -> dict:
        return accuracy.against_eager(self.workload, self.runner) | self.facts()

    def profile_host(self) -> dict:
        return {"host_profile": host.busiest_functions(self.run, 1)}

    def soak(self, steps: int = 2000) -> dict:
        """Return the MiB in use after each fifth of some steps at random lengths."""
        found, lengths = {"steps": steps, "host_mib": [], "device_mib": []}, random.Random(1)
        for step in range(1, steps + 1):
            self._step(self._batch(lengths.choice(self.lengths)))
            if step % (steps // 5) == 0:
                gc.collect()
                found["host_mib"].append(psutil.Process().memory_info().rss / 2**20)
                found["device_mib"].append(torch.cuda.memory_reserved() / 2**20)
        return {"soak": found}


class Generating(Training):
    """Hugging Face's `generate` with its default cache, on the model of the padded row."""

    def __init__(self, row: str, contender: str):
        torch.manual_seed(0)
        self.workload = headline.WORKLOADS["hf-padded"][1]()
        self.model, self.eager = self.workload.model, self.workload.model.forward
        self.workload.model = self.eager
        self.model.forward, self.facts = CONTENDERS[contender](self.workload)
        self.prompt = torch.randint(3, self.model.config.vocab_size, (1, PROMPT), device="cuda")

    def run(self, **more: bool) -> object:
        lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        return self.model.generate(self.prompt, use_cache=True, do_sample=False, **lengths, **more)

    def try_new_lengths(self) -> dict:
        """Compare a run whose lengths are all unseen with the same run again."""
        self.prompt = self.prompt.repeat(1, 1 + -(-TOKENS // PROMPT))
        first, again = _seconds(self.run), _seconds(self.run)
        return {"new_length_median": first / again}

    def check(self) -> dict:
        result = self.run(output_logits=True, return_dict_in_generate=True)
        with torch.no_grad():
            expected = self.eager(result.sequences[:, :-1]).logits[:, -TOKENS:].float()
        error = ((torch.stack(result.logits, 1) - expected).norm() / expected.norm()).item()
        return {"error": error, "wrong": not error <= accuracy.WRONG_ABOVE} | self.facts()


ROWS = {
    "hf-padded": "Llama, B4, lengths from 512 to 2,048",
    "hf-bert": "BERT masked LM, B16, lengths from 128 to 512",
    "hf-t5": "T5-small under autocast with dropout, B16, sources from 128 to 512",
    "generate": f"Llama, `generate` of {TOKENS} tokens",
}
SOAKED = "hf-bert"


def _entry(row: str, contender: str) -> Training:
    return (Generating if row == "generate" else Training)(row, contender)


def table(rows: Sequence[str], rounds: int) -> Iterator[tuple[str, dict]]:
    """Yield each row's results. All compile side by side, and then run one at a time."""
    children = {row: [Child(_entry, row, contender) for contender in CONTENDING] for row in rows}
    everyone = [child for pair in children.values() for child in pair]
    try:
        for child in everyone:
            child.listen()
        side_by_side(everyone, "compile")
        for row, pair in children.items():
            for command in (*["time"] * rounds, "try_new_lengths"):
                for child in pair:
                    side_by_side([child], command)
            side_by_side(pair, "check")
            for command in ("profile_host", *["soak"] * (row == SOAKED)):
                side_by_side(pair[-1:], command)
            end(pair)
            yield row, {"title": ROWS[row], "contenders": dict(zip(CONTENDING, (child.result for child in pair)))}
    finally:
        end(everyone)
