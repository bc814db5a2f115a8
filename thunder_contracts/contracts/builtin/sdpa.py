"""ATen's flash and memory-efficient attention. Thunder picks between them as if every input were contiguous."""

import math
from dataclasses import replace

from thunder.core import dtypes
from thunder.core.proxies import TensorProxy

from thunder_contracts.contracts.builtin.vectors import POINTER, ROW_MAJOR, ROWS
from thunder_contracts.contracts.contract import capturable, declare, not_capturable, structural, unsupported
from thunder_contracts.contracts.requirements import (
    Requirement,
    dense_in,
    expanded_to,
    fresh,
    same_device,
    sole_unit_stride,
    unit_stride,
)
from thunder_contracts.ir.attention import switches_of

_EFFICIENT_CAPTURE = not_capturable(
    "it keeps dropout's seed on the host in a plain run and on the GPU in a graph, and backward cannot tell which",
    when=lambda dropout_p: dropout_p > 0,
)


def _mask_wraps(query: TensorProxy, key: TensorProxy, attn_mask: TensorProxy | None) -> bool:
    """Thunder copies the mask for each head, and the kernel's offset into it has 32 bits."""
    return attn_mask is not None and math.prod(query.shape[:3]) * key.shape[2] > 2**32


_HUGE_MASK = replace(
    unsupported("its offset into a mask wraps past 2**32 elements", when=_mask_wraps), evidence="pytorch#187227"
)
_SWITCHED_OFF = unsupported(
    "`sdpa_kernel` has switched its kernels off",
    when=structural(lambda bsym: not (switches_of(bsym).flash or switches_of(bsym).efficient)),
)
_OF_EVERY_KERNEL = [
    unsupported("it cannot drop everything", when=lambda dropout_p: dropout_p >= 1),
    unsupported("it gives NaN for a scale of 0", when=lambda scale: scale == 0),
    unsupported("it launches at most 65,535 sequences or heads", when=lambda query: max(query.shape[:2]) > 65535),
    unsupported("an operand is empty", when=lambda query, key: 0 in (*query.shape, *key.shape)),
]


def _may_be_fused(query: TensorProxy) -> bool:
    return query.device.type == "cuda" and query.ndim == 4


def _flash_needs(query: TensorProxy) -> dict[str, Requirement]:
    """Query, key and value are `unit_stride(-1) & aligned(16)`."""
    # Thunder pads any other head size into new memory.
    return {"query key value": ROWS if query.shape[-1] % 8 == 0 else unit_stride(-1)}


def _flash_backward_needs(query: TensorProxy) -> dict[str, Requirement]:
    """As forward. `grad_out` and `out` start aligned, and `logsumexp` is `contiguous`."""
    return {**_flash_needs(query), "grad_out out": POINTER, "logsumexp": ROW_MAJOR}


def _full_mask(query: TensorProxy, key: TensorProxy, attn_mask: TensorProxy) -> tuple[int, ...]:
    return query.shape[0], attn_mask.shape[1], query.shape[2], key.shape[2]


def _efficient_needs(query: TensorProxy, key: TensorProxy, attn_mask: TensorProxy | None) -> dict[str, Requirement]:
    """Query, key and value are `unit_stride(-1) & aligned(16)`. The mask has all its rows and columns."""
    # Thunder expands the mask's heads alone, then copies it. That copy keeps the order of an additive mask's axes,
    # breaks ties by size, and is skipped for a contiguous mask if the key length equals the head size.
    mask = expanded_to(_full_mask) & same_device("query")
    if attn_mask is not None and attn_mask.dtype is not dtypes.bool8:
        mask &= POINTER if key.shape[2] == query.shape[3] else unit_stride(-1) & sole_unit_stride
    return {"query key value": ROWS, "attn_mask": mask}


def _efficient_backward_needs(
    query: TensorProxy, key: TensorProxy, attn_mask: TensorProxy | None
) -> dict[str, Requirement]:
    """As forward. `out` is `dense_in(0, 2, 1, 3)` and `logsumexp` is `contiguous`. Every tensor starts aligned."""
    saved = {"out": dense_in(0, 2, 1, 3) & POINTER, "logsumexp": ROW_MAJOR}
    return {**_efficient_needs(query, key, attn_mask), **saved, "grad_out": POINTER}


CONTRACTS = [
    declare(
        "sdpa",
        "sdpafx_grad_forward_scaled_dot_product_efficient_attention",
        needs=_flash_needs,
        gives=fresh,
        capture=capturable,
        note="Flash attention loads rows as 16-byte vectors.",
    ),
    declare(
        "sdpa",
        "sdpafx_scaled_dot_product_efficient_attention_backward",
        needs=_flash_backward_needs,
        gives=fresh,
        capture=capturable,
        note="ATen reorders `grad_out` and `out` itself, but leaves them where they are if the order is right.",
    ),
    declare(
        "sdpa",
        "sdpaex_grad_forward_scaled_dot_product_efficient_attention",
        needs=_efficient_needs,
        gives=fresh,
        capture=_EFFICIENT_CAPTURE,
        refuses=_HUGE_MASK,
        note="The memory-efficient kernel loads 16-byte vectors, and broadcasts no axis of the mask.",
    ),
    declare(
        "sdpa",
        "sdpaex_scaled_dot_product_efficient_attention_backward",
        needs=_efficient_backward_needs,
        gives=fresh,
        capture=_EFFICIENT_CAPTURE,
        refuses=_HUGE_MASK,
        note="As forward. The kernel computes the row stride of `out` rather than read it.",
    ),
]


def _mask_with_full_batch(query: TensorProxy, attn_mask: TensorProxy) -> tuple[int, ...]:
    return query.shape[0], *(1, 1, 1, *attn_mask.shape)[-3:]


CLAIMS = [
    declare(
        "sdpa",
        "scaled_dot_product_attention",
        needs={"attn_mask": expanded_to(_mask_with_full_batch)},
        considers=_may_be_fused,
        checks_sizes="if fixed",
        declines=[_HUGE_MASK, _SWITCHED_OFF, *_OF_EVERY_KERNEL],
        note="Thunder claims any mask that broadcasts, and then raises unless it has four axes and the full batch.",
    ),
    declare(
        "torch",
        "scaled_dot_product_attention",
        considers=_may_be_fused,
        declines=_OF_EVERY_KERNEL,
        note="torch would pick one of the same kernels, or cuDNN. A declined call runs as matrix products.",
    ),
]
