"""PyTorch's own operators. They take any layout, except for those that reinterpret memory."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from operator import and_
from typing import Any

import torch
from thunder.core.dtypes import bfloat16, float16, to_dtype
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter
from thunder.core.symbol import BoundSymbol

from thunder_contracts.contracts.builtin.from_primitives import fresh_unless_viewed, written_positions
from thunder_contracts.contracts.builtin.torch_capture import CAPTURE, only_allocates
from thunder_contracts.contracts.builtin.vectors import ROW_MAJOR
from thunder_contracts.contracts.contract import Contract, Correction, declare, structural
from thunder_contracts.contracts.requirements import (
    NOTHING,
    Requirement,
    alias_of,
    aligned,
    as_on_meta,
    contiguous,
    flattenable,
    fresh,
    padded_to,
    same_tensor,
    unit_stride,
    viewable_as,
)
from thunder_contracts.ir.sizes import if_undecided, varies
from thunder_contracts.ir.strides import Shape, always_views_as

_VIEW = alias_of(0) & as_on_meta
_NEW = fresh & ROW_MAJOR


def _view_needs(a: TensorProxy, shape: Sequence[Any]) -> dict[int, Requirement]:
    """Axes that it joins are evenly spaced."""
    sizes = list(tree_iter(shape))
    if sizes and not isinstance(sizes[0], int):
        return _bitcast_needs(a, sizes[0])
    with if_undecided("unequal"):
        old, known = tuple(a.shape), math.prod(size for size in sizes if size != -1)
        new = tuple(math.prod(old) // known if size == -1 else size for size in sizes)
        if always_views_as(old, new):
            return {}
        return {0: _joins(old, new) if varies((old, new)) else viewable_as(lambda: new)}


def _joins(old: Shape, new: Shape) -> Requirement:
    """Return `viewable_as` in words that name no size, so that one guard serves every call."""
    boundaries = [math.prod(new[axis:]) for axis in range(len(new))]
    pairs = pairwise(axis for axis, size in enumerate(old) if size != 1)
    joined = (flattenable(outer, inner) for outer, inner in pairs if math.prod(old[inner:]) not in boundaries)
    return reduce(and_, joined, NOTHING)


def _bitcast_needs(src: TensorProxy, dtype: Any) -> dict[int, Requirement]:
    """If the element size changes, `unit_stride(-1)` and alignment to the new size."""
    width = to_dtype(dtype).bytes
    return {} if width == src.dtype.bytes else {0: unit_stride(-1) & aligned(width)}


@structural
def _indexing_gives(bsym: BoundSymbol) -> Requirement | None:
    """A view, if every index is a number, a slice or None."""
    key = bsym.args[1]
    basic = (k is None or k is ... or type(k) in (int, slice) for k in (key if isinstance(key, tuple) else (key,)))
    return _VIEW if all(basic) else None


@structural
def _contiguous_gives(memory_format: torch.memory_format) -> Requirement | None:
    """`contiguous`, in the default memory format."""
    return contiguous & as_on_meta if memory_format is torch.contiguous_format else None


@structural
def _each_as_given(bsym: BoundSymbol) -> tuple[Requirement, ...]:
    """The very tensors that it was given."""
    return tuple(map(same_tensor, range(len(bsym.args[0]))))


@structural
def _product_prefers(bsym: BoundSymbol) -> dict[str, Requirement]:
    """In half precision on a GPU, innermost sizes that are multiples of 8."""
    a = bsym.flat_proxy_args[0]
    return {"*": padded_to(8)} if a.device.type == "cuda" and a.dtype in (float16, bfloat16) else {}


def _with_total_weight(function: Callable[..., torch.Tensor], gradient: torch.Tensor, *args: Any) -> torch.Tensor:
    *others, total_weight = args
    return function(gradient, *others, gradient.new_zeros(()) if total_weight is None else total_weight)


_TOTAL_WEIGHT = Correction("Unless the loss is a mean, Thunder makes its total weight in float64", _with_total_weight)


def _declare(name: str | None, **terms: Any) -> Contract:
    return declare("torch", name, capture=CAPTURE, is_idle=only_allocates, **terms)


def _each(names: str, **terms: Any) -> list[Contract]:
    return [_declare(name, **terms) for name in names.split()]


CONTRACTS = [
    _declare(None, gives=fresh_unless_viewed, writes=written_positions, note="As in eager."),
    *_each(
        "chunk diagonal expand movedim permute select split squeeze tensor_split torch_slice_prim_impl transpose "
        "unbind unsqueeze view_as_real",
        gives=_VIEW,
        note="Always a view.",
    ),
    *_each("flatten reshape torch_prims_reshape_impl", gives=as_on_meta, note="A view where the strides allow one."),
    *_each(
        "arange bmm empty full ones rand randint randn uniform zeros",
        gives=_NEW,
        note="ATen allocates the result row-major.",
    ),
    *_each(
        "linear matmul",
        prefers=_product_prefers,
        gives=_NEW,
        note="ATen allocates the result row-major. cuBLAS's fastest kernels load 16 bytes at a time.",
    ),
    _declare("view", needs=_view_needs, gives=_VIEW, note="Axes that it joins must be evenly spaced."),
    _declare("view_as", needs=lambda a, b: _view_needs(a, b.shape), gives=alias_of(0), note="As `view`."),
    _declare("bitcast", needs=_bitcast_needs, gives=alias_of(0), note="It regroups the last axis's bytes."),
    _declare(
        "view_as_complex",
        needs=structural(lambda bsym: {0: unit_stride(-1) & aligned(2 * bsym.args[0].dtype.bytes)}),
        gives=alias_of(0),
        note="Each pair must lie side by side.",
    ),
    _declare("__getitem__", gives=_indexing_gives, note="A view, unless an index is a tensor or a list."),
    _declare("contiguous", gives=_contiguous_gives, note="It may return its argument, at any address."),
    _declare("shallow_copy", gives=same_tensor(0), note="It returns its argument."),
    _declare("update_aliases", gives=_each_as_given, note="It returns its arguments."),
    _declare(
        "torch_nll_loss_backward_impl",
        gives=fresh,
        correction=_TOTAL_WEIGHT,
        note="It is given a total weight on its own device, which ATen takes and a CUDA graph can capture.",
    ),
    _declare("copy_", gives=same_tensor(1), writes=1, note="It writes to, and returns, its second argument."),
]

UNDECLARED = """
    batch_norm_gather_stats batch_norm_gather_stats_with_counts batch_norm_update_stats embedding_bag
    fused_moving_avg_obs_fake_quant native_batch_norm torch_pack_for_fsdp_prim_impl torch_pack_prim_impl
    torch_stash_grad_for_fsdp_prim_impl torch_unpack_for_fsdp_prim_impl torch_unpack_prim_impl
    torch_update_bucket_view_prim_impl
""".split()  # noqa: SIM905
"""Operators that keep state, or write where no primitive shows it. With no contract, the planner assumes the worst."""
