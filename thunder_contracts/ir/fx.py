"""What a node of Dynamo's graph does."""

from __future__ import annotations

from keyword import iskeyword

from torch import fx

CALLS = ("call_function", "call_method")
_IN_PLACE_OPERATORS = frozenset("iadd iand ifloordiv imod imul ior ipow isub itruediv ixor setitem".split())  # noqa: SIM905


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)) if node.op in CALLS else ""


def is_in_place(node: fx.Node) -> bool:
    name = name_of(node).partition(".")[0]  # An ATen overload is named like `mul_.Tensor`.
    is_suffixed = name.endswith("_") and not name.endswith("__") and not iskeyword(name[:-1])  # Not `operator.and_`.
    return is_suffixed or name in _IN_PLACE_OPERATORS or bool(node.kwargs.get("inplace"))


def writes(node: fx.Node) -> bool:
    """Return whether `node` changes the one tensor that is its first argument."""
    return is_in_place(node) and bool(node.args) and isinstance(node.args[0], fx.Node)
