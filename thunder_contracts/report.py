"""`explain`: what was repaired, where, and at what cost."""

from __future__ import annotations

import io
from dataclasses import asdict, dataclass
from typing import Any

import thunder
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from thunder_contracts import _compat
from thunder_contracts.errors import ContractError
from thunder_contracts.record import Fixup, Record


@dataclass(frozen=True)
class Report:
    """The repairs of a compiled function's latest forward and backward. Guards that passed are not listed."""

    fixups: list[Fixup]

    @property
    def bytes_copied(self) -> int:
        return sum(fixup.bytes for fixup in self.fixups)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, ready for JSON."""
        rows = [{**asdict(f), "shape": list(f.shape), "strides": list(f.strides)} for f in self.fixups]
        return {"fixups": rows, "bytes_copied": self.bytes_copied}

    def __str__(self) -> str:
        if not self.fixups:
            return "No fix-ups: every contract was met."
        table = Table("pass", "operator", "argument", "made by", "needs", "fix-up", "bytes", "source", box=box.SIMPLE)
        for f in self.fixups:
            cells = f.direction, f.op, f.argument, f.producer, f.requirement, f.kind, f"{f.bytes:,}", f.source or ""
            table.add_row(*map(Text, cells))
        text = io.StringIO()
        Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
        lines = [line.rstrip() for line in text.getvalue().splitlines() if line.strip()]
        return "\n".join([*lines, f"  Fix-ups: {len(self.fixups)}. Bytes copied: {self.bytes_copied:,}."])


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
    return Report([site.latest for record in records for site in record.sites if site.latest])
