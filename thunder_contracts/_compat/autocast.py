"""The autocast state that Thunder keeps while it compiles, as a dtype for each type of device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import compile_data, dtypes

from thunder_contracts._compat.compilation import calls_as_written


def callers_autocast() -> dict[str, torch.dtype]:
    """Return the dtype that the caller's autocast casts to, by the type of device. It is empty if that is off."""
    return {device: torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)}


def entered(
    state: Mapping[str, torch.dtype], device: str, dtype: Any = None, enabled: bool = True, *rest: Any
) -> dict[str, torch.dtype]:
    """Return what `state` becomes inside a `torch.autocast` with these arguments."""
    device = device.partition(":")[0]
    others = {name: its for name, its in state.items() if name != device}
    dtype = torch.get_autocast_dtype(device) if dtype is None else dtypes.to_torch_dtype(dtype)
    return {**others, device: dtype} if enabled else others


def autocast_dtype(device: str) -> Any:
    """Return the dtype of the autocast that the function being traced is in by now, or None."""
    dtype = compile_data.get_compile_data().autocast_stack.get_dtype_for_device_if_enabled(device)
    return None if dtype is None else dtypes.to_dtype(dtype)


def set_autocast(state: Mapping[str, torch.dtype]) -> None:
    """Make `state` all that Thunder knows of autocast."""
    stack = compile_data.get_compile_data().autocast_stack
    stack.stack.clear()
    for device, dtype in state.items():
        stack.push(device, dtypes.to_dtype(dtype), True)


@contextmanager
def autocast(state: Mapping[str, torch.dtype]) -> Iterator[None]:
    set_autocast(state)
    try:
        yield
    finally:
        set_autocast({})


def autocast_by_tensor() -> dict[str, dict[str, torch.dtype]]:
    """Return the autocast state in which each tensor was made, by name, for those that were made under autocast."""
    states = [callers_autocast()]
    found: dict[str, dict[str, torch.dtype]] = {}
    for bsym in calls_as_written():
        if bsym.sym == ltorch.autocast_enter:
            states.append(entered(states[-1], *bsym.args))
        elif bsym.sym == ltorch.autocast_exit:
            states = states[:-1] or states
        elif states[-1]:
            found.update((output.name, states[-1]) for output in bsym.flat_proxy_outs)
    return found
