"""The errors for a call that cannot meet its contract: who needs what, what it has, why not, and where."""

from __future__ import annotations

from thunder_contracts.contracts.contract import Refusal
from thunder_contracts.contracts.requirements import Requirement
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.proxies import static_shape
from thunder_contracts.ir.sources import located
from thunder_contracts.plan.arguments import Arguments


def asks(label: str, requirement: Requirement) -> str:
    """Return what an operator asks of an argument. A write alone asks that no two of its elements overlap."""
    return f"needs `{label}` to be {requirement}" if requirement.terms else f"writes to `{label}`"


def unmeetable(arguments: Arguments, slot: int, requirement: Requirement, found: object, why: object) -> ContractError:
    """Return the error for a tensor that cannot be repaired. `found` is its layout, or None if that is not known."""
    tensor = arguments.tensors[slot]
    traced = f"shape {static_shape(tensor)} on {tensor.device.device_str()}, with strides that are set at run time"
    asked = asks(arguments.labels[slot], requirement)
    return ContractError(f"{located(arguments.bsym)} {asked}, and it has {found or traced}. {why}")


def refused(arguments: Arguments, refusal: Refusal) -> ContractError:
    return ContractError(f"{located(arguments.bsym)} cannot run this call, and no fix-up helps: {refusal.reason}.")
