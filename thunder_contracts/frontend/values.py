"""Which proxy stands for each fake tensor and symbolic number of the graph that is being traced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from thunder.core.devices import to_device
from thunder.core.dtypes import to_dtype
from thunder.core.proxies import NumberProxy, TensorProxy, numberproxy
from thunder.core.transforms import register_grad
from thunder.executors import pythonex

from thunder_contracts._compat import fakes as _fakes
from thunder_contracts._compat import thunder as _thunder

NUMBER_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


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
    return isinstance(leaf, _fakes.SYMBOLIC) and _fakes.value_of(leaf) is None


def memory_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UntraceableError(
            "it has a sparse, nested or quantized tensor; convert that outside the compiled function"
        )
    return tensor.untyped_storage()


class Values:
    """The proxies of one trace. `inputs` has the memory of the graph's own tensors."""

    def __init__(self) -> None:
        self.inputs: set[torch.UntypedStorage] = set()
        self._tensors: dict[int, TensorProxy] = {}
        self._sharing: dict[torch.UntypedStorage, list[torch.Tensor]] = defaultdict(list)
        self._numbers: dict[Any, NumberProxy] = {}

    def new_input(self, name: str, value: Any) -> Any:
        """Return a proxy for an input, or None for a number that is constant or is known as some tensor's size."""
        if isinstance(value, torch.Tensor):
            self.inputs.add(memory_of(value))
            shape = [numberproxy(int, _fakes.value_of(n)) if _fakes.is_symbolic(n) else int(n) for n in value.shape]
            proxy = TensorProxy(name, shape=tuple(shape), device=to_device(value.device), dtype=to_dtype(value.dtype))
            self.bind((value, tuple(value.shape)), (proxy, proxy.shape))
            return proxy
        if _fakes.is_symbolic(value) and _fakes.expression_of(value) not in self._numbers:
            self.bind(value, number := numberproxy(NUMBER_TYPES[type(value)], _fakes.value_of(value)))
            return number
        return None

    def bind(self, values: Any, proxies: Any) -> None:
        """Have the leaves of `proxies` stand for those of `values` from now on."""
        for value, proxy in zip(leaves_of(values), leaves_of(proxies), strict=True):
            if isinstance(value, torch.Tensor):
                if id(value) not in self._tensors:
                    self._sharing[memory_of(value)].append(value)
                self._tensors[id(value)] = proxy
            elif _fakes.is_symbolic(value):
                self._numbers.setdefault(_fakes.expression_of(value), proxy)

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._tensors

    def sharing(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Return the tensors in the memory of `tensor`, beginning with the one that it was made for."""
        return self._sharing[memory_of(tensor)]

    def proxies(self, tree: Any) -> Any:
        return mapped(self._proxy, tree)

    def _proxy(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            if not self.knows(leaf):
                raise UntraceableError("it reads a tensor that is none of its inputs; pass that as an argument")
            return self._tensors[id(leaf)]
        if not isinstance(leaf, _fakes.SYMBOLIC):
            return leaf
        kind, expression = NUMBER_TYPES[type(leaf)], _fakes.expression_of(leaf)
        if not expression.free_symbols:
            return kind(expression)
        if expression in self._numbers:
            return self._numbers[expression]
        function, symbols = _fakes.function_of(expression)
        if not all(symbol in self._numbers for symbol in symbols):
            raise UntraceableError("it uses a number that depends on a tensor's values; keep that in a tensor")
        return _evaluate(_Expression(function, str(expression), leaf), *map(self._numbers.get, symbols))


class _Expression:
    """Arithmetic on symbolic numbers, with the type and the value that `example` has."""

    def __init__(self, function: Callable[..., Any], text: str, example: Any) -> None:
        self.function, self._text = function, text
        self.kind, self.value = NUMBER_TYPES[type(example)], _fakes.value_of(example)

    def __repr__(self) -> str:
        return self._text


_evaluate = _thunder.operator(
    pythonex.ex,
    "evaluate",
    lambda expression, *numbers: expression.function(*numbers),
    meta=lambda expression, *numbers: numberproxy(expression.kind, expression.value),
)
register_grad(_evaluate, lambda *args: _evaluate(*args))
