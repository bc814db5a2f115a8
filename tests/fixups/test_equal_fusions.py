"""Which fusions count as equal, and so share their compiled kernels."""

import pytest
import thunder
import torch
from support import built
from thunder.executors.torch_compile import torch_compile_ex

from thunder_contracts.ir.symbols import structure_of

X = torch.zeros(4, 4)


def structure(function, *inputs):
    trace = built(thunder.jit(function, executors=[torch_compile_ex]), *inputs)
    (fusion,) = (bsym for bsym in trace.bound_symbols if bsym.sym.is_fusion)
    return structure_of(fusion)


def base(x, y):
    return ((x - y)[1:3] * 0.0 + x[0]).sum(0)


def test_names_do_not_matter():
    def renamed(first, second):
        difference = first - second
        return (difference[1:3] * 0.0 + first[0]).sum(0)

    assert structure(base, X, X + 1) == structure(renamed, X, X + 1)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x, y: ((x + y)[1:3] * 0.0 + x[0]).sum(0), X),
        (lambda x, y: ((x - y)[0:2] * 0.0 + x[0]).sum(0), X),
        (lambda x, y: ((x - y)[1:3] * -0.0 + x[0]).sum(0), X),
        (lambda x, y: ((x - y)[1:3] * 0.0 + y[0]).sum(0), X),
        (base, X.double()),
        (base, torch.zeros(5, 4)),
    ],
    ids=["operator", "offset", "number", "operand", "dtype", "size"],
)
def test_everything_else_does(function, x):
    assert structure(base, X, X + 1) != structure(function, x, x + 1)
