"""Run an FX graph by Inductor, with no guard of Dynamo's to say what it may assume."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import fakes as _fakes
from thunder_contracts._compat import inductor as _inductor
from thunder_contracts.errors import not_compiled
from thunder_contracts.progress import Stage


def described(value: Any) -> Any:
    """Return all that a compilation for `value` may depend on."""
    return (value.shape, value.stride(), value.requires_grad) if isinstance(value, torch.Tensor) else value


class ForEachLayout:
    """Runs a graph by Inductor, which compiles it for the arguments that turn up."""

    def __init__(self, module: fx.GraphModule, name: str) -> None:
        self._module, self._name = module, name
        self._settings = _compilation.options().get(_compilation.FOR_INDUCTOR, {})
        self._compiled: dict[object, Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        if any(map(_fakes.is_fake, args)):
            return self._module(*args)
        key = torch.is_grad_enabled(), *map(described, args)
        if key not in self._compiled:
            try:
                with Stage(f"compiling {self._name} with Inductor"):
                    self._compiled[key] = _inductor.compile_graph(self._module, args, self._settings)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                warnings.warn(f"{self._name} runs unfused, because {not_compiled(error)}.", stacklevel=1)
                self._compiled[key] = self._module
        return self._compiled[key](*args)
