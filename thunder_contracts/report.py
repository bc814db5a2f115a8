"""`explain`: what was checked and repaired, where, and at what cost."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import thunder
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceTag, from_trace

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.dynamo import latest_subgraphs
from thunder_contracts.ir.symbols import kind_of
from thunder_contracts.record import CheckedEdge, Cut, Fixup, GraphCounts, Operator, Record, RecordedEdge, Reroute


@dataclass(frozen=True, repr=False)
class Report:
    """The latest forward and backward of a compiled function.

    Attributes:
        fixups: The repairs that ran, or in audit mode were due. Guards that passed are not among them.
        edges: Each tensor on its way to an operator that asks something of it.
        uncontracted: Calls of operators that have no contract, and so are not checked.
        rebinds: Calls of operators that stand in for an executor's own.
        reroutes: Calls that an executor declined, and fusions that run unfused.
        graphs: With `cuda_graphs=True`, each captured region.
        cuts: With `cuda_graphs=True`, each operator that runs outside the graphs.
    """

    fixups: list[Fixup]
    edges: list[CheckedEdge]
    uncontracted: list[Operator]
    rebinds: list[Operator]
    graphs: list[GraphCounts]
    cuts: list[Cut]
    audit: bool
    reroutes: list[Reroute]
    _traces: list[TraceCtx] = field(repr=False)
    _notes: dict[RecordedEdge, CheckedEdge] = field(repr=False)

    @property
    def bytes_copied(self) -> int:
        return sum(fixup.bytes for fixup in self.fixups)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, ready for JSON."""

        def plain(row: Any) -> dict[str, Any]:
            return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(row).items()}

        lists = ("fixups", "edges", "uncontracted", "rebinds", "reroutes", "graphs", "cuts")
        data = {name: list(map(plain, getattr(self, name))) for name in lists}
        return {**data, "bytes_copied": self.bytes_copied, "audit": self.audit}

    def trace(self, direction: str = "forward") -> str:
        """Return each subgraph's final trace of that pass, with each contracted edge's layout above its consumer."""
        passes = ["backward" if TraceTag.BACKWARD in trace.tags else "forward" for trace in self._traces]
        if direction not in passes:
            raise ContractError(
                f"There is no {direction!r} trace. The choices are: {', '.join(dict.fromkeys(passes))}."
            )

        def annotated(bsym: BoundSymbol) -> BoundSymbol:
            edges = [edge for recorded, edge in self._notes.items() if recorded.consumer in bsym.tags]
            lines = [bsym.header, *(f"{e.argument}: {_layout(e.shape, e.strides)} ({e.verdict})" for e in edges)]
            parts = list(map(annotated, bsym.subsymbols)) if kind_of(bsym) == "graph" else ()
            return _thunder.rebound(bsym, header="\n".join(filter(None, lines)), subsymbols=parts)

        def text(final: TraceCtx) -> str:
            trace = from_trace(final)
            trace.bound_symbols = list(map(annotated, final.bound_symbols))
            return trace.python(print_depth=2)

        return "\n\n".join(text(trace) for trace, its in zip(self._traces, passes) if its == direction)

    def __rich_console__(self, console: Console, options: Any) -> Iterator[RenderableType]:
        fixups = [
            (
                f.direction,
                f.op,
                f.argument,
                f.producer,
                f.requirement,
                _layout(f.shape, f.strides),
                f.kind,
                f"{f.bytes:,}",
                f.source,
            )
            for f in self.fixups
        ]
        yield from _table(
            ("pass", "operator", "argument", "made by", "needs", "had", "fix-up", "bytes", "source"), fixups
        )
        for op, argument, hint in dict.fromkeys((f.op, f.argument, f.hint) for f in self.fixups if f.hint):
            yield Text(f"Hint for `{argument}` of {op}: {hint}")
        verdicts = Counter(edge.verdict for edge in self.edges)
        counted = "Audit: nothing was changed. Fix-ups due" if self.audit else "Fix-ups"
        yield Text(
            f"{counted}: {len(self.fixups)}, {self.bytes_copied:,} bytes. "
            f"Edges: {verdicts['proven']} proven, {verdicts['guarded']} guarded, {verdicts['broken']} broken."
        )
        for title, calls in (("rebound to", self.rebinds), ("no contract for", self.uncontracted)):
            yield from _table(
                ("pass", title, "executor", "source"), [(c.direction, c.op, c.executor, c.source) for c in calls]
            )
        reroutes = [(r.direction, r.op, r.executor, r.to, r.reason, r.source) for r in self.reroutes]
        yield from _table(("pass", "operator", "declined by", "runs in", "because", "source"), reroutes)
        graphs = [(g.direction, g.name, g.operators, g.captures, g.replays, g.failure) for g in self.graphs]
        yield from _table(("pass", "CUDA graph", "operators", "captures", "replays", "failed at"), graphs)
        cuts = [(cut.direction, cut.op, cut.reason, cut.source) for cut in self.cuts]
        yield from _table(("pass", "operator", "not captured because", "source"), cuts)

    def _rendered(self) -> Console:
        console = Console(file=io.StringIO(), width=10_000, record=True, force_jupyter=False)
        console.print(self)
        return console

    def __str__(self) -> str:
        return "\n".join(line.rstrip() for line in self._rendered().export_text().strip().splitlines())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return self._rendered().export_html(inline_styles=True, code_format='<pre style="overflow-x:auto">{code}</pre>')


