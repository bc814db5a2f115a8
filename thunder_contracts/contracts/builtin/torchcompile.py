"""Regions compiled by `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import autocast as _autocast
from thunder_contracts.contracts.builtin.from_primitives import fresh_unless_viewed, written_positions
from thunder_contracts.contracts.builtin.torch_capture import CAPTURE_OF_SUBSYMBOLS
from thunder_contracts.contracts.contract import Correction, declare
from thunder_contracts.ir.primitives import primitives

_EXECUTORS = ("torchcompile", "torchcompile_cat", "torchcompile_xentropy")
_PRODUCTS = (PrimIDs.CONVOLUTION, PrimIDs.LINEAR, PrimIDs.MATMUL)


def _without_autocast(region: Callable[..., Any], *args: Any) -> Any:
    """A region ends by setting autocast to what it was at its compilation. In backward, that has the default dtype."""
    results = region(*args)
    for device in ("cpu", "cuda"):
        torch.set_autocast_enabled(device, False)
    return results


def _would_be_cast(later: Sequence[BoundSymbol]) -> bool:
    later_prims = (prim for bsym in later if not bsym.sym.is_fusion for prim in primitives(bsym))
    return bool(_autocast.callers_autocast()) and any(prim.sym.id in _PRODUCTS for prim in later_prims)


CONTRACTS = [
    declare(
        executor,
        None,
        gives=fresh_unless_viewed,
        writes=written_positions,
        capture=CAPTURE_OF_SUBSYMBOLS,
        reads_lazy_bits=True,
        takes_gaps="in forward",
        correction=Correction("An Inductor region turns autocast on again", _without_autocast, _would_be_cast),
        note="Dynamo recompiles for new strides, up to its limit. Inductor chooses the outputs' layouts.",
    )
    for executor in _EXECUTORS
]

CLAIMS = [
    declare(executor, None, checks_sizes="if fixed", note="Dynamo would compile a region again for each size.")
    for executor in _EXECUTORS
]
