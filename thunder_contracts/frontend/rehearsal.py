"""Run one call on fake tensors, to learn what eager makes of it before anything is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from thunder_contracts._compat import fakes as _fakes
from thunder_contracts.frontend.values import UntraceableError, is_read_from_a_tensor, leaves_of, memory_of, tensors_of


class Rehearsal:
    """One call, and what it did.

    Attributes:
        function: What was called, with `args` and `kwargs`.
        name: Its name, fit for a line of a trace.
        tensors: The tensors among the arguments.
        wanted: The ids of those that need a gradient.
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
        watch = _fakes.Watch()
        is_hidden = _fakes.is_higher_order(function) and function is not _fakes.TRITON_LAUNCH
        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(self._save, lambda t: t),
                nullcontext() if is_hidden else watch,
            ):
                self.result = function(*args, **kwargs)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise UntraceableError(f"`{self.name}` cannot run without the values of its tensors ({cause})") from error
        self.dispatched = [_fakes.Dispatched(function, args, kwargs, self.result)] if is_hidden else watch.calls
        self.written = self._written()
        given = {id(leaf) for leaf in leaves_of((args, kwargs))}
        results = {id(leaf): leaf for leaf in leaves_of(self.result) if id(leaf) not in given}.values()
        numbers = filter(is_read_from_a_tensor, results) if self.dispatched else ()
        self.made = [*(leaf for leaf in results if isinstance(leaf, torch.Tensor)), *numbers]
        if any(map(_fakes.depends_on_values, tensors_of(self.made))):
            raise UntraceableError(DATA_DEPENDENT)

    def _save(self, tensor: torch.Tensor) -> torch.Tensor:
        self.saved.add(memory_of(tensor))
        return tensor.detach()

    def _written(self) -> list[torch.Tensor]:
        """A write counts for the argument that it names, or else for each one in that memory."""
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
    def returns_views(self) -> bool:
        return any(self.base_of(tensor) is not None for tensor in tensors_of(self.made))

    def leading_to(self, memories: Iterable[torch.UntypedStorage]) -> set[torch.UntypedStorage]:
        """Return `memories`, and all from whose values the call computed theirs."""
        found = set(memories)
        for call in reversed(self.dispatched):
            if any(memory_of(tensor) in found for tensor in call.outputs):
                found.update(map(memory_of, call.inputs))
        return found


DATA_DEPENDENT = (
    "a size in it depends on a tensor's values; let Dynamo break the graph there, or use a mask of a fixed size"
)
