"""Launch the kernels that follow a block mask. Their results lie as cuDNN's would."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from thunder_contracts.attention import block_kernels
from thunder_contracts.attention.problem import BLOCK, Buffer, Problem, Window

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


def forward(problem: Problem, blocks: Tensor, *operands: Any) -> list[Tensor | None]:
    """The operands are query, key, value and mask."""
    out, stats = results = _allocate(problem.forward_results(), blocks)
    _launch(block_kernels.forward, problem, problem.operand(0), *_inputs(problem, operands, blocks), _given(out), stats)
    return results


def backward(
    problem: Problem, blocks: Tensor, out: Tensor, stats: Tensor, grad_out: Tensor, *operands: Any
) -> list[Tensor | None]:
    results, dots = _allocate(problem.backward_results(), blocks), torch.empty_like(stats)
    of_query, *wanted = (_view(results[0 if problem.packed else i], problem.gradient(i)) for i in range(3))
    outputs = _given(out), _given(grad_out), _given(of_query)
    inputs = _inputs(problem, operands, blocks)
    _launch(block_kernels.query_backward, problem, problem.operand(0), *inputs, *outputs, stats, dots)

    batch, groups, columns, _ = problem.operand(1).shape
    heads, parts = out.shape[1], wanted
    if heads > groups and batch * groups * cdiv(columns, BLOCK) < ENOUGH_PROGRAMS:
        parts = [t.new_empty((batch, heads, *t.shape[2:]), dtype=torch.float32) for t in wanted]
    inputs = _inputs(problem, operands, blocks[:, cdiv(out.shape[2], BLOCK) :])
    tensors = *inputs, _given(grad_out), *map(_given, parts), stats, dots
    _launch(block_kernels.key_backward, problem, parts[0], *tensors, summed=heads // parts[0].shape[1])
    if parts is not wanted:
        for gradient, part in zip(wanted, parts):
            gradient.copy_(part.unflatten(1, (groups, -1)).sum(2))
    return results


def _launch(kernel: Any, problem: Problem, owned: Window | Tensor, *tensors: Any, **more: int) -> None:
    (_, heads, rows, width), (_, groups, columns, value_width) = problem.operands[0][0], problem.operands[2][0]
    tiling = TILINGS[kernel][max(width, value_width) > 64]
    programs = owned.shape[0] * owned.shape[1] * cdiv(owned.shape[2], tiling.OWN)
    sizes = {"sizes": (rows, columns, heads, heads // groups), "WIDTH": width, "VALUE_WIDTH": value_width}
    with torch.cuda.device(problem.device):
        kernel[programs,](*tensors, scale=problem.softmax_scale(), **sizes, **more, **tiling._asdict())


def _inputs(problem: Problem, operands: tuple[Tensor, ...], blocks: Tensor) -> list[tuple[Any, ...]]:
    *tensors, mask = operands
    batch = problem.operand(0).shape[0]
    views = [_view(tensor, problem.operand(index)) for index, tensor in enumerate(tensors)]
    others = mask.expand(batch, 1, -1, -1)[:, 0], blocks.expand(batch, -1, -1)
    return [*map(_given, views), *((tensor, *tensor.stride()) for tensor in others)]


def _allocate(buffers: tuple[Buffer | None, ...], like: Tensor) -> list[Any]:
    return [buffer and like.new_empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype) for buffer in buffers]


def _view(tensor: Tensor, window: Window) -> Tensor:
    return tensor.as_strided(window.shape, window.strides, tensor.storage_offset() + window.offset)


def _given(tensor: Tensor) -> tuple[Any, ...]:
    return tensor, *(stride // block_kernels.VECTOR.value for stride in tensor.stride()[:3])
