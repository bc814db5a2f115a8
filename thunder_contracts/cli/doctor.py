"""`thunder-contracts doctor`: do the versions go together, and does stock Thunder go wrong on this machine?"""

from __future__ import annotations

import copy
import platform
from collections.abc import Iterator
from importlib.metadata import distributions

import thunder
import torch

from thunder_contracts._compat import versions
from thunder_contracts.examples.gpt import Attention
from thunder_contracts.report.report import explain
from thunder_contracts.transform import ContractTransform

_FRONTEND = "nvidia-cudnn-frontend"


def doctor() -> int:
    names = ("thunder-contracts", "lightning-thunder", "triton", _FRONTEND)
    found = {name: next((package.version for package in distributions(name=name)), None) for name in names}
    on_gpu = torch.cuda.is_available()
    rows = {"Python": platform.python_version(), "torch": torch.__version__, **found}
    rows.update(versions.nvfuser_builds() or {"nvFuser": ""})
    rows |= (
        {"GPU": torch.cuda.get_device_name(), "cuDNN": str(torch.backends.cudnn.version())} if on_gpu else {"GPU": None}
    )
    rows["Executors"] = ", ".join(str(executor.name) for executor in thunder.get_default_executors())
    print(*(f"{name:24}{value or 'not found'}" for name, value in rows.items()), sep="\n", end="\n\n")

    if problems := list(filter(None, _problems(found))):
        print("These versions do not go together.", *problems, sep="\n")
        return 1
    print("These versions go together.")
    if on_gpu and not found[_FRONTEND]:
        print(f"For cuDNN's attention, run: pip install {_FRONTEND}==1.18.0")
    if for_stock := versions.frontend_problem(found[_FRONTEND], rebinds=False):
        print(for_stock)
    return _compare("cuda" if on_gpu else "cpu", runs_stock=not (on_gpu and for_stock))


def _problems(found: dict[str, str | None]) -> Iterator[str | None]:
    yield versions.frontend_problem(found[_FRONTEND])
    yield versions.cuda_problem(torch.version.cuda, versions.nvfuser_builds())


def _compare(device: str, runs_stock: bool) -> int:
    """Run one attention block three ways, on Thunder's default executors."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    block, (x, seed) = Attention(128, 2).to(device, dtype), torch.randn(2, 2, 128, 128).to(device, dtype)

    def gradient(runner: torch.nn.Module, dtype: torch.dtype) -> torch.Tensor:
        leaf = x.to(dtype, copy=True).requires_grad_()
        return torch.autograd.grad(runner(leaf), leaf, seed.to(dtype))[0].double()

    exact = gradient(copy.deepcopy(block).double(), torch.float64)
    ours = thunder.jit(block, transforms=[ContractTransform()])
    runners = {"eager": block, "stock Thunder": thunder.jit(block), "with contracts": ours}
    if not runs_stock:
        del runners["stock Thunder"]
    errors = {
        name: ((gradient(runner, dtype) - exact).norm() / exact.norm()).item() for name, runner in runners.items()
    }
    is_right = {name: error <= 5 * errors["eager"] for name, error in errors.items()}
    print(f"\nThe relative error in the gradient of one attention block, in {dtype} on {device}:")
    print(
        *(f"{name:24}{error:.1e}{'' if is_right[name] else '  wrong'}" for name, error in errors.items()),
        sep="\n",
        end="\n\n",
    )
    if not is_right["with contracts"]:
        print(f"The gradient is wrong with contracts too. Please report this output.\n\n{explain(ours)}")
        return 1
    if not runs_stock:
        print("The gradient is right with contracts. Stock Thunder cannot run this block here.")
    elif is_right["stock Thunder"]:
        print(
            "This machine is not affected on this block." + " The known faults are in GPU kernels." * (device == "cpu")
        )
    else:
        print("This machine is affected: stock Thunder's gradient is wrong, and with contracts it is right.")
    return 0
