"""Trials of what a kernel keeps from one call to the next. This imports torch alone."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from thunder_contracts.fixups.observation import bits_of, observe
from thunder_contracts.testing.calling import copies_of, leaves_of
from thunder_contracts.testing.comparison import difference
from thunder_contracts.testing.memory import poison_for, write
from thunder_contracts.testing.trial import Outcome, Trials
from thunder_contracts.testing.values import other_values

_PRODUCTS_TO_WAIT_FOR = 16
_BUFFERS_IN_A_RING = 3


class Sequences(Trials):
    _first: list[Tensor] | None = None
    _held: Sequence[tuple[int, Tensor, Tensor]] = ()

    def after_a_change(self, slot: int, is_another_tensor: bool) -> Outcome:
        """Call twice, with other values for one argument at the same address: in that tensor, or in its successor."""
        values = [other_values(value) if at == slot else value for at, value in enumerate(self._values)]
        if self._is_refused(values):
            return Outcome()
        tensors = self._placed(self._values, self._dense)
        memory = tensors[slot]
        if is_another_tensor:  # Each has a storage and a version of its own, as after a free and an allocation.
            tensors[slot] = from_dlpack(memory)
        storage, held = weakref.ref(tensors[slot].untyped_storage()), _held(self._call(tensors), tensors)
        if is_another_tensor:
            tensors[slot] = from_dlpack(memory)
            if storage() is not None:
                return Outcome()  # The kernel holds the first, so no allocator would reuse its address.
        for at, value in enumerate(values):
            if at == slot or not torch.equal(bits_of(tensors[at]), bits_of(value)):
                write(memory if at == slot else tensors[at], value)
        actual = self._kept(self._call(tensors), tensors)
        for _ in range(_BUFFERS_IN_A_RING * bool(held)):
            self._call(self._placed(values, self._dense))
        return _overwritten(held) or self._judged(actual, values)

    def again(self) -> Outcome:
        """Repeat the first of these calls, after whatever has come in between."""
        tensors = self._placed(self._values, self._dense)
        results = self._call(tensors)
        actual = self._kept(results, tensors)
        if self._first is None:
            self._first, self._held = actual, _held(results, tensors)
        dense, tolerance = partial(self._effects, case=self._dense), self._example.tolerance
        if difference(self._first, actual, dense, self._values, tolerance) and not self._is_random(self._values):
            return Outcome("its results differ from those that it gave before")
        return _overwritten(self._held) or Outcome()

    def on_another_stream(self) -> Outcome:
        """Call on a busy stream that has yet to write the arguments. A launch on any other reads poison."""
        tensors = self._placed(self._values, self._dense)
        late = [(tensor, value) for tensor, value in zip(tensors, self._values) if tensor.is_cuda]
        busy = torch.zeros(4096, 4096, device=late[0][0].device)
        for tensor, value in late:  # An index out of range would be a fault of another kind.
            tensor.fill_(poison_for(tensor)) if tensor.is_floating_point() else write(tensor, other_values(value))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream(busy.device)):
            for _ in range(_PRODUCTS_TO_WAIT_FOR):
                torch.mm(busy, busy)
            for tensor, value in late:
                write(tensor, value)
            torch.manual_seed(0)
            actual = self._kept(leaves_of(self._example.kernel(tensors)), tensors)
        torch.cuda.synchronize()
        agrees = self._agrees(actual, self._values) or self._is_random(self._values)
        return Outcome(None if agrees else "its results differ from those on the default stream")

    def _judged(self, actual: Sequence[Tensor], values: Sequence[Tensor]) -> Outcome:
        """Compare with a call on new tensors. If the kernel's state spoils that one too, the reference shows it."""
        if not (self._agrees(actual, values) or self._is_random(values)):
            return Outcome("its results differ from those on new tensors with the same values")
        outcome = self._beside_the_reference(values, None) if self._example.reference else Outcome()
        return Outcome(None if outcome.traceback else outcome.problem)


def _held(results: Sequence[Any], tensors: Sequence[Tensor]) -> list[tuple[int, Tensor, Tensor]]:
    """Return each result that is in no argument's memory, with its position and its bits."""
    own = (
        (at, result) for at, result in enumerate(results) if (seen := observe(result, tensors)) and not seen.shares_with
    )
    return [(at, result, bits_of(*copies_of([result]))) for at, result in own]


def _overwritten(held: Sequence[tuple[int, Tensor, Tensor]]) -> Outcome | None:
    changed = (at for at, result, bits in held if not torch.equal(bits_of(result.detach()), bits))
    return next((Outcome(f"output {at} of an earlier call has changed") for at in changed), None)
