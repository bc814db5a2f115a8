"""Check all of a call's tensors in one comparison. Thunder's prologue calls a function for each, on every call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from thunder.core.prims import PrimIDs
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.symbols import bind, with_lines
from thunder_contracts.passes.state import TraceState

_WORTH_JOINING = 8
_describe = attrgetter("shape", "device", "dtype", "requires_grad")


def join_tensor_checks(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """A later transform may rewrite or drop those checks, as FSDP's does, and must then find them."""
    assert state.prologue is not None
    lines = state.prologue.bound_symbols
    checks = [bsym for bsym in lines if bsym.sym.id is PrimIDs.CHECK_TENSOR_SHAPE_AND_METADATA]
    is_last = all(getattr(transform, "keeps_contracts", False) for transform in _compilation.transforms_in_use()[-1:])
    if is_last and len(checks) >= _WORTH_JOINING and not state.symbolic:
        described = (bsym.args[1:] for bsym in checks)
        expected = [
            (shape, torch.device(device), _thunder.to_torch(dtype), grad) for shape, device, dtype, grad in described
        ]
        tensors = [bsym.args[0] for bsym in checks]
        joined = bind("tensors", 0, partial(_check, expected), tensors, None, "Each is as it was traced", checks[0])
        others = (bsym for bsym in lines if bsym.sym.id is not PrimIDs.CHECK_TENSOR_SHAPE_AND_METADATA)
        state.prologue = _compilation.extended(with_lines(state.prologue, others), [joined])
    return trace


def _check(expected: Sequence[tuple[Any, ...]], *tensors: torch.Tensor) -> None:
    """Thunder takes an error in a prologue for a miss of its cache."""
    if list(map(_describe, tensors)) != expected:
        raise ContractError("A tensor has another shape, device, dtype or `requires_grad` than when it was traced.")
