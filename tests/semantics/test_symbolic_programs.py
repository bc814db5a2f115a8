"""Programs under `thunder.jit` with symbolic values, at sizes other than the first."""

import copy
import math

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from thunder_contracts import ContractTransform

pytestmark = pytest.mark.filterwarnings("error:The option")

ROWS = (4, 6, 9, 11)


def jit(function):
    return thunder.jit(function, transforms=[ContractTransform()], cache="symbolic values")


def assert_like_eager(compiled, function, *args):
    def results(run):
        out = run(*args)
        return out, torch.autograd.grad(out, args[0], torch.arange(out.numel()).view(out.shape).cos())

    assert_close(results(compiled), results(function), atol=1e-4, rtol=1e-4)


ON_ANY_SIZE = {
    "numel": lambda x, k: x / x.numel() + x.sum() / torch.numel(x),
    "len": lambda x, k: x * len(x),
    "isinstance": lambda x, k: x * (2 if isinstance(k, int) and not isinstance(k, float) else 3),
    "slices by an argument": lambda x, k: torch.cat([x[k:], x[-k:]]) * 2,
    "pad": lambda x, k: F.pad(x, (0, 0, k, 1)),
    "a softmax of one row at first": lambda x, k: x[3:].softmax(0),
    "a write to all rows at first": lambda x, k: (y := x * 2, y[:4].mul_(3))[0],
    "a negative quotient": lambda x, k: x * (-x.shape[0] // 4) + -x.shape[0] % 4,
}
BY_VALUE = {
    "a write to the middle": lambda x, k: (y := x * 2, y[x.shape[0] // 2].mul_(3))[0],
    "a set": lambda x, k: x * (2 if x.shape[0] in {6, 9} else 3),
    "a dict": lambda x, k: x * {6: 2}.get(x.shape[0], 3),
    "a list": lambda x, k: x * list(range(12))[x.shape[0]],
    "text": lambda x, k: x * len(f"{x.shape[0]}" + str(x.shape[0])),
    "a tensor": lambda x, k: x * torch.tensor([[x.shape[0], 1, 2]]),
    "a list as an index": lambda x, k: x[[0, x.shape[0] - 1]] + x.t()[:, [1, len(x) - 2]].t(),
    "a negative power": lambda x, k: x * len(x) ** -1 + x * 2 ** (6 - len(x)),
    "truth": lambda x, k: x * (all(size % 2 for size in x.shape) + len(list(filter(None, [len(x) - 6, 1])))),
    "members of a set": lambda x, k: x * (len({len(x), 6}) + {len(x): 2}.get(9, 5)),
    "rounding": lambda x, k: x * math.ceil(len(x) * 0.1 * 10) + int(len(x) * 0.7 * 10),
    "a sum of bools": lambda x, k: x * ((len(x) > 3) + (len(x) > 5) - (len(x) > 8)),
    "identity": lambda x, k: x * (2 if type(len(x)) is int and (len(x) > 5) is True else 3),
    "complex": lambda x, k: x * complex(len(x), 1).real,
    "text of a container": lambda x, k: x * len(",".join(map(str, x.shape)) + str({"rows": len(x)})),
    "other operators": lambda x, k: x * ((1 << len(x)) + divmod(len(x), 4)[1] + len(x).bit_length()),
}


@pytest.mark.parametrize("name", [*ON_ANY_SIZE, *BY_VALUE])
def test_each_size_gets_eagers_result(name):
    compiled = jit(function := (ON_ANY_SIZE | BY_VALUE)[name])
    for rows in ROWS:
        assert_like_eager(compiled, function, torch.randn(rows, 3, requires_grad=True), 2)
    assert name in BY_VALUE or thunder.cache_misses(compiled) <= 2


def test_a_write_through_as_strided_goes_by_eagers_strides():
    def function(x):
        x.as_strided((2,), (3,), 1).add_(1)
        return x * 1

    compiled = jit(function)
    for rows in ROWS:
        assert_close(compiled(torch.zeros(rows, 4)), function(torch.zeros(rows, 4)))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_running_statistics_follow_each_batch(norm):
    ours = copy.deepcopy(eagers := norm(4, track_running_stats=True))
    compiled = jit(ours)
    for rows in ROWS:
        assert_like_eager(compiled, eagers, torch.randn(rows, 4, rows + 1, 5, requires_grad=True))
    assert_close(ours.state_dict(), eagers.state_dict())
    assert norm is nn.InstanceNorm2d or thunder.cache_misses(compiled) == 1


def test_numel_works_without_the_transform():
    assert thunder.jit(lambda x: x.sum() / x.numel())(torch.ones(3, 4)) == 1
