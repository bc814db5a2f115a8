"""Contracts for Thunder's own executors, one module each. They are data, and import no executor."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib import import_module

from thunder_contracts.contracts import Contract

_MODULES = {
    "contracts": "own",
    "cudnn": "cudnn",
    "nvfuser": "nvfuser",
    "python": "python",
    "sdpa": "sdpa",
    "strided_cudnn": "strided_cudnn",
    "torch": "pytorch",
    "torchcompile": "torchcompile",
    "torchcompile_cat": "torchcompile",
    "torchcompile_xentropy": "torchcompile",
}


def builtin_contracts(executor: str) -> Mapping[str | None, Contract | None]:
    """Return an executor's built-in contracts by operator. They load when a trace first shows that executor."""
    return _load(executor) if executor in _MODULES else {}


@cache
def _load(executor: str) -> Mapping[str | None, Contract | None]:
    module = import_module(f"{__name__}.{_MODULES[executor]}")
    declared = {contract.operator: contract for contract in module.CONTRACTS if contract.executor == executor}
    return {**dict.fromkeys(getattr(module, "UNDECLARED", ())), **declared}
