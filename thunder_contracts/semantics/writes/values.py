"""The value of each tensor of a tree of views after each write, as pure operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.proxies import TensorProxy

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.primitives import permutation_of
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.sources import source_of
from thunder_contracts.semantics.writes import operators
from thunder_contracts.semantics.writes.memory import Node
from thunder_contracts.semantics.writes.views import ProbedView, TorchView


class Values:
    """Holds each node's current value.

    A write goes up to the root at once. A view is taken anew when it is read, if its base has changed.
    For real memory these values only carry the gradient, and are never computed.

    Args:
        emit: Adds the bound symbols that a function traces on its arguments, and returns its result.
        gradients: Knows of every bound symbol that has been added.
    """

    def __init__(self, emit: Callable[..., Any], gradients: Gradients) -> None:
        self._emit, self._gradients = emit, gradients
        self._is_view: dict[Node, TensorProxy | None] = {}
        self._current: dict[Node, TensorProxy] = {}
        self._taken_from: dict[Node, TensorProxy | None] = {}

    def define(self, node: Node, value: TensorProxy, is_view: TensorProxy | None = None) -> None:
        """Add a node. If strides decide whether it is a view, the flag `is_view` tells at run time."""
        self._current[node], self._is_view[node] = value, is_view
        self._taken_from[node] = self.read(node.base) if node.base else None

    def read(self, node: Node) -> TensorProxy:
        if node.base and (base := self.read(node.base)) is not self._taken_from[node]:
            self._current[node], self._taken_from[node] = (
                self._across(node, self._taken(node, base), self._current[node]),
                base,
            )
        return self._current[node]

    def write(self, node: Node, value: TensorProxy, tracked: bool) -> None:
        """Give `node` new values. Unless the write is `tracked`, autograd does not see it."""
        old = self.read(node)
        self._current[node] = value = value if tracked else self._with_history(value, old)
        if node.base:
            base = self.read(node.base)
            self.write(node.base, self._across(node, self._put_back(node, base, value), base), tracked=True)

    def overwriting(self, node: Node, value: TensorProxy) -> TensorProxy:
        """Return `value` with a path for a gradient of zeros to what it replaces, as `copy_` has in eager."""
        if not self._gradients.reach(old := self.read(node)):
            return value
        return self._emit(ltorch.where, self._emit(ltorch.zeros_like, old, dtype=torch.bool), old, value)

    def _across(self, node: Node, new: TensorProxy, old: TensorProxy) -> TensorProxy:
        """Return what one end of the edge from `node` to its base becomes, when the other has changed."""
        assert node.view is not None
        if node.view.is_detached:
            return self._with_history(new, old)
        return new if node.view.is_certain else self._emit(ltorch.where, self._is_view[node], new, old)

    def _with_history(self, value: TensorProxy, old: TensorProxy) -> TensorProxy:
        return self._emit(operators.with_gradient, value, old) if self._gradients.reach(value, old) else value

    def _taken(self, node: Node, base: TensorProxy) -> TensorProxy:
        assert node.view is not None
        bsym = node.view.bsym
        if node.view.only_reshapes:
            return self._emit(_shaped_like, base, node.tensor)
        if isinstance(view := node.view, TorchView):
            shape = _thunder.shape_of(node.tensor)
            return self._emit(operators.part, base, view.name, view.index, *view.arguments, shape=shape)
        if isinstance(node.view, ProbedView):
            return self._selected(node.view, base)
        return list(tensors_in(self._emit(bsym.sym, base, *bsym.args[1:], **bsym.kwargs)))[node.view.index]

    def _selected(self, view: ProbedView, base: TensorProxy) -> TensorProxy:
        """Take the view by its selection, as its call may have other arguments. An index carries the gradient."""

        shape = view.selection.shape

        def of(tensor: TensorProxy) -> TensorProxy:
            picked = view.name, view.index, *view.arguments
            return operators.view(tensor, *picked, shape=shape, dtype=tensor.dtype)

        def by_index() -> TensorProxy:
            flat = ltorch.flatten(base)
            positions = ltorch.reshape(ltorch.arange(flat.shape[0], device=base.device), base.shape)
            return ltorch.reshape(prims.take(flat, ltorch.flatten(of(positions)), 0), shape)

        return self._with_history(self._emit(of, base), self._emit(by_index))

    def _put_back(self, node: Node, base: TensorProxy, value: TensorProxy) -> TensorProxy:
        view = node.view
        assert view is not None
        if not view.picks_elements:
            if self._gradients.reach(base, value) and not view.is_detached:
                place = f" at {line}" if (line := source_of(view.bsym)) else ""
                raise ContractError(
                    f"The program writes through the `{view.bsym.sym.name}`{place}, whose elements repeat or "
                    "reinterpret those of its base. No gradient can follow that write. Write to the base, or under "
                    "`torch.no_grad()`."
                )
            return base
        if view.only_reshapes:
            return self._emit(_shaped_like, value, base)
        if permutation := permutation_of(view.bsym):
            return self._emit(prims.transpose, value, tuple(map(permutation.index, range(base.ndim))))
        return self._emit(operators.scatter, base, value, view.name, view.index, *view.arguments)


def _shaped_like(tensor: TensorProxy, other: TensorProxy) -> TensorProxy:
    """Trace a reshape to the shape of `other`. Reading symbolic sizes adds a call, which must be emitted too."""
    return prims.reshape(tensor, tuple(other.shape))
