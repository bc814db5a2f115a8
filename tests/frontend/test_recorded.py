"""All that Dynamo records besides operators: contexts, higher-order operators, streams, and what goes to Inductor."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from programs_through_dynamo import assert_as_eager, trained
from support import Reversed
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from thunder_contracts import ContractsBackend, contiguous, contract, explain
from thunder_contracts.examples.cpu_attention import cpu_attention_ex

pytestmark = pytest.mark.versions
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WHOLE = ["a whole graph"]


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def without_gradients(x):
    with torch.no_grad():
        constant = torch.sinc(x)
        with torch.enable_grad():
            y = x.contiguous().cos()
    with torch.inference_mode():
        other = x.narrow(0, 0, 1) * 2
    return y * constant, constant, other.clone()


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        y = torch.addbmm(x, x[None], x[None]) + torch.addmm(x, x, x)
        with torch.autocast("cpu", enabled=False):
            z = torch.sinc(x @ x)
        return y, z, F.mse_loss(y, z), torch.cdist(y, y + 1)


@pytest.mark.parametrize("function", [without_gradients, under_autocast])
def test_modes_inside_a_graph(function):
    assert_as_eager(function, trained(4, 4), tolerance=0.05 if function is under_autocast else None)


def test_a_gradient_mode_lasts_over_a_graph_break_and_no_longer():
    seen = []

    def function(x):
        y = x.sin()
        torch.set_grad_enabled(False)
        z = y * 2
        torch.compiler.disable(lambda: seen.append(torch.is_grad_enabled()))()
        torch.set_grad_enabled(True)
        return z + y

    assert_as_eager(function, trained(3), fullgraph=False, outside=["graph break"])
    assert not any(seen)


class Same(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x


class Masked(torch.autograd.Function):
    """It writes in both passes, and returns gradients that autograd must sum and cast."""

    @staticmethod
    def forward(ctx, x, bias, factor):
        y = x + bias
        y.clamp_(min=0)
        ctx.save_for_backward(y)
        ctx.factor, sign = factor, y.sign()
        ctx.mark_non_differentiable(sign)
        return y, sign, y.argmax()

    @staticmethod
    def backward(ctx, gradient, *others):
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0] == 0] = 0.5
        return gradient.mul_(ctx.factor), gradient.double(), None


class Overwriting(torch.autograd.Function):
    """Its backward writes through a view, and over what forward has saved."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        (slope,) = ctx.saved_tensors
        slope.mul_(gradient)[0].mul_(2)
        return slope


class Attending(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return attend(x)

    @staticmethod
    def backward(ctx, gradient):
        return attend(gradient)


@torch.library.custom_op("frontend_tests::squared", mutates_args=())
def squared(x: torch.Tensor) -> torch.Tensor:
    return (x * x).contiguous()


squared.register_fake(lambda x: x.new_empty(x.shape))
squared.register_autograd(lambda ctx, gradient: gradient * 3)

AUTOGRAD_FUNCTIONS = {
    "view": lambda x: Reversed.apply(x) * x.sin(),
    "returned argument": lambda x: (Same.apply(x), x.sin()),
    "a slice for an operator that reads strides": lambda x: squared(Masked.apply(x, x[0], 3)[0][:, :1]),
    "writes": lambda x: Masked.apply(x, x[0] * 2, 3),
    "overwrites": lambda x: Overwriting.apply(x * 2) * x,
    "checkpointed": lambda x: checkpoint(lambda x: Masked.apply(x.sin(), x[0], 3)[0].cos(), x, use_reentrant=False),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", AUTOGRAD_FUNCTIONS)
def test_an_autograd_function_has_its_own_backward(name, device):
    assert_as_eager(AUTOGRAD_FUNCTIONS[name], trained(4, 4, device=device))


def test_executors_claim_the_calls_in_both_passes_of_an_autograd_function():
    backend = ContractsBackend(executors=[cpu_attention_ex])
    assert_as_eager(lambda x: Attending.apply(x), trained(1, 2, 4, 8), backend=backend)
    assert {(e.direction, e.op) for e in explain(backend).edges} == {
        (way, "cpu_attention") for way in ("forward", "backward")
    }


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ gradient


def test_the_backward_of_an_autograd_function_does_not_have_forwards_autocast():
    assert_as_eager(torch.autocast("cpu", torch.bfloat16)(lambda x: Product.apply(x)), trained(4, 4))


def test_hooks():
    layer = torch.nn.Linear(4, 4)
    layer.register_forward_hook(lambda module, args, result: result * 2)

    def function(x):
        x.register_hook(lambda gradient: gradient * 3)
        return layer(x).sin()

    assert_as_eager(function, trained(4, 4))


def test_a_checkpoint_saves_what_its_policy_says():
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE

    def saved(**options):
        def function(x, weight):
            return checkpoint(lambda x: (x.sin() @ weight).sin().cos().sum(), x, use_reentrant=False, **options)

        shapes, args = [], (trained(3, 4), trained(4, 5))
        assert_as_eager(function, *args)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(tuple(t.shape)), lambda t: t):
            torch.compile(function, backend=ContractsBackend())(*args)
        return sorted(shapes)

    assert saved() == [(3, 4), (4, 5)]
    assert saved(context_fn=partial(create_selective_checkpoint_contexts, policy)) == [(3, 4), (3, 5), (4, 5)]


def test_a_checkpoint_around_a_norm_with_dynamic_shapes():
    norm = torch.nn.LayerNorm(4)
    assert_as_eager(lambda x: checkpoint(norm, x, use_reentrant=False), trained(3, 4), dynamic=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sign", [1, -1])
def test_cond(sign, device):
    def function(x, weight):
        return torch.cond(x.sum() > 0, lambda x: (x @ weight).sin(), lambda x: x.cos(), (x * 2,)) * 2

    assert_as_eager(
        function, (sign * torch.rand(4, 4, device=device)).requires_grad_(), trained(4, 4, device=device).mT
    )


def test_executors_claim_the_calls_in_a_branch():
    backend = ContractsBackend(executors=[cpu_attention_ex])
    x = torch.rand(1, 2, 4, 8)
    assert_as_eager(lambda x: torch.cond(x.sum() > 0, attend, lambda x: x * 2, (x,)), x, backend=backend)
    assert "cpu_attention" in {edge.op for edge in explain(backend).edges}


def test_while_loop():
    def function(x):
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin()), (torch.tensor(0), x * 2))

    assert_as_eager(function, torch.randn(4))


