"""Read off a trace, before autodiff, how attention's operands were made and how its output will be used."""

from __future__ import annotations

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations

import thunder.torch as ltorch
import torch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.need import Need
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.primitives import permutation_of, primitives
from thunder_contracts.ir.proxies import fake_shape, probing, static_shape, tensors_in
from thunder_contracts.ir.sizes import UndecidedError, symbolic, symbols_of, varies
from thunder_contracts.ir.strides import Layout, Order, share_an_element
from thunder_contracts.ir.symbols import kind_of
from thunder_contracts.kernels.attention.problem import Window, row_major
from thunder_contracts.semantics.writes.views import PRIMITIVE_VIEWS, take_view

_OPERAND = Need(unit_axes=frozenset({3}), pointer_alignment=16, stride_alignment=16, non_overlapping=True)
_HALF = 2
"""The bytes of an element: cuDNN attention takes half precision alone."""
_BUILD_MASKS = (ltorch.add, ltorch.masked_fill, ltorch.mul, ltorch.to, ltorch.where)


class Patterns:
    """Questions about the tensors of one list of bound symbols."""

    def __init__(
        self, bsyms: Sequence[BoundSymbol], may_write: Callable[[BoundSymbol], bool], gradients: Gradients
    ) -> None:
        self._gradients = gradients
        self._writes = [position for position, bsym in enumerate(bsyms) if may_write(bsym)]
        self._written_sizes = {p: {t.dtype.bytes for t in tensors_in(bsyms[p].flat_args)} for p in self._writes}
        self._sizes_may_mix = _compilation.has_aliased_inputs() or any(
            prim.sym.name == "bitcast" for bsym in bsyms for prim in primitives(bsym)
        )
        """Whether tensors whose elements differ in size may share memory."""
        self._positions = {t.name: position for position, bsym in enumerate(bsyms) for t in tensors_in(bsym.output)}
        self._producers = {tensor.name: bsym for bsym in bsyms for tensor in tensors_in(bsym.output)}
        self._users: dict[str, list[BoundSymbol]] = defaultdict(list)
        for bsym in bsyms:
            for proxy in bsym.flat_proxy_args:
                self._users[proxy.name].append(bsym)

    def ungrouped(self, tensor: TensorProxy, until: int) -> TensorProxy:
        """Return the tensor whose heads `tensor` repeats, each several times in a row, or else `tensor`.

        The repeat may be a copy, so nothing may be written from there to position `until`, where it is last read.
        """
        with suppress(UndecidedError):
            return self._repeated_in(tensor, until)
        return tensor

    def _repeated_in(self, tensor: TensorProxy, until: int) -> TensorProxy:
        batch, heads, length, width = tensor.shape
        last, copy = tensor, self._producers.get(tensor.name)
        if copy and kind_of(copy) == "scatter" and len(copy.args) == 2 and copy.args[0].name == copy.args[1].name:
            last = copy.args[0]  # This copy only keeps the repeat apart from memory that is written.
        for source, steps in self._origins(last):
            start, last = self._positions[last.name], source
            if bisect(self._writes, start) < bisect(self._writes, until):
                break
            shape = source.shape
            if len(shape) != 4 or shape[1] >= heads or (shape[0], *shape[2:]) != (batch, length, width):
                continue
            # Merging the repeats into the head axis is the one step that copies, so stop short of it.
            merges = steps[-1].sym.id is PrimIDs.RESHAPE
            view = _replay(source, steps[:-1] if merges else steps)
            b, h, s, d = row_major(shape).strides
            repeated = Window((batch, shape[1], heads // shape[1], length, width), (b, h, 0, s, d))
            if view is not None and not view.offset and _steps_of(view) == _steps_of(repeated):
                return source
        return tensor

    def packed(self, operands: Sequence[TensorProxy]) -> tuple[TensorProxy, tuple[Window, ...]] | None:
        """Return the projection that `operands` tile exactly, and the view that each is of it, if there is one."""
        origins = [[(operand, []), *self._origins(operand)][-1] for operand in operands]
        source = origins[0][0]
        producer = self._producers.get(source.name)
        if varies([source, *operands]) or producer is None or any(other.name != source.name for other, _ in origins):
            return None
        # Only these are known to be row-major, which spares a copy.
        if not any(prim.sym.id in (PrimIDs.LINEAR, PrimIDs.MATMUL) for prim in primitives(producer)):
            return None
        windows = [window for _, steps in origins if (window := _replay(source, steps))]
        layouts = [Layout(w.shape, w.strides, _HALF, math.gcd(16, w.offset * _HALF)) for w in windows]
        if len(windows) < len(operands) or not all(map(_OPERAND.is_met_by, layouts)):
            return None
        if sum(math.prod(window.shape) for window in windows) != math.prod(static_shape(source)):
            return None
        for (a, first), (b, second) in combinations(zip(windows, layouts), 2):
            if share_an_element(first, second, (b.offset - a.offset) * _HALF):
                return None
        return source, tuple(windows)

    def unexpanded(self, tensor: TensorProxy) -> TensorProxy:
        """Return the tensor of which `tensor` is a broadcast, or else `tensor`."""
        for source, steps in self._origins(tensor):
            if source.ndim != tensor.ndim or any(step.sym.id is not PrimIDs.BROADCAST_IN_DIM for step in steps):
                break
            tensor = source
        return tensor

    def identity(self, tensor: TensorProxy, position: int) -> Hashable:
        """Return what is equal for two tensors only if they hold the same values, each when read at its position."""
        source, steps = [(tensor, []), *self._origins(tensor)][-1]
        if any(step.sym.id is PrimIDs.RESHAPE for step in steps):  # It may have copied, before a write.
            source, steps = tensor, []
        earlier = (sizes for p, sizes in self._written_sizes.items() if p < position)
        writes = sum(self._sizes_may_mix or tensor.dtype.bytes in sizes for sizes in earlier)
        views = (repr((step.sym.id, step.args[1:], step.kwargs)) for step in steps)
        return self._expression(source, position), writes, *views

    def wanted_order(self, tensor: TensorProxy) -> Order | None:
        """Return the axis order in which `tensor` is next reshaped or made contiguous for free, if it is."""
        order: Order = tuple(range(tensor.ndim))
        while users := self._users.get(tensor.name):
            permutation = permutation_of(users[0])
            if permutation is None:
                return order if next(primitives(users[0])).sym.id in (PrimIDs.RESHAPE, PrimIDs.STRIDE_ORDER) else None
            order, tensor = tuple(order[axis] for axis in permutation), users[0].output
        return None

    def _expression(self, value: object, read_at: int, depth: int = 3) -> Hashable:
        """Return the calls that have made `value` since the last write, as nested tuples.

        T5, for one, builds the same mask anew in each layer.
        """
        if not isinstance(value, Proxy):
            return repr(value)
        bsym, writes = self._producers.get(value.name), bisect(self._writes, read_at)
        if not depth or bsym is None or bsym.sym not in _BUILD_MASKS:
            return value.name
        if bisect(self._writes, self._positions[value.name]) < writes:
            return value.name
        arguments = (self._expression(argument, read_at, depth - 1) for argument in bsym.flat_args)
        return bsym.sym.id, writes, self._gradients.reach(value), tuple(bsym.kwargs), *arguments

    def _origins(self, tensor: TensorProxy) -> Iterator[tuple[TensorProxy, list[BoundSymbol]]]:
        """Yield each tensor from which views alone lead to `tensor`, nearest first, and the primitives on the way."""
        steps: list[BoundSymbol] = []
        while (bsym := self._producers.get(tensor.name)) and (own := _path(bsym, tensor)):
            source = bsym.flat_proxy_args[0]
            if self._gradients.reach(source) and not self._gradients.reach(tensor):
                return  # A view taken under `no_grad` stops the gradient, so it must not be skipped.
            steps, tensor = [*own, *steps], source
            yield tensor, steps


def _path(bsym: BoundSymbol, output: TensorProxy) -> list[BoundSymbol]:
    """Return the view primitives that lead from the first argument of `bsym` to `output`, or none."""
    if kind_of(bsym) == "view":  # Of memory that is written, such as a cache.
        return [bsym] if bsym.args[1] in ("expand", "getitem", "unsqueeze") else []
    # Any other symbol may have a gradient of its own, whatever its forward does.
    if not (_thunder.may_view(bsym) or bsym.sym.id in PRIMITIVE_VIEWS or bsym.sym.name == "repeat_interleave"):
        return []
    path, name = [], output.name
    for prim in reversed(list(primitives(bsym))):
        if prim.sym.id not in PRIMITIVE_VIEWS or len(prim.flat_proxy_args) != 1:
            return []
        if prim.output.name == name:
            path.append(prim)
            name = prim.args[0].name
    return path[::-1] if name == bsym.flat_proxy_args[0].name else []


def _replay(source: TensorProxy, steps: Sequence[BoundSymbol]) -> Window | None:
    """Return the view that `steps` take of a row-major `source`, or None if one of them copies."""
    given = source, [(step.args[1:], step.kwargs) for step in steps]
    symbols = symbols_of(given)
    with probing(given):
        view = base = torch.empty(fake_shape(source), device="meta")
        for step, (args, kwargs) in zip(steps, tree_map(symbolic, given[1])):
            view = (
                take_view(view, *args) if kind_of(step) else PRIMITIVE_VIEWS[step.sym.id](view, *args, *kwargs.values())
            )
        if view.untyped_storage() is not base.untyped_storage():
            return None
        return Window(*tree_map(symbols.size, (tuple(view.shape), view.stride(), view.storage_offset())))


def _steps_of(window: Window) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(window.shape, window.strides) if size > 1]
