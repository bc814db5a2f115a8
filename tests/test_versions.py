import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from thunder_contracts._compat.versions import (
    NEWEST_THUNDER,
    OLDEST_THUNDER,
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
        ("2.9.1+cpu", OLDEST_THUNDER, '"torch>=2.10,<2.13"'),
        ("2.7.1", "0.2.6", f'{THUNDER} "torch>=2.10,<2.13"'),
        ("2.13.0a0+cpu", NEWEST_THUNDER, '"torch<2.13"'),
        ("2.13.0", "0.2.6", f'{THUNDER} "torch<2.13"'),
    ],
)
def test_one_command_mends_an_install(torch, thunder, packages):
    assert install_problem(torch, thunder).endswith(f". Run: pip install {packages}")


def test_nothing_is_held_against_a_later_thunder():
    assert install_problem("2.13.0", "0.2.7") is None


@pytest.mark.parametrize("thunder", ["0.2.6", "0.2.7.dev20260125", OLDEST_THUNDER])
@pytest.mark.parametrize("torch", ["2.9.1", "2.10.0", "2.12.1+cu130", "2.13.0"])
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


def test_a_frontend_that_is_too_new():
    assert "nvidia-cudnn-frontend==1.18.0" in frontend_problem("1.35.1")
    assert frontend_problem("1.26.0") is frontend_problem("1.18.0") is frontend_problem(None) is None


def test_a_frontend_that_is_too_old_for_the_binding():
    assert "1.13" in frontend_problem("1.12.1")
    assert frontend_problem("1.12.1", rebinds=False) is frontend_problem("1.13.0") is None


def test_a_torch_and_an_nvfuser_for_different_cudas():
    assert "CUDA 13, and torch for CUDA 12" in cuda_problem("12.8", ["nvfuser-cu130-torch210"])
    assert cuda_problem("12.6", ["nvfuser-cu128-torch210"]) is cuda_problem("13.0", []) is None
