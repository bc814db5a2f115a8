import copy

import pytest
import thunder
import torch
from gpu_support import jit, operators
from support import relative_error
from thunder.tests.nanogpt_model import GPT, GPTConfig

from thunder_contracts.examples import train_gpt

pytestmark = pytest.mark.gpu


def nanogpt():
    return GPT(GPTConfig(block_size=256, vocab_size=512, n_layer=4, n_head=8, n_embd=512)).cuda().bfloat16()


def batches(steps):
    return (torch.randint(512, (steps, 4, 1)) + torch.arange(257)).cuda() % 512


def loss_of(model, batch):
    return model(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())[1]


@pytest.mark.parametrize("setup", ["default", "default, no rebind"])
def test_nanogpt_gradients_are_as_good_as_eagers(setup):
    model, (batch,) = nanogpt(), batches(1)

    def gradient(runner):
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss_of(runner, batch), list(runner.parameters()))])

    exact, compiled = gradient(copy.deepcopy(model).float()), jit(model, setup)
    eager, stock, ours = (relative_error(gradient(m), exact) for m in (model, thunder.jit(model), compiled))
    print(f"nanoGPT gradient error: eager {eager:.4f}, stock Thunder {stock:.4f}, with contracts {ours:.4f}")
    assert "cudnn" in operators(compiled, backward=True)
    assert ours < 3 * eager < stock


@pytest.mark.parametrize("setup", ["default", "default, no rebind"])
def test_nanogpt_loss_follows_eagers(setup):
    model, data = nanogpt(), batches(50)

    def curve(runner):
        optimizer, losses = torch.optim.AdamW(runner.parameters(), lr=1e-4), []
        for batch in data:
            optimizer.zero_grad()
            losses.append(loss_of(runner, batch))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach().float()

    eager, ours = curve(copy.deepcopy(model)), curve(jit(copy.deepcopy(model), setup))
    print(f"nanoGPT loss: eager {eager[0]:.3f} to {eager[-1]:.3f}, with contracts {ours[0]:.3f} to {ours[-1]:.3f}")
    assert eager[-1] < eager[0] / 2
    torch.testing.assert_close(ours, eager, rtol=0.03, atol=0)


def test_the_main_job():
    history, compiled = train_gpt.train("cuda", steps=3)
    errors = {name: max(error for _, error in steps) for name, steps in history.items()}
    assert errors[train_gpt.OURS] < 3 * errors[train_gpt.EAGER] < errors[train_gpt.STOCK]
    assert "cudnn" in operators(compiled, backward=True)
