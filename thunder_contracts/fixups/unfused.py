"""Run a fusion's subsymbols one by one in torch, where its executor cannot compile it, or compiles it wrongly."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.errors import not_compiled
from thunder_contracts.fixups.cross_check import CrossCheck, is_capturing
from thunder_contracts.fixups.observation import bits_of
from thunder_contracts.fixups.wrapper import Wrapper
from thunder_contracts.plan.call import Call
from thunder_contracts.progress import Stage

logger = logging.getLogger("thunder_contracts")


class Fallback(Wrapper):
    """Runs `fusion` until it fails without effect or is found wrong, and from then on what `unfused` returns.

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
        super().__init__(fusion)
        self._call, self._build, self._report = call, unfused, report
        self._unfused: Callable[..., Any] | None = None
        self._has_run = False
        targets = {call.tensors[slot].name for slot in call.written}
        self._written = [position for position, proxy in enumerate(call.bsym.args) if proxy.name in targets]
        self._check = CrossCheck(fusion, call.bsym, self._written, unfused)

    def __call__(self, *args: Any) -> Any:
        if self._written and not self._unfused and self._check.is_due_on_copies(args):
            self._agrees(args, None)
        if self._unfused:
            return self._unfused(*args)
        before = None if self._has_run else self._targets(args)
        try:
            result = self._kernel(*args) if self._has_run else self._run_first(args)
        except Exception as error:
            if _is_device_error(error) or not self._has_traced_dtypes(args) or not self._wrote_nothing(args, before):
                raise
            self._fall_back(not_compiled(error))
            return self(*args)
        self._has_run = True
        if not self._written and self._check.is_due():
            return result if self._agrees(args, result) else self(*args)
        return result

    def _run_first(self, args: Any) -> Any:
        with Stage(f"compiling the kernels of {self._call.bsym.sym.name}"):
            return self._kernel(*args)

    def _agrees(self, args: Any, results: Any) -> bool:
        try:
            error = self._check.error(args, results)
        except Exception as failure:  # torch lacks one of its subsymbols, or the memory for their results.
            if _is_device_error(failure) and not isinstance(failure, torch.OutOfMemoryError):
                raise
            logger.info("%s could not be compared with torch: %r", self._call, failure)
            return True
        if error is not None:
            self._fall_back(f"it was compiled wrongly (a relative error of {error:.2g} against torch)")
        return error is None

    def _has_traced_dtypes(self, args: Any) -> bool:
        """Return whether `args` have the dtypes in the trace.

        If not, the fault lies earlier. torch would promote, and hand the next kernel what it cannot read.
        """
        pairs = zip(self._call.bsym.args, args)
        return all(arg.dtype == _thunder.to_torch(proxy.dtype) for proxy, arg in pairs if isinstance(arg, torch.Tensor))

    def _targets(self, args: Any) -> list[torch.Tensor]:
        return [bits_of(args[position]) for position in self._written]

    def _wrote_nothing(self, args: Any, before: list[torch.Tensor] | None) -> bool:
        """Return whether a failed call surely wrote nothing. Targets are copied before the first call alone."""
        return not self._call.written or (before is not None and all(map(torch.equal, before, self._targets(args))))

    def _fall_back(self, reason: str) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # This raises a fault that the error did not name.
        self._unfused = self._build()
        self._report(reason)
        warnings.warn(f"{self._call} runs unfused, in torch, because {reason}.", stacklevel=3)


def _is_device_error(error: Exception) -> bool:
    named = any(words in str(error) for words in ("CUDA error", "CUDA_ERROR", "out of memory"))
    return named or is_capturing() or isinstance(error, torch.OutOfMemoryError)
