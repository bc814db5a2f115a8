"""Thunder's autocast outlasts its region, and covers fewer operators than torch's.

The caller's entry stays on Thunder's stack. So it is applied again while a trace is differentiated, even inside
`autocast(enabled=False)`, and in a later call that has no autocast. And Thunder only casts down, for matrix products,
convolutions and attention: a loss or a norm, which torch computes in float32, stays in half precision.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes
from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import Proxy, TensorProxy, variableify
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import autocast as _autocast
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.ir.primitives import primitives
from thunder_contracts.ir.proxies import as_example, faking, tensors_in
from thunder_contracts.ir.symbols import inherit, rewritten
from thunder_contracts.state import TraceState

WRITTEN_CAST = "the program's own cast"
"""The tag of a cast whose result eager would save. Of one inside an operator, it saves the source."""


def forget_earlier_autocast(repairs: bool) -> None:
    if repairs:
        _autocast.set_autocast(_autocast.callers_autocast())


def cast_as_torch(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Give each result the dtype that torch's autocast gives it, and trace anew whatever then gets another dtype."""
    _autocast.set_autocast({})
    if regions := _autocast.autocast_by_tensor():
        trace = _with_torchs_dtypes(trace, regions)
    for bsym in trace.bound_symbols:
        if {prim.sym.id for prim in primitives(bsym)} - {PrimIDs.SHAPE} == {PrimIDs.CONVERT_ELEMENT_TYPE}:
            bsym.tags.add(WRITTEN_CAST)
    return trace


def _with_torchs_dtypes(trace: TraceCtx, regions: Mapping[str, Mapping[str, torch.dtype]]) -> TraceCtx:
    swaps: dict[Any, Proxy] = {}
    known: dict[object, torch.dtype | None] = {}

    def replacement(original: BoundSymbol) -> list[BoundSymbol]:
        bsym = original.from_bsym_swap_proxies(swaps, skip_output=True) if original.has_input(swaps) else original
        first = next(tensors_in(bsym.output), None)
        if first is None or bsym.sym.id is PrimIDs.UNPACK_TRIVIAL:
            return [bsym]
        region = regions.get(first.name, {})
        wanted = _dtype_in_torch(bsym, region, known) if first.device.type in region else None
        if _needs_no_cast(bsym, first, wanted) and bsym is original:
            return [bsym]
        with _thunder.recording(trace) as made:
            try:
                result = _called(bsym, region, wanted)
            except Exception:  # The program took a dtype from a tensor while it was traced, and now has two.
                result = _called(_with_dtypes_of(bsym, original), region, None)
        inherit(made, bsym)
        pairs = zip(tree_iter(bsym.output), tree_iter(result))
        swaps.update((variableify(old), new) for old, new in pairs if isinstance(old, Proxy))
        return made

    return rewritten(trace, replacement)


def miscast_calls(trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    """Yield the calls that have another dtype than in torch, or that autodiff would cast though autocast is off."""
    regions, outer = _autocast.autocast_by_tensor(), _autocast.callers_autocast()
    known: dict[object, torch.dtype | None] = {}
    for bsym in trace.bound_symbols if regions or outer else ():
        for first in islice(filter(_is_eligible, tensors_in(bsym.output)), 1):
            if first.device.type in (region := regions.get(first.name, {})):
                if not _needs_no_cast(bsym, first, _dtype_in_torch(bsym, region, known)):
                    yield bsym
            elif (
                first.device.type in outer
                and bsym.sym in (ltorch.matmul, ltorch.linear)
                and _compilation.differentiates()
            ):
                yield bsym


def _needs_no_cast(bsym: BoundSymbol, result: TensorProxy, wanted: torch.dtype | None) -> bool:
    """Return whether `result` can be relied on to have the dtype `wanted`, or none is wanted.

    Where Thunder only calls torch, it takes the result's dtype from a run under autocast, and then runs without.
    """
    is_believed = OpTags.AUTO_REGISTERED not in (bsym.sym.tags or ())
    return wanted is None or (is_believed and wanted == _thunder.to_torch(result.dtype))


def _called(bsym: BoundSymbol, region: Mapping[str, torch.dtype], wanted: torch.dtype | None) -> Any:
    def cast(leaf: Any) -> Any:
        return ltorch.to(leaf, wanted) if _is_eligible(leaf) and _thunder.to_torch(leaf.dtype) != wanted else leaf

    with _autocast.autocast(region), _thunder.scratch_trace(bsym):
        first = next(tensors_in(bsym.sym(*bsym.args, **bsym.kwargs)))
    if _needs_no_cast(bsym, first, wanted):
        with _autocast.autocast(region):
            return bsym.sym(*bsym.args, **bsym.kwargs)
    return bsym.sym(*tree_map(cast, bsym.args), **tree_map(cast, bsym.kwargs))


def _with_dtypes_of(bsym: BoundSymbol, original: BoundSymbol) -> BoundSymbol:
    pairs = zip(tensors_in((bsym.args, bsym.kwargs)), tensors_in((original.args, original.kwargs)))
    return bsym.from_bsym_swap_proxies(
        {variableify(new): ltorch.to(new, old.dtype) for new, old in pairs if new.dtype != old.dtype}
    )


def _is_eligible(leaf: object) -> bool:
    return isinstance(leaf, TensorProxy) and leaf.dtype in (dtypes.float16, dtypes.bfloat16, dtypes.float32)


def _dtype_in_torch(
    bsym: BoundSymbol, region: Mapping[str, torch.dtype], known: dict[object, torch.dtype | None]
) -> torch.dtype | None:
    """Return the dtype of the first result under torch's autocast, if that changes it. Fake tensors tell."""
    function = _thunder.torch_function_of(bsym.sym)
    if function is None or _thunder.is_in_place(bsym) or not any(map(_is_eligible, bsym.flat_args)):
        return None
    described = [(a.dtype, a.device, a.ndim) if isinstance(a, TensorProxy) else _kind_of(a) for a in bsym.flat_args]
    if (key := (bsym.sym, *described, *region.items())) not in known:
        plain, cast = (_fake_result(function, bsym, state) for state in ({}, region))
        known[key] = cast if cast != plain and cast in (torch.float16, torch.bfloat16, torch.float32) else None
    return known[key]


def _kind_of(value: object) -> object:
    return value if isinstance(value, (torch.dtype, dtypes.dtype)) else type(value)


def _fake_result(
    function: Callable[..., Any], bsym: BoundSymbol, region: Mapping[str, torch.dtype]
) -> torch.dtype | None:
    with suppress(Exception), faking((bsym.args, bsym.kwargs)), _torch.autocast(region):
        return next(tree_iter(function(*tree_map(as_example, bsym.args), **tree_map(as_example, bsym.kwargs)))).dtype
    return None
