"""What the fix-ups of a trace did, on its latest run and in all. Nothing here holds a tensor."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Literal

from thunder.core.trace import TraceCtx

from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.need import Need
from thunder_contracts.contracts.requirements import NOTHING, Requirement
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.sizes import first_value
from thunder_contracts.ir.sources import Origin
from thunder_contracts.ir.strides import Layout
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.hints import hint_for
from thunder_contracts.plan.plan import Direction

Mode = Literal["fix", "audit", "strict"]

RESULT = "(result)"
"""Stands for the argument, in a fix-up of what an operator returned."""


@dataclass(frozen=True)
class Fixup:
    """One repair that ran.

    Attributes:
        op: The operator whose contract was broken.
        argument: The name of its argument.
        producer: The operator that made the tensor, or how it entered the trace.
        requirement: What the operator needs of the argument.
        kind: "view"; "copy"; "cast" to another dtype; "transfer" to another device; "build" for a tensor made on the
            device that needs it; "write_back" for the copy that returns a write to the original tensor; "snapshot" for
            a copy of what backward needs and a write is about to change; "unshare" for a clone of a tensor that is
            written while Thunder uses it for an equal one; "pad" for a copy to or from the sizes that a matrix product
            prefers. In audit mode, "refusal" marks a call that would have raised.
        bytes: How many bytes the repair wrote.
        direction: "forward" or "backward".
        source: The user's `file:line`, or None if Thunder recorded none.
        shape: The sizes of the tensor before the repair.
        strides: Its strides before the repair.
        hint: A change to the model that would make the repair unnecessary, if one is known.
        for_speed: Whether the operator only prefers it.
    """

    op: str
    argument: str
    producer: str
    requirement: str
    kind: str
    bytes: int
    direction: Direction
    source: str | None
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    hint: str | None = None
    for_speed: bool = False


@dataclass(frozen=True)
class Total(Fixup):
    """One repair over every call: it ran `count` times, and wrote `bytes` in all. The layout is the latest."""

    count: int = 0


_counting = threading.Lock()


@dataclass(eq=False, slots=True)
class Site:
    """One place in a trace where one tensor may be repaired.

    Every thread writes `latest`, `seen` and `totals`. They are for the report, and no decision may read them.
    """

    call: Call
    slot: int
    producer: str
    direction: Direction
    mode: Mode = "fix"
    for_speed: bool = False
    latest: Fixup | None = None
    seen: tuple[Sequence[int], Sequence[int]] | None = None
    """The sizes and strides of the latest tensor."""
    totals: dict[str, tuple[Fixup, int, int]] = field(default_factory=dict)
    """By kind: the latest fix-up, how often one ran, and their bytes."""

    def tally(self, fixup: Fixup | None) -> None:
        """Record that `fixup` ran, or that none did."""
        self.latest = fixup
        if fixup:
            with _counting:
                _, count, size = self.totals.get(fixup.kind, (fixup, 0, 0))
                self.totals[fixup.kind] = fixup, count + 1, size + fixup.bytes

    def profiled(self, kind: str) -> AbstractContextManager[Any]:
        """Return a context that names a repair in torch's profiler."""
        return _torch.profiled(f"contracts: {kind} of {self.call.labels[self.slot]} for {self.call.bsym.sym.name}")

    def fixup(self, requirement: Requirement, kind: str, size: int, found: Layout, need: Need | None = None) -> Fixup:
        call = self.call
        names = call.bsym.sym.name, call.labels[self.slot], self.producer, repr(requirement)
        order_hint = call.contract.order_hint if call.contract else None
        hint = hint_for(need, found, kind, self.producer, order_hint) if need else None
        return Fixup(*names, kind, size, self.direction, call.source, found.shape, found.strides, hint, self.for_speed)

    def note(self, fixup: Fixup) -> bool:
        """Record a repair that is due, and return whether to carry it out.

        Raises:
            ContractError: In strict mode, if the repair is a copy, cast or transfer that another layout would spare.
        """
        self.latest = fixup
        if self.mode == "strict" and fixup.kind not in ("view", "unshare"):
            advice = fixup.hint or 'Change the layout in the model, or use mode="fix".'
            raise ContractError(
                f"{self.call} {_cause(fixup)}. That takes a {fixup.kind} of {fixup.bytes:,} bytes, which strict mode "
                f"forbids. {advice}"
            )
        self.tally(fixup)
        return self.mode != "audit"

    def refuse(self, error: ContractError, found: Layout) -> None:
        """Raise `error`, or in audit mode record that it was due."""
        if self.mode != "audit":
            raise error from None
        self.tally(replace(self.fixup(NOTHING, "refusal", 0, found), hint=str(error)))


