"""Refuse, at run time, the calls that a contract rules out by values that the trace does not know."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from thunder.core.proxies import TensorProxy

from thunder_contracts.call import Call
from thunder_contracts.fixups.guard import REMEMBERED_LAYOUTS
from thunder_contracts.inference import row_major
from thunder_contracts.record import Site


def make_check(site: Site) -> Callable[..., None]:
    """Return a function that takes a value for each of the call's variables."""
    call = site.call
    specialised: Callable[[Any], Call] = lru_cache(maxsize=REMEMBERED_LAYOUTS)(call.specialised)

    def check(*values: Any) -> None:
        site.latest = None
        pairs = zip(call.variables, values)
        known = tuple(getattr(value, "shape", None) if isinstance(p, TensorProxy) else value for p, value in pairs)
        for refusal in (specialised(known) if call.decided_late else call).refusals:
            if not refusal.if_values or call.asks_of_values(refusal.if_values, values):
                site.refuse(call.refusing(refusal), row_major(call.tensors[0]))

    return check
