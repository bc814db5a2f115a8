"""Work out the strides that eager PyTorch would give, by running a trace's torch operators on fake tensors."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from thunder.core.devices import Device
from thunder.core.dtypes import dtype, to_torch_dtype
from thunder.core.proxies import NumberProxy, Proxy, TensorProxy
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import BoundSymbol
from thunder.extend import get_always_executors
from torch.distributed import ProcessGroup

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.registry import contract_of
from thunder_contracts.fixups.eager_strides.probing import RealStrides
from thunder_contracts.ir import in_torch
from thunder_contracts.ir.proxies import empty_like
from thunder_contracts.ir.sizes import is_size
from thunder_contracts.ir.strides import Layout, Shape, dense_strides
from thunder_contracts.plan.call import REMEMBERED_LAYOUTS, Call

_MODES = threading.RLock()
"""Torch notes a dispatch mode for the whole process. Threads that overlap leave it noted, which can turn Dynamo off."""


class Expected(NamedTuple):
    """How a tensor lies in eager."""

    layout: Layout
    memory: int | None
    """Equal for tensors that share memory, and None for a view of an input."""
    offset: int
    """In bytes, from the start of that memory."""


class Prediction:
    """Maps real values for `inputs` to how each tensor in `wanted` lies in eager, where that can be known.

    Another executor's kernel cannot run on fake tensors. Its results, and the inputs in `shapes` that get no value,
    are tried in two opposite axis orders, and what comes out differently is left out.
    """

    def __init__(
        self,
        bsyms: Sequence[BoundSymbol],
        inputs: Sequence[Proxy],
        shapes: Mapping[str, Shape],
        wanted: Collection[str],
    ) -> None:
        self.inputs = inputs
        self._calls = [Call(bsym, contract_of(bsym.sym)) for bsym in bsyms]
        self._shapes, self._wanted = shapes, wanted
        self._remembered = lru_cache(maxsize=REMEMBERED_LAYOUTS)(self._predict)

    def __call__(self, values: Sequence[Any]) -> Mapping[str, Expected]:
        return self._remembered(*((v.shape, v.stride()) if isinstance(v, torch.Tensor) else v for v in values))

    def _predict(self, *described: Any) -> dict[str, Expected]:
        with _MODES, torch.inference_mode(False), torch.no_grad(), _torch.fake_tensors(), RealStrides():
            first, guessed = self._run(described, backwards=False)
            second = self._run(described, backwards=True)[0] if guessed else first
        return {name: expected for name, expected in first.items() if second.get(name) == expected}

    def _run(self, described: Sequence[Any], backwards: bool) -> tuple[dict[str, Expected], bool]:
        values = {
            proxy.name: empty_like(proxy, value[1], value[0]) if isinstance(proxy, TensorProxy) else value
            for proxy, value in zip(self.inputs, described)
        }
        memories: dict[Any, int | None] = {v.untyped_storage(): None for v in values.values() if torch.is_tensor(v)}
        orders = {p.output.name: min(p.need.orders) for call in self._calls for p in call.promises if p.need.orders}
        guessed = False

        def value_of(leaf: Any) -> Any:
            nonlocal guessed
            if isinstance(leaf, TensorProxy) and leaf.name not in values:
                shape = self._shapes.get(leaf.name) or tuple(map(value_of, _thunder.shape_of(leaf)))
                guessed |= leaf.name not in orders
                order = orders.get(leaf.name, tuple(range(leaf.ndim))[:: -1 if backwards else 1])
                values[leaf.name] = empty_like(leaf, dense_strides(shape, order), shape)
            if is_size(leaf):
                return leaf.at(values)
            if isinstance(leaf, NumberProxy):
                return values.get(leaf.name, 1 if leaf.value is None else leaf.value)
            if isinstance(leaf, (dtype, Device)):
                return to_torch_dtype(leaf) if isinstance(leaf, dtype) else leaf.device_str()
            return values.get(leaf.name) if isinstance(leaf, Proxy) else leaf

        for call in filter(_runs_on_fakes, self._calls):
            args, kwargs = tree_map(value_of, (call.bsym.args, call.bsym.kwargs))
            with suppress(Exception):  # Such as for a result that depends on values. It then counts as unknown.
                values.update(_named(call.bsym.output, _thunder.implementation_of(call.bsym)(*args, **kwargs)))

        found = {}
        for name in self._wanted:
            if isinstance(tensor := values.get(name), torch.Tensor):
                layout = Layout(tuple(tensor.shape), tensor.stride(), tensor.itemsize)
                memory = memories.setdefault(tensor.untyped_storage(), len(memories))
                found[name] = Expected(layout, memory, int(tensor.storage_offset()) * tensor.itemsize)
        return found, guessed


def _runs_on_fakes(call: Call) -> bool:
    bsym = call.bsym
    if call.contract is None or any(isinstance(arg, ProcessGroup) for arg in bsym.flat_args):
        return False
    return bsym.sym.executor in (*get_always_executors(), in_torch.executor) or _torch.is_torch_operator(
        _thunder.implementation_of(bsym)
    )


def _named(outputs: Any, results: Any) -> Iterator[tuple[str, Any]]:
    return (
        (proxy.name, value) for proxy, value in zip(tree_iter(outputs), tree_iter(results)) if isinstance(proxy, Proxy)
    )
