"""A contract applied to one bound symbol: what it writes, demands and promises."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.contract import Clause, Contract
from thunder_contracts.contracts.parsing import Needs, Writes, parse_gives, parse_needs, parse_writes
from thunder_contracts.contracts.requirements import NOTHING, SHAPE_WORDS
from thunder_contracts.errors import ContractError
from thunder_contracts.ir import in_torch
from thunder_contracts.ir.sources import located, source_of
from thunder_contracts.ir.symbols import kind_of, signatures_of
from thunder_contracts.plan.arguments import Arguments
from thunder_contracts.plan.demands import Demand, demands_of
from thunder_contracts.plan.promises import Promise, promises_by_primitives, promises_of

REMEMBERED_LAYOUTS = 32
"""How many layouts, or sets of sizes, one check caches."""


class Call:
    """A bound symbol, read through its contract. Its `str` names the operator, the executor and the user's line."""

    def __init__(self, bsym: BoundSymbol, contract: Contract | None, *, symbolic: bool = False) -> None:
        self.bsym = bsym
        self.contract = contract
        self.arguments = Arguments(bsym, symbolic)
        self.tensors = self.arguments.tensors

    def __str__(self) -> str:
        return located(self.bsym)

    @property
    def labels(self) -> list[str]:
        return self.arguments.labels

    @cached_property
    def source(self) -> str | None:
        return source_of(self.bsym)

    @cached_property
    def written(self) -> frozenset[int]:
        """The slots that the call may change. With no contract, that is all of them."""
        return frozenset(range(len(self.tensors))) if self.contract is None else self._slots(self.contract.writes)

    @cached_property
    def destroyed(self) -> frozenset[int]:
        """The slots that the call uses as scratch, and does not also write to on purpose."""
        return self._slots(self.contract.destroys) - self.written if self.contract else frozenset()

    @cached_property
    def reusable(self) -> frozenset[int]:
        """The slots that the call uses as scratch if it is told that it may."""
        key = self.contract.may_destroy if self.contract else None
        return frozenset(() if key is None else self.arguments.slots(key))

    @property
    def changed(self) -> frozenset[int]:
        return self.written | self.destroyed

    @cached_property
    def never_copied(self) -> frozenset[int]:
        return self._slots(self.contract.never_copy) if self.contract else frozenset()

    def _slots(self, keys: Writes | Clause) -> frozenset[int]:
        assert self.contract is not None
        if self.arguments.reads_varying(keys):
            return frozenset(range(len(self.tensors)))
        if callable(keys):
            keys = parse_writes(self.arguments.evaluate(keys), self.contract.title)
            self._check(writes=keys)
        return frozenset(slot for key in keys for slot in self.arguments.slots(key))

    @cached_property
    def demands(self) -> list[Demand]:
        if self.contract is None:
            return []
        return demands_of(self.arguments, self._needs, self.written, self.destroyed, self.never_copied)

    @cached_property
    def preferences(self) -> list[Demand]:
        """What would make the call faster. Nothing, if the answer is known only at run time."""
        if self.contract is None or self.decided_late or self.arguments.reads_varying(self.contract.prefers):
            return []
        prefers = self.contract.prefers
        if callable(prefers):
            prefers = parse_needs(self.arguments.evaluate(prefers), self.contract.title, "prefers")
            self._check(prefers=prefers)
        return [demand for demand in demands_of(self.arguments, prefers, (), (), ()) if not demand.need.names_a_size]

    @cached_property
    def widest_alignment(self) -> int:
        return max([demand.need.widest_alignment for demand in self.demands], default=1)

    @cached_property
    def promises(self) -> list[Promise]:
        if self.bsym.sym.executor is None:
            return promises_by_primitives(self.arguments)
        if self.contract is None or self.arguments.reads_varying(self.contract.gives):
            return promises_of(self.arguments, NOTHING)
        gives = self.contract.gives
        if callable(gives):
            gives = parse_gives(self.arguments.evaluate(gives), self.contract.title)
            self._check(gives=gives)
        return promises_of(self.arguments, gives)

    @property
    def only_renames(self) -> bool:
        """Whether the call returns arguments as they are, and reads none of their data."""
        return bool(self.promises) and not self.written and all(promise.same_tensor for promise in self.promises)

    @property
    def declares_own_writes(self) -> bool:
        """Whether the call writes by a user's contract, is a store or runs in torch. Thunder's passes know of none."""
        if kind_of(self.bsym) == "store" or in_torch.call_of(self.bsym):
            return bool(self.written)
        return bool(self.contract and not self.contract.builtin and self.written) and not self.bsym.sym.is_fusion

    @cached_property
    def decided_late(self) -> bool:
        """Whether the needs, writes or refusals depend on values that are known only at run time."""
        if self.contract is None or not self.arguments.vary:
            return False
        refusals = (*self.contract.refuses, *self.contract.declines)
        parts = (
            self.contract.needs,
            self.contract.writes,
            self.contract.destroys,
            *(refusal.when for refusal in refusals),
        )
        if any(map(self.arguments.reads_varying, parts)):
            return True
        shapes = (shape_of for _, need in self._needs for word in SHAPE_WORDS for shape_of in need.args_of(word))
        return any(map(self.arguments.reads_varying, shapes))

    @cached_property
    def names_sizes(self) -> bool:
        """Whether its needs hold sizes that vary. A proof can use those, but a guard must have their values."""
        return self.arguments.vary and any(demand.need.names_a_size for demand in self.demands)

    def at_run_time(self, values: Sequence[Any]) -> Call:
        """Return this call as it stands when `arguments.variables` have these real values."""
        if not self.decided_late and not self.names_sizes:
            return self
        pairs = zip(self.arguments.variables, values)
        return self._specialised(
            tuple(getattr(v, "shape", None) if isinstance(p, TensorProxy) else v for p, v in pairs)
        )

    @cached_property
    def _specialised(self) -> Callable[[tuple[Any, ...]], Call]:
        return lru_cache(REMEMBERED_LAYOUTS)(lambda values: Call(self.arguments.specialised(values), self.contract))

    @cached_property
    def _needs(self) -> Needs:
        assert self.contract is not None
        if not callable(self.contract.needs):
            return self.contract.needs
        returned = self.arguments.evaluate(self.contract.needs)
        if returned is None:
            warnings.warn(
                f"The `needs` function of {self} returned None, so none of its arguments is checked. Return the "
                "requirements, or {} if the call has none.",
                stacklevel=1,
            )
        needs = parse_needs(returned, self.contract.title)
        self._check(needs=needs)
        return needs

    def _check(self, **parts: Any) -> None:
        """Check the arguments named by what a clause returned, as `contract` does for a declaration."""
        assert self.contract is not None
        if any(part != () for part in parts.values()):
            returned = replace(Contract(self.contract.executor, self.contract.operator), **parts)
            try:
                returned.check_arguments([_thunder.signature_of(self.bsym.sym)])
            except ContractError:
                if self.contract.operator is not None:
                    raise
                returned.check_arguments(signatures_of(self.bsym.sym.executor))
