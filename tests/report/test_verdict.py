"""The report for a whole run."""

import json
import os
import threading

import pytest
import thunder
import torch
import torch.nn.functional as F
from torch import nn

from thunder_contracts import (
    ContractError,
    ContractsBackend,
    ContractTransform,
    capturable,
    explain,
    fresh,
    unsupported,
)
from thunder_contracts.examples.cpu_attention import cpu_attention_ex
from thunder_contracts.examples.gpt import Attention, Block

GOOD, BAD = torch.randn(4, 4), torch.randn(4, 4).t()


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize(("mode", "verdict"), [("audit", "affected"), ("fix", "repaired")])
def test_one_bad_batch_in_a_thousand_is_remembered_with_its_line(kernels, mode, verdict):
    op = kernels.doubler()
    function = lambda x: op(x)  # noqa: E731
    compiled = kernels.jit(function, transforms=[ContractTransform(mode=mode)])
    compiled(GOOD)
    assert explain(compiled).verdict == "clean"
    for step in range(1000):
        compiled(BAD if step == 300 else GOOD if step < 900 else GOOD[:2])
    report, line = explain(compiled), f"{__file__}:{function.__code__.co_firstlineno}"
    assert (report.verdict, report.fixups) == (verdict, [])
    assert [(total.count, total.bytes, total.source) for total in report.totals] == [(1, 64, line)]
    assert verdict in str(report).splitlines()[0]
    assert os.path.relpath(line) in str(report)
    assert json.loads(json.dumps(report.to_dict()))["totals"][0]["count"] == 1


def test_totals_count_every_call_of_every_thread_in_one_entry(kernels):
    op = kernels.doubler()
    compiled = kernels.jit(lambda x: op(x))
    compiled(BAD)

    def work():
        for stride in range(5, 205):
            compiled(torch.zeros(1000).as_strided((4, 4), (stride, 1)))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert [(total.count, total.bytes) for total in explain(compiled).totals] == [(601, 601 * 64)]


def zero_a_column(x):
    y = x * 2
    y[:, 0].zero_()
    return y


def test_what_counts(kernels):
    checked, unknown = kernels.doubler(), kernels.add(lambda x: x + 1)
    declining = kernels.add(lambda a: a.sin(), gives=fresh, declines=unsupported("it never can"))
    kernels.executor.register_implementation(thunder.torch.sin, declining.symbol)
    for function, verdicts in [
        (lambda x: x * 2, ("unchecked", "unchecked")),
        (lambda x: unknown(checked(x)), ("unchecked", "unchecked")),
        (lambda x: unknown(checked(x.t())), ("affected", "unchecked")),
        (lambda x: checked(x).add_(1), ("clean", "clean")),
        (lambda x: checked(x).sin(), ("affected", "repaired")),
        (lambda x: zero_a_column(checked(x)), ("affected", "repaired")),
    ]:
        for mode, verdict in zip(("audit", "fix"), verdicts):
            compiled = kernels.jit(function, transforms=[ContractTransform(mode=mode)])
            compiled(GOOD)
            assert explain(compiled).verdict == verdict, (mode, verdicts)


@torch.compiler.disable
def hidden(x):
    return F.scaled_dot_product_attention(x, x, x)


def in_inductor(x):
    return F.scaled_dot_product_attention(x, x[:, :1], x[:, :1], enable_gqa=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "runs_in", "verdict"),
    [(hidden, "eager", "unchecked"), (in_inductor, "inductor", "unchecked"), (torch.special.i0, "inductor", "clean")],
)
def test_what_ran_outside_thunder_is_listed(other, runs_in, verdict):
    def function(x):
        return other(F.scaled_dot_product_attention(x, x, x))

    compiled = torch.compile(function, backend=ContractsBackend(mode="audit", executors=[cpu_attention_ex]))
    compiled(torch.randn(1, 2, 4, 8))
    report = explain(compiled)
    assert (report.verdict, [entry.runs_in for entry in report.outside]) == (verdict, [runs_in])
    assert report.outside[0].reason
    assert report.outside[0].source.startswith(__file__)


