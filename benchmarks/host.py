"""Where the host's time goes in one call of a function from `thunder.jit`."""

import inspect
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import thunder
import torch

from thunder_contracts import _compat

OWNERS = {"contracts": "Guards", "strided_cudnn": "cuDNN binding, with launches", "nvfuser": "nvFuser"}
REST = "Thunder, autograd and torch"


def split(compiled: Callable, step: Callable, calls: int) -> dict[str, float]:
    """Return the median milliseconds of each part. `compiled` keeps the clocks that this puts around its operators."""
    seconds, rounds = Counter(), []

    def clocked(owner, function, *args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[owner] += time.perf_counter() - start
        return result

    (entry,) = thunder.compile_stats(compiled).interpreter_cache
    for function, traces in (
        (entry.computation_fn, entry.computation_traces),
        (entry.backward_fn, entry.backward_traces),
    ):
        for bsym in traces[-1].bound_symbols if function else ():
            if owner := OWNERS.get(getattr(bsym.sym.executor, "name", None)):
                inspect.unwrap(function).__globals__[bsym.sym.name] = partial(
                    clocked, owner, _compat.implementation_of(bsym)
                )
    for _ in range(calls):
        torch.cuda.synchronize()  # On an idle GPU, the host never waits.
        seconds.clear()
        start = time.perf_counter()
        step()
        seconds[REST] = time.perf_counter() - start - seconds.total()
        rounds.append(seconds.copy())
    return {part: statistics.median(found[part] for found in rounds) * 1000 for part in (*OWNERS.values(), REST)}
