"""Contracts on `torch.library` operators, with no executor to write."""

import itertools

import pytest
import thunder
import torch
from support import double, increment, layouts
from thunder.dynamo import thunderfx
from torch.utils.checkpoint import checkpoint

from thunder_contracts import ContractError, ContractsBackend, ContractTransform, contiguous, contract, explain
from thunder_contracts.testing import check_contract, check_kernel, draft_contract

pytestmark = pytest.mark.versions

ENTRIES = {
    "jit": lambda f: thunder.jit(f, transforms=[ContractTransform()]),
    "thunderfx": lambda f: thunderfx(f, transforms=[ContractTransform()]),
    "backend": lambda f: torch.compile(f, backend=ContractsBackend()),
}
each_entry = pytest.mark.parametrize("entry", ENTRIES)
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def defined(function, schema="(Tensor x) -> Tensor", mutates=()):
    name = f"op{next(_numbers)}"
    op = torch.library.custom_op(f"library_test::{name}", function, mutates_args=mutates, schema=schema)
    op.register_fake((lambda *args: None) if mutates else lambda x, *rest: x.new_empty(x.shape))
    return op, getattr(torch.ops.library_test, name)


@each_entry
@pytest.mark.parametrize("spelling", ["definition", "packet", "overload"])
def test_an_operator_gets_what_it_needs_however_it_is_named(entry, spelling):
    definition, packet = defined(double)
    op = {"definition": definition, "packet": packet, "overload": packet.default}[spelling]
    contract(op, needs={"x": contiguous})
    compiled, x = ENTRIES[entry](lambda x: op(x.t()) + 1), torch.randn(3, 4)
    assert not torch.equal(op(x.t()), x.t() * 2)
    assert torch.equal(compiled(x), x.t() * 2 + 1)
    assert (explain(compiled).bytes_copied, explain(compiled).verdict) == (48, "repaired")
    assert explain(compiled).fixups[0].source.startswith(__file__)


@each_entry
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_operators_that_its_backward_calls_get_theirs(entry, checkpointed):
    (forward, _), (backward, _) = defined(double), defined(double)
    forward.register_autograd(lambda ctx, grad: backward(grad))
    for op in (forward, backward):
        contract(op, needs={"x": contiguous})

    def inner(x):
        return forward(x.sin().t()) * 1

    function = (lambda x: checkpoint(inner, x, use_reentrant=False)) if checkpointed else lambda x: forward(x.sin().t())
    compiled, x = ENTRIES[entry](function), torch.randn(4, 4, requires_grad=True)
    out = compiled(x)
    for name, seed in layouts(torch.randn(4, 4)):
        expected = torch.autograd.grad(x.sin().t() * 2, x, seed)
        torch.testing.assert_close(torch.autograd.grad(out, x, seed, retain_graph=True), expected, msg=name)
    assert {total.direction for total in explain(compiled).totals} == {"forward", "backward"}


@each_entry
def test_a_cache_update_happens_in_order(entry):
    op, _ = defined(increment, "(Tensor(a!) x) -> ()", ("x",))
    contract(op, needs={"x": contiguous})

    def function(cache):
        before = cache * 2
        op(cache[:, 1:3])
        op(cache[:, 1:3])
        return before, cache * 2

    cache, expected = torch.zeros(3, 4), torch.tensor([0.0, 2, 2, 0]).expand(3, 4)
    torch.testing.assert_close((*ENTRIES[entry](function)(cache), cache), (expected * 0, expected * 2, expected))


@each_entry
@pytest.mark.slow
def test_one_with_neither_tag_nor_contract_is_listed(entry):
    _, op = defined(lambda x: x * 2)
    compiled, x = ENTRIES[entry](lambda x: op(x.sin())), torch.randn(4)
    torch.testing.assert_close(compiled(x), x.sin() * 2)
    (listed,) = explain(compiled).uncontracted
    assert (op.__name__ in listed.op, explain(compiled).verdict) == (True, "unchecked")


