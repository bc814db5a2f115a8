import itertools
import math
import random

import pytest
import torch
from support import layouts

from thunder_contracts.contracts.need import Need
from thunder_contracts.fixups.copy import layout_of
from thunder_contracts.fixups.tiling import row_lengths, tile


def test_a_tiling_pairs_each_element_with_its_place_and_its_vectors_divide_the_strides():
    rng = random.Random(0)
    for shape in ([5], [4, 8], [3, 4, 8], [2, 3, 8, 4], [2, 2, 3, 2, 2]):
        for name, x in layouts(torch.randn(shape)):
            source = layout_of(x)
            target = Need(unit_axes=frozenset({rng.randrange(x.ndim)}), non_overlapping=True).copy_of(source)
            tiling = tile(source.shape, source.strides, target.strides, source.itemsize)
            axes = [*tiling.outer, tiling.rows, tiling.columns]
            pairs = [
                (sum(i * axis.source for i, axis in zip(index, axes)), sum(i * a.target for i, a in zip(index, axes)))
                for index in itertools.product(*(range(axis.size) for axis in axes))
            ]
            expected = [
                tuple(sum(map(math.prod, zip(index, side.strides))) for side in (source, target))
                for index in itertools.product(*map(range, shape))
            ]
            assert sorted(pairs) == sorted(expected), name
            assert tiling.columns.target == 1, name
            assert all(axis.source % tiling.source_vector == 0 for axis in axes if axis.source != 1), name


@pytest.mark.parametrize(
    ("source", "target", "lengths"),
    [
        (torch.empty(2, 3, 5), torch.empty(2, 3, 8), (5, 8)),
        (torch.empty(2, 3, 8), torch.empty(2, 3, 5), (8, 5)),
        (torch.empty(5, 3), torch.empty(8, 3), (15, 24)),
        (torch.empty(3, 5).t(), torch.empty(3, 8).t(), (5, 8)),
        (torch.empty(3, 5).t(), torch.empty(8, 3), None),
        (torch.empty(3, 6)[:, :5], torch.empty(3, 8), None),
        (torch.empty(5, 5), torch.empty(8, 8), None),
    ],
)
def test_a_resize_goes_by_rows_only_between_dense_tensors_that_differ_in_one_axis(source, target, lengths):
    assert row_lengths(layout_of(source), layout_of(target)) == lengths


def test_too_many_axes_and_a_target_with_gaps_are_left_to_torch():
    assert tile((64, 1), (1, 1), (8, 1), 2) is None
    x = torch.empty([2] * 6)
    assert tile(x.shape, x.stride()[::-1], x.stride(), x.itemsize) is None
