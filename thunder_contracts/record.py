"""What the fix-ups of a trace did on its latest run. Nothing here holds a tensor."""

from __future__ import annotations

from dataclasses import dataclass, field

from thunder_contracts.call import Call
from thunder_contracts.layout import Layout
from thunder_contracts.plan import Direction
from thunder_contracts.requirements import Requirement


@dataclass(frozen=True)
class Fixup:
    """One repair that ran.

    Attributes:
        op: The operator whose contract was broken.
        argument: The name of its argument.
        producer: The operator that made the tensor, or how it entered the trace.
        requirement: What the operator needs of the argument.
        kind: "view"; "copy"; "transfer" to another device; "build" for a tensor made on the device that needs it;
            "write_back" for the copy that returns a write to the original tensor; or "snapshot" for a copy of what
            backward needs and a write is about to change.
        bytes: How many bytes the repair wrote.
        direction: "forward" or "backward".
        source: The user's `file:line`, or None if Thunder recorded none.
        shape: The sizes of the tensor before the repair.
        strides: Its strides before the repair.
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


@dataclass(eq=False, slots=True)
class Site:
    """One place in a trace where one tensor may be repaired."""

    call: Call
    slot: int
    producer: str
    direction: Direction
    latest: Fixup | None = None

    def fixup(self, requirement: Requirement, kind: str, size: int, found: Layout) -> Fixup:
        call = self.call
        names = call.bsym.sym.name, call.labels[self.slot], self.producer, repr(requirement)
        return Fixup(*names, kind, size, self.direction, call.source, found.shape, found.strides)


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

    sites: list[Site] = field(default_factory=list)
    sites_by_symbol: dict[str, list[Site]] = field(default_factory=dict)
    cuts: list[Cut] = field(default_factory=list)
    graphs: list[GraphCounts] = field(default_factory=list)
