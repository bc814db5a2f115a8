"""An example at other sizes, along the axes that its author lets vary."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping

import torch

from thunder_contracts.errors import ContractError, suggest
from thunder_contracts.testing.comparison import is_inexact
from thunder_contracts.testing.subject import Subject

SIZES = (1, 3, 6, 17, 40, 65, 129, 257, 1025, 4097)
"""One, odd ones, one past each usual size of a block, and for axes that must be even, two that are no power of two."""
_SMALLER = sorted({2, 4, 5, 8, 9, 16, 32, 33, *SIZES})
_PAST_A_GRID = 65537
_MOST_ELEMENTS = 1 << 22


class Axes:
    """The name of each axis of each tensor of an example, or None where it is fixed."""

    def __init__(self, subject: Subject, vary: Mapping[str, str], keep: Collection[str]) -> None:
        self._subject = subject
        self.names: list[list[str | None]] = [[None] * example.ndim for example in subject.examples]
        self.sizes: dict[str, int] = {}
        self.kept = {slot for argument in keep for slot in self.slots(argument, "keep")}
        for arguments, spec in vary.items():
            for slot in (slot for argument in arguments.split() for slot in self.slots(argument, "vary")):
                label, shape, names = subject.labels[slot], subject.examples[slot].shape, spec.split()
                if len(names) != len(shape):
                    raise ContractError(f"`vary` names {len(names)} axes of `{label}`, which has shape {tuple(shape)}.")
                self.names[slot] = [None if name == "_" else name for name in names]
                for name, size in zip(names, shape):
                    if name != "_" and self.sizes.setdefault(name, size) != size:
                        raise ContractError(f"In `vary`, `{name}` stands for both {self.sizes[name]} and {size}.")

    def slots(self, argument: str, keyword: str) -> tuple[int, ...]:
        arguments = self._subject.call(None).arguments
        if argument not in arguments.names:
            raise ContractError(
                f"`{keyword}` names `{argument}`, which is not an argument.{suggest(argument, arguments.names)}"
            )
        return arguments.slots(argument)

    def resized(self) -> Iterator[tuple[dict[str, int], Subject]]:
        """Yield the example at each other size of each name, and then at an odd size of them all."""
        examples = self._subject.examples
        if not all(example.numel() for example in examples):
            return
        changes = [{name: size} for size in SIZES for name in self.sizes]
        changes += [
            {name: _PAST_A_GRID} for name in list(self.sizes)[:1] if examples[0].is_cuda and len(self.sizes) > 1
        ]
        odd = {name: size + 1 + size % 2 for name, size in self.sizes.items()}
        for change in (*changes, *[odd] * (len(odd) > 1)):
            sizes = self.sizes | change
            shapes = [
                [sizes.get(name or "", size) for name, size in zip(names, example.shape)]
                for names, example in zip(self.names, self._subject.examples)
            ]
            if sizes != self.sizes and max(map(math.prod, shapes)) <= _MOST_ELEMENTS and self._keeps_indices(change):
                yield change, self._subject.with_tensors(list(map(self._values, range(len(shapes)), shapes)))

    def shrunk(self, name: str) -> Iterator[Subject]:
        """Yield the example's first elements along the axes of one name, fewest first."""
        for size in (size for size in _SMALLER if size < self.sizes[name] and self._keeps_indices({name: size})):
            parts = (
                example.detach()[tuple(slice(size if its == name else None) for its in names)].clone()
                for example, names in zip(self._subject.examples, self.names)
            )
            needs = (example.requires_grad for example in self._subject.examples)
            yield self._subject.with_tensors(list(map(torch.Tensor.requires_grad_, parts, needs)))

    def _keeps_indices(self, change: Mapping[str, int]) -> bool:
        """Return whether integers that may index an axis, as labels do, are still in its range."""
        integers = (
            (int(example.max()), names)
            for example, names in zip(self._subject.examples, self.names)
            if not is_inexact(example) and example.dtype is not torch.bool and example.numel()
        )
        return not any(
            size <= top < self.sizes[name] and name not in names
            for top, names in integers
            for name, size in change.items()
        )

    def _values(self, slot: int, shape: list[int]) -> torch.Tensor:
        """Return values for a slot at `shape`.

        What is kept repeats the example along each axis. The rest is drawn from between its values, with no ties.
        """
        example = self._subject.examples[slot]
        if list(example.shape) == shape:
            return example
        tensor = example.detach()
        if slot in self.kept:
            for axis, size in enumerate(shape):
                tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.size(axis))
        else:
            ordered = tensor.flatten() if tensor.is_complex() else tensor.flatten().sort().values
            generator = torch.Generator().manual_seed(slot)
            lower, share = (
                torch.randint(len(ordered), shape, generator=generator),
                torch.rand(shape, generator=generator),
            )
            tensor, above = ordered[lower], ordered[(lower + 1) % len(ordered)]
            if tensor.is_floating_point():
                between = tensor.double().lerp(above.double(), share.to(tensor.device, torch.float64)).to(tensor.dtype)
                tensor = between.where(between.isfinite(), tensor)
        return (tensor.pin_memory() if example.is_cpu and example.is_pinned() else tensor).requires_grad_(
            example.requires_grad
        )
