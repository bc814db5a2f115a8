"""Child processes that start quickly, and whether they see nvFuser. Nothing here may import Thunder."""

import functools
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import PathFinder
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from unittest.mock import patch

import torch

_NVFUSER = ("nvfuser", "nvfuser_direct")
_PRELOADED = ["torch", "torch._dynamo", "transformers.modeling_utils", "transformers.models.auto.modeling_auto"]
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Otherwise, an import that asks for a GPU starts CUDA before the fork.
}


def has_nvfuser() -> bool:
    """Return whether nvFuser is installed, hidden or not."""
    return any(map(PathFinder.find_spec, _NVFUSER))


def hide_nvfuser() -> None:
    """Run as the README's install does. This must come before Thunder's import."""
    if "thunder" in sys.modules:
        raise RuntimeError("It is too late to hide nvFuser: Thunder has been imported.")
    sys.modules.update(dict.fromkeys(_NVFUSER))


def prepare_child(with_nvfuser: bool) -> None:
    warnings.simplefilter("ignore")
    if not with_nvfuser:
        hide_nvfuser()


def start(target: Callable, *args: object) -> BaseProcess:
    """Start a process that computes and compiles on one thread, and has not imported Thunder."""
    with patch.dict(os.environ, _ENVIRONMENT):
        process = _context().Process(target=target, args=args)
        process.start()
    return process


def _touch_gpu() -> None:
    torch.zeros(1, device="cuda")


@functools.cache
def _context() -> BaseContext:
    """Fork from a server that has done the slow imports, unless one of them leaves its children without CUDA."""
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(_PRELOADED)
    if not torch.cuda.is_available():
        return server
    probe = server.Process(target=_touch_gpu)
    probe.start()
    probe.join()
    if probe.exitcode == 0:
        return server
    print("A forked process cannot use the GPU, so each contender does its own imports.", file=sys.stderr)
    return multiprocessing.get_context("spawn")
