"""Where padding a matrix product's operands pays. The rates are those of an H100 in half precision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from thunder_contracts.ir.strides import Layout, Shape, dense_strides, round_up
from thunder_contracts.plan.costs import SECONDS_A_BYTE

SECONDS_A_COPY = 20e-6
SECONDS_SAVED_A_FLOP = 2.7e-15
"""By aligning a matrix product whose sizes are even."""
ODD_SIZES = 3
"""How many times that is saved if a size is odd. With 51,865 columns, it was 2 to 3.3."""
MARGIN = 2
"""Padding must promise this many times its cost, since other cards have other rates."""


class Padding(NamedTuple):
    """The shapes that a matrix product's operands get, and that of its result before and after it is sliced back."""

    operands: tuple[Shape, ...]
    padded_result: Shape
    result: Shape

    @property
    def slices_columns(self) -> bool:
        """Whether slicing the result back takes a copy."""
        return self.padded_result[-1] != self.result[-1]


@lru_cache(maxsize=1024)
def padding_for(operands: Sequence[Layout], transposed: bool, multiple: int) -> Padding | None:
    """Return how to pad `a @ b + bias` with zeros, if that pays. The bias may be missing.

    Only a size that is innermost in memory matters, so a product of 8,191 rows is as fast as one of 8,192.

    Args:
        operands: `a`, with two axes or more; `b`, a matrix; and the bias, a vector.
        transposed: Whether `b` is given as in `linear`.
        multiple: What the sizes should be a multiple of.
    """
    a, b = operands[:2]
    axes = ("mk", "nk" if transposed else "kn", "n")[: len(operands)]
    sizes = dict(zip(axes[0] + axes[1], (*a.shape[-2:], *b.shape)))
    a_by_columns, b_by_columns = (len(layout.shape) == 2 and layout.order == (1, 0) for layout in (a, b))
    innermost = {"m" if a_by_columns else "k", axes[1][0 if b_by_columns else 1], "n"}
    padded = {axis: round_up(size, multiple) if axis in innermost else size for axis, size in sizes.items()}
    if padded == sizes:
        return None
    batch = a.shape[:-2]
    shapes = [tuple(map(padded.__getitem__, names)) for names in axes]
    padding = Padding(
        (batch + shapes[0], *shapes[1:]), (*batch, padded["m"], padded["n"]), (*batch, sizes["m"], sizes["n"])
    )
    copies = [shape for shape, layout in zip(padding.operands, operands) if shape != layout.shape]
    copies += [padding.result] * padding.slices_columns
    cost = sum(SECONDS_A_COPY + math.prod(shape) * a.itemsize * SECONDS_A_BYTE for shape in copies)
    saved = 2 * math.prod((*batch, *sizes.values())) * SECONDS_SAVED_A_FLOP
    saved *= ODD_SIZES if any(sizes[axis] % 2 for axis in innermost) else 1
    return padding if saved > MARGIN * cost else None


def padding_may_pay(shapes: Sequence[Shape], transposed: bool, multiple: int, itemsize: int) -> bool:
    """Return whether `padding_for` has a padding for some layout of a product's operands."""
    if len(shapes[0]) < 2 or len(shapes[1]) != 2 or list(shapes[2:]) not in ([], [shapes[1][:1]]):
        return False

    def layouts(shape: Shape) -> list[Layout]:
        orders = [(0, 1), (1, 0)] if len(shape) == 2 else [tuple(range(len(shape)))]
        return [Layout(shape, dense_strides(shape, order), itemsize) for order in orders]

    return any(padding_for(each, transposed, multiple) for each in product(*map(layouts, shapes)))
