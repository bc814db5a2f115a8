"""A shape under `thunder.jit` is a `torch.Size` to the program, and any other tuple is not."""

import pytest
import thunder
import torch

from thunder_contracts import ContractTransform

pytestmark = [pytest.mark.versions, pytest.mark.parametrize("cache", ["constant values", "symbolic values"])]


def tuples(x):
    return [
        x.shape,
        x.size(),
        x.shape[1:],
        x.shape + (2,),  # noqa: RUF005
        x.shape * 2,
        x.sum().shape,
        (),
        tuple(x.shape),
        (*x.shape,),
        (4, 3),
    ]


def compilations_with_eagers_answers(function, cache):
    compiled = thunder.jit(function, transforms=[ContractTransform()], cache=cache)
    for rows in (4, 12):
        x = torch.ones(rows, 3)
        assert repr(compiled(x)) == repr(function(x))
    return thunder.cache_misses(compiled)


def test_its_type(cache):
    def function(x):
        return [(isinstance(each, torch.Size), isinstance(each, tuple), type(each) is tuple) for each in tuples(x)]

    assert compilations_with_eagers_answers(function, cache) == (1 if cache == "symbolic values" else 2)


def test_its_text(cache):
    compilations_with_eagers_answers(lambda x: [(str(each), repr(each), f"{each}") for each in tuples(x)], cache)


def test_as_a_result(cache):
    compilations_with_eagers_answers(tuples, cache)
