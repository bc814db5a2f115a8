"""torch's switches for attention kernels, as they stood where a call was traced."""

from __future__ import annotations

from typing import NamedTuple

import torch
from thunder.core.symbol import BoundSymbol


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
    bsym.tags.add(current_switches())


def switches_of(bsym: BoundSymbol) -> Switches:
    return next((tag for tag in bsym.tags if isinstance(tag, Switches)), None) or current_switches()
