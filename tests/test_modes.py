"""Audit, strict and verify, the notes on errors, refusals, and the rest of the report."""

import json

import pytest
import thunder
import torch
from rich.console import Console
from support import double, embed, inserted, raw

from thunder_contracts import (
    ContractError,
    ContractTransform,
    alias_of,
    aligned,
    contiguous,
    expanded_to,
    explain,
    fresh,
    same_device,
    unit_stride,
    unsupported,
)
from thunder_contracts.examples.cpu_attention import cpu_attention_ex
from thunder_contracts.examples.gpt import GPT


def with_options(kernels, function, **options):
    return kernels.jit(function, transforms=[ContractTransform(**options)])


def test_audit_changes_nothing_and_records_what_is_due(kernels):
    op = kernels.doubler()
    audited, x = with_options(kernels, lambda x: op(x), mode="audit", cuda_graphs=True), torch.randn(3, 4).t()
    for _ in range(2):
        assert torch.equal(audited(x), kernels.stock(lambda x: op(x))(x))
        assert [(f.kind, f.bytes, f.strides) for f in explain(audited).fixups] == [("copy", 48, (1, 4))]
    assert all(args[0] is x for args in kernels.seen)
    assert "nothing was changed" in str(explain(audited))
    audited(x.contiguous())
    assert explain(audited).fixups == []


def test_audit_records_write_backs_and_refusals_without_raising(kernels):
    op = kernels.add(lambda x: raw(x).add_(1) * 1, needs={"x": contiguous}, writes="x", gives=fresh)
    audited = with_options(kernels, lambda x: op(x), mode="audit")
    for x, kinds in (
        (torch.zeros(3, 4).t(), ["copy", "write_back"]),
        (torch.zeros(12)[:3].expand(4, 3), ["refusal"]),
    ) * 2:
        audited(x)
        assert [fixup.kind for fixup in explain(audited).fixups] == kinds
    never = kernels.add(double, refuses=unsupported("it is broken"))
    audited = with_options(kernels, lambda x: never(x), mode="audit")
    audited(torch.ones(2))
    assert "it is broken" in explain(audited).fixups[0].hint


def test_strict_raises_rather_than_copy_or_transfer_but_takes_views(kernels):
    op = kernels.add(
        lambda x, y: x + y, needs={"x": contiguous, "y": expanded_to(lambda x: x.shape) & same_device("x")}
    )
    strict, y = with_options(kernels, lambda x, y: op(x, y), mode="strict"), torch.randn(3)
    torch.testing.assert_close(strict(torch.zeros(4, 3), y), y.expand(4, 3))
    with pytest.raises(ContractError, match=r"test_modes.py:\d+ needs `x`.*strides \(1, 4\).*copy of 48 bytes.*strict"):
        strict(torch.randn(3, 4).t(), y)
    with pytest.raises(ContractError, match="transfer"):
        strict(torch.empty(4, 3, device="meta"), y)
    assert len(kernels.seen) == 1


@pytest.mark.parametrize(
    ("kernel", "gives", "message"),
    [
        (lambda x: x.t().contiguous().t(), contiguous, r"is not contiguous.*strides \(1, 3\)"),
        (lambda x: x, fresh, "shares memory with `x`"),
        (lambda x: x.clone(), alias_of("x"), "does not share"),
        (lambda x: x.add_(1) * 1, fresh, "changed `x`"),
    ],
)
def test_verify_catches_a_broken_promise(kernels, kernel, gives, message):
    op = kernels.add(kernel, gives=gives)
    with_options(kernels, lambda x: op(x))(torch.randn(3, 4))
    with pytest.raises(ContractError, match=rf"test_modes.py:\d+.*{message}"):
        with_options(kernels, lambda x: op(x), verify=True)(torch.randn(3, 4))


def test_verify_accepts_true_contracts(kernels):
    op, write = kernels.doubler(gives=fresh & contiguous), kernels.incrementer()
    x = torch.full((3, 4), torch.nan).t()
    assert with_options(kernels, lambda x: (write(x), op(x))[1], verify=True)(x).isnan().all()


def test_an_unknown_mode_suggests_the_nearest():
    with pytest.raises(ContractError, match="Did you mean `strict`"):
        ContractTransform(mode="strikt")


