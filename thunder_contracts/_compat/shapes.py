"""The private parts of torch's symbolic numbers, and of the `ShapeEnv` that holds their guards."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def value_of(number: Any) -> Any:
    """Return what a symbolic number is in the call that is traced, or None if that depends on a tensor's values."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def expression_of(number: Any) -> Any:
    return number.node.expr


def env_of(examples: Sequence[Any]) -> ShapeEnv | None:
    """Return what holds the guards of some fake tensors or symbolic numbers, if there are any among `examples`."""
    modes = (example.fake_mode.shape_env for example in examples if isinstance(example, FakeTensor))
    symbols = (example.node.shape_env for example in examples if isinstance(example, SYMBOLIC))
    return next(modes, None) or next(symbols, None)


def is_symbolic(example: Any) -> bool:
    return isinstance(example, (torch.Tensor, *SYMBOLIC)) and symbolic_shapes.has_free_symbols(example)


def depends_on_values(example: torch.Tensor) -> bool:
    """Return whether the sizes of a fake tensor depend on another tensor's values."""
    return bool(symbolic_shapes.free_unbacked_symbols(tuple(example.shape)))


def is_always(condition: bool | torch.SymBool, answer: bool) -> bool:
    """Return whether the guards so far prove that `condition` is `answer`. This adds none."""
    return (symbolic_shapes.statically_known_true if answer else symbolic_shapes.statically_known_false)(condition)


def source_of(expression: Any) -> str:
    """Return a symbolic expression in Python."""
    return PythonPrinter().doprint(expression)


def function_of(parameters: Sequence[Any], source: str) -> Callable[..., Any]:
    """Return the function of some symbols that evaluates `source`. It takes plain or symbolic numbers."""
    return eval(f"lambda {', '.join(map(str, parameters))}: {source}", dict(symbolic_shapes.SYMPY_INTERP))


def new_env() -> ShapeEnv:
    return ShapeEnv(specialize_zero_one=True, duck_shape=False)


def new_symbol(env: ShapeEnv, value: int, is_size: bool) -> Any:
    """Return a new symbolic integer. A size of 0 or 1 stays fixed, and any other is taken to be 2 or more."""
    source = LocalSource(f"number{len(env.var_to_range)}")
    create = env.create_symbol if is_size else env.create_unspecified_symbol
    return env.create_symintnode(create(value, source, DimDynamic.DYNAMIC), hint=value, source=source)


def guard_on(env: ShapeEnv, numbers: Sequence[Any]) -> Callable[..., bool]:
    """Return a test of whether some integers can stand for `numbers`, and then meet the guards of `env`."""
    source = env.produce_guards_expression(numbers, ignore_static=False) or "True"
    return function_of([f"t{index}" for index in range(len(numbers))], re.sub(r"L\['(t\d+)'\]", r"\1", source))


@contextmanager
def raising_for_a_guard(env: ShapeEnv, error: type[Exception]) -> Iterator[None]:
    """Have torch raise `error` where it would add a guard to `env`."""

    def evaluate(expression: Any, *args: Any, **kwargs: Any) -> Any:
        if (answer := env._maybe_evaluate_static(expression)) is None:
            raise error(str(expression))
        return answer

    with mock.patch.object(env, "evaluate_expr", evaluate):
        yield