@pytest.mark.slow
def test_without_the_transform_thunder_is_as_it_was():
    op, _ = defined(increment, "(Tensor(a!) x) -> ()", ("x",))
    contract(op, needs={"x": contiguous})
    with pytest.raises(Exception, match=r"ContractTransform|not yet supported|found type 'TensorProxy'"):
        thunder.jit(lambda x: op(x))(torch.zeros(2))
    if torch.__version__ >= "2.12":
        pytest.skip("on this torch, thunderfx works only with the transform")
    stock = thunderfx(lambda x: (op(x), x + 1)[1])
    assert stock(torch.zeros(2)).tolist() == [2, 2]


def test_it_is_drafted_and_checked_and_misuse_is_named():
    op, _ = defined(double)
    with pytest.raises(ContractError, match="results differ"):
        check_kernel(op, [(torch.randn(3, 4),)])
    exec(str(draft_contract(op, torch.randn(3, 4))), {})
    check_contract(op, torch.randn(3, 4))
    check_kernel(op, [(torch.randn(3, 4),)], reference=lambda x: x * 2)
    with pytest.raises(ContractError, match="names `y`"):
        contract(op, needs={"y": contiguous})


def test_what_its_autograd_saved_is_not_destroyed_and_a_constant_call_needs_no_formula(kernels):
    (square, _), (plain, _) = defined(lambda x: x * x), defined(lambda x: x + 1)
    square.register_autograd(
        lambda ctx, grad: 2 * grad * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    triple = kernels.add(lambda x: x.data.mul_(3), destroys="x")

    def function(x):
        squared = square(t := x + 1)
        with torch.no_grad():
            tripled = triple(t)
        return squared + tripled * plain(x.detach())

    out = kernels.jit(function)(x := torch.ones(2, requires_grad=True))
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [4, 4]


@each_entry
def test_a_mutated_argument_may_be_declared_scratch(entry):
    op, _ = defined(lambda x, scratch: x + scratch.fill_(5), "(Tensor x, Tensor(a!) scratch) -> Tensor", ("scratch",))
    op.register_fake(lambda x, scratch: torch.empty_like(x))
    contract(op, destroys="scratch")
    x, y = torch.zeros(2, 3)
    assert (ENTRIES[entry](lambda x, y: op(x, y) + y)(x, y).tolist(), y.tolist()) == ([5] * 3, [0] * 3)


def test_one_that_thunder_cannot_trace_keeps_its_contract_in_the_backend_and_warns_under_thunderfx():
    op, _ = defined(lambda x: (x.new_full(x.shape, x.stride(0)), 3), "(Tensor x) -> (Tensor, int)")
    op.register_fake(lambda x: (x.new_empty(x.shape), 3))
    contract(op, needs={"x": contiguous})
    assert ENTRIES["backend"](lambda x: op(x)[0])(torch.ones(4)[::2]).tolist() == [1, 1]
    with pytest.warns(UserWarning, match="is not kept"):
        ENTRIES["thunderfx"](lambda x: op(x)[0])(torch.ones(2))


@pytest.mark.parametrize("terms", [None, {"prefers": {"x": contiguous}}], ids=["no contract", "a preference"])
def test_a_tag_for_exact_strides_gets_eagers(terms):
    tagged = torch.library.custom_op(
        f"library_test::op{next(_numbers)}",
        lambda x: x.new_full(x.shape, x.stride(0)),
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
        tags=[torch.Tag.needs_exact_strides],
    )
    tagged.register_fake(lambda x: x.new_empty(x.shape))
    tagged.register_autograd(lambda context, gradient: gradient)
    if terms:
        contract(tagged, **terms)

    def function(x):
        return tagged(torch.nn.functional.layer_norm(x, (1024,))), tagged(x)

    x = torch.randn(1024, 1024).t().requires_grad_()
    torch.testing.assert_close(ENTRIES["jit"](function)(x), function(x))
