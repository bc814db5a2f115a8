"""What a trace says of an attention beyond Thunder's symbol: torch's switches for kernels, and a float32 mask."""

from __future__ import annotations

from typing import Any, NamedTuple

import thunder.torch as ltorch
import torch
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol

from thunder_contracts.ir.primitives import at_any_depth
from thunder_contracts.ir.proxies import widened


class Switches(NamedTuple):
    """What `sdpa_kernel`, `enable_cudnn_sdp` and their like allow, and whether results must be reproducible."""

    cudnn: bool
    flash: bool
    efficient: bool
    deterministic: bool


def current_switches() -> Switches:
    cuda = torch.backends.cuda
    deterministic = torch.are_deterministic_algorithms_enabled()
    return Switches(cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), deterministic)


def note_switches(bsym: BoundSymbol) -> None:
    for inner in at_any_depth([bsym]):
        if inner is bsym or inner.sym is ltorch.scaled_dot_product_attention:
            inner.tags.add(current_switches())


def switches_of(bsym: BoundSymbol) -> Switches:
    return next((tag for tag in bsym.tags if isinstance(tag, Switches)), None) or current_switches()


def _in_float32(query: TensorProxy, key: TensorProxy, value: TensorProxy, *args: Any, scale: Any) -> TensorProxy:
    result = ltorch.scaled_dot_product_attention(*map(widened, (query, key, value)), *args, scale=scale)
    return ltorch.to(result, query.dtype)


with_float32_mask = Symbol("attention_with_float32_mask", _in_float32, id="thunder_contracts.with_float32_mask")
"""For half-precision operands, with which Thunder's symbol takes no such mask. It has that symbol's arguments."""
