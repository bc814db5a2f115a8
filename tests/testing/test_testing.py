"""`check_contract` and `draft_contract`, on kernels with known faults."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from support import double, increment, raw

import thunder_contracts
from thunder_contracts import (
    ContractError,
    alias_of,
    aligned,
    contiguous,
    dense,
    dense_like,
    fresh,
    no_broadcast,
    unit_stride,
)
from thunder_contracts.contracts.registry import contract_of
from thunder_contracts.examples.cpu_attention import cpu_attention, cpu_attention_backward
from thunder_contracts.testing import check_contract, draft_contract, sandbox


def rounds_its_pointer_down(x):
    return x.as_strided(x.shape, x.stride(), x.storage_offset() // 4 * 4).clone()


def takes_stride_zero_for_one(x):
    return x.as_strided(x.shape, [stride or 1 for stride in x.stride()]).clone()


def checks_a_size_one_stride(x):
    assert x.stride(1) != 0
    return x.clone()


def overruns(x):
    x.as_strided((1,), (1,), x.storage_offset() - 1).zero_()
    return x.clone()


def in_step(a, b):
    out = torch.empty_like(a)
    torch.add(*(t.as_strided((t.numel(),), (1,)) for t in (a, b)), out=out.as_strided((a.numel(),), (1,)))
    return out


@pytest.mark.parametrize(
    ("kernel", "true", "false", "message"),
    [
        (double, {"needs": {"x": contiguous}}, {"needs": {"x": dense}}, "`x` has shape.*results differ"),
        (double, {"needs": {"x": contiguous}}, {"needs": {"x": unit_stride(-1)}}, "results differ"),
        (
            rounds_its_pointer_down,
            {"needs": {"x": aligned(16, strides=False)}},
            {"needs": {"x": aligned(8)}},
            "offset of 2",
        ),
        (
            takes_stride_zero_for_one,
            {"needs": {"x": no_broadcast()}},
            {"needs": {"x": no_broadcast(0)}},
            "results differ",
        ),
        (checks_a_size_one_stride, {"needs": {"x": no_broadcast(1)}}, {"needs": {}}, "raised AssertionError"),
        (lambda x: x + 1, {"gives": fresh & dense}, {"gives": contiguous}, "is not contiguous"),
        (lambda x: x[:], {"gives": alias_of("x")}, {"gives": fresh}, "shares memory"),
        (lambda x: x.mul_(2), {"writes": "x"}, {"needs": {"x": contiguous}}, "changed `x`"),
    ],
)
def test_a_true_contract_passes_and_a_false_one_is_caught(kernels, kernel, true, false, message):
    x = torch.randn(3, 1, 4, 8)
    before = x.clone()
    check_contract(kernels.add(kernel, **true).symbol, x)
    with pytest.raises(ContractError, match=message):
        check_contract(kernels.add(kernel, **false).symbol, x)
    assert torch.equal(x, before)


def test_a_write_outside_the_tensors_is_caught(kernels):
    with pytest.raises(ContractError, match="outside its tensors"):
        check_contract(kernels.add(overruns, gives=fresh).symbol, torch.randn(4))


def test_a_fault_of_two_layouts_together_is_found_and_shrunk(kernels):
    def kernel(a, b, c):
        return a + b + c + (a.stride(0) != 4 and b.stride(0) != 4)

    with pytest.raises(ContractError, match=r"When `a` has [^`]*, and `b` has [^`]*, its results differ"):
        check_contract(kernels.add(kernel, gives=fresh).symbol, *torch.randn(3, 3, 4))


def test_the_reproducer_runs_and_is_the_same_each_time(kernels):
    op, messages = kernels.doubler(needs={"x": dense}), []
    for _ in range(2):
        with pytest.raises(ContractError) as raised:
            check_contract(op.symbol, torch.randn(3, 4))
        messages.append(str(raised.value))
    names = {"torch": torch, "spy": double}
    exec(textwrap.dedent(messages[0].partition("To reproduce:")[2]), names)
    assert not torch.equal(names["result"], names["x"] * 2)
    assert messages[0] == messages[1]


def test_a_crash_or_a_hang_is_a_finding(kernels, monkeypatch):
    monkeypatch.setattr(sandbox, "HANG_SECONDS", 2)
    for kernel, message in [
        (lambda x: x.clone() if x.is_contiguous() else os.abort(), "crashed"),
        (lambda x: x.clone() if x.is_contiguous() else time.sleep(600), "hung"),
    ]:
        with pytest.raises(ContractError, match=message):
            check_contract(kernels.add(kernel, gives=fresh).symbol, torch.randn(3, 4))


def test_a_random_kernel_is_judged_by_its_average(kernels):
    x = torch.randn(8, 16)
    check_contract(kernels.add(lambda x: x + torch.rand_like(x), gives=fresh).symbol, x)
    with pytest.raises(ContractError, match="results differ"):
        check_contract(kernels.add(lambda x: raw(x) + torch.rand_like(x), needs={"x": dense}).symbol, x)


def test_misuse_gets_a_clear_error(kernels):
    for call, message in [
        (lambda: check_contract(torch.sin, torch.ones(2)), "register_operator"),
        (lambda: check_contract(kernels.add(double).symbol, torch.ones(2)), "has no contract"),
        (lambda: check_contract(kernels.doubler().symbol, 2), "at least one tensor"),
        (lambda: check_contract(kernels.doubler().symbol), "missing a required argument"),
        (lambda: draft_contract(kernels.add(lambda x: 1 / 0).symbol, torch.ones(2)), "ZeroDivisionError"),
    ]:
        with pytest.raises(ContractError, match=message):
            call()


def attention_arguments():
    q, k, v, grad = torch.randn(4, 2, 3, 16, 8)
    out, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)
    return (q, k, v, True, None), (grad, q, k, v, out, logsumexp, True, None)


@pytest.mark.slow
def test_the_examples_contracts_hold():
    forward, backward = attention_arguments()
    check_contract(cpu_attention, *forward)
    check_contract(cpu_attention_backward, *backward)


@pytest.mark.slow
def test_the_draft_for_cpu_attention_finds_the_unit_stride_and_no_contiguity():
    declared = contract_of(cpu_attention)
    draft = draft_contract(cpu_attention, *attention_arguments()[0])
    needs = dict(draft.needs)
    assert needs["key"] == needs["value"] == unit_stride(-1)
    assert not any(need.has("contiguous") or need.has("dense") for need in needs.values())
    assert contract_of(cpu_attention) is declared


@pytest.mark.parametrize(
    ("kernel", "count", "meta", "needs", "writes"),
    [
        (double, 1, None, {"x": contiguous}, ()),
        (lambda x: x + 1, 1, None, {}, ()),
        (rounds_its_pointer_down, 1, None, {"x": aligned(16, strides=False)}, ()),
        (increment, 1, lambda x: None, {"x": dense}, ("x",)),
        (in_step, 2, None, {"a": dense, "b": dense_like("a")}, ()),
    ],
)
@pytest.mark.slow
def test_a_draft_is_the_weakest_contract_and_its_source_declares_it(kernels, kernel, count, meta, needs, writes):
    symbol, tensors = kernels.add(kernel, meta=meta).symbol, torch.randn(count, 3, 4, 8)
    draft = draft_contract(symbol, *tensors)
    assert (dict(draft.needs), draft.writes, contract_of(symbol)) == (needs, writes, None)
    exec(str(draft), {symbol.name: symbol})
    assert contract_of(symbol) == draft
    check_contract(symbol, *tensors)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "example", "count"), [("contracts.md", "triton_scale.py", 2), ("checking.md", "triton_training.py", 3)]
)
def test_the_guides_triton_kernel(page, example, count):
    """Triton's interpreter runs the real kernel on the CPU. It must be chosen before Triton is imported."""
    guide = (Path(__file__).parents[2] / "docs" / page).read_text()
    blocks = [part.partition("```")[0] for part in guide.split("```python\n")[1:]]
    source = (Path(thunder_contracts.__file__).parent / "examples" / example).read_text()
    quoted = [block for block in blocks if block in source]
    assert len(quoted) == count
    script = "\n".join(block for block in blocks if block not in quoted)
    done = subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert page == "checking.md" or "needs={'x weight': unit_stride(-1)}" in done.stdout
