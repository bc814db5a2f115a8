"""Contracts for Thunder's own executors, one module each. They are data, and import no executor.

A module has `CONTRACTS`, for the operators that run. It may have `UNDECLARED`, the names of operators that get no
contract, and `CLAIMS`: contracts for Thunder's symbols, which apply to a call before this executor claims it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib import import_module

from thunder_contracts.contracts import Contract

EXECUTORS = {
    "apex": "apex",
    "contracts": "own",
    "cudnn": "cudnn",
    "cudnn_layernorm": "cudnn_layernorm",
    "custom_op": "custom_op",
    "fa3": "fa3",
    "in_torch": "in_torch",
    "inductor": "inductor",
    "nvfuser": "nvfuser",
    "python": "python",
    "sdpa": "sdpa",
    "strided_cudnn": "strided_cudnn",
    "torch": "pytorch collectives sdpa",
    "torch_library": "library",
    "torchcompile": "torchcompile",
    "torchcompile_cat": "torchcompile",
    "torchcompile_xentropy": "torchcompile",
    "transformer_engine": "transformer_engine",
    "triton": "triton_crossentropy",
}
"""The modules that hold each executor's contracts."""


def builtin_contracts(executor: str) -> Mapping[str | None, Contract | None]:
    """Return an executor's built-in contracts by operator. They load when a trace first shows that executor."""
    return _load(executor, "CONTRACTS") if executor in EXECUTORS else {}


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
