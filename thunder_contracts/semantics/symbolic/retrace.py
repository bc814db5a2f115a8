"""Trace each call again, with a `Size` for each of Thunder's symbolic sizes.

Thunder's formulas and its interpreter branch on the first value of such a size, and check nothing. Here torch first
runs each call on fake tensors, which adds the guards that Dynamo would have.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import thunder.torch as ltorch
from thunder.core.compile_data import using_symbolic_values
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, ProxyTag
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, from_trace, tracectx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import entries as _entries
from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat import symbolic_values as _symbolic_values
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.attention import with_float32_mask
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.primitives import free_proxies, primitives
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.sizes import Policy, Symbols, evaluated, if_undecided, is_size, symbolic, varies
from thunder_contracts.ir.symbols import inherit
from thunder_contracts.semantics import trust
from thunder_contracts.semantics.decompositions import (
    attention_of_any_size,
    batch_norm_of_any_size,
)
from thunder_contracts.semantics.leave_to_torch import traced_in_torch
from thunder_contracts.semantics.symbolic import numbers
from thunder_contracts.semantics.symbolic.inputs import Inputs
from thunder_contracts.state import TraceState


def with_guarded_sizes(trace: TraceCtx, state: TraceState) -> TraceCtx:
    if not using_symbolic_values():
        return trace
    assert state.prologue is not None
    _symbolic_values.suspend()
    *bsyms, ending = (bsym for bsym in trace.bound_symbols if bsym.sym.id is not PrimIDs.UNPACK_TRIVIAL)
    state.symbols = symbols = Symbols(_shapes.new_env())
    fixed = numbers.needing_values([*state.prologue.bound_symbols, *bsyms])
    inputs, retraced = Inputs(symbols, fixed), from_trace(trace)
    with tracectx(retraced):
        made = [output for bsym in state.prologue.bound_symbols for output in bsym.flat_proxy_outs]
        sizes = {size.name for t in tensors_in(made) for size in _thunder.shape_of(t) if isinstance(size, Proxy)}
        read = {p.name: p for p in made if p.name in fixed - sizes}
        values = {name: inputs.add(proxy) for name, proxy in (read | {arg.name: arg for arg in trace.args}).items()}
    retracing = _Retracing(retraced, symbols, values, fixed, Gradients.of(trace))
    bsyms = [new for bsym in bsyms for new in retracing.call(bsym)]
    with _thunder.recording(retraced) as evaluations:
        output = tree_map(retracing.as_variable, ending.args[0]["output"])
    args = [values[arg.name] if isinstance(values[arg.name], Proxy) else arg for arg in trace.args]
    state.prologue = inputs.checked_by(state.prologue)
    retraced.bound_symbols = [ending]
    retraced.tags.add(symbols)
    return _symbolic_values.with_arguments(retraced, [*args, *symbols.inputs.values()], [*bsyms, *evaluations], output)


_FORMULAS: dict[Any, Callable[..., Any]] = {
    symbol: partial(attention_of_any_size, symbol)
    for symbol in (ltorch.scaled_dot_product_attention, with_float32_mask)
} | {ltorch.batch_norm: batch_norm_of_any_size}


class _Retracing:
    """`values` has, by name, what stands for each old proxy: a new one, a symbolic number of torch's, or a constant."""

    def __init__(
        self, trace: TraceCtx, symbols: Symbols, values: dict[str, Any], fixed: set[str], gradients: Gradients
    ) -> None:
        self._trace, self._symbols, self._values, self._fixed, self._gradients = (
            trace,
            symbols,
            values,
            fixed,
            gradients,
        )

    def call(self, bsym: BoundSymbol) -> list[BoundSymbol]:
        """Return the bound symbols that stand for `bsym`."""
        operands = tree_map(self._value, bsym.args)
        if bsym.sym.id is PrimIDs.SHAPE:
            self._bind(bsym.output, tuple(map(symbolic, _thunder.shape_of(operands[0]))))
            return []
        if numbers.is_arithmetic(bsym) and not any(isinstance(operand, Proxy) for operand in operands):
            self._bind(bsym.output, numbers.computed(bsym, operands))
            return []
        if bsym.sym.name == "numel":  # Its result is a constant, or a function that traces the product.
            return []
        bsyms, result = self._traced(bsym)
        self._bind(bsym.output, result)
        self._gradients.follow(bsyms)
        return bsyms

    def as_variable(self, leaf: Any) -> Any:
        """Trace what gives the value of an old argument at run time."""
        value = self._value(leaf)
        if isinstance(value, _shapes.SYMBOLIC):
            return evaluated(value, self._symbols.size_of) if _shapes.is_symbolic(value) else _shapes.value_of(value)
        return value

    def _as_argument(self, leaf: Any) -> Any:
        size = self._symbols.size(self._value(leaf))
        return size if is_size(size) or type(size) is int else self.as_variable(leaf)

    def _value(self, leaf: Any) -> Any:
        return self._values.get(leaf.name, leaf) if isinstance(leaf, Proxy) else leaf

    def _bind(self, old: Any, new: Any) -> None:
        for proxy, value in zip(tree_iter([old]), tree_iter([new])):
            # The program has read a size that Thunder took for a constant.
            value = numbers.fixed(value) if not isinstance(proxy, Proxy) or proxy.name in self._fixed else value
            if isinstance(proxy, Proxy):
                self._values[proxy.name] = value

    def _traced(self, bsym: BoundSymbol) -> tuple[list[BoundSymbol], Any]:
        """Use Thunder's formula where it takes the sizes, or else torch, or else fix those that the formula reads."""
        formula, in_torch = _FORMULAS.get(bsym.sym, bsym.sym), None
        # Only by its name is `as_strided` known to need eager's strides.
        if not numbers.is_arithmetic(bsym) and bsym.sym.executor is None and bsym.sym.name != "as_strided":
            with suppress(ContractError):
                in_torch = self._attempt(bsym, partial(traced_in_torch, bsym, self._gradients), "guard")
        with suppress(Exception):  # Thunder has no one kind for a call that it cannot take.
            bsyms, result = self._attempt(bsym, formula, "bound")
            self._try_gradient(bsyms)
            if in_torch is None or _shapes_of(result) == _shapes_of(in_torch[1]):
                return bsyms, result
        return in_torch or self._attempt(bsym, formula, "guard")

    def _attempt(
        self, bsym: BoundSymbol, function: Callable[..., Any], policy: Policy
    ) -> tuple[list[BoundSymbol], Any]:
        # A write says by itself whether autograd sees it, and any other call by the tag of its results.
        is_tracked = all(prim.kwargs.get("grad_enabled", True) for prim in primitives(bsym)) and not any(
            ProxyTag.DETACHED_AUTOGRAD_GRAPH in tensor.tags for tensor in tensors_in([bsym.output])
        )
        with _thunder.recording(self._trace, is_tracked) as bsyms, if_undecided(policy):
            argument = self.as_variable if numbers.is_arithmetic(bsym) else self._as_argument
            args, kwargs = tree_map(argument, (bsym.args, bsym.kwargs))
            result = function(*args, **kwargs)
        inherit(bsyms, bsym)
        for new in bsyms[-1:]:
            new.tags.update(bsym.tags)
            new.source_filename, new.source_positions = bsym.source_filename, bsym.source_positions
        return bsyms, result

    def _try_gradient(self, bsyms: list[BoundSymbol]) -> None:
        """Raise if Thunder's gradient rules do not take the sizes of `bsyms`."""
        inputs = [tensor for tensor in tensors_in(free_proxies(bsyms)) if _thunder.is_inexact(tensor)]
        is_thunders = all(bsym.sym.executor is None and not trust.is_implemented(bsym, True) for bsym in bsyms)
        if inputs and is_thunders and _compilation.differentiates() and varies([bsym.flat_args for bsym in bsyms]):
            with if_undecided("bound"):
                _entries.differentiates(self._trace, bsyms, inputs)


def _shapes_of(result: Any) -> list[tuple[Any, ...]]:
    return list(map(_thunder.shape_of, tensors_in([result])))
