"""Find on the device, from every element of a mask, which blocks of scores an attention must compute.

The block mask has an entry for each 64 queries, and then one for each 64 keys. An entry is two ranges of the other
side: outside the first, all is hidden; inside the second, all is shown with no bias. In between, the kernels read the
mask itself. So no mask can be mistaken for another, and causal, padded, windowed and packed ones leave only their
borders to read. Of a bool mask they read one bit an element: a 64-bit word for each query in each block of keys.
"""

# Triton reads the annotations of a kernel's parameters, and takes none but its own.
# mypy: disable-error-code="no-untyped-def"

from functools import partial

import torch
import triton
import triton.language as tl

from thunder_contracts._compat import triton as _triton
from thunder_contracts.kernels.attention import problem

BLOCK = tl.constexpr(problem.BLOCK)
HIDDEN = tl.constexpr(-3e38)
"""Below this lie minus infinity and the lowest bfloat16, which models use for it. Softmax gives both exactly 0."""
_CHUNK = tl.constexpr(1024)


@triton.jit
def load_entry(entry, where=None):
    return tl.load(entry, where), tl.load(entry + 1, where), tl.load(entry + 2, where), tl.load(entry + 3, where)


@triton.jit
def _store_entry(entry, first, end, full_first, full_end):
    tl.store(entry, first)
    tl.store(entry + 1, end)
    tl.store(entry + 2, full_first)
    tl.store(entry + 3, full_end)


@triton.jit
def _no_range(size):
    """Return, for each lane, the first and the end of the indices that were chosen, and their count."""
    zeros = tl.zeros((_CHUNK,), tl.int32)
    return zeros + size, zeros, zeros


@triton.jit
def _extend(found, index, chosen):
    first, end, count = found
    return tl.where(chosen, tl.minimum(first, index), first), tl.where(chosen, index + 1, end), count + chosen


@triton.jit
def _hull(found):
    return tl.min(found[0]), tl.max(found[1])


@triton.jit
def _range_without_gaps(found):
    first, end = _hull(found)
    return first, tl.where(tl.sum(found[2]) == end - first, end, 0)


@triton.jit
def _rows_kernel(mask, strides, by_row, bits, rows, columns):
    program = tl.program_id(0).to(tl.int64)
    row = mask + program // rows * strides[0] + program % rows * strides[1]
    shown, full, finite = _no_range(columns), _no_range(columns), _no_range(columns)
    for start in range(0, columns, _CHUNK):
        column = start + tl.arange(0, _CHUNK)
        inside = column < columns
        values = tl.load(row + column.to(tl.int64) * strides[2], inside)
        if values.dtype.is_floating():
            values = values.to(tl.float32)
            shown = _extend(shown, column, inside & ~(values < HIDDEN))
            full = _extend(full, column, inside & (values == 0))
            finite = _extend(finite, column, inside & (values != -float("inf")))
        else:
            full = _extend(full, column, inside & (values != 0))
            shown, finite = full, full
            words = (inside & (values != 0)).to(tl.int64) << (column % BLOCK)
            block = start // BLOCK + tl.arange(0, _CHUNK // BLOCK)
            place = (program // rows * tl.cdiv(columns, BLOCK) + block) * rows + program % rows
            tl.store(bits + place, tl.sum(words.reshape(_CHUNK // BLOCK, BLOCK), 1), block * BLOCK < columns)
    first, end = _hull(shown)
    if end == 0:  # With no key shown, softmax spreads over those whose bias is finite.
        first, end = _hull(finite)
    full_first, full_end = _range_without_gaps(full)
    _store_entry(by_row + 4 * program, first, end, full_first, full_end)


@triton.jit
def _blocks_kernel(by_row, blocks, rows, columns):
    program = tl.program_id(0).to(tl.int64)
    entries = tl.cdiv(rows, BLOCK) + tl.cdiv(columns, BLOCK)
    by_row += 4 * (program // entries) * rows
    start = (program % entries - tl.cdiv(rows, BLOCK)) * BLOCK
    if start < 0:
        own = tl.minimum(program % entries * BLOCK + tl.arange(0, BLOCK), rows - 1)
        of = load_entry(by_row + 4 * own)
        _store_entry(blocks + 4 * program, tl.min(of[0]), tl.max(of[1]), tl.max(of[2]), tl.min(of[3]))
    else:
        stop, shown, full = tl.minimum(start + BLOCK, columns), _no_range(rows), _no_range(rows)
        for chunk in range(0, rows, _CHUNK):
            row = chunk + tl.arange(0, _CHUNK)
            keys = load_entry(by_row + 4 * row, row < rows)
            shown = _extend(shown, row, (row < rows) & (keys[0] < stop) & (keys[1] > start))
            full = _extend(full, row, (row < rows) & (keys[2] <= start) & (keys[3] >= stop))
        first, end = _hull(shown)
        full_first, full_end = _range_without_gaps(full)
        _store_entry(blocks + 4 * program, first, end, full_first, full_end)


def find_blocks(mask: torch.Tensor, any_size: bool = False) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the block mask of a mask that all heads share, and the bits of a bool one. The host does not wait."""
    shapes = problem.block_mask_shapes(mask.shape)
    blocks = mask.new_empty(shapes[0], dtype=torch.int32)
    bits = mask.new_empty(shapes[1], dtype=torch.int64) if mask.dtype is torch.bool else None
    batch, rows, columns = len(blocks), *mask.shape[-2:]
    mask, by_row = mask.expand(batch, 1, rows, columns)[:, 0], blocks.new_empty((batch, rows, 4))
    launch = partial(_triton.launch, any_size=any_size)
    launch(_rows_kernel, batch * rows, mask, mask.stride(), by_row, bits, rows, columns, num_warps=2)
    launch(_blocks_kernel, batch * blocks.shape[1], by_row, blocks, rows, columns)
    return blocks, bits
