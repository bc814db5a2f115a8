"""Run a fusion's parts one by one in torch, where its executor cannot compile it, or compiles it wrongly."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.analysis.call import Call
from thunder_contracts.runtime.cross_check import discrepancy, is_repeatable
from thunder_contracts.runtime.guard import remember
from thunder_contracts.runtime.observation import bits_of
from thunder_contracts.runtime.wrapper import Wrapper

logger = logging.getLogger("thunder_contracts")


class Fallback(Wrapper):
    """Runs `fusion` until it fails without effect or is found wrong, and from then on what `unfused` returns.

    Unless it draws, the first results of each kernel that it compiles are compared with torch's. One that writes is
    tried on copies, ahead of its first call with each layout.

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
        self._is_comparable = is_repeatable(call.bsym)
        targets = {call.tensors[slot].name for slot in call.written}
        self._written = [position for position, proxy in enumerate(call.bsym.args) if proxy.name in targets]
        self._rehearsed: dict[object, None] = {}
        self._compared: object = self

    def __call__(self, *args: Any) -> Any:
        if self._written and self._is_comparable and not self._unfused:
            self._rehearse(args)
        if self._unfused:
            return self._unfused(*args)
        before = None if self._has_run else self._targets(args)
        try:
            result = self._kernel(*args)
        except Exception as error:
            if _is_device_error(error) or not self._has_traced_dtypes(args) or not self._wrote_nothing(args, before):
                raise
            cause = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
            self._fall_back(f"it could not be compiled ({type(error).__name__}: {cause[:200]})")
            return self(*args)
        self._has_run = True
        if self._is_comparable and not self._written and _thunder.latest_kernel(self._kernel) is not self._compared:
            return result if self._agrees(args, lambda: result) else self(*args)
        return result

    def _rehearse(self, args: Any) -> None:
        layouts = tuple([arg.is_contiguous() or arg.stride() for arg in args if isinstance(arg, torch.Tensor)])
        if layouts not in self._rehearsed and not _is_capturing():
            remember(self._rehearsed, layouts, None)
            self._agrees(args, partial(self._on_copies, self._kernel, *args))

    def _on_copies(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Return the results, and then what was written."""
        args = tuple(arg.clone() if position in self._written else arg for position, arg in enumerate(args))
        return [*function(*args), *(args[position] for position in self._written)]

    def _agrees(self, args: Any, results: Callable[[], Any]) -> bool:
        if _is_capturing():
            return True
        self._compared = _thunder.latest_kernel(self._kernel)
        try:
            error = discrepancy(self._call.bsym, args, results(), lambda: partial(self._on_copies, self._build()))
        except Exception as failure:  # torch lacks one of its parts, or the memory for what lies between them.
            if _is_device_error(failure) and not isinstance(failure, torch.OutOfMemoryError):
                raise
            logger.info("%s could not be compared with torch: %r", self._call, failure)
            return True
        if error is not None:
            self._fall_back(f"it was compiled wrongly (a relative error of {error:.2g} against torch)")
        return error is None

    def _has_traced_dtypes(self, args: Any) -> bool:
        """If not, the fault lies earlier. torch would promote, and hand the next kernel what it cannot read."""
        pairs = zip(self._call.bsym.args, args)
        return all(arg.dtype == _thunder.to_torch(proxy.dtype) for proxy, arg in pairs if isinstance(arg, torch.Tensor))

    def _targets(self, args: Any) -> list[torch.Tensor]:
        return [bits_of(args[position]) for position in self._written]

    def _wrote_nothing(self, args: Any, before: list[torch.Tensor] | None) -> bool:
        """What a fusion writes to is copied before its first call alone, so a later failure there is final."""
        return not self._call.written or (before is not None and all(map(torch.equal, before, self._targets(args))))

    def _fall_back(self, reason: str) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # This raises a fault that the error did not name.
        self._unfused = self._build()
        self._report(reason)
        warnings.warn(f"{self._call} runs unfused, in torch, because {reason}.", stacklevel=3)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _is_device_error(error: Exception) -> bool:
    named = any(words in str(error) for words in ("CUDA error", "CUDA_ERROR", "out of memory"))
    return named or _is_capturing() or isinstance(error, torch.OutOfMemoryError)
