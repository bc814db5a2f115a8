import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_in_tritons_interpreter():
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, Path(__file__).with_name("liger_checks.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "check",
    [
        "llama_trains_with_eagers_gradients",
        "kernels_that_compute_in_place_give_eagers_gradients",
        "rms_norm_is_right_at_other_sizes",
    ],
)
def test_on_the_gpu(check):
    import liger_checks

    getattr(liger_checks, check)()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["rms_norm", "rms_norm_backward", "swiglu", "swiglu_backward", "rotate", "rotate_backward", "cross_entropy"]
)
def test_each_contract_on_the_gpu(name):
    """Each check starts a process there, so the interpreter's test removes the needs after the first."""
    import liger_checks

    liger_checks.contract_is_true_and_has_nothing_to_spare(name, limit=1)


@pytest.mark.slow
def test_the_checker_finds_that_the_variance_of_group_norm_cancels():
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    script = "import liger_faults as L; L.prepare(); print(next(L.findings(L.group_norm)))"
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert "`x` has a large mean" in done.stdout, done.stderr[-3000:]
