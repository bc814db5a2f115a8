"""Symbols that do nothing but carry a dependency."""

from __future__ import annotations

from typing import Any

from thunder.core import devices, dtypes
from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import Symbol
from thunder.core.transforms import get_grad, put_grad, register_grad

from thunder_contracts.ir.proxies import like_first
from thunder_contracts.ir.symbols import executor


def new_token() -> TensorProxy:
    """Return a proxy that stands for "the write has happened". It is None at run time."""
    return TensorProxy(
        shape=(), device=devices.Device("meta"), dtype=dtypes.int64, tags={ProxyTag.DETACHED_AUTOGRAD_GRAPH}
    )


def _identity(name: str) -> Symbol:
    symbol = executor.register_operator(name, meta=like_first, fn=lambda tensor, *tokens: tensor)

    def gradient(tensor: TensorProxy, *tokens: TensorProxy) -> Any:
        result = symbol(tensor, *tokens)
        put_grad(tensor, get_grad(result))
        return result

    register_grad(symbol, gradient)
    return symbol


write_done = executor.register_operator("contract_write_done", meta=lambda *_: new_token(), fn=lambda *_: None)
"""Returns a token that depends on a writer's outputs, and on the token before."""

after_write = _identity("contract_after_write")
"""Renames a tensor, so that what reads the new name comes after the write, and equals nothing from before it."""

write_target = _identity("contract_write_target")
"""The only user of a tensor that will be written. If it gains another, Thunder has merged two equal tensors."""
