"""A region of the `torchcompile` executors ends by setting autocast to what it was when the region was compiled.

The rest of the trace then runs under autocast. In backward, that has the default dtype, so that a bfloat16 model gets
float16 products.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.executors.torch_compile import TorchCompileExecutor

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.primitives import primitives
from thunder_contracts.ir.symbols import with_lines
from thunder_contracts.passes.state import TraceState

_PRODUCTS = (PrimIDs.CONVOLUTION, PrimIDs.LINEAR, PrimIDs.MATMUL)


def _leaks(bsym: BoundSymbol, state: TraceState) -> bool:
    return isinstance(bsym.sym.executor, TorchCompileExecutor) and state.under_autocast


def leaks_before_products(trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    bsyms = trace.bound_symbols
    for index, bsym in enumerate(bsyms):
        later = (part for line in bsyms[index + 1 :] if not line.sym.is_fusion for part in primitives(line))
        if _leaks(bsym, state) and any(part.sym.id in _PRODUCTS for part in later):
            yield bsym


def keep_autocast_off(trace: TraceCtx, state: TraceState) -> TraceCtx:
    def ended(bsym: BoundSymbol) -> BoundSymbol:
        return _thunder.with_implementation(bsym, partial(_run, _thunder.implementation_of(bsym)))

    return with_lines(trace, (ended(bsym) if _leaks(bsym, state) else bsym for bsym in trace.bound_symbols))


def _run(region: Callable[..., Any], *args: Any) -> Any:
    results = region(*args)
    for device in ("cpu", "cuda"):
        torch.set_autocast_enabled(device, False)
    return results
