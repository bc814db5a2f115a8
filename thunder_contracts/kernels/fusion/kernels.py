"""Have Inductor compile a region, for the layouts that turn up."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import thunder.torch as ltorch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import TensorProxy, variableify
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, tracectx

from thunder_contracts._compat import inductor as _inductor
from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.fixups.specialized import Kernel, Kernels, Specialized
from thunder_contracts.ir.proxies import ANY_LAYOUT, tensors_in
from thunder_contracts.ir.sources import located
from thunder_contracts.ir.symbols import structure_of
from thunder_contracts.ir.variables import stands_for_a_size, unfused
from thunder_contracts.kernels.fusion import claims, operators
from thunder_contracts.progress import Stage

_shared: WeakValueDictionary[object, Kernels] = WeakValueDictionary()
"""Equal regions, such as those of equal layers, have the same kernels."""
_lock = threading.Lock()


def function_for(fusion: BoundSymbol, settings: Mapping[str, Any]) -> Specialized:
    """Return what runs a region. It compiles at its first call."""
    any_layout = tuple(index for index, output in enumerate(fusion.output) if ANY_LAYOUT in output.tags)
    kernels = Kernels(partial(_compile, fusion, any_layout, settings), partial(_in_torch, fusion), _inductor.ALIGNMENT)
    with _lock:
        kernels = _shared.setdefault((structure_of(fusion), any_layout, repr(settings)), kernels)
    return Specialized(kernels, located(fusion))


def _compile(
    fusion: BoundSymbol, any_layout: Sequence[int], settings: Mapping[str, Any], args: Sequence[Any]
) -> Kernel:
    symbols = [arg.value.expression for arg in fusion.args if stands_for_a_size(arg)]
    shapes = _shapes.function_of(symbols, repr(list(map(_thunder.shape_of, tensors_in(fusion.args)))))
    are_sizes = [bool(symbol.is_positive) for symbol in symbols]
    with Stage(f"compiling the kernels of {fusion.sym.name}"):
        return Kernel(*_inductor.compile_function(_in_torch(fusion), args, shapes, are_sizes, any_layout, settings))


def _in_torch(fusion: BoundSymbol) -> Callable[..., Any]:
    bsyms = list(map(_for_any_strides, fusion.subsymbols))
    return unfused(_thunder.rebound(fusion, subsymbols=list(_with_rows_for_linear(bsyms))))


def _with_rows_for_linear(bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
    """Write row-major what the region computes for a `linear`. On another order, that is a slow batch of products."""
    wanted: set[str] = set()
    for bsym in reversed(bsyms):
        is_renamed = bsym.sym.id is PrimIDs.SHALLOW_COPY and bsym.output.name in wanted
        if is_renamed or (PrimIDs.LINEAR in claims.kinds_of(bsym) and getattr(bsym.args[0], "ndim", 0) > 2):
            wanted.add(bsym.args[0].name)
    for bsym in bsyms:
        output = bsym.output
        if isinstance(output, TensorProxy) and output.name in wanted and not claims.is_view(bsym):
            with tracectx(TraceCtx()):
                unordered = TensorProxy(f"unordered_{output.name}", like=output)
            yield bsym.from_bsym_swap_proxies({variableify(output): unordered})
            yield operators.ordered.bind(unordered, tuple(reversed(range(output.ndim))), output=output)
        else:
            yield bsym


def _for_any_strides(bsym: BoundSymbol) -> BoundSymbol:
    if bsym.sym.id is PrimIDs.STRIDE_ORDER:
        return operators.ordered.bind(*bsym.args, output=bsym.output)
    if bsym.sym in (ltorch.view, ltorch.view_as):
        return ltorch.reshape.bind(bsym.args[0], _thunder.shape_of(bsym.output), output=bsym.output)
    return bsym
