"""What is traced for some of torch's functions, because Thunder's symbol would raise or give other sizes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import thunder.torch as ltorch
import torch
import torch.distributed as dist
from thunder.core import dtypes
from thunder.core.compile_data import using_symbolic_values
from thunder.core.proxies import IntegerProxy, TensorProxy
from thunder.core.pytree import tree_map
from thunder.core.symbol import Symbol

from thunder_contracts._compat import autocast as _autocast
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.fixups.eager_strides.queries import layout_queries
from thunder_contracts.ir.attention import note_switches, with_float32_mask
from thunder_contracts.ir.proxies import as_example, faking, per_spatial_axis, static_shape
from thunder_contracts.semantics.decompositions import attention_of_any_size
from thunder_contracts.semantics.library_operators import library_replacements


def _at_least(symbol: Symbol, *args: Any) -> Any:
    """Trace `atleast_1d` or its like, also on a list of tensors. Thunder returns such a list unchanged, or raises."""
    return tuple(map(symbol, args[0])) if len(args) == 1 and isinstance(args[0], (list, tuple)) else symbol(*args)


def _cat(tensors: Sequence[TensorProxy], *args: Any, **kwargs: Any) -> Any:
    """Trace `cat`, and like torch pass over a tensor of shape `(0,)`, with which a cache starts."""
    if len({tensor.ndim for tensor in tensors}) > 1:
        dtype = reduce(torch.promote_types, (dtypes.to_torch_dtype(tensor.dtype) for tensor in tensors))
        tensors = [ltorch.to(tensor, dtype) for tensor in tensors if tensor.ndim != 1 or tensor.shape[0] != 0]
    return ltorch.cat(tensors, *args, **kwargs)


def _interpolate(input: TensorProxy, size: Any = None, scale_factor: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Trace `interpolate` to the exact size. Thunder turns a size into a scale and back, which may lose one."""
    if using_symbolic_values():  # Thunder's formula fails on its own symbolic sizes, and the call is traced again.
        given = _thunder.signature_of(ltorch.interpolate).bind(input, size, scale_factor, *args, **kwargs)
        given.apply_defaults()
        return _thunder.with_formula(ltorch.interpolate, _like_interpolated)(*given.args)
    if size is not None and scale_factor is None and len(per_spatial_axis(input, size)) == input.ndim - 2:
        pairs = list(zip(static_shape(input)[2:], per_spatial_axis(input, size)))
        if all(map(all, pairs)) and any(int(old * (new / old)) != new for old, new in pairs):
            size, scale_factor = None, tuple(math.nextafter(new / old, math.inf) for old, new in pairs)
    return ltorch.interpolate(input, size, scale_factor, *args, **kwargs)


def _like_interpolated(*args: Any) -> TensorProxy:
    with faking(()):
        shape = torch.nn.functional.interpolate(*tree_map(as_example, args)).shape
    return TensorProxy(like=args[0], shape=tuple(IntegerProxy(value=size) for size in shape))


def _attention(
    query: TensorProxy,
    key: TensorProxy,
    value: TensorProxy,
    attn_mask: TensorProxy | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> TensorProxy:
    """Trace attention with any of torch's arguments.

    Thunder takes the root of the scale, has no `enable_gqa`, and needs a float mask in the query's dtype.
    """
    if enable_gqa:
        key, value = (ltorch.repeat_interleave(t, query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    if scale is not None and scale < 0:
        query, scale = ltorch.neg(query), -scale
    symbol = ltorch.scaled_dot_product_attention
    if attn_mask is not None and dtypes.is_float_dtype(attn_mask.dtype):
        if autocast := _autocast.autocast_dtype(query.device.type):
            attn_mask = attn_mask if attn_mask.dtype in (autocast, dtypes.float64) else ltorch.to(attn_mask, autocast)
        elif attn_mask.dtype.bytes > query.dtype.bytes == 2:
            symbol, attn_mask = with_float32_mask, ltorch.to(attn_mask, dtypes.float32)
        elif attn_mask.dtype != query.dtype:
            attn_mask = ltorch.to(attn_mask, query.dtype)
    result = attention_of_any_size(symbol, query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
    note_switches(_thunder.latest_bsym())
    return result


def _nll_loss(input: Any, target: Any, weight: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Trace `nll_loss`. Thunder lacks torch's deprecated parameters, and has another default `ignore_index`."""
    given = _NLL_LOSS.bind(input, target, weight, *args, **kwargs)
    given.apply_defaults()
    *_, size_average, ignored, reduces, reduction = given.args
    if size_average is not None or reduces is not None:
        reduction = "none" if reduces is False else "sum" if size_average is False else "mean"
    return ltorch.nll_loss(input, target, weight, ignored, reduction)


_NLL_LOSS = inspect.signature(torch.nn.functional.nll_loss)


def _all_gather(output_tensor: Any, input_tensor: Any, group: Any = None, async_op: bool = False) -> Any:
    """Trace `all_gather_into_tensor`, by default in the world group. Without a group, Thunder raises."""
    return ltorch.all_gather_(output_tensor, input_tensor, group or dist.group.WORLD, async_op)


def _reduce_scatter(output: Any, input: Any, op: Any = None, group: Any = None, async_op: bool = False) -> Any:
    """Trace `reduce_scatter_tensor`, by default in the world group. Without a group, Thunder makes a new one."""
    return ltorch.reduce_scatter_(output, input, op or dist.ReduceOp.SUM, group or dist.group.WORLD, async_op)


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.atleast_1d: partial(_at_least, ltorch.atleast_1d),
    torch.atleast_2d: partial(_at_least, ltorch.atleast_2d),
    torch.atleast_3d: partial(_at_least, ltorch.atleast_3d),
    torch.cat: _cat,
    torch.numel: lambda input: input.numel(),
    torch.nn.functional.interpolate: _interpolate,
    torch.nn.functional.nll_loss: _nll_loss,
    torch.nn.functional.scaled_dot_product_attention: _attention,
    dist.all_gather_into_tensor: _all_gather,
    dist.reduce_scatter_tensor: _reduce_scatter,
}


def replace_functions(repairs: bool) -> None:
    """Give the interpreter what to trace for some functions. Unless it `repairs`, that changes no result.

    An executor's own replacements come first. They are given again, since Thunder would note the source line before.
    """
    of_executors = _compilation.executor_lookasides()
    table = {**REPLACEMENTS, **layout_queries()} if repairs else {}
    table = {function: replacement for function, replacement in table.items() if function not in of_executors}
    table |= {function: symbol for function, symbol in of_executors.items() if isinstance(symbol, Symbol)}
    for function, replacement in (table | library_replacements()).items():
        _compilation.trace_instead(function, replacement)
