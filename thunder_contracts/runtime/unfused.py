"""Run a fusion's parts one by one in torch, where its executor cannot compile it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from thunder_contracts.analysis.call import Call
from thunder_contracts.runtime.observation import bits_of


class Fallback:
    """Runs `fusion` until it fails without effect, and from then on what `unfused` returns.

    Args:
        fusion: The executor's function.
        call: The fusion in its trace.
        unfused: Builds a function with the same arguments and results.
        report: Gets the reason, once.
    """

    def __init__(
        self,
        fusion: Callable[..., Any],
        call: Call,
        unfused: Callable[[], Callable[..., Any]],
        report: Callable[[str], None],
    ) -> None:
        self._fusion, self._call, self._build, self._report = fusion, call, unfused, report
        self._unfused: Callable[..., Any] | None = None
        self._has_run = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_fusion"), name)

    def __call__(self, *args: Any) -> Any:
        if self._unfused:
            return self._unfused(*args)
        before = None if self._has_run else self._targets(args)
        try:
            result = self._fusion(*args)
        except Exception as error:
            if _is_device_error(error) or not self._wrote_nothing(args, before):
                raise
            self._fall_back(error)
            return self(*args)
        self._has_run = True
        return result

    def _targets(self, args: Any) -> list[torch.Tensor]:
        names = {self._call.tensors[slot].name for slot in self._call.written}
        return [bits_of(arg) for proxy, arg in zip(self._call.bsym.args, args) if proxy.name in names]

    def _wrote_nothing(self, args: Any, before: list[torch.Tensor] | None) -> bool:
        """What a fusion writes to is copied before its first call alone, so a later failure there is final."""
        return not self._call.written or (before is not None and all(map(torch.equal, before, self._targets(args))))

    def _fall_back(self, error: Exception) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # This raises a fault that the error did not name.
        self._unfused = self._build()
        cause = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
        reason = f"it could not be compiled ({type(error).__name__}: {cause[:200]})"
        self._report(reason)
        warnings.warn(f"{self._call} runs unfused, in torch, because {reason}.", stacklevel=3)


def _is_device_error(error: Exception) -> bool:
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    named = any(words in str(error) for words in ("CUDA error", "CUDA_ERROR", "out of memory"))
    return named or capturing or isinstance(error, torch.OutOfMemoryError)
