"""The private parts of fake tensors: running a call without data, and seeing what it dispatches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops import triton_kernel_wrap
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from thunder_contracts._compat.shapes import env_of, is_symbolic

TRITON_LAUNCH = triton_kernel_wrap.triton_kernel_wrapper_mutation


class Dispatched(NamedTuple):
    """One call of an ATen, custom or higher-order operator."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    is_tracked: bool = False
    """Whether autograd saw it."""

    @property
    def name(self) -> str:
        return self.op.__name__.partition(".")[0]

    @property
    def tags(self) -> set[str]:
        return {tag.name for tag in getattr(self.op, "tags", ())}

    @property
    def is_aten(self) -> bool:
        return isinstance(self.op, torch._ops.OpOverload) and self.op.namespace in ("aten", "prims")

    @property
    def is_view(self) -> bool:
        return self.is_aten and self.op.is_view

    @property
    def inputs(self) -> list[torch.Tensor]:
        return _tensors((self.args, self.kwargs))

    @property
    def outputs(self) -> list[torch.Tensor]:
        return _tensors(self.result)

    def written(self) -> list[torch.Tensor]:
        """Return the tensors that it changes. torch knows of running statistics too, which no schema shows."""
        if self.op is TRITON_LAUNCH:
            names = ("kernel_idx", "constant_args_idx", "kwargs", "tma_descriptor_metadata")
            changed = triton_kernel_wrap.get_mutated_tensors(*map(self.kwargs.get, names))  # type: ignore[arg-type]
            return _tensors([self.kwargs["kwargs"][name] for name in changed])
        if not isinstance(self.op, torch._ops.OpOverload):
            return []
        schema = self.op._schema
        given = {**{argument.name: value for argument, value in zip(schema.arguments, self.args)}, **self.kwargs}
        info = torch._C._SchemaInfo(schema)
        info.add_argument_values({name: value for name, value in given.items() if isinstance(value, bool)})
        return _tensors([value for name, value in given.items() if info.is_mutable(name)]) if info.is_mutable() else []


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Watch(TorchDispatchMode):
    """Lists in `calls` what reaches the dispatcher below autograd."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Dispatched] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.OpOverload):
            if op.namespace == "prim":
                return op(*args, **kwargs)
            with self:  # In inference mode, a composite operator arrives whole.
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors((args, kwargs)))
        self.calls.append(Dispatched(op, args, kwargs, op(*args, **kwargs), is_tracked))
        return self.calls[-1].result


def is_higher_order(function: object) -> bool:
    return isinstance(function, torch._ops.HigherOrderOperator)


@contextmanager
def faking(examples: Sequence[Any]) -> Iterator[None]:
    """Leave the caller's modes, and make new tensors fake. They may have the symbolic sizes of Dynamo's `examples`."""
    sizes = env_of(examples) or symbolic_shapes.ShapeEnv()
    with (
        _disable_current_modes(),
        FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True) as mode,
        enable_python_dispatcher() if any(map(is_symbolic, examples)) else nullcontext(),
        sizes.ignore_fresh_unbacked_symbols(),
    ):
        mode.allow_scalar_outputs = True
        yield


@contextmanager
def not_faking() -> Iterator[None]:
    """Leave fake mode. Thunder's symbols and executors' checkers make real tensors, or fake ones of their own."""
    with _disable_current_modes(), torch._C._DisablePythonDispatcher():
        yield


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def new_input(like: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Return a fake tensor with the layout of `like`. It is no leaf, so autograd lets the program write to it."""
    with torch.inference_mode(False), torch.enable_grad():
        fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        torch._C._set_conj(fake, like.is_conj())
        torch._C._set_neg(fake, like.is_neg())
        return with_history(fake) if requires_grad else fake


def with_history(fake: torch.Tensor) -> torch.Tensor:
    """Return another tensor in the same memory, which requires a gradient and is no leaf."""
    return torch._C._functions.DelayedError("", 1)(fake.detach().requires_grad_())
