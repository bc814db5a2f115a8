"""Prepare a bias for a backward that recomputes each weight from the logarithm of its row's sum.

That logarithm is saved in float32, and a row whose largest bias is far from zero leaves it no digits. Such a row is
moved to zero, which changes no weight. Further out, the bias also absorbs the scores in eager, so that the keys with
the largest bias count equally. There it is set to absorb them exactly. Backward then takes each of those weights for 1,
and is right if the row's incoming gradient is first multiplied by the true weight.
"""

# Triton reads the annotations of a kernel's parameters, and takes none but its own.
# mypy: disable-error-code="no-untyped-def"

import math

import torch
import triton
import triton.language as tl

from thunder_contracts._compat import triton as _triton
from thunder_contracts.fixups.copy import layout_of
from thunder_contracts.kernels.attention.block_kernels import VECTOR
from thunder_contracts.kernels.attention.problem import ABSORBING_FILL, roomy_pitch

_FAR = tl.constexpr(2.0**16)
"""Up to here, the logarithm's rounding changes a weight by no more than bfloat16's does."""
_ABSORBING = tl.constexpr(2.0**26)
"""From here on, float32 rounds a score to a multiple of 8."""
_FILL = tl.constexpr(ABSORBING_FILL)
_CHUNK = tl.constexpr(512)
"""What one warp reads at a time. A row is too short to share among several."""


@triton.jit
def _kernel(mask, sizes, strides, bias, pitch, factors, UNIT: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    heads, rows, columns = sizes
    mask += program // rows // heads * strides[0] + program // rows % heads * strides[1] + program % rows * strides[2]
    peaks, counts = tl.full((_CHUNK,), -float("inf"), tl.float32), tl.zeros((_CHUNK,), tl.int32)
    for start in range(0, columns, _CHUNK):
        column = start + tl.arange(0, _CHUNK).to(tl.int64)
        peaks = tl.maximum(peaks, tl.load(mask + column * strides[3], column < columns, -float("inf")).to(tl.float32))
    peak = tl.max(peaks)
    distance = tl.where(tl.abs(peak) == float("inf"), 0.0, tl.abs(peak))
    for start in range(0, columns, _CHUNK):
        column = start + tl.arange(0, _CHUNK).to(tl.int64)
        values = tl.load(mask + column * strides[3], column < columns, -float("inf")).to(tl.float32)
        counts += values == peak
        values -= tl.where(distance > _FAR, peak, 0.0)
        values = tl.where(distance > _ABSORBING, tl.where(values < 0, -float("inf"), values + _FILL), values)
        tl.store(bias + program * (pitch // UNIT * UNIT) + column, values, column < tl.cdiv(columns, UNIT) * UNIT)
    tl.store(factors + program, 1.0 / tl.where(distance > _ABSORBING, tl.sum(counts), 1).to(tl.float32))


def levelled(mask: torch.Tensor, any_size: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the bias, and the factor for each row's gradient. Axes that broadcast, but the last, still do.

    With `any_size`, the rows of the bias are aligned whatever their length.
    """
    *outer, columns = shape = (*layout_of(mask).distinct_shape[:-1], mask.shape[-1])
    pitch, unit = (roomy_pitch(columns), VECTOR.value) if any_size else (columns, 1)
    bias, factors = mask.new_empty((*outer, pitch)), mask.new_empty((*outer, 1), dtype=torch.float32)
    given = mask.as_strided(shape, mask.stride())[(None,) * (4 - mask.ndim)]
    args = given, tuple(given.shape[1:]), given.stride(), bias, pitch, factors
    _triton.launch(_kernel, math.prod(outer), *args, any_size=any_size, UNIT=unit, num_warps=1)
    return bias[..., :columns].expand(mask.shape), factors.expand(*mask.shape[:-1], 1)
