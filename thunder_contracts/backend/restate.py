"""Restate the nodes that Thunder's splitter misjudges: those that it need not cut at, and those that it must."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn.functional import linear, scaled_dot_product_attention

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.backend.nodes import example, inner_graphs, tensors_of, traced_before
from thunder_contracts.ir.fx import name_of


def _example(proxy: Any) -> torch.Tensor:
    return example(proxy.node)


def _attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, enable_gqa: bool = False, **kwargs: Any
) -> Any:
    """Thunder's symbol has no `enable_gqa`, and takes no wider mask. The cuDNN binding sees through the repeats."""
    heads, dtype = _example(query).shape[-3:-2], _example(query).dtype
    if enable_gqa:
        key, value = (t.repeat_interleave(int(heads[0] // _example(t).shape[-3]), -3) for t in (key, value))
    if attn_mask is not None and _example(attn_mask).dtype not in (dtype, torch.bool):
        attn_mask = attn_mask.to(dtype)
    return scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)


def _addmm(bias: Any, first: Any, second: Any) -> Any:
    if _example(bias).shape == _example(second).shape[1:]:
        return linear(first, second.t(), bias)
    return first @ second + bias


def _narrow(tensor: Any, dim: int, start: Any, length: Any) -> Any:
    skipped = (slice(None),) * (dim % _example(tensor).ndim)
    return tensor[(*skipped, slice(start, None))][(*skipped, slice(length))]


def _diff(tensor: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    skipped = (slice(None),) * (dim % _example(tensor).ndim)
    if prepend is not None or append is not None:
        tensor = torch.cat([part for part in (prepend, tensor, append) if part is not None], dim)
    for _ in range(n):
        tensor = tensor[(*skipped, slice(1, None))] - tensor[(*skipped, slice(None, -1))]
    return tensor


def _filled(result: torch.Tensor, value: Any) -> Callable[..., Any]:
    def new(tensor: Any, *size: Any, **options: Any) -> Any:
        size = options.get("size", size[0] if len(size) == 1 and isinstance(size[0], (tuple, list)) else size)
        arguments = (tuple(size), value), {"dtype": result.dtype, "device": result.device}
        return tensor.tracer.create_proxy("call_function", torch.full, *arguments)

    return new


def _broadcasts(target: Any, source: Any) -> bool:
    return isinstance(example(source), torch.Tensor) and example(source).shape != example(target).shape


def _restatement(node: fx.Node) -> Callable[..., Any] | None:
    name, results = name_of(node), tensors_of(node)
    if not results or (
        node.op == "call_function" and getattr(node.target, "__module__", None) not in ("torch", "torch._C._nn")
    ):
        return None
    if name == "scaled_dot_product_attention":
        return _attention
    if name == "addmm" and len(node.args) == 3 and not node.kwargs:
        return _addmm
    if name == "narrow" and len(node.args) == 4 and not isinstance(example(node.args[2]), torch.Tensor):
        return _narrow
    if name == "diff" and node.args and results[0].dtype != torch.bool:
        return _diff
    if name in ("new_empty", "new_ones", "new_zeros") and not node.kwargs.get("requires_grad"):
        return _filled(results[0], int(name == "new_ones"))
    if name == "copy_" and len(node.args) == 2 and isinstance(node.args[1], fx.Node) and _broadcasts(*node.args):
        return lambda target, source: target.copy_(source.expand_as(target))
    if name == "broadcast_to" and node.op == "call_method":  # The splitter passes it, but Thunder has no such method.
        return lambda tensor, *size, **keywords: tensor.expand(*size, **keywords)
    if name in ("max", "min") and len(node.args) == 2 and isinstance(example(node.args[1]), torch.Tensor):
        return None if node.kwargs else getattr(torch, f"{name}imum")
    if name in ("bool", "byte", "char", "int", "short") and len(node.args) == 1 and not node.kwargs:
        return lambda tensor: tensor.to(results[0].dtype)
    if name in ("swapaxes", "swapdims") and not node.kwargs:
        return lambda tensor, *axes: tensor.transpose(*axes)
    return None


def _gains_from_thunder(function: fx.Node) -> bool:
    """Return whether an `autograd.Function` calls attention or a custom operator, which may have a contract.

    Thunder fails on many others: it neither casts nor sums what backward returns, and mishandles writes in forward.
    """
    targets = (node.target for inner in inner_graphs(function) for node in inner.graph.nodes if callable(node.target))
    return any(target is scaled_dot_product_attention or _torch.is_custom_operator(target) for target in targets)


def _cannot_be_traced(node: fx.Node, is_inner: bool) -> bool:
    """The splitter passes a function that Thunder lacks if that takes no tensor, and an `autograd.Function` untried."""
    if node.target is torch.ops.higher_order.autograd_function_apply:
        return is_inner or not _gains_from_thunder(node)
    if not inspect.isbuiltin(node.target) or not str(node.target.__module__).startswith("torch"):
        return False
    makes_tensors = bool(tensors_of(node)) and not any(map(tensors_of, node.all_input_nodes))
    return makes_tensors and not _thunder.symbol_for(node.target)


def _for_inductor(function: Callable[..., Any]) -> Callable[..., Any]:
    def unknown_to_thunder(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    unknown_to_thunder.__name__ = function.__name__
    return unknown_to_thunder


def restate_nodes(module: fx.GraphModule, is_inner: bool = False) -> None:
    for node in list(module.graph.nodes):
        for inner in inner_graphs(node):
            restate_nodes(inner, is_inner=True)
        if _cannot_be_traced(node, is_inner):
            node.target = _for_inductor(node.target)
        if isinstance(value := example(node), list):
            node.meta["example_value"] = tuple(value)  # The splitter takes no list of tensors.
        if function := _restatement(node):
            new = traced_before(node, function, *node.args, **node.kwargs)
            # The example says which tensors share memory, and has a history even where gradients are off by now.
            new.meta["example_value"] = node.meta["example_value"]
            node.replace_all_uses_with(new)
            module.graph.erase_node(node)
