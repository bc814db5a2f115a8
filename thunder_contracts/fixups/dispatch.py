"""Keep the contracts of `torch.library` operators that are called outside any trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from thunder.core.pytree import tree_flatten, tree_unflatten

from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.registry import contract_of, library_operators
from thunder_contracts.fixups.guard import remember
from thunder_contracts.fixups.joint import JointGuard
from thunder_contracts.fixups.refusals import make_check
from thunder_contracts.fixups.results import await_kernel, write_back
from thunder_contracts.ir import library
from thunder_contracts.ir.proxies import bound_to
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.plan import Direction
from thunder_contracts.report.record import Record, Site


class Enforcer:
    """Its `mode` repairs the arguments of each such call, and notes that in `record`, as one from `producer`."""

    def __init__(self, record: Record, direction: Direction, producer: str) -> None:
        self._record, self._direction, self._producer = record, direction, producer
        self._calls: dict[object, tuple[Call, Callable[..., None], JointGuard, list[Site]]] = {}
        self._sites: dict[object, list[Site]] = {}

    def mode(self) -> _torch.TorchDispatchMode:
        return _Mode(self)

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        key = op, structure, *((t.shape, t.dtype, t.device) if isinstance(t, torch.Tensor) else t for t in leaves)
        call, check, guard, sites = self._calls.get(key) or remember(self._calls, key, self._prepare(op, args, kwargs))
        given = [leaves[place] for place in places]
        check(*given)
        repaired = guard(*given)
        for place, tensor in zip(places, repaired):
            leaves[place] = tensor
        args, kwargs = tree_unflatten(leaves, structure)
        result = op(*args, **kwargs)
        for slot, pair in enumerate(zip(given, repaired)):
            await_kernel(*pair)
            if slot in call.written:
                write_back(sites[len(given) + slot], sites[slot], *pair)
        return result

    def _prepare(self, op: Any, args: Any, kwargs: Any) -> tuple[Call, Callable[..., None], JointGuard, list[Site]]:
        symbol = library.symbol_of(op)
        call = Call(bound_to(symbol, args, kwargs, with_results=False), contract_of(symbol))
        slots = range(len(call.tensors))
        if (sites := self._sites.get((op, *call.labels))) is None:
            sites = [
                Site(call, slot, self._producer, self._direction, self._record.mode) for slot in (*slots, *slots, 0)
            ]
            self._sites[(op, *call.labels)] = sites
            self._record.sites += sites
        return call, make_check(sites[-1], call), JointGuard(call, sites, {}), sites


class _Mode(_torch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, enforcer: Enforcer) -> None:
        super().__init__()
        self._enforcer, self._operators = enforcer, set(library_operators())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._enforcer.run(op, args, kwargs or {}) if op in self._operators else op(*args, **kwargs or {})
