"""Contracts for Thunder's own executors, one module each. They are data, and import no executor.

A module has `CONTRACTS`, for the operators that run. It may have `UNDECLARED`, the names of operators that get no
contract, and `CLAIMS`: contracts for Thunder's symbols, which apply to a call before this executor claims it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from thunder_contracts.contracts.contract import Contract, capturable, declare

EXECUTORS = {
    "apex": "apex",
    "cudnn": "cudnn",
    "cudnn_layernorm": "cudnn_layernorm",
    "custom_op": "custom_op",
    "fa3": "fa3",
    "in_torch": "in_torch",
    "nvfuser": "nvfuser",
    "python": "python",
    "sdpa": "sdpa",
    "torch": "pytorch collectives sdpa",
    "torch_library": "library",
    "torchcompile": "torchcompile",
    "torchcompile_cat": "torchcompile",
    "torchcompile_xentropy": "torchcompile",
    "transformer_engine": "transformer_engine",
    "triton": "triton_crossentropy",
}
"""The modules that hold each executor's contracts."""

_registered: dict[str, dict[str | None, Contract]] = {}


def builtin_contracts(executor: str) -> Mapping[str | None, Contract | None]:
    """Return an executor's built-in contracts by operator. They load when a trace first shows that executor."""
    return _load(executor, "CONTRACTS") if executor in EXECUTORS else _registered.get(executor, {})


def executors() -> list[str]:
    """Return the names of the executors that have built-in contracts."""
    return sorted({*EXECUTORS, *_registered})


def register(*contracts: Contract) -> None:
    """Add contracts for this package's own operators. The folder that defines an operator calls this on import."""
    for contract in contracts:
        _registered.setdefault(contract.executor, {})[contract.operator] = replace(contract, builtin=True)


def own(kind: str, **terms: Any) -> Contract:
    """Return the contract of the operator `contract_<kind>`, with any number after it. By default it is capturable."""
    return declare("contracts", f"contract_{kind}", **{"capture": capturable, **terms})


def claim_contracts(executor: str) -> Mapping[str | None, Contract | None]:
    """Return, by the name of one of Thunder's symbols, what must hold of a call before the executor claims it."""
    return _load(executor, "CLAIMS") if executor in EXECUTORS else {}


@cache
def _load(executor: str, table: str) -> Mapping[str | None, Contract | None]:
    found: dict[str | None, Contract | None] = {}
    for name in EXECUTORS[executor].split():
        module = import_module(f"{__name__}.{name}")
        found.update(dict.fromkeys(getattr(module, "UNDECLARED", ())))
        for contract in getattr(module, table, ()):
            if contract.executor == executor:
                found[contract.operator] = replace(contract, builtin=True)
    return found
