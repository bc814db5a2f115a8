"""An operator with example arguments, ready to be tried on other layouts."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from thunder.core.devices import to_device
from thunder.core.dtypes import to_dtype
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import Symbol
from thunder.core.trace import TraceCtx
from thunder.extend import Executor

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.analysis.call import Call
from thunder_contracts.analysis.inference import row_major
from thunder_contracts.contracts import Contract
from thunder_contracts.errors import ContractError
from thunder_contracts.layout.need import Need, UnmeetableError, cheapest_repair
from thunder_contracts.runtime.copy import layout_of
from thunder_contracts.testing.layouts import as_layout, random_placement, variations
from thunder_contracts.testing.sandbox import Sandbox
from thunder_contracts.testing.trial import Case, Placement

SEED = 0
MIXES = 30


class Subject:
    def __init__(self, op: Symbol, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if not isinstance(op, Symbol) or not isinstance(op.executor, Executor):
            raise ContractError(f"{op!r} is no executor's operator. Pass the symbol that `register_operator` returned.")
        try:
            self._args, self._kwargs = args, kwargs = op.normalize(*args, **kwargs)
        except TypeError as error:
            raise ContractError(f"These examples do not fit {op.name}: {error}.") from None
        self.examples = [leaf for leaf in tree_iter((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not self.examples:
            raise ContractError(f"Give {op.name} example arguments after the symbol, with at least one tensor.")
        with _thunder.recording(TraceCtx()) as recorded:
            proxies = tree_map(lambda leaf: _proxy(leaf) if isinstance(leaf, torch.Tensor) else leaf, (args, kwargs))
            op(*proxies[0], **proxies[1])
        self.bsym = recorded[-1]
        self.labels = self.call(None).labels

    def call(self, contract: Contract | None) -> Call:
        return Call(self.bsym, contract)

    def devices(self, call: Call) -> list[str]:
        moved = {demand.slot: min(demand.need.devices) for demand in call.demands if demand.need.devices}
        return [moved.get(slot, str(example.device)) for slot, example in enumerate(self.examples)]

    def sandbox(self, call: Call, dense: Case) -> closing[Sandbox]:
        marked = tree_map(
            lambda leaf: NotImplemented if isinstance(leaf, torch.Tensor) else leaf, (self._args, self._kwargs)
        )
        kernel = _with_tensors(_thunder.implementation_of(self.bsym), *marked)
        devices = self.devices(call)
        casts = {d.slot: getattr(torch, min(d.need.dtypes)[0]) for d in call.demands if d.need.dtypes}
        values = [
            example.detach().to("cpu", casts.get(slot), memory_format=torch.contiguous_format, copy=True)
            for slot, example in enumerate(self.examples)
        ]
        return closing(Sandbox(self.bsym.sym.name, (kernel, values, devices, dense), any("cuda" in d for d in devices)))

    def as_given(self) -> Case:
        """Return dense layouts in the axis order of the examples."""
        orders = (Need(orders=frozenset({layout_of(example).order})) for example in self.examples)
        layouts = (need.copy_of(layout_of(example)) for need, example in zip(orders, self.examples))
        return tuple(Placement(layout.shape, layout.strides) for layout in layouts)

    def dense(self, call: Call) -> Case:
        """Return the layouts nearest to row-major that the contract allows."""
        case = self.conformed(call, tuple(Placement(row.shape, row.strides) for row in map(row_major, call.tensors)))
        if case is None:
            raise ContractError(
                f"No layout of these examples meets the contract of {call}: its needs contradict each other."
            )
        return case

    def conformed(self, call: Call, case: Case) -> Case | None:
        """Return what the kernel gets after the transform has repaired `case`, or None if it would refuse it."""
        placements = list(case)
        for demand in call.demands:
            layouts = [as_layout(p, example.itemsize) for p, example in zip(placements, self.examples)]
            orders = frozenset(layouts[slot].order for slot in demand.like)
            need = replace(demand.need, devices=frozenset(), dtypes=frozenset()) & Need(orders=orders)
            try:
                repair = cheapest_repair(need, layouts[demand.slot], demand.written)
            except UnmeetableError:
                return None
            if repair:
                offset = placements[demand.slot].offset if repair.kind == "view" else 0
                placements[demand.slot] = Placement(repair.layout.shape, repair.layout.strides, offset)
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

    def progress(self, items: Sequence[Any], what: str) -> Iterator[Any]:
        # A refreshing thread could hold a lock when the sandbox forks.
        description = f"{what} {self.bsym.sym.name}"
        yield from track(items, description, auto_refresh=False, transient=True, console=Console(stderr=True))

    def reproducer(self, call: Call, case: Case) -> str:
        """Return lines that make tensors with those layouts and run the kernel on them."""
        names = [re.sub(r"\W+", "_", label).strip("_") for label in self.labels]
        lines = []
        for name, (shape, strides, offset), example, device in zip(names, case, self.examples, self.devices(call)):
            size = offset + 2 * max(as_layout(Placement(shape, strides), 1).span, math.prod(shape))
            fill = f"randn({size}" if example.is_floating_point() else f"randint(2, ({size},)"
            memory = f'torch.{fill}, dtype={example.dtype}, device="{device}")'
            lines.append(f"{name} = {memory}.as_strided({shape}, {strides}, {offset})")
        variables = (_Name(name) for name in names)
        args, kwargs = tree_map(
            lambda a: next(variables) if isinstance(a, torch.Tensor) else a, (self._args, self._kwargs)
        )
        arguments = ", ".join([*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())])
        function = getattr(_thunder.implementation_of(self.bsym), "__name__", "")
        return "\n".join(
            [*lines, f"result = {function if function.isidentifier() else self.bsym.sym.name}({arguments})"]
        )


class _Name(str):
    __repr__ = str.__str__


def _proxy(tensor: torch.Tensor) -> TensorProxy:
    return TensorProxy(shape=tuple(tensor.shape), device=to_device(tensor.device), dtype=to_dtype(tensor.dtype))


def _with_tensors(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any]:
    """Return `function` as one of the tensors alone, which take the places of `NotImplemented` in slot order."""

    def kernel(*tensors: torch.Tensor) -> Any:
        remaining = iter(tensors)

        def fill(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: fill(value[key]) for key in sorted(value)}
            if type(value) in (tuple, list):
                return type(value)(map(fill, value))
            return next(remaining) if value is NotImplemented else value

        return function(*fill(args), **fill(kwargs))

    return kernel
