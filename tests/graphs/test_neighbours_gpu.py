"""CUDA graphs beside other code: Inductor's graphs, other threads, autograd's checks and torch's settings."""

import gc
import threading
from functools import partial

import pytest
import thunder
import torch
from gpu_support import assert_matches, counts, graphed, operators, qkv, randn
from support import relative_error
from torch.nn.functional import conv2d, cross_entropy, dropout, linear, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from thunder_contracts import ContractTransform, capturable, fresh

pytestmark = pytest.mark.gpu


def floats(*shape):
    return randn(*shape, dtype=torch.float32)


def on_every_stream(work):
    """torch hands out 32 streams in turn."""
    for _ in range(32):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            work()
    torch.cuda.synchronize()


def test_a_replay_writes_to_no_workspace_that_inductor_has_freed():
    def function(a, b):
        """Long inner sizes make cuBLAS and cuBLASLt split the sum, through their workspaces."""
        return a.mT @ a, b.mT @ b, linear(b.mT, a.mT, a[0])

    a, b = randn(32768, 640) / 16, randn(32768, 64) / 16
    on_every_stream(lambda: function(a, b))
    compiled = graphed(function, "torch")
    for _ in range(3):
        compiled(a, b)
    other = torch.compile(lambda x: x @ x, mode="reduce-overhead")
    for _ in range(3):
        other(randn(64, 64))
    gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.ones(size, device="cuda") for size in (8 << 20, 1 << 18) for _ in range(40)]
    assert all(relative_error(*pair) < 0.02 for pair in zip(compiled(a, b), function(a, b)))
    assert all(tensor.eq(1).all() for tensor in bystanders)
    assert counts(compiled) == [(1, 3)]


def test_a_replay_outlives_the_caches_of_plans():
    from thunder.executors import cudnn_sdpa

    from thunder_contracts.kernels.attention import plans

    for setup in ("default", "default, no rebind"):
        compiled = graphed(scaled_dot_product_attention, setup)
        for call in range(5):
            if call == 3:
                plans.forward_plan.cache_clear()
                plans.backward_plan.cache_clear()
                cudnn_sdpa._cudnnex_cache.clear()
                gc.collect()
            assert_matches(compiled, scaled_dot_product_attention, qkv())
        assert counts(compiled) == [(1, 4)] * 2


def test_work_that_another_thread_queues_during_a_capture_runs_once():
    streams, totals = [torch.cuda.Stream() for _ in range(32)], torch.zeros(32, device="cuda")
    cells, stop, rounds = totals.unbind(), threading.Event(), []

    def load():
        while not stop.is_set():
            for stream, cell in zip(streams, cells):
                with torch.cuda.stream(stream):
                    cell.add_(1)
            rounds.append(True)

    def function(x):
        for _ in range(40):
            x = (x @ x.mT).tanh()
        return x

    compiled, x, loader = graphed(function, "torch"), floats(64, 64), threading.Thread(target=load)
    compiled(x)
    torch.cuda.synchronize()
    loader.start()
    compiled(x)
    assert loader.is_alive()
    stop.set()
    loader.join()
    torch.testing.assert_close(compiled(x), function(x), atol=1e-3, rtol=1e-3)
    torch.cuda.synchronize()
    assert totals.eq(len(rounds)).all()
    assert counts(compiled) == [(1, 2)]


def with_a_view_of_the_result(x, w):
    y = (x @ w / 8).exp()
    return y * 2, y[0]


@pytest.mark.parametrize(
    ("function", "spoil"),
    [
        (lambda x, w: [(x @ w).sin()], lambda x, w, outputs: x.mul_(2)),
        (lambda x, w: [(x[:, 0] @ w).sin()], lambda x, w, outputs: x.mul_(2)),
        (lambda x, w: [(x @ w @ w.t() / 32).sin()], lambda x, w, outputs: w.mul_(1.1)),
        (with_a_view_of_the_result, lambda x, w, outputs: outputs[1].detach().zero_()),
    ],
    ids=["input", "view of an input", "view of a weight", "view of a result"],
)
def test_a_write_between_the_passes_raises_or_leaves_the_gradient_alone(function, spoil):
    compiled, w = graphed(function, "torch"), floats(32, 32).requires_grad_()
    for _ in range(5):
        x = floats(4, 8, 32)
        expected, outputs = torch.autograd.grad(function(x, w)[0].sum(), w), compiled(x, w)
        total = outputs[0].sum()
        with torch.no_grad():
            spoil(x, w, outputs)
        try:
            actual = torch.autograd.grad(total, w)
        except RuntimeError as error:
            actual = expected if "modified by an inplace operation" in str(error) else None
        torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-3)
    assert counts(compiled)[0][1] >= 2


