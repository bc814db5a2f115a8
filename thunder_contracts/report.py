"""`explain`: what was repaired, where, and at what cost."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import thunder
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from thunder_contracts import _compat
from thunder_contracts.errors import ContractError
from thunder_contracts.record import Cut, Fixup, GraphCounts, Record


@dataclass(frozen=True)
class Report:
    """The repairs of a compiled function's latest forward and backward. Guards that passed are not listed.

    With `cuda_graphs=True`, `graphs` has each captured region, and `cuts` each operator that runs outside them.
    """

    fixups: list[Fixup]
    graphs: list[GraphCounts]
    cuts: list[Cut]

    @property
    def bytes_copied(self) -> int:
        return sum(fixup.bytes for fixup in self.fixups)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, ready for JSON."""
        rows = [{**asdict(f), "shape": list(f.shape), "strides": list(f.strides)} for f in self.fixups]
        graphs, cuts = list(map(asdict, self.graphs)), list(map(asdict, self.cuts))
        return {"fixups": rows, "bytes_copied": self.bytes_copied, "graphs": graphs, "cuts": cuts}

    def __str__(self) -> str:
        fixups = [
            (f.direction, f.op, f.argument, f.producer, f.requirement, f.kind, f"{f.bytes:,}", f.source)
            for f in self.fixups
        ]
        graphs = [(g.direction, g.name, g.operators, g.captures, g.replays, g.failure) for g in self.graphs]
        cuts = [(cut.direction, cut.op, cut.reason, cut.source) for cut in self.cuts]
        total = f"Fix-ups: {len(self.fixups)}. Bytes copied: {self.bytes_copied:,}."
        parts = [
            _table(("pass", "operator", "argument", "made by", "needs", "fix-up", "bytes", "source"), fixups),
            total if fixups else "No fix-ups: every contract was met.",
            _table(("pass", "CUDA graph", "operators", "captures", "replays", "failed at"), graphs),
            _table(("pass", "operator", "not captured because", "source"), cuts),
        ]
        return "\n\n".join(filter(None, parts))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    table = Table(*header, box=box.SIMPLE, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("" if cell is None else str(cell)) for cell in row))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()) if rows else ""


def explain(compiled: Any) -> Report:
    """Return what `ContractTransform` repaired in the latest forward and backward of `compiled`.

    Raises:
        ContractError: If `compiled` is not from `thunder.jit`, lacks the transform, or has not been called.
    """
    usage = "Compile with `thunder.jit(model, transforms=[ContractTransform()])`, call the result, and pass it here."
    if thunder.compile_stats(compiled) is None:
        raise ContractError(f"explain got a {type(compiled).__name__} that Thunder has not compiled. {usage}")
    tags = (tag for trace in _compat.latest_traces(compiled) for tag in trace.tags)
    records = list(dict.fromkeys(tag for tag in tags if isinstance(tag, Record)))
    if not records:
        raise ContractError(f"This function has not run with ContractTransform. {usage}")
    return Report(
        [site.latest for record in records for site in record.sites if site.latest],
        [replace(counts) for record in records for counts in record.graphs],
        [cut for record in records for cut in record.cuts],
    )
