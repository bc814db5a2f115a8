"""Each check passes with the transform, and fails without. Once Thunder passes one, its workaround can go."""

from functools import partial

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.core.prims import PrimIDs
from thunder.dynamo import thunderfx
from thunder.executors.torch_compile import TorchCompileExecutor, torch_compile_ex
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from thunder_contracts import ContractError, ContractTransform


def assert_same(compiled, function, *args, **tolerances):
    def results(function):
        out = function(*args)
        leaves = [arg for arg in args if arg.requires_grad]
        return out, torch.autograd.grad(out, leaves, torch.ones_like(out))

    assert_close(results(compiled), results(function), **tolerances)


def leaf(*shape, device):
    return torch.randn(shape, device=device, requires_grad=True)


def a_region_without_autocast(jit, device):
    def function(x, w):
        with torch.autocast(device, enabled=False):
            return x @ w

    with torch.autocast(device, torch.bfloat16):
        actual = jit(function)(x := leaf(4, 4, device=device), w := leaf(4, 4, device=device))
    assert_close(torch.autograd.grad(actual.sum(), w), torch.autograd.grad((x @ w).sum(), w))


def a_call_after_autocast(jit, device):
    compiled, x = jit(lambda x: x @ x), torch.randn(4, 4, device=device)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            compiled(x)
    assert_close(compiled(x), x @ x)


def a_loss_under_autocast(jit, device):
    def function(x, w, labels):
        return F.cross_entropy(F.linear(x, w), labels) * 4096

    args = leaf(8, 4, device=device), leaf(5, 4, device=device), torch.arange(8, device=device) % 5
    with torch.autocast(device, torch.float16):
        assert_same(jit(function), function, *args, rtol=2e-2, atol=8)


def a_reentrant_checkpoint(jit, device):
    x = torch.ones(256, device=device, requires_grad=True)
    out = checkpoint(jit(lambda x: F.dropout(x, 0.5)), x, use_reentrant=True)
    out.sum().backward()
    assert_close(x.grad, out)


def a_reentrant_checkpoint_around_more_than_the_function(jit, device):
    x, drop = torch.ones(256, device=device, requires_grad=True), jit(lambda x: F.dropout(x, 0.5))
    out = checkpoint(lambda x: drop(x * 1), x, use_reentrant=True)
    out.sum().backward()
    assert_close(x.grad, out)


def a_checkpoint_that_drops(jit, device):
    def function(x):
        return checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=False)

    out = jit(function)(x := torch.ones(256, device=device, requires_grad=True))
    assert_close(torch.autograd.grad(out.sum(), x)[0], 2 * out)


def a_second_derivative(jit, device):
    x = leaf(8, device=device)
    out = jit(lambda x: x * x * x)(x).sum()
    (gradient,) = torch.autograd.grad(out, x, create_graph=True)
    assert_close(gradient, 3 * x * x)
    with pytest.raises(ContractError, match="differentiated again"):
        torch.autograd.grad(out + gradient.square().sum(), x)


def a_row_with_no_key(jit, device):
    mask = torch.ones(4, 4, dtype=torch.bool, device=device).tril(-1)
    function = lambda q: F.scaled_dot_product_attention(q, q, q, mask)  # noqa: E731
    assert_same(jit(function), function, leaf(2, 4, 6, device=device))


def a_negative_scale_and_grouped_heads(jit, device):
    function = lambda q, k: F.scaled_dot_product_attention(q, k, k, scale=-0.5, enable_gqa=True)  # noqa: E731
    assert_same(
        jit(function), function, leaf(1, 4, 5, 8, device=device), leaf(1, 2, 5, 8, device=device), atol=1e-4, rtol=1e-4
    )


def a_float32_mask(jit, device):
    q, mask = torch.randn(1, 2, 16, 8, device=device).bfloat16(), leaf(1, 1, 16, 16, device=device)
    compiled = jit(lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask))
    expected = lambda q, mask: ((q.float() @ q.float().mT / 8**0.5 + mask).softmax(-1) @ q.float()).bfloat16()  # noqa: E731
    assert_same(compiled, expected, q, mask, atol=0.05, rtol=0.05)


def tensor_unfold(jit, device):
    function = lambda x: x.unfold(1, 2, 1).sin()  # noqa: E731
    assert_same(jit(function), function, leaf(2, 4, 3, 3, device=device))


def a_summed_loss(jit, device):
    function = lambda x, labels: F.cross_entropy(x, labels, reduction="sum")  # noqa: E731
    assert_same(jit(function), function, leaf(4, 3, device=device), torch.tensor([0, 2, -100, 1], device=device))


def running_statistics(jit, device):
    ours, eagers = (nn.InstanceNorm1d(3, track_running_stats=True, affine=True, device=device) for _ in range(2))
    assert_same(jit(ours), eagers, leaf(2, 3, 5, device=device), atol=1e-4, rtol=1e-4)
    assert_close(ours.state_dict(), eagers.state_dict())


def assigned_weights(jit, device):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device).eval(), torch.randn(2, 4, device=device)
    (compiled := jit(model))(x)
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()}, assign=True)
    assert_close(compiled(x), model(x))


