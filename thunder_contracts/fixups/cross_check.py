"""Compare what a fusion returns with what its subsymbols give in torch, once for each kind of fusion and layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from thunder.core.prims import PrimIDs
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import execution as _execution
from thunder_contracts._compat import torch as _torch
from thunder_contracts.fixups.guard import remember
from thunder_contracts.ir.primitives import draws, primitives
from thunder_contracts.ir.symbols import structure_of
from thunder_contracts.plan import costs

GROSS = 2**-5
"""The relative error, in norm, that rounding does not explain. Both sides round to the same dtypes."""
_NUDGE = 2**-7
"""One step of bfloat16."""
_TINY = 2**-14
_HUGE = 1e12
"""Stands for NaN and infinity. Its square, summed over any tensor, fits float32."""

_passed: set[int] = set()
"""Equal layers have equal fusions."""


class CrossCheck:
    """Unless a fusion draws, the first results of each kernel that it compiles are compared with torch's.

    One that writes, to the arguments at `written`, is tried on copies ahead of its first call with each layout.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        fusion: BoundSymbol,
        written: Sequence[int],
        unfused: Callable[[], Callable[..., Any]],
    ) -> None:
        self._function, self._fusion, self._written, self._unfused = function, fusion, written, unfused
        self._repeats = not any(draws(prim) or prim.sym.id is PrimIDs.EMPTY for prim in primitives(fusion))
        self._layouts: dict[object, None] = {}
        self._compared: object = self

    def is_due(self) -> bool:
        """Return whether the call that has just run was a kernel's first."""
        return self._repeats and _execution.latest_kernel(self._function) is not self._compared and not is_capturing()

    def is_due_on_copies(self, args: Sequence[Any]) -> bool:
        layouts = tuple([arg.is_contiguous() or arg.stride() for arg in args if isinstance(arg, torch.Tensor)])
        if is_due := self._repeats and layouts not in self._layouts and not is_capturing():
            remember(self._layouts, layouts, None)
        return is_due

    def error(self, args: Sequence[Any], results: Any) -> float | None:
        """Return the `discrepancy` of `results`, or for a fusion that writes, that of a run on copies."""
        self._compared = _execution.latest_kernel(self._function)
        results = self._on_copies(self._function, *args) if self._written else results
        error = discrepancy(self._fusion, args, results, lambda: partial(self._on_copies, self._unfused()))
        if any(isinstance(arg, torch.Tensor) and arg.is_cuda and arg.nbytes >= costs.LARGE_CACHED_COPY for arg in args):
            # Otherwise cuBLAS may put a workspace into the memory of a float32 copy, and keep all of that reserved.
            torch.cuda.empty_cache()
        return error

    def _on_copies(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Return the results, and then what was written."""
        args = tuple(arg.clone() if position in self._written else arg for position, arg in enumerate(args))
        return [*function(*args), *(args[position] for position in self._written)]


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def discrepancy(
    fusion: BoundSymbol, args: Sequence[Any], results: Sequence[Any], unfused: Callable[[], Callable[..., Any]]
) -> float | None:
    """Return the largest relative error among `results` that is gross, or None. This waits for the device."""
    layouts = [(a.shape, a.stride(), a.dtype, a.device) if isinstance(a, torch.Tensor) else type(a) for a in args]
    if (key := hash((structure_of(fusion), *layouts))) in _passed:
        return None
    reference = unfused()
    expected = reference(*args)
    errors = {index: error for index, error in enumerate(map(_error, results, expected)) if error > GROSS}
    if errors:
        # Where terms cancel, only rounding is left. That is tiny beside every input, or moves when they barely do.
        moved = reference(*map(_nudged, args))
        least = min(filter(None, (_size(arg) for arg in args if _torch.is_inexact(arg))), default=0)
        errors = {
            index: error
            for index, error in errors.items()
            if error > 4 * _error(moved[index], expected[index])
            and max(_size(results[index]), _size(expected[index])) > _TINY * least
        }
    if not errors:
        _passed.add(key)
    return max(errors.values(), default=None)


def _error(actual: Any, expected: Any) -> float:
    if not isinstance(expected, torch.Tensor) or not isinstance(actual, torch.Tensor) or actual.shape != expected.shape:
        return 0
    actual, expected = _bounded(actual), _bounded(expected).to(actual.device)
    return (actual.sub_(expected).norm() / expected.norm().clamp_min(torch.finfo().tiny)).item()


def _bounded(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.float().nan_to_num(_HUGE).clamp_(-_HUGE, _HUGE)


def _size(tensor: torch.Tensor) -> float:
    return _bounded(tensor).norm().item() / max(tensor.numel(), 1) ** 0.5


def _nudged(arg: Any) -> Any:
    if not _torch.is_inexact(arg):
        return arg
    noise = torch.rand(arg.shape, device=arg.device, generator=torch.Generator(arg.device).manual_seed(0))
    return (arg * (1 - _NUDGE * noise)).to(arg.dtype)