def _layout(shape: Sequence[int] | None, strides: Sequence[int] | None) -> str:
    return f"{shape or ''} strides {strides}" if strides is not None else "strides not seen"


def _table(header: Sequence[str], rows: Iterable[tuple[object, ...]]) -> Iterator[RenderableType]:
    """Yield a table, if there are rows. Equal rows, as repeated layers make, fold into one."""
    table = Table(*header, "times", box=box.SIMPLE, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row, times in Counter(rows).items():
        table.add_row(*(Text("" if cell is None else str(cell)) for cell in (*row, times)))
    if table.rows:
        yield table


def explain(compiled: Any) -> Report:
    """Return what `ContractTransform` checked and repaired in the latest forward and backward of `compiled`.

    Args:
        compiled: A result of `thunder.jit`, `thunder.compile`, `thunderfx` or `torch.compile`, or a `ThunderCompiler`.

    Raises:
        ContractError: If `compiled` is none of these, lacks the transform, or has not been called.
    """
    usage = "Compile with `thunder.jit(model, transforms=[ContractTransform()])`, call the result, and pass it here."
    if thunder.compile_stats(compiled) is not None:
        functions, has_run = [compiled], thunder.compile_stats(compiled).last_traces is not None
    elif backend := _dynamo.backend_of(compiled):
        functions, has_run = latest_subgraphs(compiled, backend), bool(backend.subgraph_infos)
    else:
        raise ContractError(f"explain got a {type(compiled).__name__} that Thunder has not compiled. {usage}")
    if not has_run:
        raise ContractError(
            "This function has not run yet, or gave Thunder no graph. Call it once, with ContractTransform, then "
            "explain it."
        )
    traces = (trace for function in functions for trace in _compilation.latest_traces(function))
    found = {tag: trace for trace in traces for tag in trace.tags if isinstance(tag, Record)}
    if functions and not found:
        raise ContractError(f"This function has not run with ContractTransform. {usage}")
    notes = {edge: edge.checked() for record in found for edge in record.edges}
    return Report(
        fixups=[site.latest for record in found for site in record.sites if site.latest],
        edges=list(notes.values()),
        uncontracted=[call for record in found for call in record.uncontracted],
        rebinds=[call for record in found for call in record.rebinds],
        graphs=[replace(counts) for record in found for counts in record.graphs],
        cuts=[cut for record in found for cut in record.cuts],
        audit=any(record.mode == "audit" for record in found),
        reroutes=[reroute for record in found for reroute in record.reroutes],
        _traces=list(found.values()),
        _notes=notes,
    )
