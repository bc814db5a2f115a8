"""Split a strided copy into tiles that read and write whole cache lines. This is pure, and needs no Triton."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from thunder_contracts.ir.strides import Layout, Shape, Strides

TILE = 4096
"""The elements that one program copies. Of long rows that are aligned on neither side, half as many go faster."""
OUTER_AXES = 3
LONGEST_ROW = 1 << 30
"""A row that is resized is indexed in 32 bits."""


class Axis(NamedTuple):
    size: int
    source: int
    target: int


class Tiling(NamedTuple):
    """Tiles span `columns`, the target's innermost axis, and `rows`. A `vector` divides a side's strides and run."""

    columns: Axis
    rows: Axis
    outer: tuple[Axis, ...]
    tile_columns: int
    tile_rows: int
    source_vector: int
    target_vector: int

    @property
    def programs(self) -> int:
        tiles = math.ceil(self.columns.size / self.tile_columns) * math.ceil(self.rows.size / self.tile_rows)
        return tiles * math.prod(axis.size for axis in self.outer)


@lru_cache(maxsize=1024)
def tile(shape: Shape, source: Strides, target: Strides, itemsize: int) -> Tiling | None:
    """Return how to copy from `source` to `target`, or None if that has too many axes, or none of stride 1."""
    axes: list[Axis] = []
    for index in (index for index in Layout(shape, target, itemsize).order if shape[index] > 1):
        axis = Axis(shape[index], source[index], target[index])
        if axes and axes[-1][1:] == (axis.source * axis.size, axis.target * axis.size):
            axis = axis._replace(size=axis.size * axes.pop().size)
        axes.append(axis)
    if not 0 < len(axes) <= OUTER_AXES + 2 or axes[-1].target != 1:
        return None
    columns = axes.pop()
    axes = [Axis(1, 0, 0)] * (OUTER_AXES + 1 - len(axes)) + axes
    # To transpose, a tile also spans the axis along which the source is contiguous.
    across = [i for i, axis in enumerate(axes) if axis.source == 1 and columns.source != 1]
    rows = axes.pop(across[0] if across else -1)
    run, step = (rows, columns) if across else (columns, rows)

    if columns.size <= 32:
        tile_columns = 16
    elif rows.size == 1 or (columns.size >= TILE and not across):
        tile_columns = TILE
    else:
        tile_columns = 256 if rows.size <= 16 else 128 if rows.size <= 32 else 64
    widest = 16 // itemsize
    source_vector = math.gcd(widest, run.size, step.source, *(axis.source for axis in axes))
    target_vector = math.gcd(widest, columns.size, rows.target, *(axis.target for axis in axes))
    vectors = source_vector if run.source == 1 else 1, target_vector
    sizes = (TILE // 2, 1) if tile_columns == TILE and vectors == (1, 1) else (tile_columns, TILE // tile_columns)
    return Tiling(columns, rows, tuple(axes), *sizes, *vectors)


@lru_cache(maxsize=1024)
def row_lengths(source: Layout, target: Layout) -> tuple[int, int] | None:
    """Return the lengths of their rows, if both are one row after another and differ in nothing else."""
    order = target.order
    differing = [place for place, axis in enumerate(order) if source.shape[axis] != target.shape[axis]]
    if len(differing) != 1 or not (source.is_dense_in(order) and target.is_dense_in(order)):
        return None
    before, after = (math.prod(side.shape[axis] for axis in order[differing[0] :]) for side in (source, target))
    return (before, after) if max(before, after) < LONGEST_ROW else None
