"""Liger's kernels under their contracts. Without a GPU, Triton's interpreter runs them, which must be set first:

TRITON_INTERPRET=1 python tests/examples/liger_checks.py
"""

import dataclasses

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import numpy
import thunder
import torch
import torch.nn.functional as F
import triton.language as tl
from triton.runtime import interpreter

from thunder_contracts import ContractError, ContractTransform, explain
from thunder_contracts.contracts import registry
from thunder_contracts.contracts.requirements import Requirement
from thunder_contracts.examples import liger
from thunder_contracts.examples.llama import Llama, rotary_tables, rotate, swiglu
from thunder_contracts.testing import check_contract, check_kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLOSE = {"atol": 1e-4, "rtol": 1e-3}


def complete_the_interpreter():
    """It has no `libdevice`, passes a float as it is, and cannot loop to a bound under NumPy 2.4."""
    convert, patch = interpreter._implicit_cvt, interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = with_index

    def with_floats(value):
        if not isinstance(value, float):
            return convert(value)
        return tl.tensor(interpreter.TensorHandle(numpy.array([value], numpy.float32), tl.float32), tl.float32)

    interpreter._implicit_cvt, liger.liger_rms_norm.rsqrt = with_floats, lambda x: tl.rsqrt(x)


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def jit(function, transforms=None):
    return thunder.jit(
        function, executors=[liger.liger_ex], transforms=[ContractTransform()] if transforms is None else transforms
    )


def examples():
    tables, labels = [table.to(DEVICE) for table in rotary_tables(2, 4)], torch.tensor([1, -100, 3, 7], device=DEVICE)
    return {
        "rms_norm": (randn(2, 2, 8), randn(8), 1e-6),
        "rms_norm_backward": (randn(2, 2, 8), randn(2, 2, 8), randn(8), randn(4).abs()),
        "swiglu": (randn(2, 2, 8), randn(2, 2, 8)),
        "swiglu_backward": (randn(2, 2, 8), randn(2, 2, 8), randn(2, 2, 8)),
        "rotate": (randn(1, 2, 2, 4), randn(1, 2, 2, 4), *tables),
        "rotate_backward": (randn(1, 2, 2, 4), randn(1, 2, 2, 4), *tables),
        "cross_entropy": (randn(4, 8), labels, -100),
    }


def weakened(declared):
    """Yield the contract without each one of its needs, and of what it destroys."""
    for index, (key, need) in enumerate(declared.needs):
        for term in need.terms:
            rest = key, Requirement(tuple(other for other in need.terms if other != term))
            yield (
                f"{term} of {key}",
                dataclasses.replace(declared, needs=(*declared.needs[:index], rest, *declared.needs[index + 1 :])),
            )
    for key in declared.destroys:
        yield f"destroys {key}", dataclasses.replace(declared, destroys=tuple(k for k in declared.destroys if k != key))


def contract_is_true_and_has_nothing_to_spare(name, limit=None):
    op, args = getattr(liger, f"{name}_op"), examples()[name]
    declared = registry.contract_of(op)
    check_contract(op, *args)
    try:
        for removed, weaker in list(weakened(declared))[:limit]:
            registry._declared["liger", op.name] = weaker
            try:
                check_contract(op, *args)
            except ContractError:
                continue
            raise AssertionError(f"{op.name} passes without {removed}")
    finally:
        registry._declared["liger", op.name] = declared


def rms_norm_is_right_at_other_sizes():
    def reference(x, weight, eps):
        return F.rms_norm(x, weight.shape, weight, eps)

    check_kernel(
        liger.rms_norm_op, [(randn(4, 24), randn(24), 1e-6)], reference=reference, vary={"x": "rows n", "weight": "n"}
    )


def llama_trains_with_eagers_gradients():
    model = Llama(vocabulary=32, length=6, width=16, heads=2, layers=2).to(DEVICE)
    compiled, optimizer = jit(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for x in (randn(2, 6, 16), randn(6, 2, 16).transpose(0, 1), randn(2, 16, 6).mT, randn(2, 6, 40)[..., 3:35:2]):
        x, targets = x.requires_grad_(), torch.randint(32, (6, 2), device=DEVICE).t()
        actual, expected = (torch.autograd.grad(f(x, targets), [x, *model.parameters()]) for f in (compiled, model))
        torch.testing.assert_close(actual, expected, **CLOSE)
        for parameter, gradient in zip(model.parameters(), actual[1:]):
            parameter.grad = gradient
        optimizer.step()
    assert {edge.op for edge in explain(compiled).edges} >= {f"liger_{name}" for name in examples()}


def kernels_that_compute_in_place_give_eagers_gradients():
    w, tables = randn(8), [table.to(DEVICE) for table in rotary_tables(3, 8)]
    for function in (
        lambda x: x + F.rms_norm(x, (8,), w, 1e-6),
        lambda x: swiglu(a := x * 2, a),
        lambda x: sum(rotate(x, x, *tables)),
    ):
        x, seed = randn(2, 2, 3, 8).requires_grad_(), randn(2, 2, 3, 8)
        before, expected = (x.detach().clone(), seed.clone()), torch.autograd.grad(function(x), x, seed)
        out = jit(function)(x)
        for retain in (True, True, False):
            torch.testing.assert_close(torch.autograd.grad(out, x, seed, retain_graph=retain), expected, **CLOSE)
        torch.testing.assert_close((x.detach(), seed), before, atol=0, rtol=0)


if __name__ == "__main__":
    torch.manual_seed(0)
    if DEVICE == "cpu":
        complete_the_interpreter()
    llama_trains_with_eagers_gradients()
    kernels_that_compute_in_place_give_eagers_gradients()
    for name in examples():
        contract_is_true_and_has_nothing_to_spare(name)
