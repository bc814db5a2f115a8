"""Run one call on fake tensors, to learn what eager makes of it before anything is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from thunder_contracts._compat import fakes as _fakes
from thunder_contracts._compat import shapes as _shapes
from thunder_contracts.frontend.values import (
    UntraceableError,
    is_read_from_a_tensor,
    leaves_of,
    mapped,
    memory_of,
    tensors_of,
)
from thunder_contracts.ir.sizes import NUMBER_TYPES


class Rehearsal:
    """One call, and what it did.

    Attributes:
        function: What was called, with `args` and `kwargs`.
        name: Its name, fit for a symbol in a trace.
        tensors: The tensors among the arguments.
        wanted: The ids of those that need a gradient.
        is_guessed: Whether it ran only with guesses for the values of some arguments.
        result: What it returned.
        dispatched: The operators that it ran. The operators of a higher-order one cannot be seen.
        saved: The memory that autograd kept for its backward.
        written: The arguments that it changed.
        made: The new tensors in its result, and the numbers that it read from tensors.
    """

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name = "".join(c if c.isalnum() else "_" for c in getattr(function, "__name__", "function"))
        self.tensors = tensors_of((args, kwargs))
        self.wanted = {id(tensor) for tensor in self.tensors if tensor.requires_grad and torch.is_grad_enabled()}
        self.saved: set[torch.UntypedStorage] = set()
        self.is_guessed = False
        try:
            self.result, self.dispatched = self._run(args, kwargs)
        except Exception as error:
            self.result, self.dispatched = self._run_on_guesses(error)
        self.written = self._written()
        given = {id(leaf) for leaf in leaves_of((args, kwargs))}
        results = {id(leaf): leaf for leaf in leaves_of(self.result) if id(leaf) not in given}.values()
        numbers = filter(is_read_from_a_tensor, results) if self.dispatched else ()
        self.made = [*(leaf for leaf in results if isinstance(leaf, torch.Tensor)), *numbers]
        if any(map(_shapes.depends_on_values, tensors_of(self.made))):
            raise UntraceableError(DATA_DEPENDENT)

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[_fakes.Dispatched]]:
        with torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor):
            if _fakes.is_higher_order(self.function) and self.function is not _fakes.TRITON_LAUNCH:
                result = self.function(*args, **kwargs)
                return result, [_fakes.Dispatched(self.function, args, kwargs, result)]
            with _fakes.Watch() as watch:
                return self.function(*args, **kwargs), watch.calls

    def _run_on_guesses(self, error: Exception) -> tuple[Any, list[_fakes.Dispatched]]:
        """Run the call with 0 and with 1 for each value that torch may read on the host, and return the first run.

        An index with no axes is such a value. It must change no size.
        """
        runs, self.is_guessed = [], True
        for guess in (0, 1):
            with suppress(Exception):
                runs.append(self._run(*mapped(partial(_guessed, guess), (self.args, self.kwargs))))
        if not runs:
            cause = str(error).strip().partition("\n")[0]
            raise UntraceableError(f"`{self.name}` does not run on fake tensors ({cause})") from error
        if len({str([tensor.shape for tensor in tensors_of(result)]) for result, _ in runs}) > 1:
            raise UntraceableError(DATA_DEPENDENT) from error
        return runs[0]

    def _save(self, tensor: torch.Tensor) -> torch.Tensor:
        self.saved.add(memory_of(tensor))
        return tensor.detach()

    def _written(self) -> list[torch.Tensor]:
        """Return the written arguments: the one that a write names, or else each one in that memory."""
        targets = [target for call in self.dispatched for target in call.written()]
        named = {id(target) for target in targets} & set(map(id, self.tensors))
        memories = {memory_of(target) for target in targets if id(target) not in named}
        return [tensor for tensor in self.tensors if id(tensor) in named or memory_of(tensor) in memories]

    def base_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return an argument in whose memory `tensor` lies."""
        return next((given for given in self.tensors if memory_of(given) is memory_of(tensor)), None)

    @property
    def has_gradient(self) -> bool:
        return bool(self.wanted) and any(tensor.requires_grad for tensor in tensors_of((self.made, self.written)))

    @property
    def tracks_its_writes(self) -> bool:
        return any(inner.is_tracked and inner.written() for inner in self.dispatched)

    @property
    def returns_views(self) -> bool:
        return any(self.base_of(tensor) is not None for tensor in tensors_of(self.made))

    def leading_to(self, memories: Iterable[torch.UntypedStorage]) -> set[torch.UntypedStorage]:
        """Return `memories`, and all from whose values the call computed theirs."""
        found = set(memories)
        for call in reversed(self.dispatched):
            if any(memory_of(tensor) in found for tensor in call.outputs):
                found.update(map(memory_of, call.inputs))
        return found


def _guessed(guess: int, leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return guess if leaf.ndim == 0 and leaf.dtype in (torch.int32, torch.int64) else leaf
    return NUMBER_TYPES[type(leaf)](guess) if is_read_from_a_tensor(leaf) else leaf


DATA_DEPENDENT = (
    "a size in it depends on a tensor's values; let Dynamo break the graph there, or use a mask of a fixed size"
)
