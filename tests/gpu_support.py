"""Compare a bfloat16 program under Thunder with float32 eager."""

import functools
import sys

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import pytest
import thunder
import torch
from support import relative_error

from thunder_contracts import ContractTransform, explain
from thunder_contracts._compat.versions import frontend_problem

B, H, S, D = 2, 8, 256, 64
TOLERANCE = 0.02
"""A relative error. bfloat16 eager stays under 0.01 on these programs, and a misread layout gives 0.1 or more."""

SETUPS = {
    "default": (None, True),
    "default, no rebind": (None, False),
    "cudnn": (["cudnn"], True),
    "cudnn, no rebind": (["cudnn"], False),
    "sdpa": (["sdpa"], True),
}


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def qkv(length=S, size=D):
    return [randn(B, H, length, size) for _ in range(3)]


def masked(q, k, v, mask):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)


def lacks_thunders_functions():
    return frontend_problem(getattr(sys.modules.get("cudnn"), "__version__", None), rebinds=False)


def jit(function, setup="default", **options):
    executors, rebind = (SETUPS | {"torch": ([], True), "inductor": (["inductor"], True)})[setup]
    if not rebind and lacks_thunders_functions():
        pytest.skip("this cuDNN frontend lacks the functions that Thunder's binding calls")
    return thunder.jit(function, executors=executors, transforms=[ContractTransform(rebind=rebind, **options)])


graphed = functools.partial(jit, cuda_graphs=True)


def counts(compiled):
    """Return how often each region was captured and replayed."""
    return [(graph.captures, graph.replays) for graph in explain(compiled).graphs]


def results(function, inputs, grad=None, frozen=()):
    """Return the output and the gradient of each floating-point input whose position is not in `frozen`."""
    inputs = [t.detach().requires_grad_(t.is_floating_point() and i not in frozen) for i, t in enumerate(inputs)]
    out = function(*inputs)
    if grad is None:
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.device, torch.bfloat16)
    return [out, *torch.autograd.grad(out, [t for t in inputs if t.requires_grad], grad.to(out.dtype))]


def errors(compiled, function, inputs, grad=None, frozen=()):
    exact = [(t.float() if t.is_floating_point() else t).clone(memory_format=torch.contiguous_format) for t in inputs]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = results(function, exact, grad, frozen)
    actual = results(compiled, inputs, grad, frozen)
    assert [t.shape for t in actual] == [t.shape for t in expected]
    # A gradient that is zero in theory, as with keys that are all equal, is rounding noise: judge it by size alone.
    scale = max(t.norm().item() for t in expected)
    return [
        relative_error(a, e) if e.norm() > 1e-4 * scale else (a.float().norm() / scale).item()
        for a, e in zip(actual, expected)
    ]


def assert_matches(compiled, function, inputs, grad=None, frozen=(), case=""):
    found = errors(compiled, function, inputs, grad, frozen)
    assert all(error < TOLERANCE for error in found), (case, found)


def operators(compiled, backward=False, inside_graphs=False):
    trace = (thunder.last_backward_traces if backward else thunder.last_traces)(compiled)[-1]
    bsyms = (part for bsym in trace.bound_symbols for part in (bsym, *(bsym.subsymbols if inside_graphs else ())))
    return " ".join(bsym.sym.name for bsym in bsyms)
