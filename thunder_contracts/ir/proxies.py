"""The proxies in a trace's arguments, and the values that they had when it was traced."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.pytree import tree_iter

from thunder_contracts._compat import thunder as _thunder


def tensors_in(tree: Any) -> Iterator[TensorProxy]:
    return (leaf for leaf in tree_iter(tree) if isinstance(leaf, TensorProxy))


def static_shape(proxy: TensorProxy) -> tuple[int, ...]:
    """Return the sizes that a tensor had when it was traced."""
    return tuple(map(static_value, _thunder.shape_of(proxy)))


def static_value(value: Any) -> Any:
    return value.value if isinstance(value, NumberProxy) else value
