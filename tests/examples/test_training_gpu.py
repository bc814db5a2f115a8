import copy

import pytest
import thunder
import torch
from gpu_support import TOLERANCE, counts, graphed, jit, operators
from support import relative_error
from thunder.tests.nanogpt_model import GPT, GPTConfig

from thunder_contracts import explain
from thunder_contracts.examples import gpt, train_gpt

pytestmark = pytest.mark.gpu


def nanogpt(dropout=0.0):
    return (
        GPT(GPTConfig(block_size=256, vocab_size=512, n_layer=2, n_head=8, n_embd=512, dropout=dropout))
        .cuda()
        .bfloat16()
    )


def batches(steps):
    return (torch.randint(512, (steps, 4, 1)) + torch.arange(257)).cuda() % 512


def loss_of(model, batch):
    return model(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())[1]


def gradient_errors(model, runner):
    """Return the gradient errors of `runner` and of bfloat16 eager, against float32 eager."""
    (batch,) = batches(1)

    def gradient(m):
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss_of(m, batch), list(m.parameters()))])

    exact = gradient(copy.deepcopy(model).float())
    return relative_error(gradient(runner), exact), relative_error(gradient(model), exact)


def losses(runner, data):
    optimizer, curve = torch.optim.AdamW(runner.parameters(), lr=1e-4), []
    for batch in data:
        optimizer.zero_grad()
        curve.append(loss_of(runner, batch))
        curve[-1].backward()
        optimizer.step()
    return torch.stack(curve).detach().float()


def test_stock_thunder_gets_nanogpts_gradients_wrong():
    model = nanogpt()
    stock, eager = gradient_errors(model, thunder.jit(model))
    print(f"nanoGPT gradient error: stock Thunder {stock:.4f}, eager {eager:.4f}")
    assert stock > 10 * eager


@pytest.mark.parametrize("setup", ["default", "default, no rebind"])
def test_nanogpt_has_eagers_gradients_and_loss(setup):
    model, data = nanogpt(), batches(50)
    compiled = jit(copy.deepcopy(model), setup)
    error, eagers = gradient_errors(model, compiled)
    ours, eager = losses(compiled, data), losses(model, data)
    print(
        f"nanoGPT, {setup}: gradient error {error:.4f} (eager {eagers:.4f}), last loss {ours[-1]:.3f} ({eager[-1]:.3f})"
    )
    assert "cudnn" in operators(compiled, backward=True)
    assert error < 3 * eagers
    assert eager[-1] < eager[0] / 2
    torch.testing.assert_close(ours, eager, rtol=0.03, atol=0)


def accumulated(runner, data):
    """Return the loss and the reserved memory at each step of two batches."""
    optimizer, curve, memory = torch.optim.AdamW(runner.parameters(), lr=3e-5), [], []
    for pair in data.split(2):
        optimizer.zero_grad()
        for batch in pair:
            loss = loss_of(runner, batch)
            loss.backward()
        optimizer.step()
        curve.append(loss.item())
        memory.append(torch.cuda.memory_reserved())
    return torch.tensor(curve), memory


def test_nanogpt_trains_with_graphs_as_without():
    model, data = nanogpt(), batches(400)
    compiled = graphed(copy.deepcopy(model))
    (ours, memory), (plain, _) = accumulated(compiled, data), accumulated(jit(model), data)
    print(f"nanoGPT with graphs: loss {ours[0]:.3f} to {ours[-1]:.3f} ({plain[-1]:.3f} without), {counts(compiled)}")
    torch.testing.assert_close(ours, plain, rtol=0.03, atol=0)
    assert plain[-1] < plain[0] / 2
    assert counts(compiled) == [(1, 399)] * 2
    assert len(set(memory[5:])) == 1


def test_nanogpt_with_dropout_and_graphs_has_one_curve_for_one_seed():
    model, data = nanogpt(dropout=0.2), batches(20)
    start, compiled = copy.deepcopy(model.state_dict()), graphed(model)

    def curve(seed):
        model.load_state_dict(start)
        torch.manual_seed(seed)
        return accumulated(compiled, data)[0]

    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        first, again, other = curve(1), curve(1), curve(2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert counts(compiled) == [(1, 59)] * 2


def test_the_main_job():
    history, compiled = train_gpt.train("cuda", steps=3)
    errors = {name: max(error for _, error in steps) for name, steps in history.items()}
    assert errors[train_gpt.OURS] < 3 * errors[train_gpt.EAGER] < errors[train_gpt.STOCK]
    assert "cudnn" in operators(compiled, backward=True)


@pytest.mark.parametrize("graphs", [False, True])
def test_each_gradient_of_the_example_gpt_under_autocast(graphs):
    model = gpt.GPT(vocabulary=256, length=192, width=256, heads=4, layers=1).cuda()
    compiled = jit(model, cuda_graphs=graphs)
    for tokens in torch.randint(256, (3, 16, 129), device="cuda"):
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled(tokens[:, :-1], tokens[:, 1:])
        actual, exact = (
            torch.autograd.grad(each, list(model.parameters())) for each in (loss, model(tokens[:, :-1], tokens[:, 1:]))
        )
        assert max(map(relative_error, actual, exact)) < TOLERANCE
    assert not explain(compiled).reroutes
