"""Say in one word, and in one sentence, whether a run was safe."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from thunder_contracts.report.outside import Outside
from thunder_contracts.report.record import Operator, Record, Total

Verdict = Literal["affected", "unchecked", "repaired", "clean"]

_TORCHS = ("torch", "python")


def judge(
    records: Sequence[Record], totals: Sequence[Total], outside: Sequence[Outside], custom: Sequence[Operator]
) -> tuple[Verdict, str]:
    """Return the verdict over every call, and the sentence.

    Args:
        records: Those of every compilation.
        totals: Their fix-ups that were needed for a right result.
        outside: What no contract saw.
        custom: The operators among those that have no contract.
    """
    cures = Counter({"fix-up": sum(total.count for total in totals)})
    for record in records:
        # Nothing shows whether the operator that was rebound would have been right, so that counts as a cure.
        cures.update(
            {"reroute": len(record.reroutes), "workaround": len(record.workarounds), "rebind": len(record.rebinds)}
        )
    cured = ", ".join(_counted(count, kind) for kind, count in cures.items() if count)
    # A graph that Inductor runs whole has no plan, and so only the sites at which something was repaired.
    edges = sum(len(record.edges) or sum(not site.for_speed for site in record.sites) for record in records)
    missed = sum(call.executor not in _TORCHS for record in records for call in record.uncontracted)
    missed += len(custom) + sum(entry.has_needs for entry in outside)
    checked = _checked(edges, missed)
    if cured and any(record.mode == "audit" and _has_cure(record) for record in records):
        return "affected", f"This run was affected: {cured} due; {checked}"
    if missed or not edges:
        return (
            "unchecked",
            f"This run was {'partly ' * bool(edges)}unchecked: {f'{cured} applied; ' * bool(cured)}{checked}",
        )
    if cured:
        return "repaired", f"This run was repaired: {cured} applied; {checked}"
    return "clean", f"This run was clean: nothing needed repair; {checked}"


def _checked(edges: int, missed: int) -> str:
    if edges:
        return f"{_counted(edges, 'edge')} checked, and {_counted(missed, 'call')} left unchecked."
    if missed:
        return f"{_counted(missed, 'call')} left unchecked, and the others ask nothing of their tensors."
    return "no operator asked anything of its tensors, so there was no edge to check."


def _has_cure(record: Record) -> bool:
    return bool(record.reroutes or record.workarounds or any(site.totals for site in record.sites))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}" if count else f"no {noun}"