def a_write_between_cuts(jit, device):
    def written(x):
        y = torch.sinc(x) * 1
        return torch.sinc(torch.sinc(y).mul_(x))

    assert_same(jit(written), written, leaf(6, device=device))


def an_attention_that_drops_everything(jit, device):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=1.0)

    inputs = [leaf(1, 2, 4, 8, device=device) for _ in range(3)]
    out = jit(function)(*inputs)
    assert not any(t.any() for t in (out, *torch.autograd.grad(out.sum(), inputs)))


def a_product_after_an_inductor_region(jit, device):
    def function(x, w):
        return (x @ w).float().sin()

    executor = TorchCompileExecutor("torchcompile", required_ops={PrimIDs.SIN, PrimIDs.COS, "torch.sin", "torch.cos"})
    executor._implmap = {op: how for op, how in torch_compile_ex.implmap.items() if op in executor.required_ops}
    dtype = torch.float16 if device == "cpu" else torch.bfloat16  # Not the device's default.
    # Its gradient is exact in that dtype, and in the default one rounds or underflows.
    seed = torch.full((1, 1), 1 + 2**-10 if device == "cpu" else 2**-40, device=device)
    args = torch.ones(1, 1, device=device), torch.zeros(1, 1, device=device, requires_grad=True)
    with torch.compiler.set_stance("force_eager"):
        with torch.autocast(device, dtype):
            out = jit(function, executors=[executor])(*args)
        assert torch.equal(torch.autograd.grad(out, args[1], seed)[0], seed)


def fx(function, **options):
    torch._dynamo.reset()
    return thunderfx(function, **options)


