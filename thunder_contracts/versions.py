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

NEWEST_THUNDER = "0.2.7.dev20260201"
"""The newest that has been tried. Nothing is held against a later one."""


def check_torch() -> None:
    if problem := torch_problem(torch.__version__, version("lightning-thunder")):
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
    modules = [name for name in ("nvfuser", "nvfuser_direct") if "nvfuser" in names and find_spec(name)]
    problem = executor_problem(version("lightning-thunder") if modules else None, frontend, modules, rebinds)
    if problem := problem or (cuda_problem(torch.version.cuda, _known_builds()) if modules else None):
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


def torch_problem(torch_version: str, thunder: str) -> str | None:
    if Version(torch_version).release >= (2, 13) and Version(thunder) <= Version(NEWEST_THUNDER):
        return f'Thunder {thunder} does not import on torch {torch_version}. Run: pip install "torch<2.13"'
    return None


def executor_problem(
    thunder: str | None, cudnn_frontend: str | None, nvfuser_modules: Collection[str], rebinds: bool = True
) -> str | None:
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
    if thunder and Version(thunder) <= Version("0.2.6") and set(nvfuser_modules) == {"nvfuser_direct"}:
        return (
            f"Thunder {thunder} needs the module `nvfuser`, which this build of nvFuser no longer has. "
            f"Run: pip install lightning-thunder=={NEWEST_THUNDER}"
        )
    return None