def _cause(fixup: Fixup) -> str:
    if fixup.kind == "snapshot":
        return f"writes to `{fixup.argument}`, whose earlier values backward needs"
    if fixup.argument == RESULT:
        return f"gives its result another {'dtype' if fixup.kind == 'cast' else 'device'} than the trace does"
    return (
        f"needs `{fixup.argument}` to be {fixup.requirement}, and it has shape {fixup.shape} and strides "
        f"{fixup.strides} from {fixup.producer}"
    )


@dataclass(frozen=True)
class CheckedEdge:
    """A tensor on its way to an operator that asks something of it.

    `verdict` is "proven" or "broken" if the trace alone decides, and else "guarded". The layout is that of the latest
    run, or for a proven edge the inferred one, if all of it is known.
    """

    op: str
    argument: str
    producer: str
    requirement: str
    verdict: str
    direction: Direction
    source: str | None
    shape: tuple[int, ...] | None
    strides: tuple[int, ...] | None


@dataclass(eq=False)
class RecordedEdge:
    """An edge of a trace, from which a `CheckedEdge` is made after each run."""

    site: Site
    consumer: Origin
    requirement: Requirement
    verdict: str
    inferred: Layout | None
    guard: Site | None
    """The site that sees the tensor: another than `site` if an earlier consumer's guard is shared."""

    def checked(self) -> CheckedEdge:
        site, seen = self.site, (self.guard and self.guard.seen) or (self.inferred and astuple(self.inferred)[:2])
        names = site.call.bsym.sym.name, site.call.labels[site.slot], site.producer, repr(self.requirement)
        shape, strides = (tuple(map(first_value, numbers)) for numbers in seen) if seen else (None, None)
        return CheckedEdge(*names, self.verdict, site.direction, site.call.source, shape, strides)


@dataclass(frozen=True)
class Operator:
    """One call of an executor's operator."""

    op: str
    executor: str
    direction: Direction
    source: str | None


@dataclass(frozen=True)
class Reroute:
    """A call that `executor` declined, and the executor that it went `to`. In audit mode, it only would have."""

    op: str
    executor: str
    to: str
    reason: str
    direction: Direction
    source: str | None


@dataclass(frozen=True)
class Workaround:
    """A call on which Thunder alone would differ from eager, whatever the layouts."""

    op: str
    reason: str
    source: str | None


@dataclass(frozen=True)
class Cut:
    """An operator that runs outside the CUDA graphs, and why."""

    op: str
    reason: str
    direction: Direction
    source: str | None


@dataclass
class GraphCounts:
    """One region of a trace that runs as a CUDA graph. `failure` says why it no longer does, if so."""

    name: str
    direction: Direction
    operators: int
    captures: int = 0
    replays: int = 0
    failure: str | None = None


@dataclass(eq=False)
class Record:
    """The sites and graphs of one trace. It rides in the trace's tags, so it is still found after later transforms."""

    mode: Mode = "fix"
    edges: list[RecordedEdge] = field(default_factory=list)
    uncontracted: list[Operator] = field(default_factory=list)
    rebinds: list[Operator] = field(default_factory=list)
    reroutes: list[Reroute] = field(default_factory=list)
    workarounds: list[Workaround] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    sites_by_symbol: dict[str, list[Site]] = field(default_factory=dict)
    cuts: list[Cut] = field(default_factory=list)
    graphs: list[GraphCounts] = field(default_factory=list)
    variants: dict[Record, TraceCtx] = field(default_factory=dict)
    """The traces that run in place of a backward where some gradients are missing."""
    replaced_by: Record | None = None
    """The variant that ran last, if one did."""

    def add_sites(self, symbol: str, *sites: Site) -> None:
        """Note the sites that a bound symbol writes to, so that a CUDA graph that replays it can report them."""
        self.sites += sites
        self.sites_by_symbol[symbol] = list(sites)
