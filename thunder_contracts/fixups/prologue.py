"""The checks by which a call may use a trace. Thunder takes an error in the prologue for a miss of its cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.attention import Switches, current_switches
from thunder_contracts.ir.primitives import at_any_depth
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.symbols import bind, with_bsyms
from thunder_contracts.state import TraceState

_WORTH_JOINING = 8
_describe = attrgetter("shape", "device", "dtype", "requires_grad")
_requires_grad = attrgetter("requires_grad")


def guard_assumptions(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Have the prologue check what the trace assumes and Thunder does not, in few calls."""
    assert state.prologue is not None
    bsyms = list(at_any_depth(trace.bound_symbols))
    attentions = (bsym for bsym in bsyms if bsym.sym is ltorch.scaled_dot_product_attention)
    if first := next((bsym for bsym in attentions if bsym.output.device.type == "cuda"), None):
        # Thunder's own passes over a prologue take no bound symbol without an input.
        anchor = next(output for bsym in state.prologue.bound_symbols for output in bsym.flat_proxy_outs)
        _require(state, "switches", partial(_check_switches, current_switches()), [anchor], first)
    checks = (bsym for bsym in state.prologue.bound_symbols if bsym.sym.id is PrimIDs.CHECK_NUMBER_TYPE_AND_VALUE)
    if zeros := [bsym for bsym in checks if type(bsym.args[1]) is float and bsym.args[1] == 0]:
        signs = [math.copysign(1, bsym.args[1]) for bsym in zeros]
        _require(state, "signs", partial(_check_signs, signs), [bsym.args[0] for bsym in zeros], zeros[0])
    if _dynamo.current_subgraph() and torch.is_grad_enabled():  # Neither Dynamo nor thunderfx's prologue checks this.
        inputs = tensors_in([state.prologue.bound_symbols[-1].args[0][0]])
        if frozen := [tensor for tensor in inputs if _thunder.is_inexact(tensor) and not tensor.requires_grad]:
            _require(state, "frozen", check_frozen, frozen, bsyms[-1])
    _join_checks(state)
    return trace


def check_frozen(*tensors: torch.Tensor) -> None:
    if any(map(_requires_grad, tensors)):
        raise ContractError("A tensor needs a gradient, and did not when it was traced.")


def _require(state: TraceState, kind: str, check: Callable[..., None], inputs: Sequence[Any], at: BoundSymbol) -> None:
    assert state.prologue is not None
    state.prologue = _compilation.extended(state.prologue, [bind(kind, 0, check, inputs, None, "As it was traced", at)])


def _check_switches(expected: Switches, anchor: object) -> None:
    if current_switches() != expected:
        raise ContractError(f"Attention was compiled under {expected}, and another thread has changed that.")


def _check_signs(expected: list[float], *zeros: float) -> None:
    if [math.copysign(1, zero) for zero in zeros] != expected:
        raise ContractError("A zero has another sign than when it was traced.")


def _join_checks(state: TraceState) -> None:
    """Check a call's tensors in one comparison, and its numbers in another. Thunder calls a function for each.

    A later transform may rewrite or drop those checks, as FSDP's does, and must then find them.
    """
    assert state.prologue is not None
    is_last = all(getattr(transform, "keeps_contracts", False) for transform in _compilation.transforms_in_use()[-1:])
    if not is_last or state.symbolic:
        return
    bsyms = state.prologue.bound_symbols
    checks = [bsym for bsym in bsyms if bsym.sym.id is PrimIDs.CHECK_TENSOR_SHAPE_AND_METADATA]
    described = (bsym.args[1:] for bsym in checks)
    tensors = [
        (shape, torch.device(device), _thunder.to_torch(dtype), grad) for shape, device, dtype, grad in described
    ]
    state.prologue = _joined(state.prologue, checks, "tensors", partial(_check_tensors, tensors))
    # NaN equals nothing, so it keeps Thunder's check.
    checks = [b for b in bsyms if b.sym.id is PrimIDs.CHECK_NUMBER_TYPE_AND_VALUE and b.args[1] == b.args[1]]
    numbers = tuple(bsym.args[1] for bsym in checks)
    state.prologue = _joined(state.prologue, checks, "numbers", partial(_check_numbers, [*map(type, numbers)], numbers))


def _joined(prologue: TraceCtx, checks: Sequence[BoundSymbol], kind: str, check: Callable[..., None]) -> TraceCtx:
    if len(checks) < _WORTH_JOINING:
        return prologue
    joined = bind(kind, 0, check, [bsym.args[0] for bsym in checks], None, "Each is as it was traced", checks[0])
    replaced = set(map(id, checks))
    others = (bsym for bsym in prologue.bound_symbols if id(bsym) not in replaced)
    return _compilation.extended(with_bsyms(prologue, others), [joined])


def _check_tensors(expected: Sequence[tuple[Any, ...]], *tensors: torch.Tensor) -> None:
    if list(map(_describe, tensors)) != expected:
        raise ContractError("A tensor has another shape, device, dtype or `requires_grad` than when it was traced.")


def _check_numbers(types: list[type], expected: tuple[Any, ...], *numbers: Any) -> None:
    if list(map(type, numbers)) != types or numbers != expected:
        raise ContractError("A number has another type or value than when it was traced.")
