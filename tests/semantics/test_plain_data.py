"""Lists, dicts, sets and arrays whose contents change between calls of `thunder.jit`."""

import math
import statistics

import numpy as np
import pytest
import thunder
import torch
from torch.testing import assert_close

from thunder_contracts import ContractTransform

pytestmark = pytest.mark.versions


class Scaled(torch.nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, x):
        return x * self.read(self.data)


def jit(function, **keywords):
    return thunder.jit(function, transforms=[ContractTransform()], **keywords)


CASES = {
    "sum of a list": (lambda k: [k, 1], lambda data: sum(data)),
    "product of a tuple": (lambda k: (k / 2, 3), lambda data: math.prod(data)),
    "a comparison": (lambda k: [k, 1], lambda data: data == [2, 1]),
    "text": (lambda k: [k], lambda data: f"{data}".count("7")),
    "a library's function": (lambda k: [k, 1], lambda data: statistics.fmean(data)),
    "in a new list": (lambda k: [k], lambda data: sum(sum([data, data], []))),  # noqa: RUF017
    "nested": (lambda k: [[k]], lambda data: sum(map(sum, data))),
    "a length": (lambda k: [1] * k, lambda data: len(data) if data else 9),
    "values": (lambda k: {"a": k}, lambda data: sum(data.values())),
    "a merged dict": (lambda k: {"a": k}, lambda data: {**data}["a"]),
    "a missing key": (lambda k: {k: 1}, lambda data: data.get(7, 5)),
    "a set": (lambda k: {k, 3}, lambda data: 7 in data),
    "an unpacked set": (lambda k: [k], lambda data: len({*data} & {7})),
    "a range": (range, lambda data: sum(data)),
    "an array": (np.ones, lambda data: float(data.sum())),
    "tensors": (lambda k: [torch.ones(2), torch.full((1,), k / 2)], lambda data: sorted(data, key=len)[0]),
    "an index": (lambda k: [0, k], lambda data: torch.arange(9)[data].sum()),
}


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
@pytest.mark.parametrize("name", CASES)
def test_an_attribute_and_an_argument_are_read_anew(name, cache):
    make, read = CASES[name]
    model, x = Scaled(read), torch.ones(3)
    of_attribute, of_argument = jit(model, cache=cache), jit(lambda x, data: x * read(data), cache=cache)
    for number in (2, 7, 0, 2):
        model.data = make(number)
        assert_close(of_attribute(x), model(x))
        assert_close(of_argument(x, model.data), model(x))
    assert thunder.cache_misses(of_argument) <= 3


def test_an_item_that_is_not_read_may_change():
    compiled = jit(lambda batch: batch["x"] * batch.get("scale", 2) * sum(batch["sizes"]))
    for step in range(3):
        batch = {"x": torch.randn(3), "step": step, "sizes": [1, 2]}
        assert_close(compiled(batch), batch["x"] * 6)
    assert thunder.cache_misses(compiled) == 1


def test_a_list_that_the_function_changes_and_then_sums():
    def function(x, history):
        history.append(len(history) + 1)
        return x * sum(history)

    compiled, ours, eagers = jit(function), [5], [5]
    for _ in range(3):
        assert_close(compiled(torch.ones(2), ours), function(torch.ones(2), eagers))
    assert ours == eagers


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
@pytest.mark.parametrize("extreme", [min, max])
def test_the_extreme_of_an_integer_and_a_float_keeps_its_type(extreme, cache):
    compiled, x = jit(lambda x, k: x * extreme(k, 1.5), cache=cache), torch.arange(3)
    for number in (1, 2, 3):
        assert_close(compiled(x, number), x * extreme(number, 1.5))
