"""Launch this package's own attention kernels. Their results lie as cuDNN's would."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from thunder_contracts._compat import torch as _torch
from thunder_contracts._compat import triton as _triton
from thunder_contracts.fixups.guard import remember
from thunder_contracts.kernels.attention import block_kernels
from thunder_contracts.kernels.attention.problem import BLOCK, Buffer, Problem, Window, roomy_pitch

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
_VECTOR = block_kernels.VECTOR.value
FOR_ONE_QUERY = Tiling(16, 64, 4, 2)

_launchers: dict[object, Any] = {}
"""Finding the compiled kernel for some arguments takes longer than the launch."""


class _Geometry(NamedTuple):
    """What follows from a problem alone. Working it out on each call would take longer than the launches."""

    operands: tuple[Window, ...]
    results: tuple[Buffer | None, ...]
    gradients: tuple[Window, ...]


@lru_cache(maxsize=256)
def _geometry(problem: Problem, is_backward: bool) -> _Geometry:
    operands = tuple(map(problem.operand, range(3)))
    if is_backward:
        return _Geometry(operands, problem.backward_results()[:3], tuple(map(problem.gradient, range(3))))
    return _Geometry(operands, problem.forward_results(), ())


def forward(problem: Problem, blocks: Tensor | None, *operands: Any) -> list[Tensor | None]:
    """Return the output and the statistics. The operands are query, key, value, mask and dropout's seed."""
    geometry = _geometry(problem, False)
    out, stats = results = _allocate(geometry.results, operands[0])
    _launch(
        block_kernels.forward, problem, out, *_inputs(problem, geometry, operands), _blocks(blocks), _given(out), stats
    )
    return results


def backward(
    problem: Problem, blocks: Tensor | None, out: Tensor, stats: Tensor, grad_out: Tensor, *operands: Any
) -> list[Tensor | None]:
    """Return the gradients of query, key, value and mask."""
    geometry, mask = _geometry(problem, True), operands[3]
    batch, groups, columns, _ = geometry.operands[1].shape
    results, dots = _allocate(geometry.results, out), torch.empty_like(stats)
    of_query, *wanted = (_view(results[0], window) for window in geometry.gradients) if problem.packed else results
    of_mask = None
    if problem.extra:
        allocate = mask.new_zeros if problem.is_causal else mask.new_empty
        of_mask = allocate((*out.shape[:3], roomy_pitch(columns)))
    inputs = _inputs(problem, geometry, operands)
    outputs = _given(out), _given(grad_out), _given(of_query), None if of_mask is None else _given(of_mask)
    _launch(block_kernels.query_backward, problem, out, *inputs, _blocks(blocks), *outputs, stats, dots)

    heads, parts = out.shape[1], wanted
    if heads > groups and batch * groups * cdiv(columns, BLOCK) < ENOUGH_PROGRAMS and not problem.any_size:
        parts = [t.new_empty((batch, heads, *t.shape[2:]), dtype=torch.float32) for t in wanted]
    of_keys = None if blocks is None else _blocks(blocks[:, cdiv(out.shape[2], BLOCK) :])
    args = *inputs, of_keys, _given(grad_out), *map(_given, parts), stats, dots, heads // parts[0].shape[1]
    _launch(block_kernels.key_backward, problem, parts[0], *args)
    if parts is not wanted:
        for gradient, part in zip(wanted, parts):
            gradient.copy_(part.unflatten(1, (groups, -1)).sum(2))
    return [*results, None if of_mask is None else of_mask[..., :columns].sum_to_size(mask.shape)]


def _launch(kernel: Any, problem: Problem, owned: Tensor, *args: Any) -> None:
    """Launch a program for each tile of `owned`. `problem` has the layouts of all tensors."""
    mask, blocks = args[3], args[5]
    key = kernel, problem, owned.shape, mask and mask[0].data_ptr() % 16, blocks and blocks[0].data_ptr() % 16
    with _torch.device_guard(problem.device):
        launch, programs, numbers = _launchers.get(key) or remember(
            _launchers, key, _plan(kernel, problem, owned, args)
        )
        launch(programs, *args, *numbers)


def _plan(kernel: Any, problem: Problem, owned: Tensor, args: tuple[Any, ...]) -> tuple[Any, ...]:
    (_, heads, rows, width), (_, groups, columns, value_width) = problem.operands[0][0], problem.operands[2][0]
    mask, blocks, numbers = args[3], args[5], ((rows, columns, heads, heads // groups), problem.softmax_scale())
    tiling = TILINGS[kernel][max(width, value_width) > 64]
    if rows == 1 and blocks is None and kernel is block_kernels.forward:
        tiling = FOR_ONE_QUERY
    elif blocks is None and mask is not None:
        tiling = tiling._replace(OWN=BLOCK)  # A tile of the mask takes registers too.
    is_roomy = problem.any_size and mask is not None and _is_roomy(mask, columns)
    constants = {"WIDTH": width, "VALUE_WIDTH": value_width, "CAUSAL": bool(problem.is_causal)}
    options = {**constants, "UNIT": _VECTOR if is_roomy else 1, **tiling._asdict()}
    launch = _triton.compiled_for(kernel, (*args, *numbers), options, problem.any_size)
    return launch, owned.shape[0] * owned.shape[1] * cdiv(owned.shape[2], tiling.OWN), numbers


def _is_roomy(mask: tuple[Any, ...], columns: int) -> bool:
    """Return whether a bias has aligned rows with room after each. Dense rows are aligned at some lengths only."""
    tensor, *outer, last = mask
    is_aligned = last == 1 and not tensor.data_ptr() % 16 and not any(stride % _VECTOR for stride in outer)
    return tensor.is_floating_point() and is_aligned and outer[2] > columns


def _inputs(problem: Problem, geometry: _Geometry, operands: tuple[Any, ...]) -> list[tuple[Any, ...] | None]:
    *tensors, mask, seed = operands
    tensors = list(map(_view, tensors, geometry.operands)) if problem.packed else tensors
    given = None if mask is None else (mask, *(0, 0, 0, *_strides(mask))[-4:])
    return [*map(_given, tensors), given, (seed, float(problem.dropout_p)) if problem.dropout_p else None]


def _blocks(blocks: Tensor | None) -> tuple[Any, ...] | None:
    return None if blocks is None else (blocks, _strides(blocks)[0])


def _strides(tensor: Tensor) -> list[int]:
    """Return the strides by which `tensor` broadcasts."""
    return [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride())]


def _allocate(buffers: tuple[Buffer | None, ...], like: Tensor) -> list[Any]:
    return [buffer and like.new_empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype) for buffer in buffers]


def _view(tensor: Tensor, window: Window) -> Tensor:
    return tensor.as_strided(window.shape, window.strides, tensor.storage_offset() + window.offset)


def _given(tensor: Tensor) -> tuple[Any, ...]:
    first, second, third, _ = tensor.stride()
    return tensor, first // _VECTOR, second // _VECTOR, third // _VECTOR
