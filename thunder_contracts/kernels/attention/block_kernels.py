"""Attention that computes only the blocks that a block mask lists.

A program owns `OWN` queries, or keys, and walks over the other side in tiles of `STEP`: first the full ones, then
those at the borders, for which it reads the mask. A tensor is given as its pointer and its first three strides.
The statistics are cuDNN's, the logarithm of each row's sum, so either backward can follow either forward.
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


@triton.jit
def _place(size, heads, OWN: tl.constexpr, REVERSED: tl.constexpr):
    """Return the program's sequence, head and first row. Under a causal mask, the longest should start first."""
    program, tiles = tl.program_id(0), tl.cdiv(size, OWN)
    tile = tiles - 1 - program % tiles if REVERSED else program % tiles
    return (program // tiles // heads).to(tl.int64), (program // tiles % heads).to(tl.int64), tile * OWN


@triton.jit
def _walk(blocks, sequence, start, size, OWN: tl.constexpr, STEP: tl.constexpr):
    """Return the first full tile and their number, and the same for those at the borders."""
    entries = blocks[0] + sequence * blocks[1]
    one = load_entry(entries + 4 * (start // BLOCK))
    other = load_entry(entries + 4 * ((tl.minimum(start + OWN, size) - 1) // BLOCK))
    first, end = tl.minimum(one[0], other[0]) // STEP, tl.cdiv(tl.maximum(one[1], other[1]), STEP)
    full_first = tl.cdiv(tl.maximum(one[2], other[2]), STEP)
    full = tl.maximum(tl.minimum(one[3], other[3]) // STEP - full_first, 0)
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
def _masked(scores, mask, sequence, row, first, lane, sizes):
    """The keys are `first + lane`. Those past the end are hidden, and so are the rows."""
    origin, exists = mask[0] + sequence * mask[1], row < sizes[0]
    if origin.dtype.element_ty.is_floating():
        offsets = row.to(tl.int64) * mask[2] + (first + lane).to(tl.int64) * mask[3]
        scores += tl.load(origin + offsets, exists & (first + lane < sizes[1]), -float("inf")).to(tl.float32)
    else:
        place = origin + (first // BLOCK).to(tl.int64) * mask[2] + row
        words = tl.load(place, exists, 0)
        if lane.numel > BLOCK:
            words = tl.where(lane < BLOCK, words, tl.load(place + mask[2], exists & (first + BLOCK < sizes[1]), 0))
        scores = tl.where((words >> (lane % BLOCK)) & 1 != 0, scores, -float("inf"))
    return scores


@triton.jit
def _weights(products, scale, shift, mask, sequence, row, first, lane, sizes, BORDER: tl.constexpr):
    """At a border the shift may be huge, so it is subtracted before anything multiplies it."""
    if BORDER:
        exponents = (_masked(products * scale, mask, sequence, row, first, lane, sizes) - shift) * _LOG2_E
    else:
        exponents = products * (scale * _LOG2_E) - shift * _LOG2_E
    return tl.exp2(tl.minimum(exponents, 0.0))  # With huge scores, rounding alone could overflow.


@triton.jit
def forward(
    query, key, value, mask, blocks, out, stats, sizes, scale,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    rows, columns, heads, repeats = sizes
    sequence, head, start = _place(rows, heads, OWN, True)
    row, walk = start + tl.arange(0, OWN), _walk(blocks, sequence, start, rows, OWN, STEP)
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
            keys = _load(key, sequence, head // repeats, first, columns, STEP, WIDTH, BORDER)
            values = _load(value, sequence, head // repeats, first, columns, STEP, VALUE_WIDTH, BORDER)
            scores = tl.dot(queries, keys.T)
            if BORDER:
                lane = tl.arange(0, STEP)[None, :]
                scores = _masked(scores * scale, mask, sequence, row[:, None], first, lane, sizes)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2((scores - new_peak[:, None]) * unit), tl.exp2((peak - new_peak) * unit)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            result = tl.dot(weights.to(values.dtype), values, result * decay[:, None])
    peak, total = tl.where(total == 0, 0.0, peak), tl.where(total == 0, 1.0, total)  # A row with no key gives zeros.
    _store(out, sequence, head, start, rows, result * (1 / total)[:, None], VALUE_WIDTH)
    if stats is not None:
        tl.store(stats + (sequence * heads + head) * rows + row, peak + tl.log(total), row < rows)


@triton.jit
def query_backward(
    query, key, value, mask, blocks, out, grad_out, grad_query, stats, dots, sizes, scale,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also fill `dots`, the product of each row of the output with its gradient."""
    rows, columns, heads, repeats = sizes
    sequence, head, start = _place(rows, heads, OWN, True)
    row, walk = start + tl.arange(0, OWN), _walk(blocks, sequence, start, rows, OWN, STEP)
    queries = _load(query, sequence, head, start, rows, OWN, WIDTH, True)
    incoming = _load(grad_out, sequence, head, start, rows, OWN, VALUE_WIDTH, True)
    dot = tl.sum(_load(out, sequence, head, start, rows, OWN, VALUE_WIDTH, True).to(tl.float32) * incoming, 1)
    place = (sequence * heads + head) * rows + row
    tl.store(dots + place, dot, row < rows)
    shift, result = tl.load(stats + place, row < rows, 0.0)[:, None], tl.zeros(queries.shape, tl.float32)
    for BORDER in tl.static_range(2):
        for index in range(walk[2 * BORDER + 1]):
            first = _start_of(walk, index, BORDER, STEP)
            keys = _load(key, sequence, head // repeats, first, columns, STEP, WIDTH, BORDER)
            values = _load(value, sequence, head // repeats, first, columns, STEP, VALUE_WIDTH, BORDER)
            lane, products = tl.arange(0, STEP)[None, :], tl.dot(queries, keys.T)
            weights = _weights(products, scale, shift, mask, sequence, row[:, None], first, lane, sizes, BORDER)
            grad_scores = weights * (tl.dot(incoming, values.T) - dot[:, None])
            result = tl.dot(grad_scores.to(keys.dtype), keys, result)
    _store(grad_query, sequence, head, start, rows, result * scale, WIDTH)


@triton.jit
def key_backward(
    query, key, value, mask, blocks, grad_out, grad_key, grad_value, stats, dots, sizes, summed, scale,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Each head of the results is the sum over `summed` heads of the query."""
    rows, columns, heads, repeats = sizes
    sequence, part, start = _place(columns, heads // summed, OWN, False)
    lane, walk = tl.arange(0, OWN)[:, None], _walk(blocks, sequence, start, columns, OWN, STEP)
    keys = _load(key, sequence, part * summed // repeats, start, columns, OWN, WIDTH, True)
    values = _load(value, sequence, part * summed // repeats, start, columns, OWN, VALUE_WIDTH, True)
    of_keys, of_values = tl.zeros(keys.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    for BORDER in tl.static_range(2):
        for index in range(walk[2 * BORDER + 1] * summed):
            head, first = part * summed + index % summed, _start_of(walk, index // summed, BORDER, STEP)
            queries = _load(query, sequence, head, first, rows, STEP, WIDTH, BORDER)
            incoming = _load(grad_out, sequence, head, first, rows, STEP, VALUE_WIDTH, BORDER)
            row = first + tl.arange(0, STEP)
            place = (sequence * heads + head) * rows + row
            shift, dot = tl.load(stats + place, row < rows, 0.0)[None, :], tl.load(dots + place, row < rows, 0.0)
            products = tl.dot(keys, queries.T)
            weights = _weights(products, scale, shift, mask, sequence, row[None, :], start, lane, sizes, BORDER)
            of_values = tl.dot(weights.to(values.dtype), incoming, of_values)
            grad_scores = weights * (tl.dot(values, incoming.T) - dot[None, :])
            of_keys = tl.dot(grad_scores.to(keys.dtype), queries, of_keys)
    _store(grad_key, sequence, part, start, columns, of_keys * scale, WIDTH)
    _store(grad_value, sequence, part, start, columns, of_values, VALUE_WIDTH)
