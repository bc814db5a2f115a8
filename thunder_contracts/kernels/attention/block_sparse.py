"""Launch the kernels that follow a block mask. Their results lie as cuDNN's would."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from thunder_contracts._compat import torch as _torch
from thunder_contracts.fixups.guard import remember
from thunder_contracts.kernels.attention import block_kernels
from thunder_contracts.kernels.attention.problem import BLOCK, Buffer, Problem, Window

ENOUGH_PROGRAMS = 512
"""With fewer for the keys, each head of the query gets its own, and a sum follows."""


class Tiling(NamedTuple):
    OWN: int
    STEP: int
    num_warps: int
    num_stages: int


TILINGS = {
    block_kernels.forward: (Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3)),
    block_kernels.query_backward: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2)),
    block_kernels.key_backward: (Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2)),
}
"""For heads of up to 64 features, and of up to 128."""


_launchers: dict[object, Any] = {}
"""Triton's own lookup of a compiled kernel takes longer than the launch."""


class _Geometry(NamedTuple):
    """What follows from a problem alone. Working it out on each call would take longer than the launches."""

    operands: tuple[Window, ...]
    results: tuple[Buffer | None, ...]
    gradients: tuple[Window, ...]


@lru_cache(maxsize=256)
def _geometry(problem: Problem, is_backward: bool) -> _Geometry:
    operands = tuple(map(problem.operand, range(3)))
    if is_backward:
        return _Geometry(operands, problem.backward_results(), tuple(map(problem.gradient, range(3))))
    return _Geometry(operands, problem.forward_results(), ())


def forward(problem: Problem, blocks: Tensor, *operands: Any) -> list[Tensor | None]:
    """Return the output and the statistics. The operands are query, key, value and mask."""
    geometry = _geometry(problem, False)
    out, stats = results = _allocate(geometry.results, blocks)
    inputs = _inputs(geometry, operands)
    _launch(block_kernels.forward, problem, out, *inputs, _with_strides(blocks, len(out)), _given(out), stats)
    return results


def backward(
    problem: Problem, blocks: Tensor, out: Tensor, stats: Tensor, grad_out: Tensor, *operands: Any
) -> list[Tensor | None]:
    geometry = _geometry(problem, True)
    batch, groups, columns, _ = geometry.operands[1].shape
    results, dots = _allocate(geometry.results, blocks), torch.empty_like(stats)
    of_query, *wanted = (_view(results[0 if problem.packed else i], geometry.gradients[i]) for i in range(3))
    inputs, outputs = _inputs(geometry, operands), (_given(out), _given(grad_out), _given(of_query))
    _launch(block_kernels.query_backward, problem, out, *inputs, _with_strides(blocks, batch), *outputs, stats, dots)

    heads, parts = out.shape[1], wanted
    if heads > groups and batch * groups * cdiv(columns, BLOCK) < ENOUGH_PROGRAMS:
        parts = [t.new_empty((batch, heads, *t.shape[2:]), dtype=torch.float32) for t in wanted]
    of_keys = _with_strides(blocks[:, cdiv(out.shape[2], BLOCK) :], batch)
    tensors = *inputs, of_keys, _given(grad_out), *map(_given, parts), stats, dots
    _launch(block_kernels.key_backward, problem, parts[0], *tensors, summed=heads // parts[0].shape[1])
    if parts is not wanted:
        for gradient, part in zip(wanted, parts):
            gradient.copy_(part.unflatten(1, (groups, -1)).sum(2))
    return results


def _launch(kernel: Any, problem: Problem, owned: Tensor, *tensors: Any, **more: int) -> None:
    (_, heads, rows, width), (_, groups, columns, value_width) = problem.operands[0][0], problem.operands[2][0]
    tiling = TILINGS[kernel][max(width, value_width) > 64]
    programs = owned.shape[0] * owned.shape[1] * cdiv(owned.shape[2], tiling.OWN)
    sizes = {"sizes": (rows, columns, heads, heads // groups), "WIDTH": width, "VALUE_WIDTH": value_width}
    named = {"scale": problem.softmax_scale(), **sizes, **more, **tiling._asdict()}
    pointers = [each if isinstance(each, tuple) else (each,) for each in tensors if each is not None]
    key = kernel, problem, programs, *[(tensor.data_ptr() % 16, *strides) for tensor, *strides in pointers]
    with _torch.device_guard(problem.device):
        if launch := _launchers.get(key):
            launch(*tensors, *map(named.get, kernel.arg_names[len(tensors) :]))
        elif compiled := kernel[programs,](*tensors, **named):  # Triton's interpreter compiles nothing.
            remember(_launchers, key, compiled[programs, 1, 1])


def _inputs(geometry: _Geometry, operands: tuple[Tensor, ...]) -> list[tuple[Any, ...]]:
    *tensors, mask = operands
    rows = mask.expand(geometry.operands[0].shape[0], 1, -1, -1)[:, 0]
    return [*map(_given, map(_view, tensors, geometry.operands)), (rows, *rows.stride())]


def _with_strides(blocks: Tensor, batch: int) -> tuple[Any, ...]:
    return blocks, *blocks.expand(batch, -1, -1).stride()


def _allocate(buffers: tuple[Buffer | None, ...], like: Tensor) -> list[Any]:
    return [buffer and like.new_empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype) for buffer in buffers]


def _view(tensor: Tensor, window: Window) -> Tensor:
    return tensor.as_strided(window.shape, window.strides, tensor.storage_offset() + window.offset)


def _given(tensor: Tensor) -> tuple[Any, ...]:
    return tensor, *(stride // block_kernels.VECTOR.value for stride in tensor.stride()[:3])
