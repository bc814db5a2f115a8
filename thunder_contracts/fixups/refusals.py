"""Refuse, at run time, the calls that a contract rules out by values that the trace does not know."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder_contracts.plan import messages
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.conditions import refusals_of
from thunder_contracts.plan.inference import row_major
from thunder_contracts.report.record import Site


def make_check(site: Site, call: Call) -> Callable[..., None]:
    """Return a function that takes a value for each of the call's variables."""

    def check(*values: Any) -> None:
        site.latest = None
        for refusal in refusals_of(call.at_run_time(values)):
            if not refusal.if_values or call.arguments.evaluate_on(refusal.if_values, values):
                site.refuse(messages.refused(call.arguments, refusal), row_major(call.tensors[0]))

    return check
