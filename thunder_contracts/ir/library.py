"""Symbols for `torch.library` operators, so that Thunder runs them and a contract can speak of them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from thunder.core.devices import to_device
from thunder.core.dtypes import to_dtype, to_torch_dtype
from thunder.core.proxies import AnyProxy, TensorProxy
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import Symbol
from thunder.core.transforms import get_grad, put_grad, register_grad
from thunder.extend import OperatorExecutor

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.proxies import static_value, tensors_in

executor = OperatorExecutor("torch_library")
"""Its symbols are called by name, so it need not be in anyone's list of executors."""

HISTORY = "autograd_history"
"""The keyword by which a call that will be differentiated gets a list, to leave its autograd graph in."""

_numbers = count()


def name_of(op: Any) -> str:
    return str(op).removesuffix(".default").replace(".", "_")


@cache
def symbol_of(op: Any) -> Symbol:
    """Return the symbol for one overload. Its arguments have the names that the schema gives them."""
    meta, run = partial(_meta, op), partial(_run, op)
    keyword = inspect.Parameter(HISTORY, inspect.Parameter.KEYWORD_ONLY, default=None)
    signature = _torch.signature_of(op)
    vars(meta).update(__signature__=signature.replace(parameters=[*signature.parameters.values(), keyword]))
    vars(run).update(operator=op, __name__=name_of(op))
    symbol = executor.register_operator(name_of(op), meta=meta, fn=run)
    if not _torch.written_by(op):
        register_grad(symbol, partial(_gradient, symbol))
    return symbol


def operator_of(symbol: Symbol) -> Any:
    """Return the overload behind a result of `symbol_of`, or None for another symbol."""
    return getattr(_thunder.function_of(symbol), "operator", None) if symbol.executor is executor else None


def _meta(op: Any, *args: Any, **kwargs: Any) -> Any:
    def fake(leaf: Any) -> Any:
        if not isinstance(leaf, TensorProxy):
            return _thunder.to_torch(static_value(leaf))
        if any(type(size) is not int for size in _thunder.shape_of(leaf)):
            raise ContractError(f'The sizes that {op} returns cannot be traced with cache="symbolic values".')
        return torch.empty(leaf.shape, dtype=to_torch_dtype(leaf.dtype), device=leaf.device.device_str())

    def proxy(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return TensorProxy(shape=tuple(leaf.shape), device=to_device(leaf.device), dtype=to_dtype(leaf.dtype))
        if leaf is not None:
            raise ContractError(f"{op} returns {leaf!r}, and Thunder can trace only operators that return tensors.")
        return None

    kwargs.pop(HISTORY, None)
    try:
        with _torch.fake_tensors():
            result = op(*tree_map(fake, args), **tree_map(fake, kwargs))
    except Exception as error:
        raise ContractError(
            f"Thunder cannot tell the sizes that {op} returns from its fake implementation: {error}"
        ) from error
    return tree_map(proxy, result) if result is not None else None


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    if (history := kwargs.pop(HISTORY, None)) is None:
        return op(*args, **kwargs)
    args, kwargs = tree_map(lambda leaf: leaf.detach().requires_grad_() if _is_inexact(leaf) else leaf, (args, kwargs))
    with torch.enable_grad():
        result = op(*args, **kwargs)
    # Edges, unlike tensors, keep no more alive than the operator has saved.
    edge = torch.autograd.graph.get_gradient_edge
    inputs = [(edge(t), t.shape, t.dtype, t.device) for t in tree_iter((args, kwargs)) if _is_inexact(t)]
    history[:] = inputs, [edge(t) if t.requires_grad else None for t in tree_iter([result]) if _is_inexact(t)]
    return tree_map(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, result)


def _is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def run_backward(
    history: list[Any],
    *gradients: torch.Tensor,
    like: Any,
    around: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> list[Any]:
    """Run the operator's own autograd formula, whatever that is written in."""
    inputs, outputs = history
    pairs = [(output, gradient) for output, gradient in zip(outputs, gradients) if output is not None]
    found: Any = [None] * len(inputs)
    if pairs:
        edges, given, retain = [pair[0] for pair in pairs], [pair[1] for pair in pairs], _torch.keeps_saved_tensors()
        with around():
            found = torch.autograd.grad(edges, [entry[0] for entry in inputs], given, retain, allow_unused=True)
    return [
        torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient
        for gradient, (_, shape, dtype, device) in zip(found, inputs)
    ]


def _backward_meta(history: Any, *gradients: TensorProxy, like: Any) -> list[TensorProxy]:
    return [TensorProxy(shape=shape, device=to_device(device), dtype=dtype) for shape, device, dtype in like]


new_history = executor.register_operator("library_history", meta=lambda number: AnyProxy([]), fn=lambda number: [])
filled = executor.register_operator(
    "library_filled",
    meta=lambda history, *results: (AnyProxy([]), *(TensorProxy(like=t) for t in results)),
    fn=lambda *values: values,
)
backward = executor.register_operator("library_backward", meta=_backward_meta, fn=run_backward)


def _gradient(symbol: Symbol, *args: Any, **kwargs: Any) -> Any:
    history = new_history(next(_numbers))
    result = symbol(*args, **{**kwargs, HISTORY: history})
    # Backward must depend on the call, which checkpointing may run again, without saving its results.
    history, *passed = filled(history, *tensors_in([result]))
    result = tree_map(lambda leaf: passed.pop(0) if isinstance(leaf, TensorProxy) else leaf, result)
    inputs, outputs = ([t for t in tensors_in(tree) if _thunder.is_inexact(t)] for tree in ((args, kwargs), [result]))
    like = tuple((tuple(t.shape), t.device.device_str(), t.dtype) for t in inputs)
    for tensor, gradient in zip(inputs, backward(history, *map(get_grad, outputs), like=like)):
        put_grad(tensor, gradient)
    return result
