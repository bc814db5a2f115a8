"""torch's `cat` passes over a tensor of shape `(0,)`, with which a cache starts. Thunder's raises."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy


def _traced(tensors: Sequence[TensorProxy], *args: Any, **kwargs: Any) -> Any:
    if len({tensor.ndim for tensor in tensors}) > 1:
        dtype = reduce(torch.promote_types, (dtypes.to_torch_dtype(tensor.dtype) for tensor in tensors))
        tensors = [ltorch.to(tensor, dtype) for tensor in tensors if tensor.ndim != 1 or tensor.shape[0] != 0]
    return ltorch.cat(tensors, *args, **kwargs)


REPLACEMENTS = {torch.cat: _traced}
