"""This package's binding of cuDNN attention, which tells cuDNN every tensor's strides."""

from typing import Any

from thunder.core import dtypes
from thunder.core.proxies import TensorProxy

from thunder_contracts.contracts import declare
from thunder_contracts.requirements import NOTHING, Requirement, aligned, contiguous, expanded_to, fresh, unit_stride

_OPERAND = unit_stride(-1) & aligned(16)
_POINTER = aligned(16, strides=False)


def _needs(key: TensorProxy, attn_mask: TensorProxy | None, windows: Any) -> dict[str, Requirement]:
    needs = {"query key value": contiguous & _POINTER if windows else _OPERAND, "rng": contiguous & _POINTER}
    if attn_mask is not None:
        length = (windows[1][0] if windows else key.shape)[2]
        needs["attn_mask"] = NOTHING if attn_mask.dtype is dtypes.bool8 else unit_stride(-1) & _POINTER
        if attn_mask.shape[-1] != length:
            needs["attn_mask"] &= expanded_to(lambda attn_mask: (*attn_mask.shape[:-1], length))
    return needs


def _backward_needs(key: TensorProxy, attn_mask: TensorProxy | None, windows: Any) -> dict[str, Requirement]:
    return {**_needs(key, attn_mask, windows), "grad_out out": _OPERAND, "stats": contiguous & _POINTER}


_NOTE = "cuDNN loads rows as 16-byte vectors, and follows any other stride, 0 included."

CONTRACTS = [
    declare("strided_cudnn", "strided_cudnn_sdpa", needs=_needs, gives=fresh & _OPERAND, note=_NOTE),
    declare("strided_cudnn", "strided_cudnn_sdpa_fwd", needs=_needs, gives=(fresh & _OPERAND, fresh), note=_NOTE),
    declare("strided_cudnn", "strided_cudnn_sdpa_bwd", needs=_backward_needs, gives=fresh, note=_NOTE),
    declare("strided_cudnn", "strided_cudnn_rng", gives=fresh & contiguous & _POINTER, note="It is `torch.randint`."),
]
