"""Compare a kernel's gradients with its reference's. A gradient rule is Thunder's, so this runs in this process."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import thunder
import torch
from torch import Tensor

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts.fixups.observation import are_close, bits_of
from thunder_contracts.testing.calling import Bound, copies_of, is_flat, leaves_of
from thunder_contracts.testing.comparison import Mismatch, against_reference, is_inexact, on_hard_values, widened
from thunder_contracts.testing.findings import Element, Examination, Finding
from thunder_contracts.testing.subject import Subject
from thunder_contracts.testing.values import other_values, variants_of, varied
from thunder_contracts.transform import ContractTransform

_EPSILON = torch.finfo(torch.float32).eps


class Backward(NamedTuple):
    """One way to differentiate a call.

    Attributes:
        said: What sets it apart, for the message.
        leaves: The slots that need a gradient.
        used: The positions of the results that get a gradient.
        incoming: Makes a result's gradient from random values.
        before: What comes between forward and backward: "backward" for a first one, or "call" for another call.
        tied: The slots whose equal elements may share their gradient in any way, as those of a maximum do.
    """

    said: str
    leaves: Sequence[int]
    used: Sequence[int]
    incoming: Callable[[Tensor], Tensor] = Tensor.clone
    before: str = ""
    tied: Sequence[int] = ()


def _transposed(tensor: Tensor) -> Tensor:
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


_INCOMING: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": _transposed,
    "expanded, as that of a sum is": lambda seed: seed.new_full((), 1.5).expand(seed.shape),
    "zero": torch.zeros_like,
}


class Gradients:
    """The gradients of one example. If there are none to compare, `leaves` is empty."""

    def __init__(self, examination: Examination, reference: Callable[..., Any], tolerance: float | None) -> None:
        subject, examples = examination.subject, examination.subject.examples
        self._examination, self._tolerance = examination, tolerance
        self._values = [example.detach() for example in examples]
        asked = [slot for slot, example in enumerate(examples) if example.requires_grad]
        self.leaves = asked or [
            s for s, t in enumerate(examples) if is_inexact(t) and s not in examination.call.written
        ]
        if not self.leaves or (kernel := _differentiable(subject)) is None:
            self.leaves = []
            return
        self._ours, self._theirs = subject.bound(kernel), subject.bound(reference)
        try:
            outputs, generator = _forward(self._theirs, self.leaves, self._values)[1], torch.Generator().manual_seed(0)
            self._plain = Backward("", self.leaves, [at for at, out in enumerate(outputs) if out.requires_grad])
            self._seeds = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
            self._usual = self._gradients(self._theirs, self._plain, [*self._values, *self._seeds])
        except RuntimeError:  # The reference has no gradient to compare with.
            self.leaves = []
            return
        try:  # A random kernel's draws need not be the reference's.
            runs = (_forward(self._ours, self.leaves, self._values, seed)[1] for seed in (0, 1))
            is_comparable = all(map(are_close, *runs))
        except Exception:  # A function may take no tensors that require gradients, if nobody said that it should.
            is_comparable = bool(asked) or not subject.is_plain
        self.leaves = self.leaves if is_comparable and self._plain.used else []

    @property
    def _epsilon(self) -> float:
        return max((torch.finfo(self._seeds[at].dtype).eps for at in self._plain.used), default=0.0)

    def ways(self, thoroughly: bool) -> Iterator[Backward]:
        if not self.leaves:
            return
        labels = self._examination.subject.labels
        plain = self._plain._replace(tied=() if thoroughly else self.leaves)  # Values for other sizes may repeat.
        yield plain
        for said, make in list(_INCOMING.items())[: None if thoroughly else 1]:
            yield plain._replace(said=f"the incoming gradient is {said}", incoming=make)
        yield plain._replace(said="backward runs a second time", before="backward")
        if thoroughly:
            yield plain._replace(said="another call comes between forward and backward", before="call")
            for leaves in _subsets(self.leaves):
                names = " and ".join(f"`{labels[slot]}`" for slot in leaves)
                yield plain._replace(said=f"only {names} need{'s' * (len(leaves) == 1)} a gradient", leaves=leaves)
            for used in _subsets(plain.used):
                yield plain._replace(said=f"backward starts only from output {' and '.join(map(str, used))}", used=used)

    def in_a_way(self, way: Backward) -> Iterator[Finding]:
        def judge(actual: list[Tensor], reference: Any, given: list[Tensor]) -> Mismatch | None:
            # Backward reads results that were rounded, and a gradient near 0 is what is left of terms that cancel.
            return against_reference(actual, reference, given, self._tolerance, self._epsilon / 2)

        return self._findings(way, self._values, judge)

    def on_values(self, slot: int, number: int) -> Iterator[Finding]:
        """Yield what goes wrong with one variant of an argument, unless the reference's own results have a NaN."""
        values = [varied(value, number) if at == slot else value for at, value in enumerate(self._values)]
        variant = variants_of(values[slot])[number]
        if not self.leaves or variant.kind == "nan" or self._examination.refuses(values):
            return
        try:
            results = _forward(self._theirs, self.leaves, values)[1]
        except Exception:
            return
        if any(result.isnan().any() or result.shape != seed.shape for result, seed in zip(results, self._seeds)):
            return
        # A gradient that is 0 in theory is what is left of terms that cancel, and those grow with the inputs.
        growth = max(1.0, _largest(values[slot]) / (_largest(self._values[slot]) or 1.0))
        slack = max(32 * _EPSILON, 2 * self._epsilon * (variant.kind != "small")) * growth

        def judge(actual: list[Tensor], reference: Any, given: list[Tensor]) -> Mismatch | None:
            return on_hard_values(actual, reference, given, self._tolerance, variant.kind, self._usual, slack)

        yield from self._findings(self._plain._replace(tied=[slot]), values, judge, growth)

    def _findings(
        self, way: Backward, values: list[Tensor], judge: Callable[..., Any], growth: float = 1
    ) -> Iterator[Finding]:
        dense, labels = self._examination.dense, self._examination.subject.labels
        seeds, incoming = ([way.incoming(seed) for seed in self._seeds] for _ in range(2))
        try:
            actual = self._gradients(self._ours, way, [*values, *incoming])
        except Exception as error:
            if "no autograd formula" not in str(error):
                yield Finding(
                    dense, f"differentiating it raised {type(error).__name__}", way.said, traceback.format_exc()
                )
            return
        reference, given = partial(self._gradients, self._theirs, way._replace(before="")), [*values, *seeds]
        try:
            expected = reference(given)
        except RuntimeError:
            return
        # Where all of a gradient is 0 in theory, as at a size of 1, only the incoming one says what is small.
        scale = max(_largest(self._seeds[at]) for at in way.used)
        small = max(self._tolerance or 0, 4 * self._epsilon, _EPSILON**0.6) * scale * growth
        actual = [
            e if _largest(e) <= _EPSILON * scale and (widened(a).abs() <= small).all() else a
            for a, e in zip(actual, expected)
        ]
        shared = partial(_shared_among_ties, [values[slot] if slot in way.tied else None for slot in way.leaves])
        found = judge(actual, reference, given) if actual else None
        if found and (not way.tied or judge(shared(actual), lambda given: shared(reference(given)), given)):
            slot = way.leaves[found.position]
            is_plain = not way.before and way.incoming is Tensor.clone and found.index is not None
            is_plain = is_plain and not self._examination.call.written and is_flat(self._ours(copies_of(values)))
            starts = {at: seeds[at] for at in way.used if self._reaches(way, at)}
            element = Element(values, found, slot, way.leaves, starts) if is_plain else None
            problem = f"the gradient of `{labels[slot]}` differs from the reference's: it {found.said}"
            yield Finding(dense, problem, way.said, element=element)
        if not all(torch.equal(bits_of(a), bits_of(b)) for a, b in zip(incoming, seeds)):
            yield Finding(dense, "its backward changed the incoming gradient, which `destroys` does not name", way.said)

    def _reaches(self, way: Backward, position: int) -> bool:
        return bool(_forward(self._theirs, way.leaves, self._values)[1][position].requires_grad)

    def _gradients(self, function: Bound, way: Backward, given: Sequence[Tensor]) -> list[Tensor]:
        """Return the gradients for some values, and after them the incoming gradients. A kernel may have none."""
        values, incoming = given[: len(self._values)], given[len(self._values) :]
        used = way.used if way.leaves == self.leaves else [at for at in way.used if self._reaches(way, at)]
        leaves, results = _forward(function, way.leaves, values)
        self._examination.sandbox.progress.show()
        if not used or not all(at < len(results) and results[at].requires_grad for at in used):
            return []
        ends, starts = [results[at] for at in used], [incoming[at].to(results[at].dtype) for at in used]
        if way.before == "backward":
            torch.autograd.grad(ends, leaves, list(map(Tensor.clone, starts)), retain_graph=True, allow_unused=True)
        if way.before == "call":
            others = [v if at in self._examination.kept else other_values(v) for at, v in enumerate(values)]
            _forward(function, way.leaves, values if self._examination.refuses(others) else others)
        return list(torch.autograd.grad(ends, leaves, starts, materialize_grads=True))


