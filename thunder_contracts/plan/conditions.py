"""Which of a contract's conditions hold of one call: those that refuse or decline it, or keep it out of a graph."""

from __future__ import annotations

from thunder_contracts.contracts.contract import Clause, Refusal
from thunder_contracts.plan import messages
from thunder_contracts.plan.call import Call


def may_hold(call: Call, when: Clause | None) -> bool:
    """Return whether a condition may be true. One trace serves every value of a varying number, so that counts."""
    return when is None or call.arguments.reads_varying(when) or bool(call.arguments.evaluate(when))


def not_captured_because(call: Call) -> str | None:
    """Return why the contract keeps `call` out of CUDA graphs, or None if it does not."""
    if call.contract is None or not call.contract.capture:
        return "it has no contract that says `capturable`"
    return next((entry.reason for entry in call.contract.capture if entry.reason and may_hold(call, entry.when)), None)


def declined_because(call: Call) -> str | None:
    """Return why the contract would have another executor run `call`, or None if it would not."""
    declines = call.contract.declines if call.contract else ()
    return next((entry.reason for entry in declines if may_hold(call, entry.when)), None)


def refusals_of(call: Call) -> list[Refusal]:
    """Return the contract's refusals whose `when` holds. Some may still depend on the data.

    A declined call that still runs had no other executor, and so is refused too.
    """
    refusals = (*call.contract.refuses, *call.contract.declines) if call.contract else ()
    return [refusal for refusal in refusals if not refusal.when or call.arguments.evaluate(refusal.when)]


def raise_if_refused(call: Call) -> None:
    for refusal in refusals_of(call):
        if not refusal.if_values:
            raise messages.refused(call.arguments, refusal)
