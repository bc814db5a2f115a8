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
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from thunder_contracts.errors import ContractError

OLDEST_THUNDER = "0.2.7.dev20260201"
TORCH = ">=2.10,<2.17"
FRONTEND = ">=1.14,<1.36"
FRONTEND_FOR_THUNDER = "<1.27"
"""Later ones lack the attention functions that Thunder's own binding calls."""
_INSTALL_FRONTEND = "pip install nvidia-cudnn-frontend==1.18.0"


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
    faults = {}
    if Version(thunder) < Version(OLDEST_THUNDER):
        faults[f'"lightning-thunder>={OLDEST_THUNDER},<0.2.8"'] = f"Thunder {thunder} is too old for thunder-contracts."
    if not _is_among(torch_version, TORCH):
        faults[f'"torch{TORCH}"'] = f"thunder-contracts has not been tested on torch {torch_version}."
    return " ".join([*faults.values(), "Run: pip install", *faults]) if faults else None


def frontend_problem(frontend: str | None, rebinds: bool = True) -> str | None:
    """Return what to install if the strided binding, or else Thunder's own, cannot run on this cuDNN frontend."""
    if frontend and rebinds and not _is_among(frontend, FRONTEND):
        return f"The strided binding takes cuDNN frontends {FRONTEND}, not {frontend}. Run: {_INSTALL_FRONTEND}"
    if frontend and not rebinds and not _is_among(frontend, FRONTEND_FOR_THUNDER):
        return (
            f"Thunder's own binding of cuDNN attention calls functions that cuDNN frontend {frontend} lacks. Stock "
            "Thunder, an audit and `rebind=False` use that binding, and the transform's defaults do not. Leave cuDNN "
            f"out of `executors`, or run: {_INSTALL_FRONTEND}"
        )
    return None


def _is_among(number: str, versions: str) -> bool:
    return Version(number).base_version in SpecifierSet(versions)
