"""Thunder's classification losses, where they differ from torch's or their backward raises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import thunder.torch as ltorch
from thunder.core.proxies import TensorProxy
from thunder.torch import where

from thunder_contracts.ir.proxies import static_value, widened


def cross_entropy(*args: Any) -> TensorProxy:
    return _by_rows(_smoothed_mean if is_smoothed_mean(*args) else ltorch.cross_entropy, *args)


def nll_loss(a: TensorProxy, labels: TensorProxy, weight: Any, ignored: int | None, reduction: str) -> TensorProxy:
    """Thunder has no gradient if `ignore_index` is left out, and ignores another label than torch."""
    return _by_rows(ltorch.nll_loss, a, labels, weight, -100 if ignored is None else ignored, reduction)


def needs_rows(a: TensorProxy, labels: TensorProxy, *options: Any) -> bool:
    """Thunder differentiates a loss over rows, or a reduced one over images."""
    is_unreduced = any(isinstance(option, str) and option == "none" for option in options)
    return a.ndim > 2 and labels.ndim < a.ndim and (a.ndim != 4 or is_unreduced)


def is_smoothed_mean(a: TensorProxy, labels: TensorProxy, *options: Any) -> bool:
    return labels.ndim < a.ndim and options[-2] == "mean" and static_value(options[-1]) != 0


def _by_rows(loss: Callable[..., TensorProxy], a: TensorProxy, labels: TensorProxy, *options: Any) -> TensorProxy:
    if not needs_rows(a, labels, *options):
        return loss(a, labels, *options)
    result = loss(ltorch.flatten(ltorch.movedim(a, 1, -1), 0, -2), ltorch.flatten(labels), *options)
    return ltorch.reshape(result, labels.shape) if result.ndim else result


def _smoothed_mean(a: TensorProxy, labels: TensorProxy, weight: Any, *options: Any) -> TensorProxy:
    """Thunder's mean smooths the rows that are ignored, too."""
    _, ignored, _, _, smoothing = options
    weight, counts = None if weight is None else widened(weight), labels != ignored
    total = ltorch.cross_entropy(widened(a), labels, weight, None, ignored, None, "sum", smoothing)
    return total / ltorch.sum(counts if weight is None else where(counts, weight[where(counts, labels, 0)], 0))
