import pytest

from thunder_contracts.versions import NEWEST_THUNDER, cuda_problem, executor_problem, torch_problem


@pytest.mark.parametrize("thunder", ["0.2.6", NEWEST_THUNDER])
def test_a_torch_that_thunder_cannot_import(thunder):
    assert 'pip install "torch<2.13"' in torch_problem("2.13.0a0+cpu", thunder)
    assert torch_problem("2.12.1+cu130", thunder) is None
    assert torch_problem("2.13.0", "0.2.7") is None


def test_executors_whose_libraries_are_too_new():
    assert "nvidia-cudnn-frontend==1.18.0" in executor_problem(None, "1.35.1", [])
    assert f"lightning-thunder=={NEWEST_THUNDER}" in executor_problem("0.2.6", None, ["nvfuser_direct"])
    assert executor_problem("0.2.6", "1.26.0", ["nvfuser", "nvfuser_direct"]) is None
    assert executor_problem(NEWEST_THUNDER, "1.18.0", ["nvfuser_direct"]) is None


def test_a_frontend_that_is_too_old_for_the_binding():
    assert "1.13" in executor_problem(None, "1.12.1", [])
    assert executor_problem(None, "1.12.1", [], rebinds=False) is executor_problem(None, "1.13.0", []) is None


def test_a_torch_and_an_nvfuser_for_different_cudas():
    assert "CUDA 13, and torch for CUDA 12" in cuda_problem("12.8", ["nvfuser-cu130-torch210"])
    assert cuda_problem("12.6", ["nvfuser-cu128-torch210"]) is cuda_problem("13.0", []) is None
