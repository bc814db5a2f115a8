"""The symbols that this package puts into traces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from thunder.core.prims import OpTags
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol
from thunder.extend import OperatorExecutor

from thunder_contracts import _compat

executor = OperatorExecutor("contracts")
"""Owns the package's symbols. It claims nothing, so it need not be in anyone's list of executors."""


def bind(
    name: str, function: Callable[..., Any], args: Sequence[Proxy], output: Any, why: str, at: BoundSymbol
) -> BoundSymbol:
    """Return an executable line `output = name(*args)`, with `why` as its comment and the source line of `at`.

    A trace looks functions up by name, so each function needs a name of its own.
    """
    symbol = _compat.operator(executor, name, function, tags=(OpTags.DONT_DCE,) if output is None else None)
    bsym = symbol.bind(*args, output=output)
    bsym.header, bsym.source_filename, bsym.source_positions = why, at.source_filename, at.source_positions
    return bsym
