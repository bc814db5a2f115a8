"""No operator that waits for the GPU is captured. A failed capture may harm its process, so each part has its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpu_support import graphed

from thunder_contracts import explain

pytestmark = pytest.mark.gpu

PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
def test_torchs_own_samples_fail_no_capture(part):
    command = [sys.executable, Path(__file__).parents[1] / "host_reads.py", str(part), str(PARTS)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=900)
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    assert "that wait and were jitted" in done.stdout


@pytest.mark.parametrize(
    ("function", "is_cut"),
    [
        (lambda x, order: torch.linalg.lu_factor_ex(x, check_errors=True)[0], True),
        (lambda x, order: torch.searchsorted(x[0], x, sorter=order), True),
        (lambda x, order: torch.fft.rfft(x).abs(), True),
        (lambda x, order: torch.searchsorted(x[0], x), False),
        (lambda x, order: torch.index_put(x, (order,), x, True), False),
    ],
)
def test_an_operator_is_cut_out_only_where_it_must_be(function, is_cut):
    compiled = graphed(lambda x, order: function(x.sin(), order) * 2, "torch")
    for _ in range(4):
        x = torch.randn(8, 8, device="cuda")
        order = x[0].sin().argsort()
        torch.testing.assert_close(compiled(x, order), function(x.sin(), order) * 2)
    report = explain(compiled)
    assert bool(report.cuts) == is_cut
    assert all(graph.replays == 3 and not graph.failure for graph in report.graphs)