@pytest.mark.parametrize(
    ("owner", "name", "function", "shapes", "dtype"),
    [
        (torch.backends.cuda.matmul, "allow_tf32", torch.matmul, [(256, 256)] * 2, torch.float32),
        (torch.backends.cudnn, "allow_tf32", conv2d, [(8, 64, 16, 16), (64, 64, 3, 3)], torch.float32),
        (torch.backends.cudnn, "enabled", conv2d, [(8, 64, 16, 16), (64, 64, 3, 3)], torch.float32),
        (torch.backends.cuda.matmul, "allow_fp16_accumulation", torch.matmul, [(512, 4096), (4096, 512)], torch.half),
    ],
)
def test_a_graph_is_tied_to_the_settings_that_chose_its_kernels(owner, name, function, shapes, dtype, monkeypatch):
    compiled, inputs = graphed(function, "torch"), [randn(*shape, dtype=dtype) for shape in shapes]
    for on in (True, False, True):
        monkeypatch.setattr(owner, name, on)
        for _ in range(3):
            assert torch.equal(compiled(*inputs), function(*inputs))
    assert counts(compiled) == [(2, 7)]


def test_deterministic_mode_does_not_fill_a_buffer_after_its_input_was_copied_in():
    def function(x):
        return x.sin() * 2

    compiled = graphed(function, "torch")
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(4):
            x = floats(8, 8)
            torch.testing.assert_close(compiled(x), function(x))
    finally:
        torch.use_deterministic_algorithms(False)
    assert counts(compiled) == [(1, 3)]


@pytest.mark.parametrize("with_mask", [False, True], ids=["flash", "memory-efficient"])
def test_atens_attention_under_checkpointing_and_with_many_forwards(with_mask):
    def block(x, mask=None):
        return scaled_dot_product_attention(x, x, x, mask) * 0.5

    masks = [randn(2, 8, 256, 256)] * with_mask
    for wrap in (lambda f: partial(checkpoint, f, use_reentrant=False), lambda f: lambda x, *m: f(f(f(x, *m), *m), *m)):
        compiled = graphed(block, "sdpa")
        for _ in range(4):
            assert_matches(wrap(compiled), wrap(block), [qkv()[0] / 4, *masks], frozen=(1,))
        assert all(replays for _, replays in counts(compiled))


def test_training_follows_a_capture_in_inference_mode():
    function = lambda x: dropout(x, 0.5) * 2  # noqa: E731
    compiled = graphed(function, "torch")
    for inference in (True, False):
        with torch.inference_mode(inference):
            assert len({compiled(torch.ones(4096, device="cuda")).sum().item() for _ in range(5)}) > 2
        assert counts(compiled)[0][1] >= 4


def test_an_inductor_region_is_captured_on_an_input_that_moves_and_requires_a_gradient():
    def loss(logits):
        return cross_entropy(logits.view(-1, 1000), labels)

    executors, transforms = ["torchcompile_xentropy"], [ContractTransform(cuda_graphs=True)]
    compiled = thunder.jit(loss, executors=executors, transforms=transforms)
    labels = torch.randint(1000, (64,), device="cuda")
    for logits in [floats(2, 32, 1000).requires_grad_() for _ in range(4)]:
        torch.testing.assert_close(*(torch.autograd.grad(run(logits), logits) for run in (compiled, loss)))
    assert "TorchCompile" in operators(compiled, inside_graphs=True)
    assert counts(compiled) == [(1, 3)] * 2


def test_a_kernel_that_chooses_by_requires_grad_does_the_same_in_a_graph(kernels):
    op = kernels.add(lambda x: x * (2 if x.requires_grad else 3), gives=fresh, capture=capturable)
    compiled = kernels.jit(lambda x: op(x), transforms=[ContractTransform(cuda_graphs=True)])
    with torch.no_grad():
        for x in [floats(8).requires_grad_() for _ in range(4)]:
            torch.testing.assert_close(compiled(x), op(x))
    assert counts(compiled) == [(1, 3)]
