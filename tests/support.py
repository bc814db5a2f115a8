"""Small real kernels with known blind spots, and ways to lay a tensor out."""

import dataclasses
import functools
import itertools
import re

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import pytest
import thunder
import torch
from thunder.core.proxies import TensorProxy
from thunder.core.transforms import get_grad, put_grad
from thunder.extend import OperatorExecutor
from torch._subclasses.fake_tensor import FakeTensorMode

from thunder_contracts import ContractError, ContractTransform, contiguous, contract, fresh
from thunder_contracts.contracts import registry
from thunder_contracts.testing import check_contract
from thunder_contracts.testing.subject import Subject

_numbers = itertools.count()


class Kernels:
    """An executor of its own for one test. `seen` holds the arguments of each call, as the kernel got them."""

    def __init__(self):
        self.executor = OperatorExecutor(f"test{next(_numbers)}")
        self.seen = []

    def add(self, function, meta=None, **terms):
        """Register `function`, and return a plain function that stands for it in eager and traced code alike."""

        @functools.wraps(function)
        def like_first(*args, **kwargs):
            return TensorProxy(like=args[0]) if meta is None else meta(*args, **kwargs)

        def spy(*args, **kwargs):
            self.seen.append(args)
            return function(*args, **kwargs)

        def call(*args, **kwargs):
            return function(*args, **kwargs)

        name = f"{function.__name__.strip('<>')}_{len(self.executor.opmap)}"
        call.symbol = self.executor.register_operator(name, meta=like_first, fn=spy, replaces=call)
        if terms:
            contract(call.symbol, **terms)
        return call

    def doubler(self, **terms):
        return self.add(double, **{"needs": {"x": contiguous}, "gives": fresh, **terms})

    def differentiable_doubler(self):
        forward, backward = self.doubler(), self.doubler()

        def rule(x):
            out = forward.symbol(x)
            put_grad(x, backward.symbol(get_grad(out)))
            return out

        self.executor.register_implementation(forward.symbol, forward.symbol, grad_transform=rule)
        return forward

    def incrementer(self, **terms):
        return self.add(increment, meta=lambda x: None, **{"needs": {"x": contiguous}, "writes": "x", **terms})

    def jit(self, function, executors=(), **options):
        transforms = options.pop("transforms", [ContractTransform()])
        return thunder.jit(function, executors=[self.executor, *executors], transforms=transforms, **options)

    def stock(self, function, executors=()):
        return self.jit(function, executors, transforms=[])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def raw(x):
    """Return what a kernel that takes `x` for row-major sees."""
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())


def double(x):
    return raw(x) * 2


def increment(x):
    raw(x).add_(1)


def inserted(compiled, backward=False):
    """Return the kinds of the symbols that the transform put into the final trace."""
    trace = (thunder.last_backward_traces if backward else thunder.last_traces)(compiled)[-1]
    names = (bsym.sym.name for bsym in trace.bound_symbols)
    return [name.removeprefix("contract_").rstrip("0123456789") for name in names if name.startswith("contract_")]


def fake_cuda(*shape, **options):
    """Return a tensor that Thunder can trace as one on a GPU. It has no data, so the trace can be built but not run."""
    with FakeTensorMode():
        return torch.empty(shape, **{"device": "cuda:0", **options})


def built(compiled, *inputs):
    """Return the final forward trace for `inputs`, without running it."""
    return thunder.compile_data(compiled).get_computation_and_inputs(*inputs)[0].computation_traces[-1]


def assert_needed(monkeypatch, op, argument, /, *args, **kwargs):
    """Show that `check_contract` fails once the contract of `op` asks nothing of one argument."""
    call = Subject(op, args, kwargs).call(declared := registry.contract_of(op))
    needs = tuple((call.labels[d.slot], d.requirement) for d in call.demands if call.labels[d.slot] != argument)
    monkeypatch.setitem(registry._declared, (declared.executor, op.name), dataclasses.replace(declared, needs=needs))
    with pytest.raises(ContractError, match=f"When `{re.escape(argument)}` has"):
        check_contract(op, *args, **kwargs)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30)).item()


def embed(x, order=None, gap=0, step=1, offset=0):
    """Return the values of `x` in another layout, with NaN (or True) in all the memory around them."""
    strides, stride = [0] * x.ndim, step
    for position, axis in enumerate(reversed(order or range(x.ndim))):
        strides[axis] = stride
        stride *= x.shape[axis] + (gap if position == 0 else 0)
    memory = x.new_full((offset + stride,), float("nan") if x.is_floating_point() else 1)
    return memory.as_strided(x.shape, strides, offset).copy_(x.detach())


def layouts(x):
    """Yield named tensors with the shape of `x` in many layouts. All but the overlapping ones have its values."""
    axes = list(range(x.ndim))
    yield "contiguous", embed(x)
    for order in list(itertools.permutations(axes))[1 :: 1 if x.ndim < 4 else 3]:
        yield f"order {order}", embed(x, order)
    if x.ndim == 4:
        yield "BSHD", embed(x, (0, 2, 1, 3))
        yield "BSHD, offset 1", embed(x, (0, 2, 1, 3), offset=1)
    for gap in (1, 4, 8):
        yield f"rows padded by {gap}", embed(x, gap=gap)
    for offset in (1, 4, 8):
        yield f"offset {offset}", embed(x, offset=offset)
    yield "every other element", embed(x, step=2)
    for axis in axes:
        if x.shape[axis] > 1:
            yield f"broadcast on axis {axis}", x.detach().narrow(axis, 0, 1).clone().expand(x.shape)
        else:
            strides = [3 if a == axis else s for a, s in enumerate(embed(x).stride())]
            yield f"odd stride on size-1 axis {axis}", embed(x).as_strided(x.shape, strides)
    if x.ndim > 1 and min(x.shape[-2:]) > 1:
        dense = embed(x)
        yield "sliding windows", dense.as_strided(x.shape, (*dense.stride()[:-2], 1, 1))