@pytest.mark.slow
def test_models_that_name_the_backend_keep_their_own_totals():
    options = {"executors": [cpu_attention_ex]}
    bad = torch.compile(Attention(8, 2, interleaved=True), backend="thunder_contracts", options=options)
    good = torch.compile(
        lambda x: F.scaled_dot_product_attention(x, x, x), backend="thunder_contracts", options=options
    )
    good(torch.randn(1, 2, 4, 8))
    bad(torch.randn(1, 4, 8))
    assert [(explain(f).verdict, bool(explain(f).fixups)) for f in (good, bad)] == [
        ("clean", False),
        ("repaired", True),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["jit", "compile", "forward"])
def test_a_model_whose_parts_were_compiled_one_by_one(way):
    model, backend = (
        nn.Sequential(*(Block(8, 2, True) for _ in range(2))),
        ContractsBackend(executors=[cpu_attention_ex]),
    )
    with pytest.raises(ContractError, match="has not compiled"):
        explain(model)
    for index, block in enumerate(model):
        if way == "jit":
            model[index] = thunder.jit(block, executors=[cpu_attention_ex], transforms=[ContractTransform()])
        elif way == "compile":
            block.compile(backend=backend, dynamic=False)
        else:
            block.forward = torch.compile(block.forward, backend=backend, dynamic=False)
    with pytest.raises(ContractError, match="has not run"):
        explain(model)
    with torch.no_grad():
        for length in (4, 5, 6):
            model(torch.randn(1, length, 8))
    report, text = explain(model), str(explain(model))
    assert [(c.name.removesuffix(".forward"), c.count) for c in report.compilations] == [("0", 3), ("1", 3)]
    assert (report.verdict, sum(total.count for total in report.totals)) == ("repaired", 12)
    assert max(map(len, text.splitlines())) <= 120
    assert (
        text.count("Keep that axis innermost") == text.count("symbolic values" if way == "jit" else "dynamic=True") == 1
    )


def test_a_fixup_shows_by_name_in_the_profiler(kernels):
    op = kernels.doubler()
    compiled = kernels.jit(lambda x: op(x))
    compiled(BAD)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(BAD)
    assert "contracts: copy of x for double_0" in {event.name for event in profile.events()}


@pytest.mark.gpu
def test_a_replay_counts_its_fixups(kernels):
    op = kernels.doubler(capture=capturable)
    compiled = kernels.jit(lambda x: op(x) + 1, transforms=[ContractTransform(cuda_graphs=True)])
    for _ in range(5):
        compiled(BAD.cuda())
    assert ([total.count for total in explain(compiled).totals], explain(compiled).graphs[0].replays) == ([5], 4)


def test_a_function_whose_beginning_dynamo_skips_is_unchecked():
    def function(x):
        y = hidden(x)
        return F.scaled_dot_product_attention(y, y, y)

    compiled = torch.compile(function, backend=ContractsBackend(executors=[cpu_attention_ex]))
    compiled(torch.randn(1, 2, 4, 8))
    assert (explain(compiled).verdict, bool(explain(compiled).edges)) == ("unchecked", True)


@pytest.mark.slow
def test_a_graph_that_two_functions_share_counts_for_both_but_not_under_other_options():
    def helper(x):
        torch._dynamo.graph_break()
        return F.scaled_dot_product_attention(x, x, x)

    def first(x):
        return x.sin() + helper(x)

    def second(x):
        return x.cos() + helper(x)

    runs = [(first, "audit"), (second, "audit"), (second, "fix")]
    compiled = [
        torch.compile(f, backend="thunder_contracts", options={"executors": [cpu_attention_ex], "mode": m})
        for f, m in runs
    ]
    for function in compiled:
        function(torch.randn(1, 2, 8, 4).mT)
    assert [explain(function).verdict for function in compiled] == ["affected", "affected", "repaired"]


@pytest.mark.slow
def test_an_audit_notes_a_second_derivative_and_replaced_weights():
    for spoil in (
        lambda model, compiled, x: torch.autograd.grad(compiled(x).sum(), x, create_graph=True),
        lambda model, compiled, x: model.load_state_dict(Attention(8, 2).state_dict(), assign=True),
    ):
        model, x = Attention(8, 2), torch.randn(1, 4, 8, requires_grad=True)
        compiled = thunder.jit(model, executors=[cpu_attention_ex], transforms=[ContractTransform(mode="audit")])
        before = compiled(x)
        assert explain(compiled).verdict == "clean"
        spoil(model, compiled, x)
        assert torch.equal(compiled(x), before)
        assert explain(compiled).verdict == "affected"