def _subsets(items: Sequence[int]) -> Iterator[list[int]]:
    """Yield each part of `items`, or for many of them, each one alone and each left out."""
    counts = range(1, len(items)) if len(items) <= 4 else (1, len(items) - 1)
    return (list(chosen) for count in counts for chosen in combinations(items, count))


def _largest(tensor: Tensor) -> float:
    return widened(tensor.detach()).abs().double().nan_to_num(0, 0, 0).max().item() if tensor.numel() else 0.0


def _shared_among_ties(values: Sequence[Tensor | None], gradients: Sequence[Tensor]) -> list[Tensor]:
    """Give the equal elements of each value that is given the mean of their gradients."""

    def shared(value: Tensor, gradient: Tensor) -> Tensor:
        _, groups, counts = value.double().flatten().unique(return_inverse=True, return_counts=True)
        sums = torch.zeros_like(counts, dtype=torch.float64).index_add(0, groups, gradient.double().flatten())
        return (sums / counts)[groups].view(gradient.shape).to(gradient.dtype)

    return [g if v is None or v.is_complex() else shared(v, g) for v, g in zip(values, gradients)]


def _differentiable(subject: Subject) -> Callable[..., Any] | None:
    if subject.is_plain:
        return subject.function
    symbol, function = subject.bsym.sym, subject.overload or subject.bsym.sym
    if not _autodiff.has_own_grad_rule(symbol):
        return None
    transform = ContractTransform(cuda_graphs=False)
    return thunder.jit(
        lambda *args, **kwargs: function(*args, **kwargs), executors=[symbol.executor], transforms=[transform]
    )


def _forward(
    function: Bound, slots: Sequence[int], values: Sequence[Tensor], seed: int = 0
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the leaves and the results, with a zero for each result that can have no gradient."""
    tensors = [value.detach().requires_grad_(slot in slots) for slot, value in enumerate(values)]
    with torch.enable_grad(), torch.random.fork_rng({value.device for value in values if value.is_cuda}):
        torch.manual_seed(seed)
        results = leaves_of(function([tensor.clone() for tensor in tensors]))
    return [tensors[slot] for slot in slots], [
        r if isinstance(r, Tensor) and is_inexact(r) else torch.zeros(()) for r in results
    ]
