"""What Dynamo ran in Inductor or eagerly, so that no contract saw it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

import torch

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.registry import library_operators
from thunder_contracts.contracts.schemas import needs_by_tags
from thunder_contracts.ir.dynamo import source_of_node
from thunder_contracts.ir.fx import CALLS, nodes_at_any_depth
from thunder_contracts.report.parts import RECORD, Part
from thunder_contracts.report.record import Record

_LEFT = "thunder_contracts_left_to_inductor"
_WITH_NEEDS = re.compile("scaled_dot_product|multi_head_attention|_transformer_|triton_kernel_wrapper")
_HIDES_CODE = re.compile("disable|skip", re.IGNORECASE)


@dataclass(frozen=True)
class Outside:
    """One call, or stretch of code, that ran outside Thunder.

    Attributes:
        op: The operator, or what kind of code it is.
        runs_in: "inductor" or "eager".
        reason: Why.
        source: The user's line.
        has_needs: Whether a contract would have asked something of it, or may have, where that cannot be seen.
        is_custom: Whether it is a `torch.library` operator with neither tag nor contract.
    """

    op: str
    runs_in: str
    reason: str
    source: str | None
    has_needs: bool
    is_custom: bool = False


def left_to_inductor(info: Any, reason: str, node: torch.fx.Node | None) -> Record:
    """Note that a whole graph goes to Inductor, because of `node`. Return the record for its fix-ups."""
    module = info.original_graph_module
    calls = [each for each in nodes_at_any_depth(module) if each.op in CALLS]
    line = next(filter(None, map(source_of_node, [*filter(None, [node]), *calls])), None)
    entries = [_given_up(call, None) for call in calls]
    has_needs = any(entry.has_needs and not entry.op.count(".") for entry in entries)
    custom = [replace(entry, reason=reason) for entry in entries if entry.is_custom]
    module.meta[_LEFT] = [Outside("a whole graph", "inductor", reason, line, has_needs), *custom]
    return module.meta.setdefault(RECORD, Record("fix"))


def outside_of(part: Part) -> Iterator[Outside]:
    graphs = part.graphs
    if not part.has_run:
        yield Outside(part.name, "eager", "it has not run, or Dynamo gave up compiling it", None, True)
    if part.eager_line:
        yield Outside(
            part.name or "the function",
            "eager",
            "Dynamo made no graph of its first lines; `TORCH_LOGS=graph_breaks` says why",
            part.eager_line,
            True,
        )
    for graph in graphs:
        yield from graph.original_graph_module.meta.get(_LEFT, ())
        yield from starmap(_given_up, _dynamo.nodes_outside(graph))
        if found := _dynamo.graph_break_after(graph.original_graph_module):
            yield Outside("graph break", "eager", *found, has_needs=bool(_HIDES_CODE.search(found[0])))
    counts = Counter(_dynamo.frame_of(graph.original_graph_module) for graph in graphs)
    if max(counts.values(), default=0) >= (limit := _dynamo.recompile_limit()):
        yield Outside("further inputs", "eager", f"Dynamo compiles a function at most {limit} times", None, True)


def _given_up(node: torch.fx.Node, reason: str | None) -> Outside:
    name, is_custom = getattr(node.target, "__name__", str(node.target)), _torch.is_custom_operator(node.target)
    overload = _torch.overload_of(node.target)
    is_declared = overload in library_operators() or bool(needs_by_tags(overload))
    has_needs = is_declared or bool(_WITH_NEEDS.search(name))
    return Outside(
        str(node.target) if is_custom else name,
        "inductor",
        reason or "Thunder's splitter gave it up",
        source_of_node(node),
        has_needs,
        is_custom and not is_declared,
    )
