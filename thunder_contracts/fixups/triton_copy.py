"""Copies that run at memory speed. The strided one takes sizes and strides at run time, so new shapes reuse it."""

# Triton reads the annotations of a kernel's parameters, and takes none but its own.
# mypy: disable-error-code="no-untyped-def"

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from thunder_contracts._compat import torch as _torch
from thunder_contracts._compat import triton as _triton
from thunder_contracts.fixups.tiling import Tiling

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_RUN = 2048
_NUMBERS = "columns rows size1 size2 from_column from_row from0 from1 from2 to_row to0 to1 to2"


@triton.jit(do_not_specialize=_NUMBERS.split())
def _copy_kernel(
    source,
    target,
    columns: tl.int64,
    rows: tl.int64,
    size1: tl.int32,
    size2: tl.int32,
    from_column: tl.int64,
    from_row: tl.int64,
    from0: tl.int64,
    from1: tl.int64,
    from2: tl.int64,
    to_row: tl.int64,
    to0: tl.int64,
    to1: tl.int64,
    to2: tl.int64,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    FROM_VECTOR: tl.constexpr,
    TO_VECTOR: tl.constexpr,
):
    program = tl.program_id(0)
    column_tiles = tl.cdiv(columns, COLUMNS).to(tl.int32)
    row_tiles = tl.cdiv(rows, ROWS).to(tl.int32)
    column = (program % column_tiles).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    program //= column_tiles
    row = (program % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    program //= row_tiles
    index0, index1, index2 = program // size2 // size1, program // size2 % size1, program % size2

    # Each `// n * n` changes nothing, but shows the compiler that wide loads and stores are aligned.
    source += (index0 * from0 + index1 * from1 + index2 * from2) // FROM_VECTOR * FROM_VECTOR
    if RUN == "columns":
        source += row * (from_row // FROM_VECTOR * FROM_VECTOR) + column
        readable = (row < rows) & (column < columns // FROM_VECTOR * FROM_VECTOR)
    elif RUN == "rows":
        source += row + column * (from_column // FROM_VECTOR * FROM_VECTOR)
        readable = (row < rows // FROM_VECTOR * FROM_VECTOR) & (column < columns)
    else:
        source += row * from_row + column * from_column
        readable = (row < rows) & (column < columns)
    target += (index0 * to0 + index1 * to1 + index2 * to2) // TO_VECTOR * TO_VECTOR
    target += row * (to_row // TO_VECTOR * TO_VECTOR) + column
    tl.store(target, tl.load(source, readable), (row < rows) & (column < columns // TO_VECTOR * TO_VECTOR))


@triton.jit(do_not_specialize=["vectors"])
def _resize_kernel(
    source, target, vectors: tl.int64, FROM: tl.constexpr, TO: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr
):
    """It goes through the target as one run, so its stores are whole vectors wherever the rows start."""
    start, places = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    inside = start + places < vectors * VECTOR
    offsets = (start % TO).to(tl.int32) + places
    row, column = offsets // TO, offsets % TO
    values = tl.load(source + start // TO * FROM + (row.to(tl.int64) * FROM + column), inside & (column < FROM), 0)
    tl.store(target + start + places, values, inside)


def copy(source: torch.Tensor, target: torch.Tensor, tiling: Tiling) -> None:
    _launch(_copy_kernel, tiling.programs, _numbers_of(tiling), source, target)


def resize_rows(source: torch.Tensor, target: torch.Tensor, before: int, after: int) -> None:
    """Copy dense rows of `before` elements to dense rows of `after`. Zeros fill what is new."""
    size = target.numel()
    vector = math.gcd(size, 16 // target.itemsize)
    _launch(_resize_kernel, -(-size // _RUN), (size // vector, before, after, vector, _RUN), source, target)


@lru_cache(maxsize=1024)
def _numbers_of(tiling: Tiling) -> tuple[Any, ...]:
    columns, rows, outer = tiling.columns, tiling.rows, tiling.outer
    return (
        *(columns.size, rows.size, outer[1].size, outer[2].size),
        *(axis.source for axis in (columns, rows, *outer)),
        *(axis.target for axis in (rows, *outer)),
        *(tiling.tile_columns, tiling.tile_rows),
        "columns" if columns.source == 1 else "rows" if rows.source == 1 else "neither",
        *(tiling.source_vector, tiling.target_vector),
    )


def _launch(kernel: Any, programs: int, numbers: tuple[Any, ...], source: torch.Tensor, target: torch.Tensor) -> None:
    device, addresses = source.get_device(), (source.data_ptr(), target.data_ptr())
    with _torch.device_guard(device):
        launch = _launcher(kernel, programs, numbers, source.itemsize, device, addresses[0] % 16, addresses[1] % 16)
        launch(_torch.current_stream(device), *addresses)


@lru_cache(maxsize=1024)
def _launcher(
    kernel: Any, programs: int, numbers: tuple[Any, ...], itemsize: int, device: int, *offsets: int
) -> Callable[..., None]:
    # Triton specialises a kernel on each pointer's type and alignment.
    memory = torch.empty(32, dtype=torch.uint8, device=device)
    pointers = (memory[offset : offset + 16].view(_INTEGERS[itemsize]) for offset in offsets)
    compiled = kernel.run(*pointers, *numbers, grid=(programs,), warmup=True, num_warps=4)
    return _triton.launcher(compiled, programs, numbers)
