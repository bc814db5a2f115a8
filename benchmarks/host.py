"""Where the host's time goes in one call of a function from `thunder.jit`."""

import inspect
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import thunder
import torch

from thunder_contracts._compat import cudnn as _cudnn

GUARDS, BINDING, CUDNN, NVFUSER, PROLOGUE, REST = PARTS = (
    "Guards",
    "Binding",
    "cuDNN",
    "nvFuser",
    "Thunder's prologue",
    "Autograd, torch and the rest of Thunder",
)
OWNERS = {"contracts": GUARDS, "strided_cudnn": BINDING, "nvfuser": NVFUSER}


def split(compiled: Callable, step: Callable, calls: int) -> dict[str, float]:
    """Return the median milliseconds of each part. `compiled` keeps the clocks that this puts around its operators."""
    seconds, rounds, stats = Counter(), [], thunder.compile_stats(compiled)

    def clocked(owner, function, *args, **kwargs):
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[owner] += time.perf_counter() - start
        return result

    (entry,) = stats.interpreter_cache
    for function, traces in (
        (entry.computation_fn, entry.computation_traces),
        (entry.backward_fn, entry.backward_traces),
    ):
        if function is None:
            continue
        for bsym in traces[-1].bound_symbols:
            if owner := OWNERS.get(getattr(bsym.sym.executor, "name", None)):
                for name, kernel in bsym.gather_ctxs()[1].items():
                    inspect.unwrap(function).__globals__[name] = partial(clocked, owner, kernel)
    with patch.object(_cudnn, "run_graph", partial(clocked, CUDNN, _cudnn.run_graph)):
        for _ in range(calls):
            torch.cuda.synchronize()  # On an idle GPU, the host never waits.
            seconds.clear()
            start = time.perf_counter()
            step()
            total = time.perf_counter() - start
            seconds[BINDING] -= seconds[CUDNN]
            seconds[PROLOGUE] = (stats.last_trace_cache_stop - stats.last_trace_host_start) / 1e9
            seconds[REST] = total - seconds.total()
            rounds.append(seconds.copy())
    return {part: statistics.median(found[part] for found in rounds) * 1000 for part in PARTS}
