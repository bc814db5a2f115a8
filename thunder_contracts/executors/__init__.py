"""Contracts for Thunder's own executors, one module each. They are data, and import no executor."""

from __future__ import annotations

from collections.abc import Mapping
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
    "nvfuser": "nvfuser",
    "python": "python",
    "sdpa": "sdpa",
    "strided_cudnn": "strided_cudnn",
    "torch": "pytorch collectives",
    "torchcompile": "torchcompile",
    "torchcompile_cat": "torchcompile",
    "torchcompile_xentropy": "torchcompile",
    "transformer_engine": "transformer_engine",
    "transformer_engine_v1": "transformer_engine",
    "triton": "triton_crossentropy",
}
"""The modules that hold each executor's contracts."""


def builtin_contracts(executor: str) -> Mapping[str | None, Contract | None]:
    """Return an executor's built-in contracts by operator. They load when a trace first shows that executor."""
    return _load(executor) if executor in EXECUTORS else {}


@cache
def _load(executor: str) -> Mapping[str | None, Contract | None]:
    found: dict[str | None, Contract | None] = {}
    for name in EXECUTORS[executor].split():
        module = import_module(f"{__name__}.{name}")
        found.update(dict.fromkeys(getattr(module, "UNDECLARED", ())))
        found.update((contract.operator, contract) for contract in module.CONTRACTS if contract.executor == executor)
    return found
