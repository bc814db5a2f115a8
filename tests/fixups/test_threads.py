"""What is recorded for the report is shared between threads, and must decide nothing."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from thunder_contracts import ContractTransform, contiguous, dense, dense_like, explain, fresh
from thunder_contracts.report.record import Site


def flat_difference(x, y):
    return (x.as_strided((x.numel(),), (1,)) - y.as_strided((y.numel(),), (1,))).view(x.shape)


@pytest.fixture
def subtract(kernels):
    op = kernels.add(flat_difference, needs={"x": dense, "y": dense_like("x")}, gives=fresh)
    return kernels.jit(lambda x, y: op(x, y))


def test_threads_with_a_good_and_a_bad_layout_both_get_eagers_result(subtract):
    x, y = torch.randn(2, 8, 8)
    subtract(x, y)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(2) as pool:
            wrong = pool.map(lambda y: sum(not torch.equal(subtract(x, y), x - y) for _ in range(500)), [y, y.t()])
            assert list(wrong) == [0, 0]
    finally:
        sys.setswitchinterval(interval)


def test_a_record_that_another_thread_resets_at_once_changes_no_result(subtract, monkeypatch):
    monkeypatch.setattr(Site, "latest", property(lambda site: None, lambda site, fixup: None))
    x, y = torch.randn(2, 8, 8)
    for _ in range(3):
        torch.testing.assert_close(subtract(x, y.t()), x - y.t())


def test_nor_does_it_make_an_audit_forget_a_refused_layout(kernels, monkeypatch):
    op = kernels.add(lambda x: x.clone(), needs={"x": contiguous}, writes="x")
    compiled = kernels.jit(lambda x: op(x), transforms=[ContractTransform(mode="audit")])
    overlapping = torch.randn(4).expand(3, 4)
    with monkeypatch.context() as patch:
        patch.setattr(Site, "latest", property(lambda site: None, lambda site, fixup: None))
        compiled(overlapping)
    compiled(overlapping)
    assert [fixup.kind for fixup in explain(compiled).fixups] == ["refusal"]
