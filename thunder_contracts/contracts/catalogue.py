"""The table of built-in contracts. To renew it: python -m thunder_contracts.contracts.catalogue > docs/executors.md"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from thunder_contracts.contracts.builtin import builtin_contracts, claim_contracts, executors
from thunder_contracts.contracts.contract import Contract, Refusal

_INTRODUCTION = """# Built-in contracts

Generated from the contracts by `python -m thunder_contracts.contracts.catalogue`. A contract of your own for the same
operator takes their place. A note that starts with "Unverified"
marks a contract that was read from source and never run.
"""


def _cell(part: object) -> str:
    if callable(part):
        return " ".join((inspect.getdoc(part) or "Depends on the call.").split())
    if isinstance(part, tuple):
        return "; ".join(map(_cell, part))
    return "" if repr(part) == "nothing" else f"`{part}`"


def _row(names: list[str], contract: Contract) -> Iterator[str]:
    yield ", ".join(names)
    needs = contract.needs
    cells = [_cell(needs)] if callable(needs) else [f"`{keys}`: `{need}`" for keys, need in contract.grouped_needs()]
    yield "; ".join(cells + [f"Prefers: {_cell(contract.prefers)}"] * bool(contract.prefers))
    yield _cell(contract.gives)
    yield _cell(contract.writes)
    reasons = [f"{'Not where' if entry.when else 'No:'} {entry.reason}." for entry in contract.capture if entry.reason]
    yield " ".join(reasons) or "Yes."
    yield contract.note


def _unsupported(executor: str) -> Iterator[str]:
    """Yield a table of the calls that an executor's contracts decline or refuse, if there are any."""
    contracts = filter(None, (*claim_contracts(executor).values(), *builtin_contracts(executor).values()))
    rows: dict[Refusal, str] = {}
    for contract in contracts:
        for verb, refusals in (("Declines", contract.declines), ("Refuses", contract.refuses)):
            for refusal in refusals:
                rows.setdefault(refusal, f"| {verb} | `{contract.operator}` | {refusal.reason} | {refusal.evidence} |")
    if rows:
        yield from ("| | A call of | Because | Source |", "|---" * 4 + "|", *rows.values(), "")


def markdown() -> str:
    lines = [_INTRODUCTION]
    for executor in executors():
        alike = defaultdict(list)
        for name, contract in builtin_contracts(executor).items():
            if contract and executor != "contracts":
                alike[replace(contract, operator=None)].append(f"`{name}`" if name else "Any other")
        if alike:
            lines += [f"## {executor}\n", "| Operator | Needs | Gives | Writes | Captured | Why |", "|---" * 6 + "|"]
            lines += [*(f"| {' | '.join(_row(names, contract))} |" for contract, names in alike.items()), ""]
            lines += _unsupported(executor)
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown(), end="")
