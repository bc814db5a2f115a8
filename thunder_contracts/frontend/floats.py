"""With dynamic shapes, Dynamo passes a float in a tensor and reads it with `item`, so a trace lacks its value.

No executor could take a dropout or an attention without it. Like Inductor, keep a float variable only in arithmetic.
"""

from __future__ import annotations

import torch
from torch import fx

from thunder_contracts.frontend.values import tensors_of
from thunder_contracts.ir.fx import example, name_of, nodes_at_any_depth

_WITH_TENSORS = {
    *("add", "sub", "mul", "div", "truediv", "gt", "lt", "ge", "le"),
    *("add_", "sub_", "mul_", "div_", "iadd", "isub", "imul", "itruediv"),
}
_WITH_NUMBERS = {*_WITH_TENSORS, "neg", "pow"}
_TAKE_A_RATE = (
    "attention",
    "attention_forward",
    "cross_entropy",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "norm",
)


def specialize_floats(module: fx.GraphModule) -> None:
    for node in list(nodes_at_any_depth(module)):
        value = example(node)
        is_known = name_of(node) == "item" and isinstance(value, torch.SymFloat) and value.node.has_hint()
        if is_known and not _is_only_in_arithmetic(node):
            # Dynamo's guard on the value does not tell the two zeros apart, so one stays variable if its sign counts.
            users = [user for user in node.users if value.node.hint or name_of(user).endswith(_TAKE_A_RATE)]
            if users:
                _replace(node, float(value), users)


def _is_only_in_arithmetic(number: fx.Node) -> bool:
    return all(
        name_of(user) in _WITH_TENSORS and number in user.args
        if tensors_of(example(user))
        else name_of(user) in _WITH_NUMBERS and _is_only_in_arithmetic(user)
        for user in number.users
    )


def _replace(node: fx.Node, value: float, users: list[fx.Node]) -> None:
    for user in users:
        user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), lambda arg: value if arg is node else arg)
    if not node.users:
        node.graph.erase_node(node)
