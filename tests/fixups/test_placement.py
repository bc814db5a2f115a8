"""Device planning, on traces with CUDA proxies and on real meta tensors. tests/gpu runs it on a GPU."""

import pytest
import torch
from support import built, fake_cuda, inserted
from thunder.core.proxies import TensorProxy

from thunder_contracts import ContractError, contiguous, explain, fresh, on_device, same_device


def masked(kernels, **terms):
    terms = {"needs": {"mask": same_device("x")}, "gives": fresh, **terms}
    return kernels.add(lambda x, mask: x + mask, **terms)


def causal():
    positions = torch.arange(4)
    return torch.full((4, 4), -1.0).masked_fill(positions < positions.view(4, 1), 0)


def cpu_tensors(trace):
    outputs = (output for bsym in trace.bound_symbols for output in bsym.flat_proxy_outs)
    return [output for output in outputs if isinstance(output, TensorProxy) and output.device.type == "cpu"]


def test_a_chain_of_constructors_is_built_on_the_device_that_needs_it(kernels):
    op = masked(kernels)
    compiled = kernels.jit(lambda x: op(x, causal()))
    assert cpu_tensors(built(compiled, fake_cuda(4, 4))) == []
    assert inserted(compiled) == []
    compiled(torch.empty(4, 4, device="meta"))
    assert kernels.seen[0][1].is_meta
    assert [(f.argument, f.kind, f.bytes) for f in explain(compiled).fixups] == [("mask", "build", 0)]


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda op, x, c: (op(x, mask := causal()), mask), "constant"),
        (lambda op, x, c: (op(x, mask := causal()), mask + c), "constant"),
        (lambda op, x, c: op(x, torch.tensor([1.0, 2.0, 3.0, 4.0])), "constant"),
        (lambda op, x, c: op(x, torch.randn(4, 4)), "transfer"),
        (lambda op, x, c: op(x, torch.rand(4, 4) + causal()), "transfer"),
        (lambda op, x, c: op(x, causal().add_(c)), "transfer"),
        (lambda op, x, c: op(x, torch.tensor([1.0]) * c.sum().item()), "transfer"),
        (lambda op, x, c: op(x, c), "transfer"),
    ],
    ids=["returned", "used on the CPU", "literal", "randn", "rand", "written", "scaled by an item", "input"],
)
def test_what_cannot_move_is_transferred_once_if_constant_and_else_on_each_call(kernels, function, kind):
    op = masked(kernels)
    compiled = kernels.jit(lambda x, c: function(op, x, c))
    x, c = torch.empty(4, 4, device="meta"), torch.randn(4, 4)
    assert cpu_tensors(built(compiled, fake_cuda(4, 4), c))
    assert [name for name in inserted(compiled) if name in ("constant", "transfer")] == [kind]
    for expected in (["transfer"], [] if kind == "constant" else ["transfer"]):
        compiled(x, c)
        assert [fixup.kind for fixup in explain(compiled).fixups] == expected
        assert kernels.seen[-1][1].is_meta


def test_a_random_constructor_stays_on_its_generator(kernels):
    op = masked(kernels)
    torch.manual_seed(1)
    kernels.jit(lambda x: op(x, torch.randn(4, 4)))(torch.empty(4, 4, device="meta"))
    after = torch.randn(1)
    torch.manual_seed(1)
    torch.randn(4, 4)
    assert torch.equal(after, torch.randn(1))


def test_a_constant_that_its_consumer_writes_or_returns_is_not_kept(kernels):
    for terms in ({"writes": "mask"}, {"gives": None}):
        op = masked(kernels, **terms)
        compiled = kernels.jit(lambda x, op=op: op(x, torch.tensor([1.0, 2.0])))
        built(compiled, fake_cuda(2))
        assert "constant" not in inserted(compiled)


def test_a_transfer_repairs_the_layout_too_and_is_shared(kernels):
    first, second = (masked(kernels, needs={"mask": same_device("x") & contiguous}) for _ in range(2))
    compiled = kernels.jit(lambda x, mask: first(x, mask) + second(x, mask))
    compiled(torch.empty(4, 4, device="meta"), torch.randn(4, 4).t())
    assert kernels.seen[0][1] is kernels.seen[1][1]
    assert kernels.seen[0][1].is_contiguous()
    assert [(fixup.kind, fixup.bytes) for fixup in explain(compiled).fixups] == [("transfer", 64)]


def test_a_result_keeps_the_device_that_the_trace_gives_it(kernels):
    op = kernels.add(lambda x: x + 1, needs={"x": on_device("cuda")}, gives=fresh)
    compiled = kernels.jit(lambda x: op(x))
    assert built(compiled, torch.randn(2)).output[0].device.type == "cpu"
    assert inserted(compiled) == ["transfer", "restore_device"]


def test_same_device_follows_the_other_arguments_own_move(kernels):
    op = masked(kernels, needs={"x": on_device("cuda:1"), "mask": same_device("x")})
    trace = built(kernels.jit(lambda x, mask: op(x, mask)), fake_cuda(2), fake_cuda(2))
    (call,) = (bsym for bsym in trace.bound_symbols if bsym.sym == op.symbol)
    assert [arg.device.device_str() for arg in call.args] == ["cuda:1", "cuda:1"]


def test_a_device_that_is_right_costs_nothing(kernels):
    op = masked(kernels, needs={"x": on_device("cuda"), "*": same_device("x")})
    compiled = kernels.jit(lambda x, mask: op(x, mask))
    built(compiled, fake_cuda(2, device="cuda:1"), fake_cuda(2, device="cuda:1"))
    assert inserted(compiled) == []


def test_a_mix_that_eager_refuses_still_raises(kernels):
    with pytest.raises(RuntimeError, match="device"):
        built(kernels.jit(lambda x: x + causal()), fake_cuda(4, 4))


def test_bad_device_requirements(kernels):
    with pytest.raises(ContractError, match="takes a device"):
        on_device("gpu")
    with pytest.raises(ContractError, match="Did you mean `x`"):
        masked(kernels, needs={"mask": same_device("xx")})
    op = masked(kernels, needs={"mask": same_device("x") & on_device("cpu")})
    with pytest.raises(ContractError, match=r"`mask`.*cannot be on each of \['cpu', 'cuda:0'\]"):
        built(kernels.jit(lambda x: op(x, x)), fake_cuda(2))
