"""What runs without graphs also runs under `cuda_graphs="auto"`, the default."""

import gc
import threading
from contextlib import contextmanager
from copy import deepcopy

import operator_sweep as sweep
import pytest
import thunder
import torch
from support import relative_error
from torch import nn

from thunder_contracts import ContractsBackend, ContractTransform, explain
from thunder_contracts.graphs import policy

pytestmark = pytest.mark.gpu
MIB = 1 << 20
STEPS = 12


@pytest.fixture(autouse=True)
def the_host_is_the_limit(monkeypatch):
    """Other tests share the card, and would make it seem busy."""
    monkeypatch.setattr(policy, "HOSTS_SHARE", 0)
    monkeypatch.setattr(policy, "SECONDS_A_REPLAY", 0)
    monkeypatch.setattr(policy, "SECONDS_A_BYTE", 0)


def model_of(width=64):
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh()))).cuda()


def jit(model):
    return thunder.jit(model, transforms=[ContractTransform()])


def train(compiled, model, steps=STEPS, rows=32):
    for _ in range(steps):
        x = torch.randn(rows, model[0].in_features, device="cuda")
        found = [torch.autograd.grad(run(x).square().sum(), list(model.parameters())) for run in (compiled, model)]
        assert max(map(relative_error, *found)) < 1e-3


def replays(compiled):
    return [graph.replays for graph in explain(compiled).graphs]


