"""A report as lines of text."""

from __future__ import annotations

import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from thunder_contracts.plan.hints import INCOMING_GRADIENT, SAVED
from thunder_contracts.report.record import Reroute, Total

if TYPE_CHECKING:
    from thunder_contracts.report.report import Report

WIDTH = 120
_ORIGINS = {"input": "as an input", INCOMING_GRADIENT: "as the incoming gradient", SAVED: "as forward saved it"}

Row = tuple[tuple[object, ...], tuple[str | None, ...]]
"""The cells of one entry of a table, and what is said under them."""


def lines_of(report: Report, sentence: str, every_reroute: Iterable[Reroute]) -> Iterator[str]:
    yield from _wrapped(sentence, 0)
    yield from _wrapped(_latest_call(report), 0)
    totals = _folded(report.totals)
    yield from _table(("pass", "operator", "argument", "fix-up", "runs", "bytes"), totals)
    reroutes = (((r.direction, r.op, r.executor, r.to), (r.reason, _at(r.source))) for r in every_reroute)
    yield from _table(("pass", "operator", "declined by", "runs in"), reroutes)
    yield from _table(("workaround for",), (((w.op,), (w.reason, _at(w.source))) for w in report.workarounds))
    for title, calls in (("rebound to", report.rebinds), ("no contract for", report.uncontracted)):
        yield from _table(
            ("pass", title, "executor"), (((c.direction, c.op, c.executor), (_at(c.source),)) for c in calls)
        )
    outside = (((o.op, o.runs_in, "yes" if o.has_needs else "no"), (o.reason, _at(o.source))) for o in report.outside)
    yield from _table(("outside Thunder", "runs in", "may need a check"), outside)
    graphs = (
        ((g.direction, g.name, g.operators, g.captures, g.replays), (g.failure and f"failed at {g.failure}",))
        for g in report.graphs
    )
    yield from _table(("pass", "CUDA graph", "operators", "captures", "replays"), graphs)
    yield from _table(("pass", "not captured"), (((c.direction, c.op), (c.reason, _at(c.source))) for c in report.cuts))
    recompiled = (((c.name or "the function", c.count), ()) for c in report.compilations if c.count > 1)
    yield from _table(("part", "compilations"), recompiled)

    subjects: dict[str, dict[str, None]] = {}
    hinted = [(t.hint, f"`{t.argument}` of {t.op}") for t in report.totals]
    for hint, subject in (*hinted, *((c.hint, "recompiling") for c in report.compilations)):
        if hint:
            subjects.setdefault(hint, {})[subject] = None
    for hint, names in subjects.items():
        yield from ("", *_wrapped(f"Hint for {', '.join(names)}:", 0), *_wrapped(hint, 3))


def _latest_call(report: Report) -> str:
    subject = "Audit: nothing was changed. Fix-ups due" if report.audit else "Fix-ups"
    fixups = f"{len(report.fixups)}, of {report.bytes_copied:,} bytes" if report.fixups else "none"
    verdicts = Counter(edge.verdict for edge in report.edges)
    edges = f" Edges: {verdicts['proven']} proven, {verdicts['guarded']} guarded, {verdicts['broken']} broken."
    return f"{subject} in the latest call: {fixups}.{edges if report.edges else ''}"


def _folded(totals: Iterable[Total]) -> Iterator[Row]:
    """Add up the fix-ups of one source line, over layers and compilations. The row stands once for each of them."""
    groups = defaultdict(list)
    for total in totals:
        groups[total.direction, total.op, total.argument, total.kind, total.source].append(total)
    for key, group in groups.items():
        sums, last = (sum(total.count for total in group), sum(total.bytes for total in group)), group[-1]
        verb = "prefers" if last.for_speed else "needs"
        had = f"{verb} {last.requirement}; had {layout_text(last.shape, last.strides)}, {_origin_text(last.producer)}"
        yield from [((*key[:4], *(f"{number:,}" for number in sums)), (had, _at(last.source)))] * len(group)


def _origin_text(producer: str) -> str:
    return _ORIGINS.get(producer, f"from `{producer}`")


def layout_text(shape: Sequence[int] | None, strides: Sequence[int] | None) -> str:
    return f"{shape or ''} strides {strides}" if strides is not None else "strides not seen"


def _at(source: str | None) -> str | None:
    """Return "at" and `source`, with its path from the working directory unless that is no shorter."""
    if source is None:
        return None
    return f"at {min(source, os.path.relpath(source), key=len) if os.path.isabs(source) else source}"


def _wrapped(text: str, indent: int) -> list[str]:
    margin = " " * indent
    text = text.replace(f" {os.getcwd()}{os.sep}", " ")
    return textwrap.wrap(text, WIDTH, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)


def _table(header: Sequence[str], rows: Iterable[Row]) -> Iterator[str]:
    """Yield a table, if there are rows. Equal rows, as repeated layers make, fold into one of several places."""
    if counted := Counter(rows):
        table = [
            ((*header, "places"), ()),
            *(((*map(str, cells), str(n)), notes) for (cells, notes), n in counted.items()),
        ]
        if max(counted.values()) == 1:
            table = [(cells[:-1], notes) for cells, notes in table]
        widths = [max(map(len, column)) for column in zip(*(cells for cells, _ in table))]
        yield ""
        for cells, notes in table:
            yield from _wrapped("  ".join(map(str.ljust, cells, widths)), 1)
            yield from (line for note in notes if note for line in _wrapped(note, 5))