def test_an_error_in_a_kernel_gains_the_layouts_and_the_line_of_that_call(kernels):
    def picky(x):
        if x.shape[0] == 4:
            raise ValueError("no")
        return x + 1

    op = kernels.add(picky, gives=fresh)

    def function(x):
        y = op(x)
        y = op(y.t())
        return op(y.t())

    with pytest.raises(ValueError, match="no") as raised:
        kernels.jit(function)(torch.randn(3, 4))
    (note,) = raised.value.__notes__
    for part in ("picky_0", f"{__file__}:{function.__code__.co_firstlineno + 2}", "x: torch.float32", "strides (1, 4)"):
        assert part in note


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
def test_refuses_by_number(kernels, cache):
    op = kernels.add(lambda x, p: x * p, refuses=unsupported("it overflows", when=lambda p: p > 1))
    compiled = kernels.jit(lambda x, p: op(x, p), cache=cache)
    compiled(torch.ones(2), 0.5)
    with pytest.raises(ContractError, match=r"lambda_0.*test_modes.py:\d+.*it overflows"):
        compiled(torch.ones(2), 2.0)
    assert len(kernels.seen) == 1


def test_refuses_by_data(kernels):
    op = kernels.add(lambda x: x.log(), refuses=unsupported("it takes no negative", if_values=lambda x: (x < 0).any()))
    compiled = kernels.jit(lambda x: op(x))
    compiled(torch.ones(2))
    with pytest.raises(ContractError, match="no negative"):
        compiled(-torch.ones(2))
    assert (len(kernels.seen), inserted(compiled)) == (1, ["check"])


def test_the_report_lists_edges_and_operators_without_a_contract(kernels):
    op, unknown = kernels.doubler(gives=fresh & contiguous), kernels.add(double)
    compiled = kernels.jit(lambda x: unknown(op(op(op(x)).t())))
    compiled(torch.randn(3, 4))
    report = explain(compiled)
    assert [(e.verdict, e.strides) for e in report.edges] == [
        ("guarded", (4, 1)),
        ("proven", (4, 1)),
        ("broken", (1, 4)),
    ]
    assert [(call.op, call.executor) for call in report.uncontracted] == [("double_1", kernels.executor.name)]
    assert "1 proven, 1 guarded, 1 broken" in str(report)
    assert "# x: (4, 3) strides (1, 4) (broken)" in report.trace()
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    with pytest.raises(ContractError, match="no 'backward' trace"):
        report.trace("backward")


@pytest.mark.parametrize(
    ("need", "x", "hint"),
    [
        (unit_stride(-1), torch.zeros(3, 8)[:, ::2], "interleaved"),
        (contiguous, torch.zeros(4).expand(3, 4), "broadcast"),
        (contiguous, torch.zeros(4, 3).t(), "order (0, 1)"),
        (aligned(16), torch.zeros(3, 5), "row a multiple of 4"),
        (aligned(16), embed(torch.zeros(3, 4), offset=1), "Start the slice"),
    ],
)
def test_a_fixup_has_a_hint(kernels, need, x, hint):
    op = kernels.add(lambda x: x + 1, needs={"x": need})
    compiled = kernels.jit(lambda x: op(x))
    compiled(x)
    assert hint in explain(compiled).fixups[0].hint
    assert hint in str(explain(compiled))


@pytest.mark.slow
def test_repeated_layers_fold_into_one_row():
    model = GPT(vocabulary=8, length=4, width=8, heads=2, layers=3, interleaved=True)
    compiled = thunder.jit(model, executors=[cpu_attention_ex], transforms=[ContractTransform()])
    with torch.no_grad():
        compiled(*torch.zeros(2, 1, 4, dtype=torch.long))
    rows = [line for line in str(explain(compiled)).splitlines() if line.startswith(" forward")]
    assert (len(explain(compiled).fixups), [row.split()[-1] for row in rows]) == (6, ["3", "3"])


def test_source_text_stays_plain_in_a_terminal_and_a_notebook(kernels):
    file, names = "[bold]<script>.py", {"op": kernels.doubler()}
    exec(compile("def function(x):\n    return op(x)", file, "exec"), names)
    compiled = kernels.jit(names["function"])
    compiled(torch.randn(3, 4).t())
    console = Console(width=300, record=True)
    console.print(explain(compiled))
    assert f"{file}:2" in console.export_text()
    assert "[bold]&lt;script&gt;.py:2" in explain(compiled)._repr_html_()
