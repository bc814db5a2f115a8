"""A strided copy that runs at memory speed. Sizes and strides are run-time arguments, so new shapes reuse it."""

# Triton reads the annotations of a kernel's parameters, and takes none but its own.
# mypy: disable-error-code="no-untyped-def"

from collections.abc import Callable
from functools import lru_cache

import torch
import triton
import triton.language as tl

from thunder_contracts._compat import torch as _torch
from thunder_contracts._compat import triton as _triton
from thunder_contracts.runtime.tiling import Tiling

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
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


def copy(source: torch.Tensor, target: torch.Tensor, tiling: Tiling) -> None:
    device, addresses = source.get_device(), (source.data_ptr(), target.data_ptr())
    with _torch.device_guard(device):
        launch = _launcher(tiling, source.itemsize, device, addresses[0] % 16, addresses[1] % 16)
        launch(_torch.current_stream(device), *addresses)


@lru_cache(maxsize=1024)
def _launcher(tiling: Tiling, itemsize: int, device: int, *offsets: int) -> Callable[..., None]:
    columns, rows, outer = tiling.columns, tiling.rows, tiling.outer
    numbers = (
        *(columns.size, rows.size, outer[1].size, outer[2].size),
        *(axis.source for axis in (columns, rows, *outer)),
        *(axis.target for axis in (rows, *outer)),
        *(tiling.tile_columns, tiling.tile_rows),
        "columns" if columns.source == 1 else "rows" if rows.source == 1 else "neither",
        *(tiling.source_vector, tiling.target_vector),
    )
    # Triton specialises a kernel on each pointer's type and alignment.
    memory = torch.empty(32, dtype=torch.uint8, device=device)
    pointers = (memory[offset : offset + 16].view(_INTEGERS[itemsize]) for offset in offsets)
    compiled = _copy_kernel.run(*pointers, *numbers, grid=(tiling.programs,), warmup=True, num_warps=4)
    return _triton.launcher(compiled, tiling.programs, numbers)
