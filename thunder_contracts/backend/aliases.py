"""Keep views of written memory from crossing a cut, where autograd would no longer know them for views."""

from __future__ import annotations

from collections import defaultdict
from functools import cache, partial
from typing import Any

from torch import fx

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts.backend.nodes import example, tensors_of
from thunder_contracts.ir.dynamo import NEEDS_EAGER_STRIDES
from thunder_contracts.ir.fx import CALLS, name_of, writes


def keep_aliases_together(module: fx.GraphModule, options: dict[str, Any]) -> None:
    """Have Thunder take every view of such memory. If a cut remains, take each view anew where it is used."""
    nodes = list(module.graph.nodes)
    sharing: dict[object, list[fx.Node]] = defaultdict(list)
    for node in nodes:
        for storage in {tensor.untyped_storage() for tensor in tensors_of(node) if not tensor.is_sparse}:
            sharing[storage].append(node)
    targets = (node.args[0] for node in nodes if writes(node))
    written = {tensor.untyped_storage() for target in targets for tensor in tensors_of(target)}
    positions = {node: index for index, node in enumerate(nodes)}
    thunder_takes = cache(partial(_dynamo.thunder_takes, options=options))
    for group in (members for storage, members in sharing.items() if storage in written):
        views = [node for node in group if _is_view(node, group)]
        # A write may give a detached tensor a history, which another `detach` would lack.
        repeatable = [view for view in views if name_of(view) != "detach" or not example(view).requires_grad]
        for view in views:
            _dynamo.keep_fallback_in_thunder(view)
        last = max(positions[user] for node in group for user in (node, *node.users))
        span = [node for node in nodes[positions[group[0]] : last + 1] if node.op in CALLS]
        if not all(map(thunder_takes, span)):
            group[0].meta[NEEDS_EAGER_STRIDES] = True
            _take_views_at_their_uses(module.graph, group, repeatable)


def _is_view(node: fx.Node, group: list[fx.Node]) -> bool:
    return node.op in CALLS and bool(node.args) and node.args[0] in group and not writes(node)


def _take_views_at_their_uses(graph: fx.Graph, group: list[fx.Node], views: list[fx.Node]) -> None:
    for node in group:
        if writes(node) and node.args[0] in group:
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]

    def taken(node: fx.Node) -> fx.Node:
        return graph.node_copy(node, taken) if node in views else node

    for view in views:
        for user in [user for user in view.users if user not in views]:
            with graph.inserting_before(user):
                user.replace_input_with(view, taken(view))
    for view in reversed(views):
        graph.erase_node(view)
