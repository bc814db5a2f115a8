"""Graphs give their memory back and share it, and no result is overwritten for that. `benchmarks/` has the figures."""

import gc
import random

import pytest
import thunder
import torch
from gpu_support import counts, graphed

from thunder_contracts import ContractTransform

pytestmark = pytest.mark.gpu

CLOSE = {"atol": 2e-3, "rtol": 1e-3}


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def loss(x, w):
    return ((x @ w).tanh() @ w.t()).sin().mean(0).sum()


def weight(rows, columns):
    return (torch.randn(rows, columns, device="cuda") / rows**0.5).requires_grad_()


def check(compiled, x, w):
    torch.testing.assert_close(*(torch.autograd.grad(f(x, w), w) for f in (compiled, loss)), **CLOSE)


def test_deleting_a_function_gives_its_memory_back():
    def life():
        compiled, w = graphed(loss, "torch"), weight(512, 2048)
        for _ in range(3):
            check(compiled, torch.randn(4096, 512, device="cuda"), w)
        assert counts(compiled) == [(1, 2)] * 2

    life()
    before = reserved()
    for _ in range(3):
        life()
    assert reserved() <= before


@pytest.mark.parametrize("step", [1, -1], ids=["rising", "falling"])
def test_many_shapes_reserve_at_most_twice_what_the_largest_does(step):
    def growth(sizes):
        before, compiled = reserved(), graphed(loss, "torch")
        for rows in sizes:
            for _ in range(4):
                check(compiled, torch.randn(rows, 512, device="cuda"), w)
            assert all(replays for _, replays in counts(compiled))
        return reserved() - before

    w, sizes = weight(512, 2048), range(4096, 8192, 512)
    growth(sizes[:1])  # This makes the workspaces, which stay.
    assert growth(sizes[::step]) <= 2 * growth(sizes[-1:])


def test_backward_reuses_what_forward_saved_unless_the_graph_is_retained():
    compiled, w = graphed(loss, "torch"), weight(64, 256)
    for retain in (False, False, False, True, True, True, False, True):
        x = torch.randn(128, 64, device="cuda")
        expected, value = torch.autograd.grad(loss(x, w), w), compiled(x, w)
        for again in (True, True, False)[0 if retain else 2 :]:
            torch.testing.assert_close(torch.autograd.grad(value, w, retain_graph=again), expected, **CLOSE)
    assert [captures for captures, _ in counts(compiled)] == [1, 2]


def test_saved_tensors_outlive_the_function_that_made_them():
    compiled, w, x = graphed(loss, "torch"), weight(512, 2048), torch.randn(1024, 512, device="cuda")
    for _ in range(3):
        check(compiled, x, w)
    value = compiled(x, w)
    del compiled
    reserved()
    bystanders = [torch.full((2 << 20,), torch.nan, device="cuda") for _ in range(16)]
    torch.testing.assert_close(*(torch.autograd.grad(v, w) for v in (value, loss(x, w))), **CLOSE)
    assert all(tensor.isnan().all() for tensor in bystanders)


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_forwards_and_backwards_gives_eagers_gradients(seed):
    def cut(x, w):
        y = (x @ w).tanh()
        return loss(y[:, [*range(512)]], w) + y.square().mean()

    def chained(f):
        return lambda x, w: f(loss)(x * f(cut)(x, w).tanh(), w)

    rng, transform, w = random.Random(seed), ContractTransform(cuda_graphs=True), weight(512, 1024)
    jitted = {f: thunder.jit(f, executors=[], transforms=[transform]) for f in (loss, cut)}
    programs, waiting = [(f, jitted[f]) for f in jitted] + [(chained(lambda f: f), chained(jitted.get))], []
    for _ in range(250):
        if waiting and rng.random() < 0.4 + 0.15 * len(waiting):
            index, retain = rng.randrange(len(waiting)), rng.random() < 0.15
            value, expected = waiting[index] if retain else waiting.pop(index)
            torch.testing.assert_close(torch.autograd.grad(value, w, retain_graph=retain), expected, **CLOSE)
        else:
            (eager, compiled), x = rng.choice(programs), torch.randn(rng.choice([256, 8192]), 512, device="cuda")
            waiting.append((compiled(x, w), torch.autograd.grad(eager(x, w), w)))
    assert all(replays for f in jitted.values() for _, replays in counts(f)[:1])
