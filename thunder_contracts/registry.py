"""Which contract covers which operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import entry_points

from thunder.core.symbol import Symbol
from thunder.extend import Executor

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts import Capture, Clause, Contract, Key, Refusal, declare
from thunder_contracts.errors import ContractError
from thunder_contracts.executors import builtin_contracts
from thunder_contracts.ir.symbols import signatures_of
from thunder_contracts.requirements import Requirement

# Thunder's symbols compare by name alone, so the executor is part of the key.
_declared: dict[tuple[str, str | None], Contract] = {}
# Contracts of executors that had no operator yet, against which to check their argument names.
_unchecked: set[Contract] = set()


def contract(
    op: Symbol | Executor,
    /,
    *,
    needs: Mapping[Key, Requirement] | Mapping[str, Requirement] | Mapping[int, Requirement] | Clause | None = None,
    gives: Requirement | Sequence[Requirement | None] | Clause | None = None,
    writes: Key | Sequence[Key] | Clause | None = None,
    capture: Capture | None = None,
    refuses: Refusal | Sequence[Refusal] | None = None,
    declines: Refusal | Sequence[Refusal] | None = None,
    versions: str | None = None,
    note: str = "",
) -> Contract:
    """Declare what an operator needs of its arguments and promises of its outputs.

    The contract replaces any earlier one for `op`, and applies to traces that are compiled afterwards.
    `needs`, `gives` and `writes` may each be a function, which receives by name the arguments that it asks for,
    or `bsym`.

    Args:
        op: A symbol from `register_operator`, or an executor, for all its operators that have no contract of their own.
        needs: Requirements by argument. A key is one or more names, a position, or "*" for every tensor.
        gives: What holds of every output, or a tuple with one entry for each.
        writes: The arguments that the operator changes.
        capture: `capturable` or `not_capturable(...)`. Left out, the operator is never put into a CUDA graph.
        refuses: `unsupported(...)`, or a list of them, for calls that must raise.
        declines: The same, for calls that the next executor should get. It is decided when compiling.
        versions: A requirement such as "triton>=3". Unless it is met, the contract is returned but not registered.
        note: The evidence for the contract.

    Raises:
        ContractError: If the contract is malformed or names an argument that does not exist.
    """
    if isinstance(op, Executor):
        executor, operator, signatures = op, None, signatures_of(op)
    elif isinstance(op, Symbol) and isinstance(op.executor, Executor):
        executor, operator, signatures = op.executor, op.name, [_thunder.signature_of(op)]
    else:
        raise ContractError(
            f"A contract is for an executor or one of its operators, and {op!r} is neither. "
            "Pass the symbol that `register_operator` returned."
        )
    declared = declare(
        str(executor.name),
        operator,
        needs=needs,
        gives=gives,
        writes=writes,
        capture=capture,
        refuses=refuses,
        declines=declines,
        versions=versions,
        note=note,
    )
    if not declared.applies:
        return declared
    if signatures:
        declared.check_arguments(signatures)
    else:
        _unchecked.add(declared)
    _declared[declared.executor, operator] = declared
    return declared


@cache
def load_plugins() -> None:
    """Run each entry point in the group `thunder_contracts`, once. Contracts that are already declared stay."""
    earlier = dict(_declared)
    try:
        for entry in entry_points(group="thunder_contracts"):
            try:
                loaded = entry.load()
                if callable(loaded):
                    loaded()
            except Exception as error:
                raise ContractError(
                    f"The contracts of the entry point `{entry.name} = {entry.value}` failed to load, so its operators "
                    f"would go unchecked: {error!r}. Repair or uninstall the package that provides it."
                ) from error
    finally:
        _declared.update(earlier)


def contract_of(symbol: Symbol) -> Contract | None:
    """Return the contract that covers `symbol`: its own before its executor's, and a user's before a built-in one."""
    if not isinstance(symbol.executor, Executor):
        return None
    executor = str(symbol.executor.name)
    builtin = builtin_contracts(executor)
    for operator in (symbol.name, None):
        if found := _declared.get((executor, operator)):
            if operator is None and found in _unchecked:
                found.check_arguments(signatures_of(symbol.executor))
                _unchecked.discard(found)
            return found
        if operator in builtin:
            return builtin[operator]
    return None


def declares_writes(executor: Executor | None = None) -> bool:
    """Return whether a user's contract says that some operator of `executor`, or of any executor, writes."""
    name = getattr(executor, "name", None)
    return any(found.writes for found in list(_declared.values()) if executor is None or found.executor == str(name))


def declares_declines(executor: Executor) -> bool:
    """Return whether a contract, a user's or a built-in one, has some operator of `executor` decline calls."""
    name = str(executor.name)
    contracts = (*list(_declared.values()), *builtin_contracts(name).values())
    return any(found and found.executor == name and found.declines for found in contracts)
