"""Name what to install, where versions are known not to work together. This must load without Thunder."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Sequence
from functools import cache
from importlib.metadata import distributions, version
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version

from thunder_contracts.errors import ContractError

OLDEST_THUNDER = "0.2.7.dev20260201"
NEWEST_THUNDER = "0.2.7.dev20260201"
"""The newest that has been tried. Nothing is held against a later one."""


def check_install() -> None:
    if problem := install_problem(torch.__version__, version("lightning-thunder")):
        raise ImportError(problem)


def nvfuser_builds() -> dict[str, str]:
    """Return the version of each installed package of nvFuser. Its name says which CUDA and torch it was built for."""
    names = ((str(found.name).replace("_", "-"), found.version) for found in distributions())
    return {name: number for name, number in names if re.match(r"nvfuser(-|$)", name)}


def check_executors(trace: Any, executors: Sequence[Any], rebinds: bool) -> None:
    """Raise if one of `executors` would fail on `trace` for its library's version."""
    on_gpu = [
        bsym.sym.name
        for bsym in trace.bound_symbols
        if any(getattr(getattr(output, "device", None), "type", None) == "cuda" for output in bsym.flat_proxy_outs)
    ]
    names = {executor.name for executor in executors} if on_gpu else set()
    attends = "cudnn" in names and "scaled_dot_product_attention" in on_gpu
    frontend = getattr(sys.modules.get("cudnn"), "__version__", None) if attends else None
    fuses = "nvfuser" in names and any(map(find_spec, ("nvfuser", "nvfuser_direct")))
    problem = frontend_problem(frontend, rebinds)
    if problem := problem or (cuda_problem(torch.version.cuda, _known_builds()) if fuses else None):
        raise ContractError(problem)


_known_builds = cache(nvfuser_builds)


def cuda_problem(torchs_cuda: str | None, builds: Collection[str]) -> str | None:
    for build in builds:
        if (found := re.search(r"-cu(\d+)\d\b", build)) and found[1] != (
            major := (torchs_cuda or "").partition(".")[0]
        ):
            return (
                f"{build} is built for CUDA {found[1]}, and torch for {f'CUDA {major}' if major else 'the CPU'}. "
                f"Install builds for the same CUDA, or do without nvFuser: pip uninstall {build}"
            )
    return None


def install_problem(torch_version: str, thunder: str) -> str | None:
    """Return what to install if this package cannot run on these. One command mends both."""
    release, thunders = Version(torch_version).release, Version(thunder)
    faults = {}
    if thunders < Version(OLDEST_THUNDER):
        faults[f'"lightning-thunder>={OLDEST_THUNDER},<0.2.8"'] = f"Thunder {thunder} is too old for thunder-contracts."
    if release < (2, 10):
        faults['"torch>=2.10,<2.13"'] = f"torch {torch_version} is too old for thunder-contracts."
    if release >= (2, 13) and thunders <= Version(NEWEST_THUNDER):
        faults['"torch<2.13"'] = f"Thunder {thunder} does not import on torch {torch_version}."
    return " ".join([*faults.values(), "Run: pip install", *faults]) if faults else None


def frontend_problem(cudnn_frontend: str | None, rebinds: bool = True) -> str | None:
    if cudnn_frontend and rebinds and Version(cudnn_frontend).release < (1, 13):
        return (
            f"cuDNN frontend {cudnn_frontend} is older than 1.13, which the strided binding needs. "
            "Run: pip install nvidia-cudnn-frontend==1.18.0"
        )
    if cudnn_frontend and Version(cudnn_frontend).release >= (1, 27):
        return (
            f"cuDNN frontend {cudnn_frontend} lacks the attention functions that Thunder calls. "
            "Run: pip install nvidia-cudnn-frontend==1.18.0"
        )
    return None
