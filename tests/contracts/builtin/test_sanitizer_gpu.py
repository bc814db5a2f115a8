import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize("setup", ["default", "default, no rebind", "sdpa"])
@pytest.mark.parametrize("cases", ["falcon", "masks"])
def test_memcheck_is_clean(monkeypatch, cases, setup):
    # With torch's cache, a stray access would land in memory that the process owns.
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    file = Path(__file__).with_name("test_attention_gpu.py")
    masks = ("expanded", "corner", "learned and permuted", "transposed bool", "batch 1")
    tests = {
        "falcon": [
            f"test_falcon_multi_query_attention[{setup}]",
            f"test_falcon_key_with_stride_zero_heads_is_not_copied[{setup}]",
        ],
        "masks": [f"test_masks[{setup}-{mask}]" for mask in masks],
    }[cases]
    sanitizer = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=9", "--report-api-errors=no"]
    command = [*sanitizer, sys.executable, "-m", "pytest", "-q", *(f"{file}::{test}" for test in tests)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
    assert f"{len(tests)} passed" in done.stdout
    assert "ERROR SUMMARY: 0 errors" in done.stdout
