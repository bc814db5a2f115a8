"""`explain`: what was checked and repaired, where, and at what cost."""

from __future__ import annotations

import html
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, TraceTag, from_trace

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.symbols import kind_of
from thunder_contracts.report.outside import Outside, outside_of
from thunder_contracts.report.parts import Compilation, parts_of
from thunder_contracts.report.record import (
    CheckedEdge,
    Cut,
    Fixup,
    GraphCounts,
    Operator,
    Record,
    RecordedEdge,
    Reroute,
    Total,
    Workaround,
)
from thunder_contracts.report.text import layout_text, lines_of
from thunder_contracts.report.verdict import Verdict, judge


@dataclass(frozen=True, repr=False)
class Report:
    """What was checked and repaired in a compiled function: over every call, and in its latest forward and backward.

    Attributes:
        verdict: Over every call: "affected", "unchecked", "repaired" or "clean".
        totals: Each fix-up since compiling, with how often it ran and its bytes.
        outside: What Dynamo ran in Inductor or eagerly.
        workarounds: The calls, in any compilation, on which Thunder alone would differ from eager.
        compilations: How often each compiled part was compiled.
        fixups: The repairs of the latest call, or in audit mode those due. Guards that passed are not among them.
        edges: Each tensor on its way to an operator that asks something of it.
        uncontracted: Calls of operators that have no contract, and so are not checked.
        rebinds: Calls of operators that stand in for an executor's own.
        reroutes: Calls that an executor declined, and fusions that run unfused.
        graphs: Each region that runs as a CUDA graph.
        cuts: Where there are graphs, each operator that runs outside them.
    """

    fixups: list[Fixup]
    edges: list[CheckedEdge]
    uncontracted: list[Operator]
    rebinds: list[Operator]
    graphs: list[GraphCounts]
    cuts: list[Cut]
    audit: bool
    reroutes: list[Reroute]
    verdict: Verdict
    totals: list[Total]
    outside: list[Outside]
    workarounds: list[Workaround]
    compilations: list[Compilation]
    _sentence: str = field(repr=False)
    _all_reroutes: list[Reroute] = field(repr=False)
    _traces: list[TraceCtx] = field(repr=False)
    _notes: dict[RecordedEdge, CheckedEdge] = field(repr=False)

    @property
    def bytes_copied(self) -> int:
        return sum(fixup.bytes for fixup in self.fixups)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, ready for JSON."""

        def plain(row: Any) -> dict[str, Any]:
            return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(row).items()}

        members = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        data = {name: list(map(plain, value)) if isinstance(value, list) else value for name, value in members.items()}
        return {**data, "bytes_copied": self.bytes_copied}

    def trace(self, direction: str = "forward") -> str:
        """Return each subgraph's final trace of that pass, with each contracted edge's layout above its consumer."""
        passes = ["backward" if TraceTag.BACKWARD in trace.tags else "forward" for trace in self._traces]
        if direction not in passes:
            raise ContractError(
                f"There is no {direction!r} trace. The choices are: {', '.join(dict.fromkeys(passes))}."
            )

        def annotated(bsym: BoundSymbol) -> BoundSymbol:
            edges = [edge for recorded, edge in self._notes.items() if recorded.consumer in bsym.tags]
            lines = [bsym.header, *(f"{e.argument}: {layout_text(e.shape, e.strides)} ({e.verdict})" for e in edges)]
            subsymbols = list(map(annotated, bsym.subsymbols)) if kind_of(bsym) == "graph" else ()
            return _thunder.rebound(bsym, header="\n".join(filter(None, lines)), subsymbols=subsymbols)

        def text(final: TraceCtx) -> str:
            trace = from_trace(final)
            trace.bound_symbols = list(map(annotated, final.bound_symbols))
            return trace.python(print_depth=2)

        return "\n\n".join(text(trace) for trace, its in zip(self._traces, passes) if its == direction)

    def __str__(self) -> str:
        return "\n".join(lines_of(self, self._sentence, self._all_reroutes))

    __repr__ = __str__

    def __rich__(self) -> Any:
        from rich.text import Text  # Importing rich draws from `random`.

        return Text(str(self))

    def _repr_html_(self) -> str:
        return f'<pre style="overflow-x:auto">{html.escape(str(self))}</pre>'


def explain(compiled: Any) -> Report:
    """Return what `ContractTransform` checked and repaired in `compiled`.

    Args:
        compiled: A result of `thunder.jit`, `thunder.compile`, `thunderfx` or `torch.compile`; a `ThunderCompiler`; or
            a model whose blocks or `forward` are such results.

    Raises:
        ContractError: If `compiled` is none of these, lacks the transform, or has not been called.
    """
    usage = (
        'Compile with `torch.compile(model, backend="thunder_contracts")` or `thunder.jit(model, '
        "transforms=[ContractTransform()])`, call the result, and pass it here."
    )
    if not (every_part := list(parts_of(compiled))):
        raise ContractError(f"explain got a {type(compiled).__name__} that Thunder has not compiled. {usage}")
    if not (parts := [part for part in every_part if part.has_run]):
        raise ContractError(
            "This function has not run yet, has been reset, or gave Thunder no graph. Call it once, with "
            "ContractTransform or the backend, and then explain it."
        )
    latest = [function for part in parts for function in part.latest]
    found = _records_in(trace for function in latest for trace in _compilation.latest_traces(function))
    found = dict(
        (record, trace) if (ran := record.replaced_by) is None else (ran, record.variants[ran])
        for record, trace in found.items()
    )
    if latest and not found:
        raise ContractError(f"This function has not run with ContractTransform. {usage}")
    by_part = [
        _records_in(t for f in part.functions for ts in _compilation.all_traces(f) for t in ts) for part in parts
    ]
    in_inductor = [record for part in parts for record in part.records_outside]
    compiled_records = (record for records in (*by_part, found, in_inductor) for record in records)
    ever = list(dict.fromkeys(each for record in compiled_records for each in (record, *record.variants)))
    outside = list(dict.fromkeys(entry for part in every_part for entry in outside_of(part)))
    stock = (part for part, records in zip(parts, by_part) if part.functions and not records)
    outside += [
        Outside(part.name, "thunder", "it was compiled without ContractTransform", None, True) for part in stock
    ]
    custom = [Operator(entry.op, entry.runs_in, "forward", entry.source) for entry in outside if entry.is_custom]
    totals = _totals(ever)
    verdict, sentence = judge(ever, [total for total in totals if not total.for_speed], outside, custom)
    notes = {edge: edge.checked() for record in found for edge in record.edges}
    return Report(
        fixups=[site.latest for record in (*found, *in_inductor) for site in record.sites if site.latest],
        edges=list(notes.values()),
        uncontracted=[*(call for record in found for call in record.uncontracted), *custom],
        rebinds=[call for record in found for call in record.rebinds],
        graphs=[replace(counts) for record in found for counts in record.graphs],
        cuts=[cut for record in found for cut in record.cuts],
        audit=any(record.mode == "audit" for record in found),
        reroutes=[reroute for record in found for reroute in record.reroutes],
        verdict=verdict,
        totals=totals,
        outside=outside,
        workarounds=list(dict.fromkeys(entry for record in ever for entry in record.workarounds)),
        compilations=[part.compilation() for part in parts],
        _sentence=sentence,
        _all_reroutes=[reroute for record in ever for reroute in record.reroutes],
        _traces=list(found.values()),
        _notes=notes,
    )


def _records_in(traces: Iterable[TraceCtx]) -> dict[Record, TraceCtx]:
    """Return each record, with the last trace that has it."""
    return {tag: trace for trace in traces for tag in trace.tags if isinstance(tag, Record)}


def _totals(records: Iterable[Record]) -> list[Total]:
    tallies = (tally for record in records for site in record.sites for tally in list(site.totals.values()))
    return [Total(**{**vars(fixup), "bytes": size}, count=count) for fixup, count, size in tallies]