def products_that_thunder_leaves_to_torch(jit, device):
    def function(x, w):
        return torch.addmm(w[0], x.mm(w), w) @ w

    args = leaf(4, 4, device=device), leaf(4, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_same(jit(function), function, *args, rtol=5e-2, atol=0.5)


def a_scalar_that_broadcasts(jit, device):
    for function in (lambda x, y: x.sum() + y, lambda x, y: y * x[0, 0] / x.amax()):
        assert_same(jit(function), function, leaf(2, 2, device="cpu"), leaf(2, 2, device=device))


def a_detached_scalar(jit, device):
    for function in (lambda x, y: y / x.sum().detach(), lambda x, y: torch.where(y > 0, y, x.amax().detach() + 1)):
        x, y = leaf(2, 2, device="cpu"), leaf(2, 2, device=device)
        assert_close(*((out, torch.autograd.grad(out.sum(), y)) for out in (jit(function)(x, y), function(x, y))))


def a_detached_weight(jit, device):
    x, w = leaf(3, device=device), leaf(3, device=device)
    jit(lambda x, w: x * torch.detach(w))(x, w).sum().backward()
    assert_close((x.grad, w.grad), (w, None))


def an_infinite_slope_before_a_detach(jit, device):
    function = lambda x: x * x.sqrt().detach()  # noqa: E731
    assert_same(jit(function), function, torch.arange(3.0, device=device).requires_grad_())


def a_detach_after_a_cut(jit, device):
    def written_first(x, w):
        kept, slope = x * 2, w.sqrt()
        return kept.add_(torch.sinc(x) * slope.detach()).detach() + kept

    def also_written_elsewhere(x, w):
        kept, part = x * 2, w * 3
        cut = torch.sinc(x)
        return kept.add_(part).detach() * cut + kept

    def written_under_another_name(x, w):
        kept, part = x * 2, w * 3
        cut = torch.sinc(x)
        return torch.clamp_min_(input=kept, min=part).detach() + kept * cut

    def beside_a_tuple(x, w):
        parts, slope, kept = x.chunk(3), w.sqrt(), w * 3
        return slope.detach() * parts[1] + kept * parts[2]

    for function in (
        lambda x, w: x * 2 + w.sqrt().detach(),
        lambda x, w: x * 2 + w.sqrt().data,
        lambda x, w: x * 2 + (torch.sinc(w.sqrt()).cos() - x).detach(),
        lambda x, w: x * 2 + (y := w.sin()).detach() * y,
        lambda x, w: F.mse_loss(x * 2, (x * w).detach()),
        written_first,
        written_under_another_name,
        beside_a_tuple,
        also_written_elsewhere,
    ):
        x, w = leaf(3, device=device), torch.arange(3.0, device=device).requires_grad_()
        runs = (f(x, w) for f in (jit(function), function))
        assert_close(*((out, torch.autograd.grad(out.sum(), (x, w), allow_unused=True)) for out in runs))


def a_backward_that_reads_no_gradient(jit, device):
    for function in (lambda x: torch.cat([x, x]), lambda x: F.avg_pool2d(x, 2), lambda x: F.pad(x, (1, 1))):
        compiled = jit(function)
        for _ in range(3):
            assert_same(compiled, function, leaf(0, 1, 4, 4, device=device))


class SumOfSquares(torch.autograd.Function):
    """As some fused losses do, it computes its gradient in forward, and takes itself for the last operator."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(2 * x)
        return (x * x).sum()

    @staticmethod
    def backward(ctx, incoming):
        return ctx.saved_tensors[0]


def a_gradient_that_a_fusion_of_forward_makes(jit, device):
    def alone(x, y):
        return [SumOfSquares.apply(x)]

    def beside_another(x, y):
        return [(y * y).sum(), SumOfSquares.apply(x)]

    def accumulated(function, x, y):
        x, y = (tensor.clone().requires_grad_() for tensor in (x, y))
        for step in range(1, 6):
            torch.autograd.backward(function(x * step, y))
        return x.grad, y.grad

    args = torch.randn(2, 4, 4, device=device)
    for function in (alone, beside_another):
        compiled = jit(function, **{"executors": [torch_compile_ex]} if device == "cpu" else {})
        assert_close(accumulated(compiled, *args), accumulated(function, *args))


def tensors_in_a_list(jit, device):
    for function in (
        lambda x, y: torch.vstack([x, y.sin()]) * x[0] * y[0],
        lambda x, y: torch.hstack((x, torch.ones_like(x), x * y)) * y[0, 0],
        lambda x, y: torch.mul(*torch.meshgrid([x[0], y[1]], indexing="ij")) * x * y,
    ):
        assert_same(jit(function), function, leaf(3, 3, device=device), leaf(3, 3, device=device))


def a_list_for_atleast(jit, device):
    def function(x, y):
        return torch.atleast_2d([x, y]), torch.atleast_3d((y,)), torch.atleast_1d([x, y]), torch.atleast_2d(x, y)

    args = leaf(device=device), leaf(3, device=device)
    assert_close(jit(function)(*args), function(*args))


CHECKS = [
    *(
        (check, thunder.jit)
        for check in (
            a_region_without_autocast,
            a_call_after_autocast,
            a_loss_under_autocast,
            a_reentrant_checkpoint,
            a_reentrant_checkpoint_around_more_than_the_function,
            a_checkpoint_that_drops,
            a_second_derivative,
            a_row_with_no_key,
            a_negative_scale_and_grouped_heads,
            a_float32_mask,
            tensor_unfold,
            a_summed_loss,
            products_that_thunder_leaves_to_torch,
            a_scalar_that_broadcasts,
            a_detached_scalar,
            a_detached_weight,
            an_infinite_slope_before_a_detach,
            a_backward_that_reads_no_gradient,
            a_gradient_that_a_fusion_of_forward_makes,
            tensors_in_a_list,
            a_list_for_atleast,
            an_attention_that_drops_everything,
            a_product_after_an_inductor_region,
            running_statistics,
            assigned_weights,
        )
    ),
    *(
        (check, fx)
        for check in (
            a_region_without_autocast,
            a_loss_under_autocast,
            a_checkpoint_that_drops,
            a_reentrant_checkpoint,
            a_reentrant_checkpoint_around_more_than_the_function,
            a_second_derivative,
            a_write_between_cuts,
            a_detach_after_a_cut,
            a_list_for_atleast,
        )
    ),
]


@pytest.mark.parametrize(
    ("device", "graphs"), [("cpu", False), *(pytest.param("cuda", g, marks=pytest.mark.gpu) for g in (False, True))]
)
@pytest.mark.parametrize(("check", "entry"), CHECKS)
@pytest.mark.slow
def test_the_transform_cures_it(check, entry, device, graphs):
    check(partial(entry, transforms=[ContractTransform(cuda_graphs=graphs)]), device)


@pytest.mark.parametrize(("check", "entry"), CHECKS)
@pytest.mark.slow
def test_thunder_still_has_the_fault(check, entry):
    with pytest.raises((Exception, pytest.fail.Exception)):
        check(entry, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "pick", [lambda t, i: t[i], lambda t, i: t.t()[:, i.view(200, 200)], lambda t, i: t[i, i // 16]]
)
def test_the_gradient_of_a_repeated_index_is_as_exact_as_eagers(pick):
    table, index = leaf(64, 4, device="cuda").bfloat16(), torch.randint(64, (40_000,), device="cuda")
    seed = torch.randn_like(pick(table, index))

    def gradient(function, table):
        return torch.autograd.grad(function(table, index), table, seed.to(table.dtype))[0].double()

    exact = gradient(pick, table.double())
    runners = thunder.jit(pick, transforms=[ContractTransform()]), pick, thunder.jit(pick)
    ours, eagers, thunders = ((gradient(runner, table) - exact).norm() for runner in runners)
    assert ours <= 1.5 * eagers < thunders


@pytest.mark.gpu
@pytest.mark.nvfuser
def test_a_returned_copy_is_new_memory():
    def function(x, y):
        return x.clone()[1:], torch.cat([y]), x.sin()

    inputs, runners = (
        torch.randn(2, 4, 4, device="cuda").unbind(),
        (thunder.jit(function, transforms=t) for t in ([ContractTransform()], [])),
    )
    ours, thunders = ({t.untyped_storage().data_ptr() for t in runner(*inputs)} for runner in runners)
    assert inputs[0].data_ptr() in thunders - ours
