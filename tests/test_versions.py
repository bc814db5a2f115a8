import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from thunder_contracts._compat.versions import (
    OLDEST_THUNDER,
    TORCH,
    cuda_problem,
    frontend_problem,
    install_problem,
)

ROOT = Path(__file__).parents[1]
THUNDER = f'"lightning-thunder>={OLDEST_THUNDER},<0.2.8"'


@pytest.mark.parametrize(
    ("torch", "thunder", "packages"),
    [
        ("2.10.0+cu130", "0.2.6", THUNDER),
        ("2.9.1+cpu", OLDEST_THUNDER, f'"torch{TORCH}"'),
        ("2.7.1", "0.2.6", f'{THUNDER} "torch{TORCH}"'),
        ("2.17.0a0+cpu", OLDEST_THUNDER, f'"torch{TORCH}"'),
    ],
)
def test_one_command_mends_an_install(torch, thunder, packages):
    assert install_problem(torch, thunder).endswith(f". Run: pip install {packages}")


def test_the_torchs_that_are_accepted_end_with_those_that_ci_runs():
    oldest, newest = (
        re.search(r"(?m)^torch==2\.(\d+)", (ROOT / f"requirements-{end}.txt").read_text())[1]
        for end in ("oldest", "newest")
    )
    assert f">=2.{oldest},<2.{int(newest) + 1}" == TORCH


def test_the_extra_for_a_gpu_leaves_torch_alone():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [Requirement(line).name for line in extras["gpu"]] == ["nvidia-cudnn-frontend"]


@pytest.mark.parametrize("thunder", ["0.2.6", "0.2.7.dev20260125", OLDEST_THUNDER])
@pytest.mark.parametrize("torch", ["2.9.1", "2.10.0", "2.14.1+cu130", "2.16.0", "2.17.0"])
def test_the_import_accepts_what_pip_does(torch, thunder):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    bounds = {requirement.name: requirement.specifier for requirement in map(Requirement, declared)}
    is_accepted = torch in bounds["torch"] and thunder in bounds["lightning-thunder"]
    assert (install_problem(torch, thunder) is None) == is_accepted


@pytest.mark.slow
def test_the_import_refuses_an_old_thunder_before_it_loads_it(tmp_path):
    (folder := tmp_path / "lightning_thunder-0.2.6.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: lightning-thunder\nVersion: 0.2.6\n")
    (tmp_path / "thunder.py").write_text("raise RuntimeError('obscure')")
    command, env = [sys.executable, "-c", "import thunder_contracts"], {**os.environ, "PYTHONPATH": str(tmp_path)}
    error = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env).stderr.splitlines()[-1]
    assert error == f"ImportError: Thunder 0.2.6 is too old for thunder-contracts. Run: pip install {THUNDER}"


def test_the_strided_binding_takes_each_frontend_that_has_been_run():
    assert [frontend_problem(version) for version in ("1.14.0", "1.18.0", "1.35.1", None)] == [None] * 4
    assert all(">=1.14,<1.36" in frontend_problem(version) for version in ("1.13.0", "1.36.0"))


def test_thunders_binding_is_refused_on_a_frontend_that_has_dropped_its_functions():
    assert "nvidia-cudnn-frontend==1.18.0" in frontend_problem("1.35.1", rebinds=False)
    assert frontend_problem("1.12.1", rebinds=False) is frontend_problem("1.26.0", rebinds=False) is None


def test_a_torch_and_an_nvfuser_for_different_cudas():
    assert "CUDA 13, and torch for CUDA 12" in cuda_problem("12.8", ["nvfuser-cu130-torch210"])
    assert cuda_problem("12.6", ["nvfuser-cu128-torch210"]) is cuda_problem("13.0", []) is None
