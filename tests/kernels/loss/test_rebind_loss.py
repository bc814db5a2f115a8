"""Through the backend, a large cross-entropy reads its half-precision logits where they lie."""

import pytest
import torch
import torch.nn.functional as F
from support import Reversed, relative_error
from torch.utils.checkpoint import checkpoint

from thunder_contracts import ContractsBackend, explain
from thunder_contracts.kernels.loss import functions as runtime

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CLASSES = 13


def loss_of(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def written_before(logits, labels):
    wide = logits.float()
    logits.mul_(2)
    return loss_of(wide, labels) + logits.float().mean()


def written_after(logits, labels):
    loss = loss_of(logits.float(), labels)
    logits[:, 0] = 1
    return loss + logits.float().mean()


def under_autocast(logits, labels):
    with torch.autocast(logits.device.type, torch.bfloat16):
        return loss_of(logits, labels)


REBOUND = {
    "cast": lambda y, labels: loss_of(y.float(), labels, ignore_index=3),
    "no cast": loss_of,
    "autocast": under_autocast,
    "shifted": lambda y, labels: loss_of(y[:, :-1].contiguous().float(), labels[:, 1:], reduction="sum"),
    "each row": lambda y, labels: loss_of(y.to(torch.float32), labels, reduction="none"),
    "read twice": lambda y, labels: loss_of(wide := y.float(), labels) + wide.square().mean(),
    "own backward": lambda y, labels: loss_of(Reversed.apply(y).float(), labels),
    "rounded": lambda y, labels: loss_of((y.float() * 1.1).bfloat16().float(), labels),
    "checkpoint": lambda y, labels: checkpoint(lambda y: loss_of((y * 2).float(), labels), y, use_reentrant=False),
    "written after": written_after,
}
LEFT = {
    "smoothing": lambda y, labels: loss_of(y.float(), labels, label_smoothing=0.1),
    "weights": lambda y, labels: loss_of(y.float(), labels, weight=torch.arange(1.0, CLASSES + 1, device=y.device)),
    "probabilities": lambda y, labels: F.cross_entropy(y[0].float(), y[1].detach().float().softmax(-1)),
    "computed in float32": lambda y, labels: loss_of(y.float().tanh(), labels),
    "written before": written_before,
}


def compare(function, leaves, labels, calls=1, **options):
    """Return the report, after the results and gradients have agreed with eager's."""
    torch.compiler.reset()
    compiled = torch.compile(function, backend=ContractsBackend(**options))
    for _ in range(calls):
        labels, results = labels.roll(1), []
        for run in (compiled, function):
            outputs = run(*leaves, labels)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            results.append([*outputs, *torch.autograd.grad(sum(y.float().mean() for y in outputs), leaves)])
        for actual, expected in zip(*results, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            assert relative_error(actual, expected) < 0.015
    return explain(compiled)


def inputs(device, *shapes):
    torch.manual_seed(0)
    leaves = [(torch.randn(shape, device=device) / 2).bfloat16().requires_grad_() for shape in shapes]
    return leaves, torch.randint(shapes[-1][0], shapes[0][:2], device=device)


def rebinds(report):
    return [entry.op for entry in report.rebinds]


@pytest.mark.usefixtures("any_loss_is_large")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*REBOUND, *LEFT])
def test_a_plain_loss_is_rebound_and_any_gives_eagers_gradients(name, device):
    loss = (REBOUND | LEFT)[name]
    report = compare(lambda x, w, labels: loss(F.linear(x, w), labels), *inputs(device, (2, 5, 8), (CLASSES, 8)))
    assert rebinds(report)[-1:] == ["contract_loss_backward"] * (name in REBOUND)


@pytest.mark.parametrize("options", [{}, {"rebind": False}, {"mode": "audit"}], ids=str)
def test_a_small_loss_is_left_as_it_is_and_so_is_any_without_rebinding(request, options):
    if options:
        request.getfixturevalue("any_loss_is_large")
    leaves, labels = inputs("cpu", (2, 5, 8), (CLASSES, 8))
    assert (
        rebinds(compare(lambda x, w, labels: loss_of(F.linear(x, w).float(), labels), leaves, labels, **options)) == []
    )


