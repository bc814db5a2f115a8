"""Refuse, at run time, the calls that a contract rules out by values that the trace does not know."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thunder_contracts.inference import row_major
from thunder_contracts.record import Site


def make_check(site: Site) -> Callable[..., None]:
    """Return a function that takes a value for each of the call's variables."""
    call = site.call

    def check(*values: Any) -> None:
        site.latest = None
        for refusal in call.at_run_time(values).refusals:
            if not refusal.if_values or call.asks_of_values(refusal.if_values, values):
                site.refuse(call.refusing(refusal), row_major(call.tensors[0]))

    return check
