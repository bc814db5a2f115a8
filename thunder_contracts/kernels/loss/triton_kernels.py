"""Cross-entropy's kernels. They read logits in any layout, by whole vectors even where rows do not start on one."""

# Triton reads the annotations of a kernel's parameters, and takes none but its own.
# mypy: disable-error-code="no-untyped-def"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from thunder_contracts._compat import triton as _triton

_VECTOR = 8
"""Half-precision elements in 16 bytes."""


@triton.jit
def _loss_kernel(
    logits, labels, table, sizes, strides, label_stride, ignored, VECTOR: tl.constexpr, BLOCK: tl.constexpr
):
    row, classes = tl.program_id(0).to(tl.int64), sizes[2]
    start = row // sizes[1] * strides[0] + row % sizes[1] * strides[1]
    # The row is widened to whole vectors. What lies in them beside it is read, and dropped.
    first = (start % VECTOR).to(tl.int32)
    vectors, end = logits + start // VECTOR * VECTOR, (first + classes + VECTOR - 1) // VECTOR * VECTOR
    peak, total = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32)
    for block in range(0, classes + VECTOR - 1, BLOCK):
        places = block + tl.arange(0, BLOCK)
        values = tl.load(vectors + places.to(tl.int64) * strides[2], places < end).to(tl.float32)
        values = tl.where((places >= first) & (places < first + classes), values, -float("inf"))
        higher = tl.maximum(peak, tl.max(values))
        shift = tl.where(higher == -float("inf"), 0, higher)
        peak, total = higher, total * tl.exp(peak - shift) + tl.sum(tl.exp(values - shift))

    label = tl.load(labels + row * label_stride)
    counts, is_class = label != ignored, (label >= 0) & (label < classes)
    tl.device_assert(is_class | (label == ignored), "a label of cross_entropy is not the index of a class")
    picked = tl.load(logits + start + label * strides[2], counts & is_class).to(tl.float32)
    table += 4 * row
    tl.store(table, tl.where(counts, peak - picked + tl.log(total), 0))
    tl.store(table + 1, counts.to(tl.float32))
    tl.store(table + 2, peak)
    tl.store(table + 3, tl.log(total))


@triton.jit
def _gradients(values, columns, label, table, scale):
    chance = tl.exp(values.to(tl.float32) - tl.load(table + 2) - tl.load(table + 3))
    return (chance - (columns == label).to(tl.float32)) * tl.where(tl.load(table + 1) != 0, scale, 0)


@triton.jit
def _gradient_kernel(
    logits,
    labels,
    table,
    scales,
    result,
    sizes,
    strides,
    label_stride,
    scale_stride,
    width,
    FROM_VECTOR: tl.constexpr,
    TO_VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    classes = sizes[2]
    blocks = tl.cdiv(classes, BLOCK)
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    source, target = row // sizes[1] * strides[0] + row % sizes[1] * strides[1], row * width
    label, scale = tl.load(labels + row * label_stride), tl.load(scales + row * scale_stride).to(tl.float32)
    table += 4 * row

    # The body is the whole vectors of the result's row. Each `// n * n` shows the compiler that they are aligned.
    before = tl.minimum((TO_VECTOR - target % TO_VECTOR) % TO_VECTOR, classes).to(tl.int32)
    body = (classes - before) // TO_VECTOR * TO_VECTOR
    places = block * BLOCK + tl.arange(0, BLOCK)
    vectors = logits + (source + before.to(tl.int64) * strides[2]) // FROM_VECTOR * FROM_VECTOR
    values = tl.load(vectors + places.to(tl.int64) * strides[2], places < body)
    gradients = _gradients(values, before + places, label, table, scale)
    tl.store(result + (target + before) // TO_VECTOR * TO_VECTOR + places, gradients, places < body)
    if block == 0:
        edges = tl.arange(0, EDGES)
        edges = tl.where(edges < before, edges, body + edges).to(tl.int64)
        rest = _gradients(tl.load(logits + source + edges * strides[2], edges < classes), edges, label, table, scale)
        tl.store(result + target + edges, tl.where(edges < classes, rest, 0), edges < width)


def tabulate(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    table = logits.new_empty((len(labels), 4), dtype=torch.float32)
    args = logits, labels, table, tuple(logits.shape), logits.stride(), labels.stride(0), int(ignored)
    options = {"VECTOR": _vector_of(logits), **_block(logits, 4096)}
    # Without `debug`, Triton drops the assertion.
    _triton.launch(_loss_kernel, len(labels), *args, any_size=True, **options, debug=True, sanitize_overflow=False)
    return table


def differentiate(logits: Tensor, labels: Tensor, table: Tensor, scales: Tensor, result: Tensor) -> None:
    """`result` is row-major, and may lie over the logits."""
    sizes, strides, width = tuple(logits.shape), logits.stride(), result.shape[2]
    in_step = all(n == 1 or (own - other) % _VECTOR == 0 for n, own, other in zip(sizes, strides, result.stride()))
    args = logits, labels, table, scales, result, sizes, strides, labels.stride(0), scales.stride(0), width
    vectors = {"FROM_VECTOR": _vector_of(logits) if in_step else 1, "TO_VECTOR": _VECTOR}
    options = {**vectors, "EDGES": _power_of_two(2 * _VECTOR + width - sizes[2]), **_block(logits, 8192)}
    programs = len(labels) * math.ceil(sizes[2] / options["BLOCK"])
    _triton.launch(_gradient_kernel, programs, *args, any_size=True, **options)


def _block(logits: Tensor, longest: int) -> dict[str, int]:
    """Each thread takes four vectors at a time."""
    size = min(max(_power_of_two(logits.shape[2]), 1024), longest)
    return {"BLOCK": size, "num_warps": size // 1024}


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _vector_of(logits: Tensor) -> int:
    return _VECTOR if logits.stride(2) == 1 and logits.data_ptr() % 16 == 0 else 1
