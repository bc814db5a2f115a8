"""Which contract covers which operator."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib.metadata import entry_points
from typing import Any

import thunder.torch as ltorch
from thunder.core.symbol import Symbol
from thunder.extend import Executor
from thunder.torch import register_function

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.builtin import builtin_contracts
from thunder_contracts.contracts.contract import Capture, Clause, Contract, Refusal, declare, structural
from thunder_contracts.contracts.parsing import Key
from thunder_contracts.contracts.requirements import Requirement
from thunder_contracts.contracts.schemas import library_contract, needs_by_tags
from thunder_contracts.errors import ContractError
from thunder_contracts.ir import library
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.symbols import signatures_of, without_number

# Thunder's symbols compare by name alone, so the executor is part of the key.
_declared: dict[tuple[str, str | None], Contract] = {}
# Contracts of executors that had no operator yet, against which to check their argument names.
_unchecked: set[Contract] = set()
_library_operators: set[Any] = set()


def contract(
    op: Any,
    /,
    *,
    needs: Mapping[Key, Requirement] | Mapping[str, Requirement] | Mapping[int, Requirement] | Clause | None = None,
    prefers: Mapping[Key, Requirement] | Mapping[str, Requirement] | Mapping[int, Requirement] | Clause | None = None,
    gives: Requirement | Sequence[Requirement | None] | Clause | None = None,
    writes: Key | Sequence[Key] | Clause | None = None,
    destroys: Key | Sequence[Key] | Clause | None = None,
    never_copy: Key | Sequence[Key] | None = None,
    capture: Capture | None = None,
    refuses: Refusal | Sequence[Refusal] | None = None,
    declines: Refusal | Sequence[Refusal] | None = None,
    versions: str | None = None,
    note: str = "",
) -> Contract:
    """Declare what an operator needs of its arguments and promises of its outputs.

    The contract replaces any earlier one for `op`, and applies to traces that are compiled afterwards.
    `needs`, `prefers`, `gives`, `writes` and `destroys` may each be a function, which receives by name the arguments
    that it asks for, or `bsym`.

    Args:
        op: A symbol from `register_operator`; a `torch.library` operator; or an executor, for all its operators that
            have no contract of their own.
        needs: Requirements by argument. A key is one or more names, a position, or "*" for every tensor.
        prefers: The same, for layouts that only buy speed. A tensor is copied for one only where that pays.
        gives: What holds of every output, or a tuple with one entry for each.
        writes: The arguments that the operator changes.
        destroys: The arguments that it uses as scratch. One that is still needed, or is the caller's, is copied first.
        never_copy: The arguments for which a copy is worse than an error.
        capture: `capturable` or `not_capturable(...)`. Left out, the operator is never put into a CUDA graph.
        refuses: `unsupported(...)`, or a list of them, for calls that must raise.
        declines: The same, for calls that the next executor should get. It is decided when compiling.
        versions: A requirement such as "triton>=3". Unless it is met, the contract is returned but not registered.
        note: The evidence for the contract.

    Raises:
        ContractError: If the contract is malformed or names an argument that does not exist.
    """
    overload = _torch.overload_of(op)
    op = library.symbol_of(overload) if overload else op
    if isinstance(op, Executor):
        executor, operator, signatures = op, None, signatures_of(op)
    elif isinstance(op, Symbol) and isinstance(op.executor, Executor):
        executor, operator, signatures = op.executor, op.name, [_thunder.signature_of(op)]
    else:
        raise ContractError(
            f"A contract is for an executor or one of its operators, and {op!r} is neither. "
            "Pass the symbol that `register_operator` returned, or one overload of a `torch.library` operator."
        )
    declaring = partial(library_contract, overload) if overload else partial(declare, str(executor.name), operator)
    declared = declaring(
        needs=needs,
        prefers=prefers,
        gives=gives,
        writes=writes,
        destroys=destroys,
        never_copy=never_copy,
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
    if overload:
        _library_operators.add(overload)
        for function in (
            overload,
            *[overload.overloadpacket] * (_torch.overload_of(overload.overloadpacket) is overload),
        ):
            if not _thunder.symbol_for(function):
                register_function(function, _for_thunders_table(op))
    return declared


def declare_from_schema(op: Any) -> None:
    """Give a `torch.library` operator that has no contract what its schema and tags say. That may check nothing."""
    found = library_contract(op, considers=structural(lambda: bool(needs_by_tags(op))))
    _declared.setdefault((found.executor, found.operator), found)


def library_operators() -> list[Any]:
    """Return the `torch.library` operators that have a contract."""
    return list(_library_operators)


def _for_thunders_table(symbol: Symbol) -> Callable[..., Any]:
    """Return the entry for `symbol` in Thunder's table of torch functions.

    Thunder's splitter keeps an operator only if it is in that table. Without the transform, it still gives it up.
    """

    def traced(*args: Any, **kwargs: Any) -> Any:
        splitting = _dynamo.transforms_of_splitter()
        if not any(getattr(t, "keeps_contracts", False) for t in (*splitting, *_compilation.transforms_in_use())):
            raise NotImplementedError(f"Thunder can run {symbol.name} only with ContractTransform.")
        if not splitting:
            return symbol(*args, **kwargs)
        # The splitter differentiates by an older transform than `thunder.jit`, so it gets only something to try.
        try:
            symbol.meta(*args, **kwargs)
        except ContractError as error:
            warnings.warn(
                f"The contract of {symbol.name} is not kept, because it runs outside Thunder. {error}", stacklevel=1
            )
            raise
        return next(
            (ltorch.clone(tensor) for tensor in tensors_in((args, kwargs)) if _thunder.is_inexact(tensor)), None
        )

    return traced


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
    for operator in (without_number(symbol), None):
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
