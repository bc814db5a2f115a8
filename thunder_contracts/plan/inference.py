"""What is certain about each tensor's layout, and what that means for a consumer."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum

import torch
from thunder.core.dtypes import to_torch_dtype
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter, tree_map

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.need import Need, UnmeetableError
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.proxies import static_shape
from thunder_contracts.ir.strides import Layout, dense_strides
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.promises import Promise


class Verdict(Enum):
    PROVEN = "proven"
    BROKEN = "broken"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Facts:
    """What holds of a tensor on every call. In `layout`, strides that address nothing are placeholders."""

    producer: str
    holds: Need = Need()  # noqa: RUF009
    layout: Layout | None = None

    def verdict(self, need: Need, shape: tuple[int, ...] | None) -> Verdict:
        """Judge a need of this tensor. `shape` is None if it varies."""
        if need.converts:
            return Verdict.BROKEN
        if need.shapes - {shape}:
            return Verdict.UNKNOWN if shape is None else Verdict.BROKEN
        need = replace(need, shapes=frozenset())
        if self.layout and not need.is_met_by(replace(self.layout, alignment=need.widest_alignment)):
            return Verdict.BROKEN
        if need.reads_unstepped_strides and (shape is None or min(shape, default=2) < 2):
            return Verdict.UNKNOWN
        if any(option.pinned for option in need.options()) and not self.holds.pinned:
            return Verdict.UNKNOWN
        met = self.holds.implies(need) or (self.layout and need.is_met_by(self.layout))
        return Verdict.PROVEN if met else Verdict.UNKNOWN


class Inference:
    """Facts about the tensors that a walk over a trace has passed. Nothing is known of the trace's inputs."""

    def __init__(self, input_names: dict[str, str]) -> None:
        self._facts = {name: Facts(producer) for name, producer in input_names.items()}

    def facts(self, tensor: TensorProxy) -> Facts:
        return self._facts.get(tensor.name) or Facts("input")

    def has_seen(self, tensor: TensorProxy) -> bool:
        return tensor.name in self._facts

    def visit(self, call: Call, replaced: Collection[int] = (), altered: Collection[str] = ()) -> None:
        """Learn about the outputs of `call`.

        Args:
            call: The next call of the trace.
            replaced: The slots in which the operator may get another tensor than the trace gave it.
            altered: The names of outputs that a fix-up may replace afterwards.
        """
        views = self._views(call) if not replaced and any(p.as_on_meta for p in call.promises) else []
        for position, promise in enumerate(call.promises):
            if promise.output.name in altered:
                facts = Facts(call.bsym.sym.name)
            elif promise.same_tensor and promise.aliases[0] not in replaced:
                facts = self.facts(call.tensors[promise.aliases[0]])
            else:
                view = views[position] if views else self._with_strides_of(call, promise, replaced)
                facts = Facts(call.bsym.sym.name, promise.need, view or _promised_layout(call, promise))
            self._facts[promise.output.name] = facts

    def _with_strides_of(self, call: Call, promise: Promise, replaced: Collection[int]) -> Layout | None:
        for slot in set(promise.strides_of).difference(replaced):
            source, output = self.facts(call.tensors[slot]).layout, row_major(promise.output)
            if source and source.shape == output.shape:
                return replace(output, strides=source.strides, alignment=promise.need.pointer_alignment)
        return None

    def _views(self, call: Call) -> list[Layout | None]:
        """Run a view operator on a meta tensor, so that the stride rules are torch's own."""
        source = self.facts(call.tensors[0]).layout
        if source is None or len(call.bsym.flat_proxy_args) > 1:
            return []
        dtype = to_torch_dtype(call.tensors[0].dtype)
        probe = torch.empty_strided(source.shape, source.strides, dtype=dtype, device="meta")
        args, kwargs = tree_map(lambda a: probe if a is call.tensors[0] else a, (call.bsym.args, call.bsym.kwargs))
        results = _thunder.implementation_of(call.bsym)(*args, **kwargs)
        layouts: list[Layout | None] = []
        for proxy, view in zip(tree_iter(call.bsym.output), tree_iter(results)):
            if isinstance(proxy, TensorProxy):
                alignment = math.gcd(source.alignment, view.storage_offset() * view.itemsize)
                shared = view.untyped_storage() is probe.untyped_storage()
                layouts.append(Layout(tuple(view.shape), view.stride(), view.itemsize, alignment) if shared else None)
        return layouts


def row_major(tensor: TensorProxy) -> Layout:
    shape = static_shape(tensor)
    return Layout(shape, dense_strides(shape), to_torch_dtype(tensor.dtype).itemsize)


def _promised_layout(call: Call, promise: Promise) -> Layout | None:
    if not promise.need.orders or promise.need.choices or call.arguments.is_varying(promise.output):
        return None
    try:
        return promise.need.copy_of(row_major(promise.output))
    except UnmeetableError as reason:
        raise ContractError(f"{call} cannot keep what its contract `gives`. {reason}") from None
