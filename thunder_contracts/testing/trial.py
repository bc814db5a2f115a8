"""Run a kernel and say what went wrong. This runs in a process of its own, and imports torch alone."""

from __future__ import annotations

import math
import random
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from thunder_contracts.fixups.observation import Seen, are_close, bits_of, observe
from thunder_contracts.testing.calling import Bound, copies_of, is_flat, leaves_of
from thunder_contracts.testing.comparison import Mismatch, against_reference, difference, is_inexact, on_hard_values
from thunder_contracts.testing.memory import (
    Allocations,
    Case,
    Placement,
    place,
    place_far_apart,
    poison_for,
    span_of,
    write,
)
from thunder_contracts.testing.values import variants_of, varied

DRAWS = 32
"""How many runs of a random kernel are averaged."""
NO_ANSWER = "the reference raised"
_PAST_32_BITS = 2**31 + 2**24


class Example(NamedTuple):
    """A kernel, values for its tensors, and the layouts whose results count as right."""

    kernel: Bound
    reference: Bound | None
    refusals: list[Bound]
    """Each returns true for values that the contract rules out."""
    values: list[Tensor]
    devices: list[str]
    pinned: list[bool]
    destroyed: frozenset[int]
    dense: Case
    tolerance: float | None


@dataclass
class Outcome:
    problem: str | None = None
    results: list[Seen | None] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)
    traceback: str = ""
    mismatch: Mismatch | None = None


