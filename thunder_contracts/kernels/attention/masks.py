"""Prepare each mask once, for every layer and both passes: as a block mask, or else as a bias."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import count
from typing import Any

import thunder.torch as ltorch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.proxies import static_shape
from thunder_contracts.kernels.attention import operators
from thunder_contracts.kernels.attention.patterns import Patterns
from thunder_contracts.kernels.attention.problem import BLOCK, SCORES_WORTH_A_BLOCK_MASK, WIDEST_FOR_OWN_KERNELS


def suits_own_kernels(bsym: BoundSymbol) -> bool:
    (*_, width), (_, groups, _, value_width) = static_shape(bsym.args[0]), static_shape(bsym.args[2])
    return static_shape(bsym.args[1])[1] == groups and max(width, value_width) <= WIDEST_FOR_OWN_KERNELS


def suits_block_mask(bsym: BoundSymbol, mask: TensorProxy, any_size: bool) -> bool:
    """Return whether an attention has the first sizes and the options for which a block mask is worth building.

    A mask for each head is most often a bias with nothing hidden, and cuDNN can skip the padding in a single row.
    """
    query, key, _, _, dropout_p, is_causal = bsym.args
    return (
        not is_causal
        and (any_size or not dropout_p)
        and (1, *mask.shape)[-3:] == (1, query.shape[2], key.shape[2])
        and static_shape(query)[2] >= BLOCK
        and math.prod(static_shape(query)[:3]) * static_shape(key)[2] >= SCORES_WORTH_A_BLOCK_MASK
    )


class Masks:
    """The masks that have been prepared so far in one trace."""

    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns
        self._prepared: dict[tuple[Any, ...], Any] = {}
        self._numbers = count()

    def blocks(self, mask: TensorProxy, position: int, any_size: bool) -> dict[str, TensorProxy | None]:
        blocks, bits = self._once(operators.find_blocks, mask, position, any_size)
        return {"attn_mask": mask if bits is None else bits, "blocks": blocks}

    def bias(self, mask: TensorProxy, dtype: dtypes.dtype, position: int) -> TensorProxy:
        is_bool = dtypes.is_boolean_dtype(mask.dtype)
        return self._once(operators.as_bias, mask, position, _thunder.to_torch(dtype)) if is_bool else mask

    def levelled(
        self, mask: TensorProxy, key: TensorProxy, position: int, any_size: bool
    ) -> tuple[TensorProxy, TensorProxy | None]:
        """Return the mask for an attention that is differentiated, and any factors for the rows of its gradient."""
        if mask.dtype not in (dtypes.bfloat16, dtypes.float32):  # No other reaches far enough from zero.
            return mask, None
        if mask.shape[-1] == 1:
            mask = ltorch.expand(mask, *mask.shape[:-1], key.shape[2])
        return self._once(operators.level, mask, position, any_size)

    def _once(self, operator: Callable[..., Any], mask: TensorProxy, position: int, *more: Any) -> Any:
        key = operator, self._patterns.identity(mask, position), *more
        if key not in self._prepared:
            self._prepared[key] = operator(mask, *more, next(self._numbers))
        return self._prepared[key]
