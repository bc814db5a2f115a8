"""Check, once Thunder has optimised a trace, that no read crossed a declared write."""

from __future__ import annotations

from thunder_contracts.errors import ContractError
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.plan import Plan


def check_order(plan: Plan) -> None:
    """Raise if a tensor is read, after a declared write, under a name that stands for its earlier values."""
    defined: dict[str, int] = {}
    written: dict[str, tuple[int, Call, int]] = {}
    for index, planned in enumerate(plan.calls):
        call = planned.call
        if written and not call.only_renames:
            for tensor in call.tensors:
                when, writer, slot = written.get(plan.aliasing.base(tensor), (-1, None, 0))
                if writer and defined.get(tensor.name, -1) < when:
                    raise ContractError(
                        f"{writer} writes to `{writer.labels[slot]}`, but Thunder runs {call.bsym.sym.name}, "
                        "which needs the earlier values, after it. Pass it a clone."
                    )
        defined.update((promise.output.name, index) for promise in call.promises)
        if call.declares_own_writes:
            written.update((plan.aliasing.base(call.tensors[slot]), (index, call, slot)) for slot in call.written)