@pytest.mark.usefixtures("any_loss_is_large")
def test_only_the_half_precision_logits_are_saved():
    compiled, saved = torch.compile(lambda y, labels: loss_of(y.float(), labels), backend=ContractsBackend()), []
    (logits, _), labels = inputs("cpu", (2, 5, CLASSES), (CLASSES,))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(logits, labels)
    assert {t.data_ptr() for t in saved if t.numel() == logits.numel()} == {logits.data_ptr()}


@pytest.mark.usefixtures("any_loss_is_large")
@pytest.mark.parametrize("function", [written_before, written_after])
def test_logits_that_are_an_input_may_be_overwritten_in_the_same_graph(function):
    (leaf, _), labels = inputs("cpu", (2, 5, CLASSES), (CLASSES,))
    runners = torch.compile(function, backend=ContractsBackend()), function
    torch.testing.assert_close(
        *(torch.autograd.grad(run(leaf * 1, labels), leaf) for run in runners), atol=2e-3, rtol=0
    )


@pytest.mark.usefixtures("any_loss_is_large")
@pytest.mark.parametrize(
    ("function", "reuses"),
    [
        (lambda y, labels: (loss_of(y * 2, labels),), True),
        (lambda y, labels: (loss_of(y, labels),), False),
        (lambda y, labels: (loss_of(z := y * 2, labels), z), False),
        (lambda y, labels: (((z := y * 2) @ z.mT).mean() / 64 + loss_of(z, labels),), False),
        (lambda y, labels: (loss_of(z := y * 2, labels) + loss_of(z[:1], labels[:1]),), True),
    ],
    ids=["private", "input", "returned", "read again", "two losses"],
)
def test_only_the_last_backward_writes_the_gradient_over_logits_that_nothing_else_reads(monkeypatch, function, reuses):
    def spy(logits, *others):
        in_place.append(logits.data_ptr() == others[-1].data_ptr())
        differentiate(logits, *others)

    in_place, differentiate = [], runtime._differentiate
    monkeypatch.setattr(runtime, "_differentiate", spy)
    (leaf, _), labels = inputs("cpu", (2, 5, CLASSES), (CLASSES,))
    actual, expected = (run(leaf, labels) for run in (torch.compile(function, backend=ContractsBackend()), function))
    wanted = torch.autograd.grad(expected[0], leaf)[0]
    for retains in (True, False):
        assert relative_error(torch.autograd.grad(actual[0], leaf, retain_graph=retains)[0], wanted) < 0.015
        assert any(in_place) == (reuses and not retains)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.usefixtures("any_loss_is_large")
def test_a_graph_that_writes_over_the_logits_never_replays_for_a_backward_that_keeps_them():
    def function(x, w, labels):
        return loss_of(F.linear(x, w).float(), labels)

    compiled = torch.compile(function, backend=ContractsBackend(cuda_graphs=True))
    leaves, labels = inputs("cuda", (4, 64, 32), (1001, 32))
    wanted = torch.autograd.grad(function(*leaves, labels), leaves)
    for retained in (0, 0, 0, 1, 2, 2, 0, 0, 1, 0):
        loss = compiled(*leaves, labels)
        for retains in (*[True] * retained, False):
            assert max(map(relative_error, torch.autograd.grad(loss, leaves, retain_graph=retains), wanted)) < 0.015
    assert all(graph.replays > 3 for graph in explain(compiled).graphs)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("returned", [1, 2])
def test_the_padding_of_an_odd_vocabulary_stays_through_the_loss_and_its_gradient(graphs, returned):
    def function(x, w, b, labels):
        logits = F.linear(x, w / 8, b)
        return (loss_of(logits.float(), labels), logits)[:returned]

    leaves, labels = inputs("cuda", (8, 512, 1024), (20001, 1024), (20001,))
    report = compare(function, leaves, labels, calls=4, cuda_graphs=graphs)
    copied = {f.argument for f in report.fixups if f.kind == "pad"} - {"w", "bias", "b"}
    assert rebinds(report) == ["contract_loss", "contract_loss_backward"]
    assert copied == set() if returned == 1 else "(result)" in copied
