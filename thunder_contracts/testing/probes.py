"""What `check_kernel` tries on one example at one size, in order. Each probe can be repeated at another size."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from enum import IntEnum, auto
from functools import cached_property, partial
from typing import Any, NamedTuple

from thunder_contracts.errors import ContractError, suggest
from thunder_contracts.testing.check import untruths
from thunder_contracts.testing.findings import Element, Examination, Finding, lying_meta, on_layouts, past_32_bits
from thunder_contracts.testing.gradients import Backward, Gradients
from thunder_contracts.testing.sizes import Axes
from thunder_contracts.testing.trial import NO_ANSWER, Outcome
from thunder_contracts.testing.values import KINDS, variants_of, varied

_LAYOUTS_AT_OTHER_SIZES = 2

Probe = Callable[["Probes"], Iterator[Finding]]


class Terms(NamedTuple):
    """The keywords of `check_kernel`."""

    reference: Callable[..., Any] | None = None
    vary: Mapping[str, str] = {}
    keep: str | Collection[str] = ()
    tolerance: float | None = None
    exclude: str | Mapping[str, str] = {}

    @property
    def kept_names(self) -> Collection[str]:
        return self.keep.split() if isinstance(self.keep, str) else self.keep


class Depth(IntEnum):
    """How much is tried. An example gets all, and its other sizes less."""

    LEAST = auto()
    VALUES = auto()
    ALL = auto()


class Probes:
    def __init__(self, examination: Examination, axes: Axes, terms: Terms) -> None:
        self.examination, self.axes, self._terms = examination, axes, terms
        self._excluded = _excluded(axes, terms.exclude)
        self._expected = self._first = Outcome()

    def findings(self, depth: Depth) -> Iterator[Finding]:
        if self._begin():
            for probe in self._probes(depth):
                yield from (finding._replace(probe=probe) for finding in probe(self))
        elif depth is Depth.ALL:  # At another size, the reference may well know no answer.
            yield Finding(self.examination.dense, NO_ANSWER, "", self._expected.traceback)

    def repeat(self, earlier: Finding) -> Finding | None:
        """Return the like of what a probe has found at another size, if it finds that here too."""
        if not self._begin() or (self._first.problem and earlier.probe is not Probes._on_dense_tensors):
            return None
        found = next(earlier.probe(self), None)
        return found._replace(probe=earlier.probe) if found and _gist(found) == _gist(earlier) else None

    @property
    def has_answer(self) -> bool:
        return self._expected.problem != NO_ANSWER

    def after(self, other: str) -> Iterator[Finding]:
        return self.examination.found(self.examination.ask("again"), f"it is called again after {other}")

    def _begin(self) -> bool:
        """Run the reference and the kernel once, and return whether the reference has an answer."""
        examination, contract = self.examination, self.examination.call.contract
        assert contract is not None
        self._expected = examination.ask("reference") if self._terms.reference else Outcome()
        if not self.has_answer:
            return False
        self._first = examination.ask("run", examination.dense)
        if (
            not contract.executor
        ):  # With no contract, it may write what the reference does, or else what it always does.
            writer = self._expected if self._terms.reference and not self._expected.problem else self._first
            names = (examination.subject.labels[slot].partition("[")[0] for slot in writer.changed)
            self.examination = examination.under(replace(contract, writes=tuple(names)))
        return True

    def _probes(self, depth: Depth) -> Iterator[Probe]:
        subject, has_reference = self.examination.subject, self._terms.reference is not None
        free = [slot for slot in range(len(subject.examples)) if slot not in self.examination.kept]
        yield Probes._on_dense_tensors
        if depth is Depth.ALL:
            yield from (partial(Probes._after_a_change, slot=s, is_another=a) for s in free for a in (False, True))
            yield Probes._on_another_stream
            yield lambda probes: untruths(probes.examination, has_reference)
        else:
            yield lambda probes: on_layouts(probes.examination, _LAYOUTS_AT_OTHER_SIZES)
        if has_reference:
            yield from (partial(Probes._in_backward, way=way) for way in self._gradients.ways(depth is Depth.ALL))
        for slot in free if has_reference and depth >= Depth.VALUES else ():
            for number, variant in enumerate(variants_of(subject.examples[slot])):
                if (slot, variant.kind) not in self._excluded:
                    yield partial(Probes._on_values, slot=slot, number=number)
        if depth is Depth.ALL and self.axes.sizes:
            yield Probes._past_32_bits

    @cached_property
    def _gradients(self) -> Gradients:
        assert self._terms.reference
        return Gradients(self.examination, self._terms.reference, self._terms.tolerance)

    def _on_dense_tensors(self) -> Iterator[Finding]:
        examination = self.examination
        yield from examination.found(replace(self._first, results=[]))
        if not examination.subject.is_plain:
            yield from lying_meta(examination, self._first.results)
        yield from examination.found(examination.ask("outputs"))
        yield from self._beside_the_reference(self._expected, examination.subject.examples)

    def _beside_the_reference(self, outcome: Outcome, values: list[Any]) -> Iterator[Finding]:
        mismatch, element = outcome.mismatch, None
        if mismatch and mismatch.index is not None:
            written = outcome.changed[mismatch.position] if mismatch.position < len(outcome.changed) else None
            element = Element(values, mismatch._replace(position=mismatch.position - len(outcome.changed)), written)
        if outcome.problem:
            yield Finding(self.examination.dense, outcome.problem, "", outcome.traceback, element)

    def _after_a_change(self, slot: int, is_another: bool) -> Iterator[Finding]:
        name = f"`{self.examination.subject.labels[slot]}`"
        change = f"another tensor has taken the address of {name}" if is_another else f"{name} has changed in place"
        outcome = self.examination.ask("after_a_change", slot, is_another)
        return self.examination.found(outcome, f"it is called again after {change}")

    def _on_another_stream(self) -> Iterator[Finding]:
        examination = self.examination
        if any("cuda" in device for device in examination.subject.devices(examination.call)):
            yield from examination.found(examination.ask("on_another_stream"), "it is called on another stream")

    def _in_backward(self, way: Backward) -> Iterator[Finding]:
        return self._gradients.in_a_way(way) if self._gradients.leaves else iter(())

    def _on_values(self, slot: int, number: int) -> Iterator[Finding]:
        subject = self.examination.subject
        variant, name = variants_of(subject.examples[slot])[number], subject.labels[slot]
        outcome, values = self.examination.ask("on_values", slot, number), list(subject.examples)
        values[slot] = varied(values[slot], number) if outcome.problem else values[slot]
        found = (
            self._beside_the_reference(outcome, values) if outcome.problem else self._gradients.on_values(slot, number)
        )
        way_out = f'If that is outside its domain, pass exclude={{"{name.partition("[")[0]}": "{variant.kind}"}}. '
        return (finding._replace(condition=f"`{name}` {variant.said}", advice=way_out) for finding in found)

    def _past_32_bits(self) -> Iterator[Finding]:
        """Spread each tensor that varies, and repeat the largest along its first such axis, if the contract allows."""
        examination, axes, call = self.examination, self.axes, self.examination.call
        varying = [slot for slot, names in enumerate(axes.names) if any(names)]
        yield from past_32_bits(examination, varying)
        largest = max(varying, key=lambda slot: math.prod(examination.subject.examples[slot].shape))
        name = next(filter(None, axes.names[largest]))
        has_limits = any(d.need.offset_limits for d in call.demands) or (
            call.contract and (call.contract.refuses or call.contract.declines)
        )
        if not has_limits and all(names.count(name) <= 1 for names in axes.names):
            along = [names.index(name) if name in names else None for names in axes.names]
            condition = f"it is repeated along `{name}` to over 2**31 elements, which `indexable_with` would rule out"
            yield from examination.found(examination.ask("repeated", along), condition)


def _excluded(axes: Axes, exclude: str | Mapping[str, str]) -> set[tuple[int, str]]:
    """Return each slot with each kind of value that it need not take."""
    excluded: set[tuple[int, str]] = set()
    for arguments, kinds in ({"": exclude} if isinstance(exclude, str) else exclude).items():
        slots = [slot for name in arguments.split() for slot in axes.slots(name, "exclude")]
        for kind in kinds.split() if isinstance(kinds, str) else kinds:
            if kind not in KINDS:
                raise ContractError(f"`exclude` names `{kind}`, which is no kind of value.{suggest(kind, KINDS)}")
            excluded.update((slot, kind) for slot in (slots if arguments else range(len(axes.names))))
    return excluded


def _gist(finding: Finding) -> str:
    """Return a problem without the figures that change with the size."""
    return re.split(r" in [\d,]+ of|: |\(", finding.problem)[0] + " has shape" * (" has shape" in finding.problem)
