"""This package's binding of cuDNN attention, which tells cuDNN every tensor's strides."""

from collections.abc import Collection, Mapping
from typing import Any

from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.builtin import register
from thunder_contracts.contracts.builtin.cudnn_limits import REPLAY_OF_BACKWARD
from thunder_contracts.contracts.builtin.vectors import POINTER, ROW_MAJOR, ROWS
from thunder_contracts.contracts.contract import capturable, declare, structural
from thunder_contracts.contracts.requirements import NOTHING, Requirement, expanded_to, fresh, same_dtype, unit_stride
from thunder_contracts.ir.strides import Order


def _mask_shape(
    query: TensorProxy, key: TensorProxy, attn_mask: TensorProxy, windows: Any, mask_grad: bool = False
) -> tuple[int, ...]:
    """cuDNN sums the mask's gradient over batch and heads, but over neither rows nor columns."""
    queries, keys = (windows[0][0], windows[1][0]) if windows else map(_thunder.shape_of, (query, key))
    *leading, rows, _ = _thunder.shape_of(attn_mask)
    return *leading, queries[2] if mask_grad else rows, keys[2]


@structural
def _needs(
    query: TensorProxy,
    key: TensorProxy,
    attn_mask: TensorProxy | None,
    windows: Any,
    blocks: TensorProxy | None = None,
    mask_grad: bool = False,
    any_size: bool = False,
) -> dict[str, Requirement]:
    """Query, key and value are `unit_stride(-1) & aligned(16)`. A bias starts aligned, with last stride 1."""
    needs = {"query key value": ROW_MAJOR if windows else ROWS, "rng": ROW_MAJOR}
    if blocks is not None:
        needs["blocks"] = ROW_MAJOR
        if attn_mask is not None and attn_mask.dtype is dtypes.int64:  # The bits of a bool mask.
            needs["attn_mask"] = ROW_MAJOR
    elif attn_mask is not None and not any_size:
        needs["attn_mask"] = NOTHING if attn_mask.dtype is dtypes.bool8 else unit_stride(-1) & POINTER
        wanted, given = _mask_shape(query, key, attn_mask, windows, mask_grad), _thunder.shape_of(attn_mask)
        if wanted != given:
            needs["attn_mask"] &= expanded_to(_mask_shape)
    return needs


@structural
def _backward_needs(
    query: TensorProxy,
    key: TensorProxy,
    attn_mask: TensorProxy | None,
    windows: Any,
    mask_grad: bool,
    blocks: TensorProxy | None = None,
    any_size: bool = False,
) -> dict[str, Requirement]:
    """As forward, and so are `grad_out` and `out`. The statistics are `contiguous`."""
    saved = {"grad_out out": ROWS, "stats": ROW_MAJOR}
    return {**_needs(query, key, attn_mask, windows, blocks, mask_grad, any_size), **saved}


def _with_outputs(bsym: BoundSymbol, orders: Mapping[str, Order], read: Collection[str]) -> BoundSymbol:
    """Write each result in the order that is wanted, and no gradient for a mask that nothing reads."""
    outputs, options = bsym.flat_outs, dict(bsym.kwargs)
    if not (options["windows"] and "mask_grad" in options):
        names = (getattr(output, "name", "") for output in outputs)
        options["orders"] = tuple(orders.get(name, order) for name, order in zip(names, options["orders"]))
    if options.get("mask_grad"):
        options["mask_grad"] = outputs[3].name in read
    return bsym if options == bsym.kwargs else _thunder.rebound(bsym, kwargs=options)


_BIAS: dict[str, Any] = {
    "gives": fresh & unit_stride(-1) & POINTER,
    "converts_to": same_dtype("query"),
    "capture": capturable,
    "note": "It follows any strides.",
}
_ATTENTION: dict[str, Any] = {
    "capture": capturable,
    "rebind": True,
    "with_outputs": _with_outputs,
    "note": "cuDNN loads rows as 16-byte vectors, and follows any other stride, 0 included.",
}

register(
    declare("strided_cudnn", "strided_cudnn_sdpa", needs=_needs, gives=fresh & ROWS, **_ATTENTION),
    declare(
        "strided_cudnn",
        "strided_cudnn_sdpa_fwd",
        needs=_needs,
        gives=(fresh & ROWS, fresh),
        **_ATTENTION,
    ),
    declare(
        "strided_cudnn",
        "strided_cudnn_sdpa_bwd",
        needs=_backward_needs,
        gives=fresh,
        **{**_ATTENTION, "capture": REPLAY_OF_BACKWARD},
    ),
    declare("strided_cudnn", "strided_cudnn_bias", **_BIAS),
    declare("strided_cudnn", "strided_cudnn_level", **_BIAS),
    declare(
        "strided_cudnn",
        "strided_cudnn_block_mask",
        gives=fresh & ROW_MAJOR,
        capture=capturable,
        note="It follows any strides.",
    ),
    declare(
        "strided_cudnn",
        "strided_cudnn_rng",
        gives=fresh & ROW_MAJOR,
        capture=capturable,
        note="It is `torch.randint`.",
    ),
)
