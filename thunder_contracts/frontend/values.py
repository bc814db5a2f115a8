"""Which proxy stands for each fake tensor and symbolic number of the graph that is being traced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from thunder.core.devices import to_device
from thunder.core.dtypes import to_dtype
from thunder.core.proxies import NumberProxy, TensorProxy, numberproxy

from thunder_contracts._compat import shapes as _shapes
from thunder_contracts.ir.sizes import NUMBER_TYPES, Symbols, evaluated, is_size


class UntraceableError(Exception):
    """The graph has something that no trace can hold. The message says what, for the report."""


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return `tree` with `function` applied to its leaves, those of slices too, in plain lists, tuples and dicts."""
    if isinstance(tree, slice):
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, (tuple, list)):
        items = [mapped(function, item) for item in tree]
        return tuple(items) if isinstance(tree, tuple) else items
    if isinstance(tree, dict):
        return {key: mapped(function, value) for key, value in tree.items()}
    return function(tree)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    mapped(leaves.append, tree)
    return leaves


def tensors_of(tree: Any) -> list[torch.Tensor]:
    """Return each tensor once."""
    return list({id(leaf): leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)}.values())


def is_read_from_a_tensor(leaf: Any) -> bool:
    return isinstance(leaf, _shapes.SYMBOLIC) and _shapes.value_of(leaf) is None


def memory_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UntraceableError(
            "it has a sparse, nested or quantized tensor; convert that outside the compiled function"
        )
    return tensor.untyped_storage()


class Values:
    """The proxies of one trace. `inputs` has the memory of the graph's own tensors, and `symbols` its integers."""

    def __init__(self, symbols: Symbols) -> None:
        self.inputs: set[torch.UntypedStorage] = set()
        self.symbols = symbols
        self._tensors: dict[int, TensorProxy] = {}
        self._sharing: dict[torch.UntypedStorage, list[torch.Tensor]] = defaultdict(list)
        self._numbers: dict[Any, NumberProxy] = {}
        """Those that are no `Size`, since they are floats or were read from a tensor."""

    def new_input(self, name: str, value: Any) -> Any:
        """Return a proxy for an input, or None for a number that is constant or follows from others."""
        if isinstance(value, torch.Tensor):
            self.inputs.add(memory_of(value))
            shape = tuple(map(self.symbols.size, value.shape))
            proxy = TensorProxy(name, shape=shape, device=to_device(value.device), dtype=to_dtype(value.dtype))
            self.bind(value, proxy)
            return proxy
        symbol = _shapes.expression_of(value) if _shapes.is_symbolic(value) else None
        if symbol is None or not symbol.is_Symbol or symbol in (*self.symbols.inputs, *self._numbers):
            return None
        if isinstance(value, torch.SymInt) and not is_read_from_a_tensor(value):
            return self.symbols.new_input(value)
        return self._numbers.setdefault(symbol, numberproxy(NUMBER_TYPES[type(value)], None))

    def bind(self, values: Any, proxies: Any) -> None:
        """Have the leaves of `proxies` stand for those of `values` from now on."""
        for value, proxy in zip(leaves_of(values), leaves_of(proxies), strict=True):
            if isinstance(value, torch.Tensor):
                if id(value) not in self._tensors:
                    self._sharing[memory_of(value)].append(value)
                self._tensors[id(value)] = proxy
            elif is_read_from_a_tensor(value):
                self._numbers.setdefault(_shapes.expression_of(value), proxy)

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._tensors

    def sharing(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Return the tensors in the memory of `tensor`, beginning with the one that it was made for."""
        return self._sharing[memory_of(tensor)]

    def proxies(self, tree: Any) -> Any:
        return mapped(self._proxy, tree)

    def results(self, tree: Any) -> Any:
        """Return `proxies`, with a proxy for each size too."""
        return mapped(lambda leaf: self._evaluated(leaf.number) if is_size(leaf) else leaf, self.proxies(tree))

    def _proxy(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            if not self.knows(leaf):
                raise UntraceableError("it reads a tensor that is none of its inputs; pass that as an argument")
            return self._tensors[id(leaf)]
        if not isinstance(leaf, _shapes.SYMBOLIC):
            return leaf
        expression = _shapes.expression_of(leaf)
        if not expression.free_symbols:
            return NUMBER_TYPES[type(leaf)](expression)
        if expression in self._numbers:
            return self._numbers[expression]
        if isinstance(leaf, torch.SymInt) and expression.free_symbols <= self.symbols.inputs.keys():
            return self.symbols.size(leaf)
        answer = _shapes.value_of(leaf)
        is_proven = isinstance(leaf, torch.SymBool) and answer is not None and _shapes.is_always(leaf, answer)
        return answer if is_proven else self._evaluated(leaf)

    def _evaluated(self, number: Any) -> NumberProxy:
        def operand(symbol: Any) -> Any:
            if symbol in self.symbols.inputs:
                return self.symbols.size_of(symbol)
            if symbol not in self._numbers:
                raise UntraceableError("it uses a number that depends on a tensor's values; keep that in a tensor")
            return self._numbers[symbol]

        return evaluated(number, operand)
