"""An error from a kernel names the call that raised it."""

import linecache

import pytest
import torch

from thunder_contracts import contiguous, fresh


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_the_failing_one_of_several_calls_is_named_without_reading_source(kernels, monkeypatch, failing):
    def picky(x, number):
        if number == failing:
            raise ValueError("no")

    op = kernels.add(picky, meta=lambda x, number: None, needs={"x": contiguous}, writes="x", gives=fresh)

    def function(x):
        op(x, 0)
        op(x, 1)
        op(x, 2)
        return x

    compiled = kernels.jit(function)
    with pytest.raises(ValueError, match="no"):
        compiled(torch.randn(3))
    monkeypatch.setattr(linecache, "cache", {})
    with pytest.raises(ValueError, match="no") as raised:
        compiled(torch.randn(3))
    assert f"{__file__}:{function.__code__.co_firstlineno + 1 + failing}," in raised.value.__notes__[0]
