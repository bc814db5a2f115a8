"""Where the host's time goes in one call with the transform."""

import statistics
import time
from collections import Counter
from functools import partial

import thunder
import torch
from thunder.core.trace import from_trace
from thunder.core.transform_common import Transform

from benchmarks import workloads
from thunder_contracts import ContractTransform, _compat

WORKLOADS = ("gpt2-block", "mask", "qkv-split")
OWNERS = {"contracts": "Guards", "strided_cudnn": "cuDNN binding and launch", "nvfuser": "nvFuser"}
REST = "Thunder, autograd and torch's operators"


class Stopwatch(Transform):
    """Adds up the seconds in the operators of each of `OWNERS`."""

    def __init__(self):
        self.seconds = Counter()

    def transform_trace_post_optimization(self, trace, **kwargs):
        timed = from_trace(trace)
        for bsym in trace.bound_symbols:
            if owner := OWNERS.get(getattr(bsym.sym.executor, "name", None)):
                bsym = _compat.with_implementation(bsym, partial(self._call, owner, _compat.implementation_of(bsym)))
            timed.bound_symbols.append(bsym)
        return timed

    def _call(self, owner, function, *args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        self.seconds[owner] += time.perf_counter() - start
        return result


def split(name: str, calls: int = 200) -> dict[str, float]:
    """Return the median milliseconds of each part. The GPU is idle when a call starts, so the host never waits."""
    workload, stopwatch = workloads.WORKLOADS[name][1](), Stopwatch()
    step, rounds = workload.stepper(thunder.jit(workload.model, transforms=[ContractTransform(), stopwatch])), []
    for _ in range(calls):
        torch.cuda.synchronize()
        stopwatch.seconds, start = Counter(), time.perf_counter()
        step()
        stopwatch.seconds[REST] = time.perf_counter() - start - stopwatch.seconds.total()
        rounds.append(stopwatch.seconds)
    return {part: statistics.median(seconds[part] for seconds in rounds) * 1000 for part in (*OWNERS.values(), REST)}
