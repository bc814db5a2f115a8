"""Launch this package's own attention kernels. Their results lie as cuDNN's would."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_contracts._compat import torch as _torch
from thunder_contracts._compat import triton as _triton
from thunder_contracts.fixups.guard import remember
from thunder_contracts.ir.strides import Order, Shape
from thunder_contracts.kernels.attention import block_kernels
from thunder_contracts.kernels.attention.problem import BLOCK, result_strides, roomy_pitch

ENOUGH_PROGRAMS = 512
"""With fewer for the keys, each head of the query gets its own, and a sum follows."""


class Tiling(NamedTuple):
    OWN: int
    STEP: int
    num_warps: int
    num_stages: int


TILINGS = {
    "forward": (Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3)),
    "query_backward": (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2)),
    "key_backward": (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2)),
}
"""For heads of up to 64 features, and of up to 128."""
_VECTOR = block_kernels.VECTOR.value
FOR_ONE_QUERY = Tiling(16, 64, 4, 2)

_LAUNCHERS = 4096
_launchers: dict[object, tuple[Callable[..., None], int]] = {}
"""Each kernel and its number of programs, by the layouts of a call. Finding them takes longer than the launch."""


class Attention:
    """One call of forward or backward. It takes the arguments and keywords of the binding's operators."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        blocks: Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float | None,
        orders: Sequence[Order | None],
        windows: Sequence[Any],
        any_size: bool = False,
    ) -> None:
        self._packed = query if windows else None
        if windows:
            query, key, value = _views(query, windows)
        self._operands, self._mask, self._blocks = (query, key, value), mask, blocks
        self._orders, self._windows, self._is_causal, self._any_size = orders, windows, is_causal, any_size
        (batch, heads, rows, width), (_, groups, columns, value_width) = query.shape, value.shape
        self._shape, self._widths = (batch, heads, rows), (width, value_width)
        given = None if mask is None else (mask, *(0, 0, 0, *_strides(mask))[-4:])
        self._inputs = _given(query), _given(key), _given(value), given, (seed, float(dropout_p)) if dropout_p else None
        self._numbers = (rows, columns, heads, heads // groups), width**-0.5 if scale is None else float(scale)
        self._layouts = (
            (query.dtype, batch, self._numbers[0], self._widths, query.stride(), key.stride(), value.stride()),
            None if mask is None else (mask.dtype, mask.data_ptr() % 16, mask.shape, mask.stride()),
            (orders, not windows, not dropout_p, is_causal, any_size),
        )

    def forward(self, with_stats: bool) -> list[Tensor | None]:
        """Return the output and the statistics."""
        query = self._operands[0]
        out = _allocate(query, (*self._shape, self._widths[1]), self._orders[0])
        stats = query.new_empty((*self._shape, 1), dtype=torch.float32) if with_stats else None
        self._launch("forward", with_stats, out, self._blocks, _given(out), stats)
        return [out, stats]

    def backward(self, out: Tensor, stats: Tensor, grad_out: Tensor, mask_grad: bool) -> list[Tensor | None]:
        """Return the gradients of query, key, value and mask. If the first three are packed, the first holds them."""
        results: list[Any]
        if self._packed is None:
            results = [_allocate(t, tuple(t.shape), order) for t, order in zip(self._operands, self._orders)]
            of_query, *wanted = results
        else:
            results = [self._packed.new_empty(self._packed.shape), None, None]
            of_query, *wanted = _views(results[0], self._windows)
        (rows, columns, heads, repeats), _ = self._numbers
        batch, mask, blocks = self._shape[0], self._mask if mask_grad else None, self._blocks
        of_mask, dots, incoming = None, torch.empty_like(stats), _given(grad_out)
        if mask is not None:
            allocate = mask.new_zeros if self._is_causal else mask.new_empty
            of_mask = allocate((batch, heads, rows, roomy_pitch(columns)))
        gradients = _given(of_query), None if of_mask is None else _given(of_mask)
        variant = out.stride(), grad_out.stride(), mask_grad
        self._launch("query_backward", variant, out, blocks, _given(out), incoming, *gradients, stats, dots)

        parts, summed = wanted, repeats
        if repeats > 1 and not self._any_size and batch * heads // repeats * _tiles(columns, BLOCK) < ENOUGH_PROGRAMS:
            parts, summed = [t.new_empty((batch, heads, *t.shape[2:]), dtype=torch.float32) for t in wanted], 1
        of_keys = None if blocks is None else blocks[:, _tiles(rows, BLOCK) :]
        self._launch(
            "key_backward", (variant, summed), parts[0], of_keys, incoming, *map(_given, parts), stats, dots, summed
        )
        if parts is not wanted:
            for gradient, part in zip(wanted, parts):
                gradient.copy_(part.unflatten(1, (-1, repeats)).sum(2))
        return [*results, None if mask is None or of_mask is None else of_mask[..., :columns].sum_to_size(mask.shape)]

    def _launch(self, name: str, variant: object, owned: Tensor, blocks: Tensor | None, *more: Any) -> None:
        """Launch a program for each tile of `owned`. With the inputs, `variant` decides the layouts of `more`."""
        listed = None if blocks is None else (blocks, _strides(blocks)[0])
        args, device = (*self._inputs, listed, *more, *self._numbers), owned.get_device()
        key = name, device, self._layouts, variant, listed and (listed[0].data_ptr() % 16, listed[1])
        with _torch.device_guard(device):
            launch, programs = _launchers.get(key) or remember(
                _launchers, key, self._launcher(name, owned, args), _LAUNCHERS
            )
            launch(programs, *args)

    def _launcher(self, name: str, owned: Tensor, args: Sequence[Any]) -> tuple[Callable[..., None], int]:
        (batch, heads, rows, _), (width, value_width), mask = owned.shape, self._widths, self._inputs[3]
        tiling = TILINGS[name][max(width, value_width) > 64]
        if self._blocks is None and rows == 1 and name == "forward":
            tiling = FOR_ONE_QUERY
        elif self._blocks is None and mask is not None:
            tiling = tiling._replace(OWN=BLOCK)  # A tile of the mask takes registers too.
        is_roomy = self._any_size and mask is not None and _is_roomy(mask, self._operands[1].shape[2])
        constants = {"WIDTH": width, "VALUE_WIDTH": value_width, "CAUSAL": bool(self._is_causal)}
        options = {**constants, "UNIT": _VECTOR if is_roomy else 1, **tiling._asdict()}
        shown = args if self._any_size else list(map(_with_any_strides, args))
        launch = _triton.compiled_for(getattr(block_kernels, name), shown, options, self._any_size)
        return launch, batch * heads * _tiles(rows, tiling.OWN)


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def _with_any_strides(arg: Any) -> Any:
    """Return an operand with odd strides. Triton would compile for each set of those that 16 divides, to no gain."""
    is_operand = isinstance(arg, tuple) and len(arg) == 4 and isinstance(arg[0], Tensor)
    return (arg[0], *(stride | 3 for stride in arg[1:])) if is_operand else arg


def _is_roomy(mask: tuple[Any, ...], columns: int) -> bool:
    """Return whether a bias has aligned rows with room after each. Dense rows are aligned at some lengths only."""
    tensor, *outer, last = mask
    is_aligned = last == 1 and not tensor.data_ptr() % 16 and not any(stride % _VECTOR for stride in outer)
    return tensor.is_floating_point() and is_aligned and outer[2] > columns


def _strides(tensor: Tensor) -> list[int]:
    """Return the strides by which `tensor` broadcasts."""
    return [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride())]


def _allocate(like: Tensor, shape: Shape, order: Order | None) -> Tensor:
    return like.new_empty_strided(shape, result_strides(shape, like.stride(), order))


def _views(packed: Tensor, windows: Sequence[Any]) -> list[Tensor]:
    return [packed.as_strided(shape, strides, packed.storage_offset() + offset) for shape, strides, offset in windows]


def _given(tensor: Tensor) -> tuple[Any, ...]:
    first, second, third, _ = tensor.stride()
    return tensor, first // _VECTOR, second // _VECTOR, third // _VECTOR
