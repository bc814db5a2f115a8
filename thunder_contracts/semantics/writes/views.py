"""Which bound symbols of a trace return a view in eager PyTorch, and how to take that view of a real tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir import in_torch
from thunder_contracts.ir.primitives import primitives
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.ir.sizes import varies
from thunder_contracts.ir.strides import always_views_as
from thunder_contracts.semantics.writes.probed_views import Selection, probed_views, select


def _broadcast(a: torch.Tensor, shape: Sequence[int], kept: Sequence[int]) -> torch.Tensor:
    return a[tuple(slice(None) if axis in kept else None for axis in range(len(shape)))].expand(shape)


def _slice(a: torch.Tensor, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int] | None) -> torch.Tensor:
    return a[tuple(map(slice, starts, ends, steps or [1] * a.ndim))]


PRIMITIVE_VIEWS: dict[PrimIDs, Callable[..., torch.Tensor]] = {
    PrimIDs.BROADCAST_IN_DIM: _broadcast,
    PrimIDs.RESHAPE: torch.reshape,
    PrimIDs.SHALLOW_COPY: lambda a: a,
    PrimIDs.SLICE: _slice,
    PrimIDs.SQUEEZE: torch.squeeze,
    PrimIDs.TRANSPOSE: torch.permute,
}


_RETURN_THEIR_ARGUMENT = ("cuda", "dropout", "to", "type", "type_as")
"""These return their argument in eager where they have nothing to do."""
_RESHAPES = ("flatten", "ravel", "reshape", "reshape_as")
MAY_COPY = (*_RESHAPES, "contiguous", "resolve_conj", "resolve_neg")
"""These return a view or a copy, depending on their argument's strides."""
_REINTERPRET = ("as_strided", "conj", "adjoint", "imag", "real", "unfold", "view_as_complex", "view_as_real")
_UNLISTED_BY_THUNDER = ("conj", "dsplit", "moveaxis", "ravel", "resolve_conj", "resolve_neg")
_ON_ANY_SIZES = "chunk data detach diagonal getitem movedim narrow permute select split t transpose unbind unsqueeze"
"""Where one of these gives a view at one size, it does at all, and no element repeats in it."""
_SELECTION, _IN_TORCH = "selection", "in_torch"


@dataclass(frozen=True)
class View:
    """One output of a bound symbol that looks into the memory of its first argument."""

    bsym: BoundSymbol
    index: int

    @property
    def base(self) -> TensorProxy:
        return self.bsym.args[0]

    @property
    def tensor(self) -> TensorProxy:
        return list(tensors_in(self.bsym.output))[self.index]

    @property
    def name(self) -> str:
        """What `take_view` knows it by."""
        symbol = self.bsym.sym
        if symbol.id in PRIMITIVE_VIEWS:
            return symbol.id.name
        if symbol.name in _RETURN_THEIR_ARGUMENT:
            return "contiguous" if self._memory_format else PrimIDs.SHALLOW_COPY.name
        return symbol.name

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What `take_view` needs besides the base."""
        if self.name == PrimIDs.SHALLOW_COPY.name:
            return (), {}
        if self.name == "contiguous":
            return (), {"memory_format": self._memory_format}
        return self.bsym.args[1:], self.bsym.kwargs

    @property
    def _memory_format(self) -> torch.memory_format | None:
        given = (*self.bsym.args, *self.bsym.kwargs.values())
        return next((arg for arg in given if isinstance(arg, torch.memory_format)), None)

    @property
    def is_certain(self) -> bool:
        """Whether it is a view whatever the strides are."""
        if self.name in _RESHAPES:
            return always_views_as(static_shape(self.base), static_shape(self.tensor))
        return self.name not in MAY_COPY

    @property
    def is_detached(self) -> bool:
        return self.name == "detach" or ProxyTag.DETACHED_AUTOGRAD_GRAPH in self.tensor.tags - self.base.tags

    @property
    def picks_elements(self) -> bool:
        """Whether each of its elements is another one of the base's, chosen by index alone."""
        if self.name in _REINTERPRET or self.tensor.dtype != self.base.dtype:
            return False
        return math.prod(static_shape(self.tensor)) <= math.prod(static_shape(self.base))

    @property
    def only_reshapes(self) -> bool:
        """Whether it has all the base's elements, in their order."""
        keeping = (
            PrimIDs.BROADCAST_IN_DIM,
            PrimIDs.RESHAPE,
            PrimIDs.SHALLOW_COPY,
            PrimIDs.SHAPE,
            PrimIDs.SLICE,
            PrimIDs.SQUEEZE,
        )
        in_order = self.name in (*MAY_COPY, "detach") or all(p.sym.id in keeping for p in primitives(self.bsym))
        return in_order and math.prod(_thunder.shape_of(self.tensor)) == math.prod(_thunder.shape_of(self.base))


