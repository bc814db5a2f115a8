"""An operator with example arguments, ready to be tried on other layouts."""

from __future__ import annotations

import inspect
import math
import random
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from thunder.core.devices import to_device
from thunder.core.dtypes import to_dtype
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import Symbol
from thunder.core.trace import detached_trace
from thunder.extend import Executor, OperatorExecutor

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.contract import Contract
from thunder_contracts.contracts.need import Need, UnmeetableError, cheapest_repair
from thunder_contracts.errors import ContractError
from thunder_contracts.fixups.copy import layout_of
from thunder_contracts.fixups.observation import Seen
from thunder_contracts.ir import library
from thunder_contracts.ir.proxies import bound_to
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.conditions import refusals_of
from thunder_contracts.plan.inference import row_major
from thunder_contracts.plan.linking import linked_need
from thunder_contracts.testing.calling import Bound, Slot
from thunder_contracts.testing.layouts import as_layout, random_placement, variations
from thunder_contracts.testing.memory import Case, Placement
from thunder_contracts.testing.trial import Example

SEED = 0
MIXES = 30


class Subject:
    """An operator and one example. `op` is an executor's symbol, a `torch.library` operator, or a plain function."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.overload = _torch.overload_of(op)
        self.is_plain = not (self.overload or isinstance(op, Symbol))
        if not callable(op) or (isinstance(op, Symbol) and not isinstance(op.executor, Executor)):
            raise ContractError(f"{op!r} is no executor's operator. Pass the symbol that `register_operator` returned.")
        symbol = library.symbol_of(self.overload) if self.overload else _symbol_for(op) if self.is_plain else op
        try:
            bound = _thunder.signature_of(symbol).bind(*args, **kwargs)
        except TypeError as error:
            raise ContractError(f"These examples do not fit {symbol.name}: {error}.") from None
        if isinstance(op, Symbol):
            bound.apply_defaults()
        self.args, self.kwargs = bound.args, bound.kwargs
        self.examples = [leaf for leaf in tree_iter((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]
        if not self.examples:
            raise ContractError(f"Give {symbol.name} example arguments after the symbol, with at least one tensor.")
        self.op, self.bsym = op, bound_to(symbol, self.args, self.kwargs)
        self.labels = self.call(None).labels
        definition = _torch.definition_of(self.overload)
        self.function = self.overload if self.overload else _thunder.implementation_of(self.bsym)
        self.body = definition[1] if definition and _torch.has_one_kernel(self.overload) else self.function
        """What runs. The allocations inside an operator can be seen only if its function is called itself."""

    def call(self, contract: Contract | None) -> Call:
        return Call(self.bsym, contract)

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> Subject:
        return self.bound(lambda *args, **kwargs: Subject(self.op, args, kwargs))(tensors)

    def with_other_floats(self, kept: Collection[str]) -> Iterator[tuple[str, Subject]]:
        """Yield the example with a smaller value for each float, such as a scale, which a cache may have left out."""
        bound = _thunder.signature_of(self.bsym.sym).bind(*self.args, **self.kwargs)
        for name, value in list(bound.arguments.items()):
            if type(value) is float and value and math.isfinite(value) and name not in kept:
                bound.arguments[name] = 0.75 * value
                yield f"`{name}` is {0.75 * value:g}", Subject(self.op, bound.args, bound.kwargs)
                bound.arguments[name] = value

    def learn_outputs(self, results: Sequence[Seen | None]) -> None:
        """Take the outputs of a plain function from its first run, since it has no meta function."""
        if self.is_plain:
            with detached_trace():
                outputs = tuple(seen and _proxy(seen) for seen in results)
            self.bsym = _thunder.rebound(self.bsym, output=outputs[0] if len(outputs) == 1 else outputs)

    def devices(self, call: Call) -> list[str]:
        moved = {demand.slot: min(demand.need.devices) for demand in call.demands if demand.need.devices}
        return [moved.get(slot, str(example.device)) for slot, example in enumerate(self.examples)]

    def bound(self, function: Callable[..., Any]) -> Bound:
        slots = map(Slot, count())
        marked = tree_map(
            lambda leaf: next(slots) if isinstance(leaf, torch.Tensor) else leaf, (self.args, self.kwargs)
        )
        return Bound(function, *marked)

    def example(self, call: Call, dense: Case, reference: Any = None, tolerance: float | None = None) -> Example:
        casts = {d.slot: getattr(torch, min(d.need.dtypes)[0]) for d in call.demands if d.need.dtypes}
        values = [
            example.detach().to("cpu", casts.get(slot), memory_format=torch.contiguous_format, copy=True)
            for slot, example in enumerate(self.examples)
        ]
        locked = {demand.slot for demand in call.demands if demand.need.pinned}
        pinned = [slot in locked or (t.is_cpu and t.is_pinned()) for slot, t in enumerate(self.examples)]
        slots = list(map(Slot, range(len(values))))
        clauses = (refusal.if_values for refusal in refusals_of(call) if refusal.if_values)
        refusals = [Bound(clause, (), call.arguments.asked_with(clause, slots)) for clause in clauses]
        functions = self.bound(self.body), reference and self.bound(reference)
        return Example(*functions, refusals, values, self.devices(call), pinned, call.destroyed, dense, tolerance)

    def as_given(self) -> Case:
        """Return dense layouts in the axis order of the examples."""
        orders = (Need(orders=frozenset({layout_of(example).order})) for example in self.examples)
        layouts = (need.copy_of(layout_of(example)) for need, example in zip(orders, self.examples))
        return tuple(Placement(layout.shape, layout.strides) for layout in layouts)

    def dense(self, call: Call) -> Case:
        """Return the layouts nearest to row-major that the contract allows."""
        copyable = self.call(call.contract and replace(call.contract, never_copy=()))
        case = self.conformed(
            copyable, tuple(Placement(row.shape, row.strides) for row in map(row_major, call.tensors))
        )
        if case is None:
            raise ContractError(
                f"No layout of these examples meets the contract of {call}: its needs contradict each other."
            )
        return case

    def conformed(self, call: Call, case: Case) -> Case | None:
        """Return what the kernel gets after the transform has repaired `case`, or None if it would refuse it."""
        placements, settled = list(case), set[int]()
        demands = {
            d.slot: replace(d, need=replace(d.need, devices=frozenset(), dtypes=frozenset())) for d in call.demands
        }
        for slot, demand in demands.items():
            layouts = {s: as_layout(placements[s], example.itemsize) for s, example in enumerate(self.examples)}
            try:
                repair = cheapest_repair(linked_need(slot, demands, layouts, settled), layouts[slot], demand.written)
            except UnmeetableError:
                return None
            settled.add(slot)
            if repair:
                offset = placements[slot].offset if repair.kind == "view" else 0
                placements[slot] = Placement(repair.layout.shape, repair.layout.strides, offset)
        return tuple(placements)

    def singles(self, dense: Case) -> Iterator[tuple[int, Case]]:
        """Yield each slot with each case that differs from `dense` in one way, in that slot."""
        for slot, (base, example) in enumerate(zip(dense, self.examples)):
            order = as_layout(base, example.itemsize).order
            for placement in dict.fromkeys(variations(base.shape, order, example.itemsize)):
                yield slot, (*dense[:slot], placement, *dense[slot + 1 :])

    def mixes(self, dense: Case) -> Iterator[Case]:
        rng = random.Random(SEED)
        for _ in range(MIXES):
            yield tuple(random_placement(rng, base.shape, e.itemsize) for base, e in zip(dense, self.examples))

    @property
    def size(self) -> int:
        return max(example.numel() for example in self.examples)

    @property
    def identifier(self) -> str:
        return re.sub(r"\W+", "_", self.bsym.sym.name)

    @property
    def variables(self) -> list[str]:
        """A name in Python for each tensor."""
        return [re.sub(r"\W+", "_", label).strip("_") for label in self.labels]

    def named_arguments(self) -> tuple[Sequence[Any], dict[str, Any]]:
        """Return the arguments, with what prints as its variable in place of each tensor."""
        named = self.bound(lambda *args, **kwargs: (args, kwargs))(list(map(_Name, self.variables)))
        return tree_map(
            lambda leaf: _Name(f'float("{leaf}")') if type(leaf) is float and not math.isfinite(leaf) else leaf, named
        )

    def arguments_text(self) -> str:
        args, kwargs = self.named_arguments()
        return ", ".join([*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())])

    def reproducer(self, call: Call, case: Case) -> str:
        """Return lines that make tensors with those layouts and run the kernel on them."""
        names, lines = self.variables, []
        for name, (shape, strides, offset), example, device in zip(names, case, self.examples, self.devices(call)):
            size = offset + 2 * max(as_layout(Placement(shape, strides), 1).span, math.prod(shape))
            fill = f"randn({size}" if example.is_floating_point() else f"randint(2, ({size},)"
            memory = f'torch.{fill}, dtype={example.dtype}, device="{device}")'
            lines.append(f"{name} = {memory}.as_strided({shape}, {strides}, {offset})")
        function = getattr(self.body, "__name__", "")
        function = function if function.isidentifier() else self.bsym.sym.name
        return "\n".join([*lines, f"result = {function}({self.arguments_text()})"])


class _Name(str):
    __repr__ = str.__str__


def _proxy(seen: Seen) -> TensorProxy:
    dtype = getattr(torch, seen.dtype.removeprefix("torch."))
    return TensorProxy(shape=seen.shape, device=to_device(seen.device), dtype=to_dtype(dtype))


def _symbol_for(function: Callable[..., Any]) -> Symbol:
    def meta(*args: Any, **kwargs: Any) -> None: ...

    with suppress(ValueError):  # A built-in function may have no signature.
        vars(meta).update(__signature__=inspect.signature(function))
    name = re.sub(r"\W", "", getattr(function, "__name__", "kernel")).replace("lambda", "kernel")
    return _thunder.operator(OperatorExecutor(name), name, function, meta=meta)
