"""Find the views that no list names, such as those of `einsum` and `meshgrid`, by running a call on fake tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.ir import in_torch
from thunder_contracts.ir.primitives import viewed_arguments
from thunder_contracts.ir.proxies import empty_like, for_torch, static_shape, tensors_in

Index = tuple[int, ...]


class Selection(NamedTuple):
    """Which elements of its base a view has, whatever the base's strides.

    Attributes:
        shape: The view's.
        start: The index in the base of the view's first element.
        steps: For each of the view's axes, what one step along it adds to that index.
    """

    shape: Index
    start: Index
    steps: tuple[Index, ...]


def select(base: torch.Tensor, shape: Index, start: Index, steps: Sequence[Index]) -> torch.Tensor:
    def distance(index: Index) -> int:
        return sum(count * stride for count, stride in zip(index, base.stride()))

    return base.as_strided(shape, list(map(distance, steps)), base.storage_offset() + distance(start))


def probed_views(bsym: BoundSymbol) -> Iterator[tuple[int, TensorProxy, Selection]]:
    """For each output that is a view in eager on any strides, yield its position, its base and what it selects."""
    if (function := _function_if_it_may_view(bsym)) is None:
        return
    bases: dict[torch.UntypedStorage, tuple[TensorProxy, torch.Tensor]] = {}

    def fake(leaf: Any) -> Any:
        if not isinstance(leaf, TensorProxy):
            return for_torch(leaf)
        tensor = _with_gaps(leaf)
        bases[tensor.untyped_storage()] = leaf, tensor
        return tensor

    try:
        with torch.no_grad(), _torch.autocast({}), _torch.fake_tensors():
            args, kwargs = tree_map(fake, (bsym.args, bsym.kwargs))
            results = [leaf for leaf in tree_iter(function(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    except Exception:  # Such as for a result that depends on values, which is no view.
        return
    for position, (output, result) in enumerate(zip(tensors_in(bsym.output), results)):
        if result.layout == torch.strided and result.numel() and (found := bases.get(result.untyped_storage())):
            base, tensor = found
            if (output.dtype, static_shape(output)) == (base.dtype, result.shape):
                start, *steps = (_index_at(int(at), tensor) for at in (result.storage_offset(), *result.stride()))
                yield position, base, Selection(static_shape(output), start, tuple(steps))


def _function_if_it_may_view(bsym: BoundSymbol) -> Callable[..., Any] | None:
    if call := in_torch.call_of(bsym):
        is_view = any(output.view_of is not None for output in call.outputs) and not call.orders
        return in_torch.run if is_view else None
    # Thunder's `einsum` takes a diagonal by a masked sum.
    may_view = bsym.sym.name == "einsum" or any(viewed_arguments(bsym).values())
    return _thunder.torch_function_of(bsym.sym) if may_view else None


def _with_gaps(proxy: TensorProxy) -> torch.Tensor:
    """Return a tensor for `proxy` in which no two axes can be merged, so a distance in memory stands for one index."""
    shape = static_shape(proxy)
    strides = [2 * math.prod(size + 1 for size in shape[axis + 1 :]) for axis in range(len(shape))]
    return empty_like(proxy, strides)


def _index_at(distance: int, tensor: torch.Tensor) -> Index:
    return tuple(distance // stride % (size + 1) for size, stride in zip(tensor.shape, tensor.stride()))
