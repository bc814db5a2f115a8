"""Thunder's `atleast_2d` and `atleast_3d` return a list of tensors unchanged, and its `atleast_1d` raises."""

from __future__ import annotations

from functools import partial
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core.symbol import Symbol


def _traced(symbol: Symbol, *args: Any) -> Any:
    return tuple(map(symbol, args[0])) if len(args) == 1 and isinstance(args[0], (list, tuple)) else symbol(*args)


REPLACEMENTS = {
    getattr(torch, symbol.name): partial(_traced, symbol)
    for symbol in (ltorch.atleast_1d, ltorch.atleast_2d, ltorch.atleast_3d)
}
