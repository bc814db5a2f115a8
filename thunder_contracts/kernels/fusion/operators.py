"""The operators that a region has in place of some of Thunder's primitives. Each also runs unfused."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from thunder.core import dtypes, prims
from thunder.core.devices import to_device
from thunder.core.proxies import TensorProxy

from thunder_contracts._compat import inductor as _inductor
from thunder_contracts.ir.symbols import executor


def _seeds_meta(count: int, device: str, direction: str) -> tuple[TensorProxy, ...]:
    return tuple(TensorProxy(shape=(2,), device=to_device(device), dtype=dtypes.int64) for _ in range(count))


def _seeds(count: int, device: str, direction: str) -> tuple[torch.Tensor, ...]:
    return torch.randint(2**62, (count, 2), device=device).unbind()  # Two a row keep each aligned.


seeds = executor.register_operator("contract_seeds", meta=_seeds_meta, fn=_seeds, tags=(prims.OpTags.RANDOM_OP,))
"""Draws a seed for each `uniform` of one pass from torch's generator."""


def _uniform_meta(seed: TensorProxy, shape: Sequence[int], low: float, high: float, dtype: torch.dtype) -> TensorProxy:
    return TensorProxy(like=seed, shape=shape, dtype=dtypes.to_dtype(dtype))


def _uniform(seed: torch.Tensor, shape: Sequence[int], low: float, high: float, dtype: torch.dtype) -> torch.Tensor:
    values = (_inductor.random(shape, seed) * (high - low) + low).to(dtype)
    return torch.where(values == high, low, values)  # Rounding may reach the end that is excluded.


uniform = executor.register_operator("contract_uniform", meta=_uniform_meta, fn=_uniform)


def _ordered(a: torch.Tensor, ranks: Sequence[int]) -> torch.Tensor:
    order = sorted(range(len(ranks)), key=lambda axis: -ranks[axis])
    return a.permute(order).contiguous().permute([order.index(axis) for axis in range(len(ranks))])


ordered = executor.register_operator("contract_ordered", meta=lambda a, ranks: TensorProxy(like=a), fn=_ordered)
"""`stride_order`, which torch's executor does by a write."""