def pooled_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return sum(segment["total_size"] for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"]))


@contextmanager
def memory_left(size):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("entry", [jit, lambda m: torch.compile(m, backend="thunder_contracts")], ids=["jit", "name"])
def test_repeated_steps_are_captured_with_no_keyword(entry):
    torch.compiler.reset()
    compiled = entry(model := model_of())
    train(compiled, model, 3)
    assert replays(compiled) == []
    train(compiled, model)
    assert len(replays(compiled)) == 2
    assert min(replays(compiled)) >= 5


@pytest.mark.parametrize("entry", ["jit", "backend"])
def test_of_sizes_that_vary_only_a_few_that_repeat_are_captured(entry):
    torch.compiler.reset()
    compiled = sweep.ENTRIES[f"{entry}, any size"](model := model_of())
    for rows in range(8, 40):
        train(compiled, model, 1, rows)
    assert replays(compiled) == []
    for step in range(150):
        train(compiled, model, 1, 100 + step if step % 10 == 0 else (41, 48, 77)[step % 3])
    assert [graph.captures for graph in explain(compiled).graphs] == [3, 3]
    assert min(replays(compiled)) >= 60


def test_a_step_that_waits_for_its_kernels_is_not_captured(monkeypatch):
    monkeypatch.undo()
    compiled, x = jit(lambda x: (x @ x).tanh() @ x), torch.randn(4096, 4096, device="cuda")
    for _ in range(STEPS):
        compiled(x).sum().item()
    assert replays(compiled) == []


def test_training_and_then_evaluating_with_memory_nearly_full():
    compiled = jit(model := model_of(1024))
    with memory_left(1024 * MIB):
        train(compiled, model, rows=8192)
        torch.cuda.empty_cache()
        with torch.no_grad():  # Three of these are alive at once.
            assert model(torch.randn(64 << 10, 1024, device="cuda")).shape[0] == 64 << 10
    assert replays(compiled) == []


def test_graphs_give_their_memory_back_when_a_larger_call_needs_it():
    compiled = jit(model := model_of(1024))
    train(compiled, model, rows=4096)
    held = pooled_bytes()
    assert min(replays(compiled)) > 0
    with memory_left(512 * MIB), torch.no_grad():
        x = torch.randn(16 << 10, 1024, device="cuda")
        assert relative_error(compiled(x), model(x)) < 1e-3
    assert pooled_bytes() < held - 64 * MIB
    train(compiled, model, 2, rows=4096)


@pytest.mark.parametrize("work", [lambda: torch.rand(8, device="cuda"), torch.cuda.synchronize], ids=["draw", "wait"])
def test_another_thread_may_draw_and_synchronize(work):
    compiled, stop, errors = jit(model := model_of()), threading.Event(), []
    train(compiled, model, 1)

    def keep_working():
        try:
            while not stop.wait(1e-4):
                work()
        except RuntimeError as error:
            errors.append(error)

    for is_captured in (False, True):
        stop.clear()
        thread = threading.Thread(target=keep_working)
        thread.start()
        try:
            train(compiled, model)
        finally:
            stop.set()
            thread.join()
        assert (errors, any(replays(compiled))) == ([], is_captured)
        train(compiled, model, STEPS + 8)
    assert not any(graph.failure for graph in explain(compiled).graphs)


def test_saved_tensors_stay_valid_after_backward():
    compiled = jit(model := model_of())
    train(compiled, model)
    before, kept = replays(compiled), []

    def keep(tensor):
        kept.append((tensor, tensor.clone()))
        return tensor

    for step in range(8):
        x = torch.randn(32, 64, device="cuda")
        if step % 2:
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
                y = compiled(x)
        else:
            y = compiled(x)
            list(map(keep, y.grad_fn.saved_tensors))
        found = [torch.autograd.grad(out.square().sum(), list(model.parameters())) for out in (y, model(x))]
        assert max(map(relative_error, *found)) < 1e-3
    assert replays(compiled)[0] > before[0]
    assert all(torch.equal(*pair) for pair in kept)


def test_a_loss_beside_its_logits_is_captured_with_dropout():
    def function(x, w):
        logits = nn.functional.dropout(x, 0.5) @ w
        return logits.sum(), logits

    x, w = torch.ones(16, 64, device="cuda", requires_grad=True), torch.eye(64, device="cuda")
    compiled, masks = jit(function), set()
    for _ in range(STEPS):
        loss, logits = compiled(x, w)
        torch.testing.assert_close(torch.autograd.grad(loss, x)[0], logits)
        masks.add(str(logits.tolist()))
    assert len(masks) == STEPS
    assert len(replays(compiled)) == 2
    assert min(replays(compiled)) > 0


def test_inference_and_a_side_stream():
    compiled, x = jit(model := model_of()), torch.randn(32, 64, device="cuda")
    with torch.inference_mode():
        results = [compiled(x * step) for step in range(STEPS)]
        torch.testing.assert_close(results, [model(x * step) for step in range(STEPS)], rtol=1e-4, atol=1e-4)
        before = replays(compiled)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
    assert replays(compiled) == before != []


def test_layers_that_share_a_compiled_function_each_replay_their_own_graphs():
    torch.compiler.reset()
    model = nn.Sequential(*(Block() for _ in range(12))).cuda()
    backend, eager = ContractsBackend(), deepcopy(model)
    for block in model:
        block.compile(backend=backend)
    for step in range(8):
        x, before = torch.randn(32, 64, device="cuda", requires_grad=True), step and sum(replays(backend))
        found = [torch.autograd.grad(run(x).square().sum(), list(run.parameters())) for run in (model, eager)]
        assert max(map(relative_error, *found)) < 1e-3
    assert sum(replays(backend)) - before == 2 * len(model)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return x + self.linear(x).tanh()


def test_a_function_that_goes_over_to_graphs_after_the_next_one_costs_no_second_pool():
    first, second = model_of(), model_of()
    transform = ContractTransform(cuda_graphs=True)
    early, late = (thunder.jit(model, transforms=[transform]) for model in (second, first))
    parameters = [*first.parameters(), *second.parameters()]
    for step in range(10):
        x = torch.randn(32, 64, device="cuda")
        losses = early((late if step > 3 else first)(x)).square().sum(), second(first(x)).square().sum()
        assert max(map(relative_error, *(torch.autograd.grad(loss, parameters) for loss in losses))) < 1e-3
    assert min(replays(early)) >= 8
    assert len([pool for pools in transform._pools._pools.values() for pool in pools._pools.values()]) == 1
