"""Correct the strides of fake results by the real kernels'. They differ for `2 ** x` and batch norm, among others."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from thunder.core.pytree import tree_iter, tree_map

from thunder_contracts._compat import torch as _torch
from thunder_contracts.ir.strides import Layout


class RealStrides(_torch.TorchDispatchMode):
    """Runs an ATen kernel on zeros where its result's layout is in doubt. No value passes from one to the next."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        results = [leaf for leaf in tree_iter(result) if isinstance(leaf, torch.Tensor)]
        tensors = [*results, *(leaf for leaf in tree_iter((args, kwargs)) if isinstance(leaf, torch.Tensor))]
        if not results or all(map(torch.Tensor.is_contiguous, tensors)) or not _is_harmless(op):
            return result
        with suppress(RuntimeError):  # A kernel may reject zeros. The fake strides then stand.
            with _torch.real_tensors():
                real_args, real_kwargs = tree_map(_zeros, (args, kwargs))
                real = iter(list(tree_iter(op(*real_args, **real_kwargs))))
            return tree_map(lambda fake: _like(fake, next(real)), result)
        return result


def _is_harmless(op: Any) -> bool:
    # A kernel whose result's size follows from values may assert on the GPU that they agree, which zeros do not.
    risky = {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape}
    return op.namespace == "aten" and risky.isdisjoint(op.tags) and not _torch.may_alias(op)


def _zeros(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    span = Layout(tuple(leaf.shape), leaf.stride(), leaf.itemsize).span
    return torch.zeros(span, dtype=leaf.dtype, device=leaf.device).as_strided(leaf.shape, leaf.stride())


def _like(fake: Any, real: Any) -> Any:
    comparable = isinstance(fake, torch.Tensor) and isinstance(real, torch.Tensor) and fake.shape == real.shape
    return fake.new_empty_strided(fake.shape, real.stride()) if comparable and fake.stride() != real.stride() else fake
