"""What Thunder lacks runs in torch, inside the graph's one trace."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from programs_through_dynamo import assert_as_eager, trained

from thunder_contracts import ContractsBackend, contiguous, contract, explain, inductor_ex
from thunder_contracts.examples.cpu_attention import cpu_attention_ex

pytestmark = pytest.mark.versions
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def lines(backend, backward=False):
    (info,) = backend.subgraph_infos
    (function,) = info.thunder_compiled_fns
    return (thunder.last_backward_traces if backward else thunder.last_traces)(function)[-1].bound_symbols


def names(backend, backward=False):
    return [line.sym.name for line in lines(backend, backward)]


def relaid(x):
    y = x * 2
    y.unsqueeze_(0).transpose_(0, 2)
    y.mul_(3)
    return y


def into_an_argument(x):
    out = torch.empty(4, 4, device=x.device)
    torch.cumsum(x.detach(), 0, out=out)
    return out * x


def written_through_views(x):
    y = x.sin()
    y.narrow(0, 1, 2).mT.hsplit(2)[0].sinc_()
    y.unflatten(1, (2, 2)).swapaxes(0, 1)[0].fill_(3)
    return y * x


def written_at_once(x):
    ys = [x * 2, (x * 3).cos()]
    torch._foreach_mul_(ys, 3)
    x.index_add_(0, torch.tensor([0, 0], device=x.device), ys[0][:2])
    return ys


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.x**2 * gradient


@torch.compiler.allow_in_graph
def cubed(x):
    return Cube.apply(x) if x.requires_grad else x.sin()


FUNCTIONS = {
    "pointwise": lambda x: torch.sinc(x) * torch.special.i0(x) + F.softplus(x),
    "no gradient in Thunder": lambda x: x.round() + x.remainder(0.7) + torch.ones(4, device=x.device).trunc(),
    "reduction": lambda x: F.smooth_l1_loss(x, x.flip(0).detach()) + x.logsumexp(0),
    "constructors": lambda x: x * torch.linspace(1, 2, 4, device=x.device) + torch.eye(4, device=x.device),
    "several results": lambda x: (*torch.linalg.slogdet(x), *x.cummax(0), torch.aminmax(x.detach())),
    "history": lambda x: torch.linalg.inv(x @ x.T + 3 * torch.eye(4, device=x.device)) * 2,
    "transposed convolution": lambda x: F.conv_transpose1d(x.sin()[None], x[:, :, None].cos(), stride=2),
    "complex": lambda x: torch.view_as_real(torch.fft.rfft(x)),
    "strides": lambda x: x.sin().t().as_strided((2, 3), (1, 4), 1) * 2,
    "methods": lambda x: x.new_ones(4) * x.max(x.mT).diff(dim=0, prepend=x[:1]) + x.data + x.bool().int(),
    "broadcast copy": lambda x: x.sin().copy_(x[:1]),
    "sampling": lambda x: x.gather(1, torch.multinomial(x.softmax(1), 1)),
    "assertion": lambda x: (torch._assert_async((x == x).all()), x * 2)[1],
    "a user's function": lambda x: cubed(x) * 2,
    "relaid": relaid,
    "out": into_an_argument,
    "views": written_through_views,
    "foreach": written_at_once,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_gives_eagers_results_from_one_trace(name, device):
    backend = assert_as_eager(FUNCTIONS[name], trained(4, 4, device=device))
    assert [len(info.thunder_compiled_fns) for info in backend.subgraph_infos] == [1]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_so_it_does_without_gradients_and_on_another_layout(name):
    with torch.inference_mode():
        assert_as_eager(FUNCTIONS[name], torch.randn(4, 4).t())


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [lambda x: x.sigmoid() * F.mish(x).clamp(0, 1), lambda x: x * x.logsumexp(0), FUNCTIONS["broadcast copy"]],
    ids=["pointwise", "reduction", "broadcast copy"],
)
def test_a_fusion_takes_it_and_its_gradient(function):
    backend = assert_as_eager(function, trained(4, 4), backend=ContractsBackend(executors=[inductor_ex]))
    assert not [name for name in names(backend) + names(backend, True) if name.startswith(("torch_s", "gradient_of"))]
    assert not explain(backend).reroutes


def test_an_assertion_on_a_tensor_runs_in_forward():
    compiled = torch.compile(FUNCTIONS["assertion"], backend=ContractsBackend(), fullgraph=True)
    compiled(trained(3))
    with pytest.raises(RuntimeError, match="nonzero"):
        compiled(torch.full((3,), torch.nan, requires_grad=True))


def test_a_gradient_that_reads_no_value_saves_none():
    x = trained(4, 4).clone()
    y = torch.compile(lambda x: x.roll(1, 0).cumsum(1), backend=ContractsBackend())(x)
    x.detach().zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], torch.arange(4.0, 0, -1).expand(4, 4))


def test_a_write_to_an_input_without_gradients_copies_nothing():
    def function(cache, x):
        cache.scatter_(0, torch.zeros(1, 4, dtype=torch.int64), x.sin(), reduce="add")
        return cache * 2

    backend = assert_as_eager(function, torch.randn(4, 4), torch.randn(1, 4))
    assert not any("store" in name or "copy" in name for name in names(backend))


def test_draws_are_neither_merged_nor_repeated():
    def function(x):
        noisy = torch.utils.checkpoint.checkpoint(
            lambda x: (x * torch.poisson(x.abs() * 9)).sin(), x, use_reentrant=False
        )
        return noisy, torch.poisson(x.abs() * 9) - torch.poisson(x.abs() * 9)

    assert_as_eager(function, trained(4, 4))


def test_the_attention_inside_multi_head_attention_is_claimed():
    layer = torch.nn.MultiheadAttention(16, 2, batch_first=True)
    backend = ContractsBackend(executors=[cpu_attention_ex])
    assert_as_eager(lambda x: layer(x, x, x, need_weights=False)[0], trained(2, 4, 16), backend=backend)
    assert "cpu_attention" in names(backend)


@pytest.mark.parametrize("has_contract", [False, True])
def test_a_custom_operator_is_asked_only_for_the_gradients_that_are_needed(has_contract):
    asked = []

    @torch.library.custom_op(f"frontend_tests::product{int(has_contract)}", mutates_args=())
    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        asked.append(a.stride())
        return (a * b).contiguous()

    def backward(ctx, gradient):
        asked.append(ctx.needs_input_grad)
        return gradient * ctx.saved_tensors[1], gradient * ctx.saved_tensors[0]

    product.register_fake(lambda a, b: a.new_empty(a.shape))
    product.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    if has_contract:
        contract(product, needs={"a": contiguous})
    compiled = torch.compile(lambda a, b: product(a.sin().t()[::2], b), backend=ContractsBackend(), fullgraph=True)
    compiled(trained(4, 4), torch.randn(2, 4)).sum().backward()
    assert asked == [(4, 1) if has_contract else (2, 4), (True, False)]
    assert bool(explain(compiled).uncontracted) is not has_contract


def test_a_write_that_autograd_does_not_see():
    weight, indices = torch.full((3, 2), 2.0), torch.tensor([1])
    layers = [torch.nn.Embedding(3, 2, max_norm=1.0, _weight=weight.clone()) for _ in range(2)]
    for run in (torch.compile(layers[0], backend=ContractsBackend()), layers[1]):
        run(indices).square().sum().backward()
    torch.testing.assert_close(*((layer.weight, layer.weight.grad) for layer in layers))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i] * 2,
        lambda x, i: x[i : i + 2].sin(),
        lambda x, i: x[-1] + x[:2] + x[::2].sum(0),
        lambda x, i: x.chunk(2)[1],
    ],
)
def test_the_gradient_of_a_slice_follows_symbolic_sizes_and_positions(function):
    torch.compiler.reset()
    compiled = torch.compile(function, backend=ContractsBackend(cache="symbolic values"), dynamic=True)
    for rows, index in ((6, 2), (8, 4), (10, 3)):
        x = trained(rows, 3)
        torch.testing.assert_close(
            *((y := run(x, index), torch.autograd.grad(y.sum(), x)) for run in (compiled, function))
        )
    assert [compilation.count for compilation in explain(compiled).compilations] == [1]


def test_an_index_with_no_axes():
    def function(x, index):
        y = x * 2
        y[index] = 0
        return x[index].sin() + y

    for index in range(3):
        assert_as_eager(function, trained(3, 2), torch.tensor(index))


def test_a_number_that_is_read_from_a_tensor():
    assert_as_eager(lambda x, n: x * (n.item() * 2 + 1) + x.sum().item(), trained(4), torch.tensor(3))


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_the_step_of_an_optimizer(optimizer, foreach, device):
    def run(wrap):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4, device=device)
        its = optimizer(model.parameters(), 0.1, foreach=foreach, weight_decay=0.1)
        step = wrap(lambda: its.step())
        for _ in range(3):
            model(torch.randn(2, 4, device=device)).square().sum().backward()
            step()
            its.zero_grad()
        return list(model.parameters())

    torch.compiler.reset()
    backend = ContractsBackend()
    torch.testing.assert_close(run(lambda step: torch.compile(step, backend=backend)), run(lambda step: step))
    assert {entry.op for entry in explain(backend).outside} <= {"graph break"}
