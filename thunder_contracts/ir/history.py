"""Differentiate a call by torch's own autograd: forward leaves its graph in a list, and backward runs that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import compress, count
from typing import Any

import torch
from thunder.core.devices import to_device
from thunder.core.proxies import AnyProxy, TensorProxy
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import Symbol
from thunder.core.transforms import get_grad, put_grad
from thunder.extend import OperatorExecutor

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.ir.proxies import tensors_in

executor = OperatorExecutor("torch_library")
"""Its symbols are called by name, so it need not be in anyone's list of executors."""

HISTORY = "autograd_history"
"""The keyword that gives a differentiated call the list for its autograd graph. The list's first item has a flag for
each tensor of the call, which says whether that needs a gradient."""

_numbers = count()


def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`. If the keyword `HISTORY` gives a list, leave the call's autograd graph there."""
    if not isinstance(history := kwargs.pop(HISTORY, None), list):
        return function(*args, **kwargs)
    flags, leaves = iter(history[0]), []

    def leaf_for(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and next(flags):
            leaves.append(value.detach().requires_grad_())
            return leaves[-1]
        return _detached(value)

    args, kwargs = tree_map(leaf_for, (args, kwargs))
    with torch.enable_grad():
        result = function(*args, **kwargs)
    # Edges, unlike tensors, keep no more alive than the operator has saved.
    edge = torch.autograd.graph.get_gradient_edge
    inputs = [(edge(t), t.shape, t.dtype, t.device) for t in leaves]
    history[1:] = inputs, [edge(t) if t.requires_grad else None for t in tree_iter([result]) if _torch.is_inexact(t)]
    return tree_map(_detached, result)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


def run_backward(
    history: list[Any],
    *gradients: torch.Tensor,
    like: Any,
    around: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> list[Any]:
    """Return the inputs' gradients from the autograd graph in `history`, whatever its formulas are written in."""
    _, inputs, outputs = history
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


new_history = executor.register_operator(
    "library_history", meta=lambda number, wanted: AnyProxy([]), fn=lambda number, wanted: [wanted]
)
filled = executor.register_operator(
    "library_filled",
    meta=lambda history, *results: (AnyProxy([]), *(TensorProxy(like=t) for t in results)),
    fn=lambda *values: values,
)
backward = executor.register_operator("library_backward", meta=_backward_meta, fn=run_backward)


def differentiate(symbol: Symbol, wanted: Sequence[bool], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Trace a symbol that calls `run`, and its gradient. `wanted` says which of its tensors need a gradient."""
    history = new_history(next(_numbers), tuple(wanted))
    result = symbol(*args, **{**kwargs, HISTORY: history})
    # Backward must depend on the call, which checkpointing may run again, without saving its results.
    history, *passed = filled(history, *tensors_in([result]))
    result = tree_map(lambda leaf: passed.pop(0) if isinstance(leaf, TensorProxy) else leaf, result)
    inputs = list(compress(tensors_in((args, kwargs)), wanted))
    outputs = filter(_thunder.is_inexact, tensors_in([result]))
    like = tuple((tuple(t.shape), t.device.device_str(), t.dtype) for t in inputs)
    for tensor, gradient in zip(inputs, backward(history, *map(get_grad, outputs), like=like)):
        put_grad(tensor, gradient)
    return result
