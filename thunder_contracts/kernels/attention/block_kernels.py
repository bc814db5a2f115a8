"""Attention for any length, which computes only the blocks that a block mask or causality leaves.

A program owns `OWN` queries, or keys, and walks over the other side in tiles of `STEP`: first the full ones, then
those at the borders, for which it reads the mask. With a mask and no block mask, every tile is such. A tensor is given
as its pointer and its first three strides, and the mask with all four. UNIT divides those of the mask, but its last.
The statistics are cuDNN's, the logarithm of each row's sum.
"""

# Triton reads the annotations of a kernel's parameters, and takes none but its own.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from thunder_contracts.kernels.attention.block_mask import BLOCK, load_entry

VECTOR = tl.constexpr(8)
"""Divides the strides of operands and results. Passing them in this unit shows the compiler that rows are aligned."""
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-3.4028234663852886e38)
"""The lowest float32. As a row's first maximum, it spares a case for rows with no key."""
_GOLDEN, _FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, (0x9E3779B9, 0x7FEB352D, 0x846CA68B))
"""Odd multipliers: the golden ratio's, which spreads a counter, and those of the hash `lowbias32`."""


@triton.jit
def _place(size, heads, OWN: tl.constexpr, REVERSED: tl.constexpr):
    """Return the program's sequence, head and first row. Under a causal mask, the longest should start first."""
    program, tiles = tl.program_id(0), tl.cdiv(size, OWN)
    tile = tiles - 1 - program % tiles if REVERSED else program % tiles
    return (program // tiles // heads).to(tl.int64), (program // tiles % heads).to(tl.int64), tile * OWN


@triton.jit
def _listed(blocks, sequence, start, size, OWN: tl.constexpr, STEP: tl.constexpr):
    """Return the range of tiles that the block mask shows, and that of the full ones."""
    entries = blocks[0] + sequence * blocks[1]
    one = load_entry(entries + 4 * (start // BLOCK))
    other = load_entry(entries + 4 * ((tl.minimum(start + OWN, size) - 1) // BLOCK))
    first, end = tl.minimum(one[0], other[0]) // STEP, tl.cdiv(tl.maximum(one[1], other[1]), STEP)
    return first, end, tl.cdiv(tl.maximum(one[2], other[2]), STEP), tl.minimum(one[3], other[3]) // STEP


@triton.jit
def _walk(
    mask, blocks, sequence, start, sizes,
    SIDE: tl.constexpr, CAUSAL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Return the first full tile and their number, and the same for those at the borders. SIDE 1 owns keys."""
    if blocks is not None:
        first, end, full_first, full_end = _listed(blocks, sequence, start, sizes[SIDE], OWN, STEP)
    else:
        first, full_first, others = start * 0, start * 0, start * 0 + sizes[1 - SIDE]
        end, full_end = tl.cdiv(others, STEP), others // STEP if mask is None else start * 0
        if CAUSAL and SIDE == 1:
            first, full_first = start // STEP, tl.cdiv(start + OWN - 1, STEP)
        elif CAUSAL:
            end, full_end = tl.minimum(end, tl.cdiv(start + OWN, STEP)), tl.minimum(full_end, (start + 1) // STEP)
    full = tl.maximum(full_end - full_first, 0)
    return full_first, full, first, end - first - full


@triton.jit
def _start_of(walk, index, BORDER: tl.constexpr, STEP: tl.constexpr):
    tile = walk[2 * BORDER] + index
    return (tile + tl.where(tile >= walk[0], walk[1], 0) if BORDER else tile) * STEP


@triton.jit
def _tile(tensor, sequence, head, start, size, ROWS: tl.constexpr, WIDTH: tl.constexpr, MAY_END: tl.constexpr):
    """Return the addresses of some rows, padded to a width that Triton takes, and which of them exist."""
    row, feature = tl.arange(0, ROWS)[:, None], tl.arange(0, 32 if WIDTH <= 32 else 64 if WIDTH <= 64 else 128)[None, :]
    origin = tensor[0] + (sequence * tensor[1] + head * tensor[2] + start.to(tl.int64) * tensor[3]) * VECTOR
    exist = (feature < WIDTH) & (start + row < size) if MAY_END else feature < WIDTH
    return origin + (row.to(tl.int64) * tensor[3] * VECTOR + feature), exist


@triton.jit
def _load(tensor, sequence, head, start, size, ROWS: tl.constexpr, WIDTH: tl.constexpr, MAY_END: tl.constexpr):
    addresses, exist = _tile(tensor, sequence, head, start, size, ROWS, WIDTH, MAY_END)
    return tl.load(addresses, exist, 0.0)


@triton.jit
def _store(tensor, sequence, head, start, size, values, WIDTH: tl.constexpr):
    addresses, exist = _tile(tensor, sequence, head, start, size, values.shape[0], WIDTH, True)
    tl.store(addresses, values, exist)


@triton.jit
def _masked(scores, mask, at, sizes, CAUSAL: tl.constexpr, UNIT: tl.constexpr):
    """The keys are `first + lane`. Those past the end are hidden, and so are the rows."""
    sequence, head, row, first, lane = at
    exists = row < sizes[0]
    shown = exists & (first + lane < sizes[1])
    if mask is not None:
        origin = mask[0] + (sequence * mask[1] + head * mask[2]) // UNIT * UNIT
        if origin.dtype.element_ty == tl.int64:
            place = origin + (first // BLOCK).to(tl.int64) * mask[3] + row
            words = tl.load(place, exists, 0)
            if lane.numel > BLOCK:
                words = tl.where(lane < BLOCK, words, tl.load(place + mask[3], exists & (first + BLOCK < sizes[1]), 0))
            shown = (words >> (lane % BLOCK)) & 1 != 0
        else:
            places = origin + (row.to(tl.int64) * (mask[3] // UNIT * UNIT) + (first + lane).to(tl.int64) * mask[4])
            values = tl.load(places, exists & (first + lane < tl.cdiv(sizes[1], UNIT) * UNIT), 0)
            if values.dtype.is_floating():
                scores += values.to(tl.float32)
            else:
                shown &= values != 0
    if CAUSAL:
        shown &= first + lane <= row
    return tl.where(shown, scores, -float("inf"))


@triton.jit
def _weights(products, scale, shift, mask, at, sizes, CAUSAL: tl.constexpr, UNIT: tl.constexpr, BORDER: tl.constexpr):
    """At a border the shift may be huge, so it is subtracted before anything multiplies it."""
    if BORDER:
        exponents = (_masked(products * scale, mask, at, sizes, CAUSAL, UNIT) - shift) * _LOG2_E
    else:
        exponents = products * (scale * _LOG2_E) - shift * _LOG2_E
    return tl.exp2(tl.minimum(exponents, 0.0))  # With huge scores, rounding alone could overflow.


@triton.jit
def _dropped(values, dropout, at, sizes):
    """Return `values` after dropout, which is None or the address of a seed and the rate.

    Philox gives each head a key, under which a score's index is hashed. So each kernel draws alike, in any order.
    """
    if dropout is not None:
        sequence, head, row, first, lane = at
        one, other, _, _ = tl.randint4x(tl.load(dropout[0]), (sequence * sizes[2] + head).to(tl.uint32))
        bits = ((row * sizes[1]).to(tl.uint32) * _GOLDEN + one) + (first + lane).to(tl.uint32) * _GOLDEN
        bits = ((bits ^ (bits >> 16)) * _FIRST_MIXER) ^ other
        bits = (bits ^ (bits >> 15)) * _SECOND_MIXER
        values = tl.where(bits >= tl.cast(dropout[1] * 2.0**32, tl.uint32), values * (1 / (1 - dropout[1])), 0.0)
    return values


@triton.jit
def forward(
    query, key, value, mask, dropout, blocks, out, stats, sizes, scale,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, CAUSAL: tl.constexpr, UNIT: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    rows, columns, heads, repeats = sizes
    sequence, head, start = _place(rows, heads, OWN, True)
    row, walk = start + tl.arange(0, OWN), _walk(mask, blocks, sequence, start, sizes, 0, CAUSAL, OWN, STEP)
    queries = _load(query, sequence, head, start, rows, OWN, WIDTH, True)
    result = tl.zeros(_tile(out, sequence, head, start, rows, OWN, VALUE_WIDTH, True)[0].shape, tl.float32)
    peak, total = tl.full((OWN,), _LOWEST, tl.float32), tl.zeros((OWN,), tl.float32)
    for BORDER in tl.static_range(2):
        # In the full tiles, the peak is that of the products. Scaled ones would be rounded unlike their peak.
        unit = _LOG2_E if BORDER else scale * _LOG2_E
        if BORDER:
            peak = tl.where(total == 0, _LOWEST, peak * scale)
        for index in range(walk[2 * BORDER + 1]):
            first = _start_of(walk, index, BORDER, STEP)
            at = sequence, head, row[:, None], first, tl.arange(0, STEP)[None, :]
            keys = _load(key, sequence, head // repeats, first, columns, STEP, WIDTH, BORDER)
            values = _load(value, sequence, head // repeats, first, columns, STEP, VALUE_WIDTH, BORDER)
            scores = tl.dot(queries, keys.T)
            if BORDER:
                scores = _masked(scores * scale, mask, at, sizes, CAUSAL, UNIT)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2((scores - new_peak[:, None]) * unit), tl.exp2((peak - new_peak) * unit)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            result = tl.dot(_dropped(weights, dropout, at, sizes).to(values.dtype), values, result * decay[:, None])
    peak, total = tl.where(total == 0, 0.0, peak), tl.where(total == 0, 1.0, total)  # A row with no key gives zeros.
    _store(out, sequence, head, start, rows, result * (1 / total)[:, None], VALUE_WIDTH)
    if stats is not None:
        tl.store(stats + (sequence * heads + head) * rows + row, peak + tl.log(total), row < rows)


@triton.jit
def query_backward(
    query, key, value, mask, dropout, blocks, out, grad_out, grad_query, grad_mask, stats, dots, sizes, scale,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, CAUSAL: tl.constexpr, UNIT: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also fill `dots`, the product of each row of the output with its gradient, and any `grad_mask`, by vectors."""
    rows, columns, heads, repeats = sizes
    sequence, head, start = _place(rows, heads, OWN, True)
    row, walk = start + tl.arange(0, OWN), _walk(mask, blocks, sequence, start, sizes, 0, CAUSAL, OWN, STEP)
    queries = _load(query, sequence, head, start, rows, OWN, WIDTH, True)
    incoming = _load(grad_out, sequence, head, start, rows, OWN, VALUE_WIDTH, True)
    dot = tl.sum(_load(out, sequence, head, start, rows, OWN, VALUE_WIDTH, True).to(tl.float32) * incoming, 1)
    place = (sequence * heads + head) * rows + row
    tl.store(dots + place, dot, row < rows)
    shift, result = tl.load(stats + place, row < rows, 0.0)[:, None], tl.zeros(queries.shape, tl.float32)
    for BORDER in tl.static_range(2):
        for index in range(walk[2 * BORDER + 1]):
            first, lane = _start_of(walk, index, BORDER, STEP), tl.arange(0, STEP)[None, :]
            at = sequence, head, row[:, None], first, lane
            keys = _load(key, sequence, head // repeats, first, columns, STEP, WIDTH, BORDER)
            values = _load(value, sequence, head // repeats, first, columns, STEP, VALUE_WIDTH, BORDER)
            weights = _weights(tl.dot(queries, keys.T), scale, shift, mask, at, sizes, CAUSAL, UNIT, BORDER)
            grad_scores = weights * (_dropped(tl.dot(incoming, values.T), dropout, at, sizes) - dot[:, None])
            result = tl.dot(grad_scores.to(keys.dtype), keys, result)
            if BORDER and grad_mask is not None:
                places = grad_mask[0] + place[:, None] * grad_mask[3] * VECTOR + first + lane
                tl.store(places, grad_scores, (row[:, None] < rows) & (first + lane < grad_mask[3] * VECTOR))
    _store(grad_query, sequence, head, start, rows, result * scale, WIDTH)


@triton.jit
def key_backward(
    query, key, value, mask, dropout, blocks, grad_out, grad_key, grad_value, stats, dots, summed, sizes, scale,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, CAUSAL: tl.constexpr, UNIT: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Each head of the results is the sum over `summed` heads of the query."""
    rows, columns, heads, repeats = sizes
    sequence, part, start = _place(columns, heads // summed, OWN, False)
    lane, walk = tl.arange(0, OWN)[:, None], _walk(mask, blocks, sequence, start, sizes, 1, CAUSAL, OWN, STEP)
    keys = _load(key, sequence, part * summed // repeats, start, columns, OWN, WIDTH, True)
    values = _load(value, sequence, part * summed // repeats, start, columns, OWN, VALUE_WIDTH, True)
    of_keys, of_values = tl.zeros(keys.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    for BORDER in tl.static_range(2):
        for index in range(walk[2 * BORDER + 1] * summed):
            head, first = part * summed + index % summed, _start_of(walk, index // summed, BORDER, STEP)
            queries = _load(query, sequence, head, first, rows, STEP, WIDTH, BORDER)
            incoming = _load(grad_out, sequence, head, first, rows, STEP, VALUE_WIDTH, BORDER)
            row = first + tl.arange(0, STEP)
            place, at = (sequence * heads + head) * rows + row, (sequence, head, row[None, :], start, lane)
            shift, dot = tl.load(stats + place, row < rows, 0.0)[None, :], tl.load(dots + place, row < rows, 0.0)
            weights = _weights(tl.dot(keys, queries.T), scale, shift, mask, at, sizes, CAUSAL, UNIT, BORDER)
            of_values = tl.dot(_dropped(weights, dropout, at, sizes).to(values.dtype), incoming, of_values)
            grad_scores = weights * (_dropped(tl.dot(values, incoming.T), dropout, at, sizes) - dot[None, :])
            of_keys = tl.dot(grad_scores.to(keys.dtype), queries, of_keys)
    _store(grad_key, sequence, part, start, columns, of_keys * scale, WIDTH)
    _store(grad_value, sequence, part, start, columns, of_values, VALUE_WIDTH)