class Trials:
    """Each public method is one kind of trial. `on_call` gets the seconds of each call, or None for the reference's."""

    def __init__(self, example: Example, on_call: Callable[[float | None], None]) -> None:
        self._example, self._dense, self._on_call = example, example.dense, on_call
        self._draws: bool | None = None
        self._values = [value.to(device) for value, device in zip(example.values, example.devices)]

    def run(self, case: Sequence[Any], requires_grad: bool = False) -> Outcome:
        """Run on these layouts, and compare with a run on dense ones."""
        case = tuple(Placement(*placement) for placement in case)
        placed = list(map(place, self._values, case, self._example.pinned))
        tensors = [tensor.detach().requires_grad_(requires_grad and is_inexact(tensor)) for tensor, _ in placed]
        values, before = copies_of(tensors), [bits_of(memory) for _, memory in placed]
        if self._is_refused(tensors):
            return Outcome()
        results = self._call(tensors)
        outcome = Outcome(results=[observe(result, tensors) for result in results], changed=_changed(tensors, values))
        actual = self._kept(results, tensors)
        for (tensor, memory), value, bits in zip(placed, values, before):
            write(tensor, value)
            if not torch.equal(bits_of(memory), bits):
                outcome.problem = "it wrote to memory outside its tensors"
                return outcome
        if not (
            requires_grad
            or self._agrees(actual, values)
            or self._is_noise(partial(self._effects, values, case), values)
        ):
            other = "of an equal call" if case == self._dense else "on dense tensors"
            outcome.problem = f"its results differ from those {other}"
        return outcome

    def aliased(self, first: int, second: int, only: int | None) -> Outcome:
        """Give two arguments one tensor. Judge all that the kernel does, or `only` what it leaves in that argument."""
        values = [self._values[first] if slot == second else value for slot, value in enumerate(self._values)]

        def effects(function: Bound, values: Sequence[Tensor], shared: bool) -> list[Tensor]:
            tensors = self._placed(values, self._dense)
            tensors[second] = tensors[first] if shared else tensors[second]
            results = copies_of(self._call(tensors, function=function))
            return [tensors[first]] if only is not None else [tensors[first], *results]

        try:
            apart = partial(effects, self._example.kernel, shared=False)
            expected = None if self._is_refused(values) else apart(values)
        except Exception:
            expected = None  # The one's values do not suit the other.
        if expected is None:
            return Outcome()
        actual, tolerance = effects(self._example.kernel, values, True), self._example.tolerance
        found = difference(actual, expected, apart, values, tolerance)
        if found and self._example.reference and only is None:
            found = against_reference(actual, partial(effects, self._example.reference, shared=True), values, tolerance)
        return Outcome("its results differ from those on two tensors with the same values" if found else None)

    def outputs(self) -> Outcome:
        """Look for outputs that are not written whole, are written past their end, or are NaN for no reason."""
        runs, results = [], []
        for allocations in (Allocations(poison_for), Allocations(lambda tensor: 0)):
            results.append(self._call(self._placed(self._values, self._dense), around=allocations))
            runs.append(copies_of(results[-1]))
            if allocations.were_overrun():
                return Outcome("it wrote past the end of a tensor that it allocated")
        for position, (a, b) in enumerate(zip(*results)):
            if isinstance(a, Tensor) and a.numel() and a.data_ptr() == b.data_ptr():
                return Outcome(f"output {position} lies in the same memory on every call")
        has_reason = self._example.reference or not all(value.isfinite().all() for value in self._values)
        for position, (poisoned, cleared) in enumerate(zip(*runs)):
            stale = poisoned.isnan() & ~cleared.isnan() if is_inexact(poisoned) else poisoned != cleared
            for problem, wrong in (
                ("holds uninitialised memory", stale),
                ("is NaN", cleared.isnan() & (not has_reason)),
            ):
                if wrong.any():
                    return Outcome(f"output {position} {problem} in {int(wrong.sum()):,} of {wrong.numel():,} elements")
        return Outcome()

    def reference(self) -> Outcome:
        """Compare with the reference, for as many outputs as that has. `changed` is what the reference writes."""
        return self._beside_the_reference(self._values, None)

    def on_values(self, slot: int, number: int) -> Outcome:
        """Compare with the reference on one variant of an argument, if the reference takes that."""
        values = [varied(value, number) if at == slot else value for at, value in enumerate(self._values)]
        self._draws = self._is_random(self._values) if self._draws is None else self._draws
        if self._is_refused(values) or self._draws:
            return Outcome()
        outcome = self._beside_the_reference(values, variants_of(values[slot])[number].kind)
        return Outcome() if outcome.problem == NO_ANSWER else outcome

    def _beside_the_reference(self, values: Sequence[Tensor], kind: str | None) -> Outcome:
        function, tolerance = self._example.reference, self._example.tolerance
        try:
            tensors = self._placed(values, self._dense)
            values, versions = copies_of(tensors), [tensor._version for tensor in tensors]
            count = len(copies_of(self._call(tensors, function=function)))
        except Exception:
            return Outcome(NO_ANSWER, traceback=traceback.format_exc())
        bumped = (slot for slot, tensor in enumerate(tensors) if tensor._version != versions[slot])
        written = sorted({*bumped, *_changed(tensors, values)})

        def effects(function: Bound | None, values: Sequence[Tensor], seed: int = 0) -> list[Tensor]:
            tensors = self._placed(values, self._dense)
            return [*(tensors[slot] for slot in written), *copies_of(self._call(tensors, seed, function))[:count]]

        actual, right = effects(None, values), partial(effects, function)
        if len(actual) < len(written) + count:
            return Outcome(f"it returns {len(actual) - len(written)} results, and the reference {count}")
        if kind:
            slack = 8 * torch.finfo(torch.float32).eps * (kind != "small")
            found = on_hard_values(actual, right, values, tolerance, kind, right(self._values), slack)
        else:
            found = against_reference(actual, right, values, tolerance)
        if not found or self._is_noise(partial(effects, None, values), values, partial(right, values)):
            return Outcome(changed=written)
        found = self._for_a_test(found, values, written) if found.index is not None else found
        position = found.position - len(written)
        what = f"output {position}" if position >= 0 else "an argument that it writes"
        return Outcome(f"{what} differs from the reference's: it {found.said}", changed=written, mismatch=found)

    def _for_a_test(self, found: Mismatch, values: Sequence[Tensor], written: Sequence[int]) -> Mismatch:
        """Return `found` without its element, unless a plain call shows that, on tensors with no poison around them."""
        tensors = copies_of(values)
        results = self._example.kernel(tensors)
        if not is_flat(results) and found.position >= len(written):
            return Mismatch(found.position, found.said)
        result = [*(tensors[slot] for slot in written), *leaves_of(results)][found.position]
        if (
            result.isnan().any()
            if math.isnan(found.wanted)
            else abs(result[found.index].item() - found.wanted) <= found.allowed
        ):
            return Mismatch(found.position, f"{found.said}, if its tensors lie in larger ones")
        return found

    def far_apart(self, slot: int, placement: Sequence[Any]) -> Outcome:
        """Run with one tensor spread past 32-bit offsets, if there is the memory."""
        tensors, value = self._placed(self._values, self._dense), self._values[slot]
        if self._example.pinned[slot] or not _has_room(value, 2 * span_of(*placement[:2]) * value.itemsize):
            return Outcome()
        try:
            tensors[slot] = place_far_apart(value, Placement(*placement))
        except RuntimeError:
            return Outcome()
        agrees = self._agrees(self._kept(self._call(tensors), tensors), self._values) or self._is_random(self._values)
        return Outcome(None if agrees else "its results differ from those on dense tensors")

    def repeated(self, axes: Sequence[int | None]) -> Outcome:
        """On a GPU with room, repeat the example along these axes until it has over 2**31 elements.

        A result whose last block is the example's own result after two repeats must be so after many.
        """
        grown = [value for value, axis in zip(self._values, axes) if axis is not None]
        times = -(-_PAST_32_BITS // max(value.numel() for value in grown))
        small = copies_of(self._call(self._placed(self._values, self._dense)))
        size = times * (sum(value.nbytes for value in grown) + sum(result.nbytes for result in small))
        if not (grown[0].is_cuda and _has_room(grown[0], 3 * size)) or self._is_random(self._values):
            return Outcome()

        def last_blocks(times: int) -> list[bool]:
            tensors = self._placed(self._values, self._dense)
            for slot, axis in ((slot, axis) for slot, axis in enumerate(axes) if axis is not None):
                tensors[slot] = tensors[slot].repeat([times if a == axis else 1 for a in range(tensors[slot].ndim)])
            results = [result for result in self._call(tensors) if isinstance(result, (Tensor, int, float))]
            blocks = (torch.as_tensor(r)[tuple(slice(-n, None) for n in s.shape)] for r, s in zip(results, small))
            return [torch.as_tensor(r).shape != s.shape and are_close(b, s) for r, b, s in zip(results, blocks, small)]

        try:
            is_right = all(late or not early for early, late in zip(last_blocks(2), last_blocks(times)))
        except torch.OutOfMemoryError:
            is_right = True
        torch.cuda.empty_cache()
        return Outcome(None if is_right else "its last results are wrong")

    def unpinned(self, slot: int) -> Outcome:
        pinned = [is_pinned and other != slot for other, is_pinned in enumerate(self._example.pinned)]
        return Trials(self._example._replace(pinned=pinned), self._on_call).run(self._dense)

    def replay(self) -> Outcome:
        """Capture the kernel in a CUDA graph, and compare a replay on other values with a plain run."""
        tensors = self._placed(self._values, self._dense)
        self._call(tensors)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = leaves_of(self._example.kernel(tensors))
        for seed in (1, 2):
            values = [value * (1 - seed / 4) if value.is_floating_point() else value for value in self._values]
            expected = self._effects(values, self._dense, seed)
            for tensor, value in zip(tensors, values):
                write(tensor, value)
            torch.manual_seed(seed)
            graph.replay()
            # A graph may keep its generator's state in integer results that a plain run keeps elsewhere.
            pairs = [
                (a, e) for a, e in zip(self._kept(results, tensors), expected) if a.is_floating_point() or a.numel() > 4
            ]
            if not all(are_close(*pair) for pair in pairs):
                return Outcome("a replay's results differ from a plain run's")
        return Outcome()

    def _placed(self, values: Sequence[Tensor], case: Case) -> list[Tensor]:
        return [tensor for tensor, _ in map(place, values, case, self._example.pinned)]

    def _call(
        self, tensors: Sequence[Tensor], seed: int = 0, function: Bound | None = None, around: Any = None
    ) -> list[Any]:
        random.seed(seed)
        numpy.random.seed(seed)
        torch.manual_seed(seed)
        start = time.perf_counter()
        with around or nullcontext():
            results = leaves_of((function or self._example.kernel)(tensors))
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._on_call(
            time.perf_counter() - start if (function or self._example.kernel) is self._example.kernel else None
        )
        return results

    def _is_refused(self, values: Sequence[Tensor]) -> bool:
        return any(refusal(values) for refusal in self._example.refusals)

    def _kept(self, results: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the results, and the arguments as they are left, but for scratch."""
        return copies_of([*results, *(t for slot, t in enumerate(tensors) if slot not in self._example.destroyed)])

    def _effects(self, values: Sequence[Tensor], case: Case, seed: int = 0) -> list[Tensor]:
        tensors = self._placed(values, case)
        return self._kept(self._call(tensors, seed), tensors)

    def _agrees(self, actual: Sequence[Tensor], values: Sequence[Tensor]) -> bool:
        """Return whether `actual` is what dense tensors with these values give."""
        dense, tolerance = partial(self._effects, case=self._dense), self._example.tolerance
        expected = dense(values)
        return len(actual) == len(expected) and not difference(actual, expected, dense, values, tolerance)

    def _is_random(self, values: Sequence[Tensor]) -> bool:
        return not all(map(are_close, *(self._effects(values, self._dense, seed) for seed in (0, 1))))

    def _is_noise(
        self,
        tested: Callable[[int], list[Tensor]],
        values: Sequence[Tensor],
        right: Callable[[int], list[Tensor]] | None = None,
    ) -> bool:
        """Return whether the kernel is random and right on average. Its draws may follow the strides."""
        if not self._is_random(values):
            return False

        def mean(effects: Callable[[int], list[Tensor]], start: int) -> Tensor:
            runs = map(effects, range(start, start + DRAWS))
            floats = (torch.cat([t.flatten().double().cpu() for t in run if t.is_floating_point()]) for run in runs)
            return torch.stack(list(floats)).mean(0).nan_to_num(1e30, 1e30, -1e30)

        first, second = (mean(right or partial(self._effects, values, self._dense), start) for start in (0, DRAWS))
        return bool((mean(tested, 2 * DRAWS) - first).norm() <= 2 * (second - first).norm())


def _changed(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> list[int]:
    return [slot for slot, pair in enumerate(zip(tensors, values)) if not torch.equal(*map(bits_of, pair))]


def _has_room(like: Tensor, size: int) -> bool:
    return not like.is_cuda or torch.cuda.mem_get_info(like.device)[0] > size
