"""Symbols for calls that torch runs as they are, inside a trace, with torch's own gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import torch
from thunder.core import prims
from thunder.core.devices import to_device
from thunder.core.dtypes import to_dtype
from thunder.core.proxies import TensorProxy, numberproxy
from thunder.core.pytree import tree_iter
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.transforms import get_grad, put_grad, register_grad
from thunder.extend import OperatorExecutor

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.ir import history
from thunder_contracts.ir.proxies import tensors_in

executor = OperatorExecutor("in_torch")
"""Its symbols are called by name, so it need not be in anyone's list of executors."""


class Kind(IntEnum):
    """What may be done with a call. Each kind also allows all that a higher one does."""

    POINTWISE = 0
    """A kernel of backward may compute it again on the way."""
    FUSIBLE = 1
    """Inductor may take it, and its gradient."""
    CHEAP = 2
    """Backward runs it again, which costs less than keeping an autograd graph that no CUDA graph can hold."""
    CAPTURABLE = 3
    """It only queues kernels."""
    OPAQUE = 4


class Output(NamedTuple):
    """One result: a tensor, or without a `device` a number of the type `dtype`."""

    dtype: Any
    device: torch.device | None = None
    view_of: int | None = None
    """The position of the argument whose memory it shares."""
    may_alias: bool = False
    """Whether it could share an argument's memory on other strides than those that were traced."""
    is_constant: bool = False
    """Whether it has no history, though another result has."""


class TorchCall:
    """A function of tensors and numbers that returns one or a list of them, and what is known of it.

    Attributes:
        function: Runs it.
        name: What the program called.
        identity: Equal for two calls only if their functions do the same.
        outputs: Its results.
        kind: That of its most demanding operator.
        draws: Whether it may take random numbers.
        wanted: For each argument, whether it needs a gradient.
        unread: The arguments on whose values no gradient depends.
        orders: For each argument that must be dense, the order of its axes.
        writes: The arguments that it changes.
        destroys: Those that it uses as scratch.
        custom: The `torch.library` operators that it calls.
        is_checked: Whether all that it asks of a layout is known.
    """

    def __init__(self, function: Callable[..., Any], name: str, identity: str, kind: Kind) -> None:
        self.function, self.name, self.identity, self.kind = function, name, identity, kind
        self.outputs: Sequence[Output] = ()
        self.draws = False
        self.wanted: Sequence[bool] = ()
        self.unread: Sequence[int] = ()
        self.orders: dict[int, tuple[int, ...]] = {}
        self.writes: Sequence[int] = ()
        self.destroys: Sequence[int] = ()
        self.custom: Sequence[Any] = ()
        self.is_checked = True

    def __repr__(self) -> str:
        return f"<{self.identity}, gradients for {self.wanted}>"


class Shapes:
    """The shapes of a call's results. They are hidden from the trace, which need not compute those that vary."""

    def __init__(self, shapes: Iterable[Sequence[int]]) -> None:
        self._shapes = list(map(tuple, shapes))

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return iter(self._shapes)

    def __repr__(self) -> str:
        return repr(self._shapes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shapes) and self._shapes == other._shapes

    def __hash__(self) -> int:
        return hash(tuple(self._shapes))


def call_of(bsym: BoundSymbol) -> TorchCall | None:
    """Return the call that `bsym` makes or differentiates, if its symbol is from this module."""
    return bsym.args[0] if bsym.sym.executor is executor else None


def is_gradient(bsym: BoundSymbol) -> bool:
    return "given" in bsym.kwargs


@cache
def symbol_for(name: str) -> Symbol:
    """Return the symbol that takes a call with this name, its arguments, and as `shapes` those of its results."""
    symbol = executor.register_operator(f"torch_{name}", meta=_meta, fn=run)
    register_grad(symbol, _gradient)
    return symbol


@cache
def _gradient_symbol(name: str) -> Symbol:
    return executor.register_operator(f"gradient_of_{name}", meta=_gradient_meta, fn=_run_gradient)


def _meta(call: TorchCall, *args: Any, shapes: Any, autograd_history: Any = None) -> Any:
    results = [
        TensorProxy(shape=shape, device=to_device(output.device), dtype=to_dtype(output.dtype))
        if output.device
        else numberproxy(output.dtype, None)
        for output, shape in zip(call.outputs, shapes)
    ]
    return packed(results)


def packed(results: list[Any]) -> Any:
    """Return the only result, or else the list. Other transforms expect a call's single result to be bare."""
    return results[0] if len(results) == 1 else results


def run(
    call: TorchCall,
    *args: Any,
    shapes: Any,
    around: Callable[[], AbstractContextManager[Any]] = nullcontext,
    **kwargs: Any,
) -> Any:
    """Run `call`; inside `around`, if it has custom operators."""
    with around() if call.custom else nullcontext():
        return history.run(call.function, *args, **kwargs)


def _gradient(call: TorchCall, *args: Any, shapes: Any, autograd_history: None = None) -> Any:
    symbol = symbol_for(call.name)
    if any(call.wanted) and call.kind > Kind.CHEAP:
        wanted = [flag for flag, arg in zip(call.wanted, args) if isinstance(arg, TensorProxy)]
        return history.differentiate(symbol, wanted, (call, *args), {"shapes": shapes})
    results = symbol(call, *args, shapes=shapes)
    if any(call.wanted):
        given = [get_grad(result) for result in tensors_in([results]) if _thunder.is_inexact(result)]
        read = [_zeros_like(arg) if position in call.unread else arg for position, arg in enumerate(args)]
        for arg, gradient in zip(compress(args, call.wanted), _gradient_symbol(call.name)(call, *read, given=given)):
            put_grad(arg, gradient)
    return results


def _zeros_like(tensor: TensorProxy) -> TensorProxy:
    return prims.full(tensor.shape, 0, device=tensor.device, dtype=tensor.dtype)


def _gradient_meta(call: TorchCall, *args: Any, given: Any) -> list[TensorProxy]:
    return [TensorProxy(like=arg) for arg in compress(args, call.wanted)]


def _run_gradient(call: TorchCall, *args: Any, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    leaves = list(map(_leaf, args, call.wanted))
    with torch.enable_grad():
        results = list(filter(_torch.is_inexact, tree_iter([call.function(*leaves)])))
    has_history, inputs = [result.requires_grad for result in results], list(compress(leaves, call.wanted))
    found = torch.autograd.grad(
        list(compress(results, has_history)), inputs, list(compress(given, has_history)), allow_unused=True
    )
    return [torch.zeros_like(leaf) if gradient is None else gradient for leaf, gradient in zip(inputs, found)]


def _leaf(arg: Any, requires_grad: bool) -> Any:
    return arg.detach().requires_grad_(requires_grad) if isinstance(arg, torch.Tensor) else arg
