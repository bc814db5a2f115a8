"""Run a kernel on given layouts and say what went wrong. This runs in a process of its own, and imports torch alone."""

from __future__ import annotations

import inspect
import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from thunder_contracts.runtime.observation import Seen, are_close, bits_of, observe

DRAWS = 32
"""How many runs of a random kernel are averaged."""
BASE_ALIGNMENT = 4096


class Placement(NamedTuple):
    """A tensor's shape and strides, and its distance in elements from a well-aligned address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


Case = tuple[Placement, ...]


@dataclass
class Outcome:
    problem: str | None = None
    results: list[Seen | None] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)


class Trials:
    """A kernel, example values for its tensors, and the layouts whose results count as right."""

    def __init__(
        self, kernel: Callable[..., Any], values: Sequence[Tensor], devices: Sequence[str], dense: Case
    ) -> None:
        # Uninitialised results are then filled, so they compare equal.
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.set_grad_enabled(False)
        self._kernel, self._dense = kernel, dense
        self._values = [value.to(device) for value, device in zip(values, devices)]
        self._on_gpu = any(value.is_cuda for value in self._values)

    def run(self, case: Case) -> Outcome:
        placed = [_place(value, placement) for value, placement in zip(self._values, case)]
        tensors = [tensor for tensor, _ in placed]
        values = [tensor.clone() for tensor in tensors]
        before = [bits_of(memory) for _, memory in placed]
        results = self._call(tensors, 0)
        outcome = Outcome(results=[observe(result, tensors) for result in results])
        outcome.changed = [
            i for i, (t, v) in enumerate(zip(tensors, values)) if not torch.equal(bits_of(t), bits_of(v))
        ]
        actual = _tensors([*results, *tensors])
        for slot, ((tensor, memory), value) in enumerate(zip(placed, values)):
            _write(tensor, value)
            if not torch.equal(bits_of(memory), before[slot]):
                outcome.problem = "it wrote to memory outside its tensors"
                return outcome
        if not _all_close(actual, self._effects(values, self._dense, 0)) and not self._is_noise(values, case):
            outcome.problem = "its results differ from those on dense tensors"
        return outcome

    def replay(self) -> Outcome:
        """Capture the kernel in a CUDA graph, and compare a replay on other values with a plain run."""
        tensors = [_place(value, placement)[0] for value, placement in zip(self._values, self._dense)]
        self._call(tensors, 0)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = _leaves(self._kernel(*tensors))
        for seed in (1, 2):
            values = [value * (1 - seed / 4) if value.is_floating_point() else value for value in self._values]
            expected = self._effects(values, self._dense, seed)
            for tensor, value in zip(tensors, values):
                _write(tensor, value)
            torch.manual_seed(seed)
            graph.replay()
            # A graph may keep its generator's state in integer results that a plain run keeps elsewhere.
            pairs = [
                (a, e)
                for a, e in zip(_tensors([*results, *tensors]), expected)
                if a.is_floating_point() or a.numel() > 4
            ]
            if not all(are_close(*pair) for pair in pairs):
                return Outcome("a replay's results differ from a plain run's")
        return Outcome()

    def _call(self, tensors: Sequence[Tensor], seed: int) -> list[Any]:
        random.seed(seed)
        numpy.random.seed(seed)
        torch.manual_seed(seed)
        results = _leaves(self._kernel(*tensors))
        if self._on_gpu:
            torch.cuda.synchronize()
        return results

    def _effects(self, values: Sequence[Tensor], case: Case, seed: int) -> list[Tensor]:
        """Return the results, and the arguments as they are left."""
        tensors = [_place(value, placement)[0] for value, placement in zip(values, case)]
        return _tensors([*self._call(tensors, seed), *tensors])

    def _is_noise(self, values: Sequence[Tensor], case: Case) -> bool:
        """Return whether the kernel is random and right on average. Its draws may follow the strides."""
        if _all_close(*(self._effects(values, self._dense, seed) for seed in (0, 1))):
            return False

        def mean(layouts: Case, start: int) -> Tensor:
            runs = (self._effects(values, layouts, seed) for seed in range(start, start + DRAWS))
            floats = (torch.cat([t.flatten().double().cpu() for t in run if t.is_floating_point()]) for run in runs)
            return torch.stack(list(floats)).mean(0).nan_to_num(1e30, 1e30, -1e30)

        first, second, tested = mean(self._dense, 0), mean(self._dense, DRAWS), mean(case, 2 * DRAWS)
        return bool((tested - first).norm() <= 2 * (second - first).norm())


def _place(value: Tensor, placement: Placement) -> tuple[Tensor, Tensor]:
    """Return `value` in that layout, and its memory, which is poisoned far enough around it to hold a misread."""
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(placement.shape, placement.strides))
    margin = max(span, math.prod(placement.shape)) + BASE_ALIGNMENT
    poison = math.nan if value.is_floating_point() or value.is_complex() else 1 if value.dtype is torch.bool else 85
    memory = value.new_full((placement.offset + 3 * margin + BASE_ALIGNMENT,), poison)
    start = margin + -(memory.data_ptr() + margin * value.itemsize) % BASE_ALIGNMENT // value.itemsize
    tensor = memory.as_strided(placement.shape, placement.strides, start + placement.offset)
    _write(tensor, value.expand(placement.shape))
    return tensor, memory


def _write(tensor: Tensor, value: Tensor) -> None:
    """Store `value` in a tensor that may overlap itself. Where it does, one of the values stays."""
    index = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    tensor[index].copy_(value[index])


def _leaves(result: Any) -> list[Any]:
    if isinstance(result, dict):
        result = [result[key] for key in sorted(result)]
    nested = isinstance(result, (tuple, list)) or inspect.isgenerator(result)
    return [leaf for item in result for leaf in _leaves(item)] if nested else [result]


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    numbers = (torch.tensor(value) if isinstance(value, (int, float)) else value for value in values)
    return [value.clone() for value in numbers if isinstance(value, Tensor)]


def _all_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return len(actual) == len(expected) and all(map(are_close, actual, expected))


def triton_kernel(kind: type, fn: Any, file: str, do_not_specialize: Any) -> Any:
    """Rebuild a Triton kernel. Triton reads a function's source from its file, whose name pickling drops."""
    fn.__code__ = fn.__code__.replace(co_filename=file)
    return kind(fn, do_not_specialize=do_not_specialize)


def custom_operator(name: str, function: Callable[..., Any]) -> Any:
    """Return a `torch.library` operator if importing its module defines it, and else the function behind it."""
    with suppress(ImportError):
        import_module(function.__module__)
    namespace, name = name.split("::")
    return getattr(getattr(torch.ops, namespace), name, function)


def serve(connection: Any, *setup: Any) -> None:
    """Answer each request on `connection`. After an exception, stop if CUDA no longer works."""
    trials = Trials(*setup)
    connection.send("ready")
    while True:
        case = connection.recv()
        case = case and tuple(Placement(*placement) for placement in case)
        try:
            outcome, usable = trials.replay() if case is None else trials.run(case), True
        except Exception as error:
            outcome = Outcome(f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
            usable = case is not None and "CUDA" not in str(error) and "cudnn" not in str(error).lower()
        results = [seen and tuple(seen) for seen in outcome.results]
        connection.send((outcome.problem, results, outcome.changed, usable))