@dataclass(frozen=True)
class ProbedView(View):
    """A view that is known only by the elements that it selects. It may look into any argument."""

    argument: TensorProxy
    selection: Selection

    @property
    def base(self) -> TensorProxy:
        return self.argument

    @property
    def name(self) -> str:
        return _SELECTION

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(self.selection), {}

    @property
    def only_reshapes(self) -> bool:
        base = torch.empty(static_shape(self.base), device="meta")
        return (view := select(base, *self.selection)).is_contiguous() and view.numel() == base.numel()


class TorchView(View):
    """A view that torch takes, because its sizes vary. Its call has no other tensor than the base, which is first."""

    @property
    def base(self) -> TensorProxy:
        return self.bsym.args[1]

    @property
    def name(self) -> str:
        return _IN_TORCH

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.bsym.args[0], *self.bsym.args[2:]), {}

    @property
    def is_detached(self) -> bool:
        return _name_in_torch(self.bsym) in ("data", "detach") or super().is_detached

    @property
    def picks_elements(self) -> bool:
        return True

    @property
    def only_reshapes(self) -> bool:
        return False


def _name_in_torch(bsym: BoundSymbol) -> str:
    return bsym.args[0].name.strip("_")


def _is_torchs_view(bsym: BoundSymbol) -> bool:
    if not (call := in_torch.call_of(bsym)) or _name_in_torch(bsym) not in _ON_ANY_SIZES.split():
        return False
    is_of_first = all(output.view_of == 0 for output in call.outputs) and not list(tensors_in(bsym.args[2:]))
    return is_of_first and varies(bsym.args[1:])


def views_of(bsym: BoundSymbol) -> Iterator[View]:
    """Yield each output of one of Thunder's symbols that is a view in eager, or is one on some strides."""
    if bsym.sym.executor is None and bsym.args and isinstance(bsym.args[0], TensorProxy) and _returns_views(bsym):
        yield from (View(bsym, index) for index, _ in enumerate(tensors_in(bsym.output)))
    elif _is_torchs_view(bsym):
        yield from (TorchView(bsym, index) for index, _ in enumerate(tensors_in(bsym.output)))
    elif bsym.sym.executor is None or in_torch.call_of(bsym):
        yield from (ProbedView(bsym, *found) for found in probed_views(bsym))


def _returns_views(bsym: BoundSymbol) -> bool:
    name = bsym.sym.name
    if name in _RETURN_THEIR_ARGUMENT:
        return not bsym.kwargs.get("copy") and all(
            prim.sym.id in (PrimIDs.SHALLOW_COPY, PrimIDs.STRIDE_ORDER) for prim in primitives(bsym)
        )
    if name == "getitem":
        key = bsym.args[1] if isinstance(bsym.args[1], tuple) else (bsym.args[1],)
        return not any(isinstance(index, (TensorProxy, Sequence)) for index in key)
    if name == "unfold" and OpTags.AUTO_REGISTERED in (bsym.sym.tags or ()):
        return False  # This one is im2col.
    return bsym.sym.id in PRIMITIVE_VIEWS or name in _UNLISTED_BY_THUNDER or _thunder.may_view(bsym)


def take_view(base: torch.Tensor, name: str, index: int, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    """Do to a real tensor what a `View` with this name, index and arguments does."""
    if name in PrimIDs.__members__:
        return PRIMITIVE_VIEWS[PrimIDs[name]](base, *args, *kwargs.values())
    if name == "getitem":
        return base[args[0]]
    if name == _SELECTION:
        return select(base, *args)
    if name == _IN_TORCH:
        result = args[0].function(base, *args[1:])
    else:
        method = getattr(torch.Tensor, name, None)
        function = method if callable(method) else getattr(torch, name)
        result = function(base, *(_thunder.to_torch(arg) for arg in args if arg is not None), **kwargs)
    return result if isinstance(result, torch.Tensor) else result[index]