@pytest.mark.parametrize("device", DEVICES)
def test_flex_attention(device):
    causal = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 128, 128, device=device)
    slopes = torch.rand(2, device=device)

    def biased(score, batch, head, row, column):
        return score + slopes[head] * (column - row)

    def function(x):
        return flex_attention(x.sin(), x.transpose(1, 2).cos().transpose(1, 2), x, biased, causal) * 2

    assert_as_eager(function, torch.randn(1, 2, 128, 64, device=device, requires_grad=device == "cuda"), tolerance=2e-3)


def per_sample(x):
    return torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (per_sample, torch.randn(3, 4), "torch.func"),
        (lambda x: x[x > 0].sum() * x, trained(3, 4), "depends on a tensor's values"),
        (lambda x: (x * 2).as_strided_((2, 2), (1, 2)) + 1, torch.randn(3, 4), "as_strided_"),
    ],
)
def test_a_graph_that_no_trace_can_hold_goes_to_inductor_whole(function, x, reason):
    (entry,) = explain(assert_as_eager(function, x, outside=WHOLE)).outside
    assert (entry.runs_in, entry.source.partition(":")[0]) == ("inductor", __file__)
    assert reason in entry.reason


@torch.library.custom_op("frontend_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided(x.shape, (x.shape[1], 1)) * 2


doubled.register_fake(lambda x: x.new_empty(x.shape))
doubled.register_autograd(lambda ctx, gradient: doubled(gradient.t().contiguous().t()))
contract(doubled, needs={"x": contiguous})


@pytest.mark.slow
def test_a_contract_holds_in_both_passes_of_a_graph_with_a_tensor_subclass():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: doubled(x.t()), backend=ContractsBackend(), fullgraph=True)
    x, gradient = (TwoTensor(torch.randn(3, 3), torch.randn(3, 3)) for _ in range(2))
    y = compiled(x.requires_grad_())
    y.backward(gradient)
    torch.testing.assert_close((y.a, x.grad.b), (2 * x.a.t(), 2 * gradient.b.t()))
    report = explain(compiled)
    assert "TwoTensor" in report.outside[0].reason
    assert {total.direction for total in report.totals} == {"forward", "backward"}


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_streams_and_events_keep_their_order(graphs):
    side, done = torch.cuda.Stream(), torch.cuda.Event()

    def function(x, early):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(early)
            done.record()
        done.wait()
        return x[-1] * 2

    torch.compiler.reset()
    compiled = torch.compile(function, backend=ContractsBackend(cuda_graphs=graphs))
    x, early = torch.zeros(1 << 26, device="cuda"), torch.zeros(1, device="cuda")
    torch.cuda.synchronize()
    for step in range(1, 9):
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            early.add_(1)
        result, total = compiled(x, early), step * (step + 1) / 2
        with torch.cuda.stream(side):
            later = x[-1].clone()
        torch.cuda.synchronize()
        assert (result.item(), later.item()) == (2 * total, total)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert {entry.op for entry in explain(compiled).outside} <= {"graph break"}
