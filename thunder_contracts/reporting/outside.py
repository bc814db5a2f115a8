"""What Dynamo ran in Inductor or eagerly, so that no contract saw it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap

import torch

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import torch as _torch
from thunder_contracts.ir.dynamo import line_of_node
from thunder_contracts.registry import library_operators
from thunder_contracts.reporting.parts import Part
from thunder_contracts.schemas import needs_by_tags

_WITH_NEEDS = re.compile("scaled_dot_product|attention_by|multi_head_attention|_transformer_|triton_kernel_wrapper")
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


def outside_of(part: Part) -> Iterator[Outside]:
    graphs = part.graphs
    if not part.has_run:
        yield Outside(part.name, "eager", "it has not run, or Dynamo gave up compiling it", None, True)
    if part.eager_line:
        yield Outside(
            part.name or "the function", "eager", "Dynamo made no graph of its beginning", part.eager_line, True
        )
    for graph in graphs:
        yield from starmap(_given_up, _dynamo.nodes_outside(graph))
        if found := _dynamo.graph_break_after(graph.original_graph_module):
            yield Outside("graph break", "eager", *found, has_needs=bool(_HIDES_CODE.search(found[0])))
    counts = Counter(_dynamo.frame_of(graph.original_graph_module) for graph in graphs)
    if max(counts.values(), default=0) >= (limit := _dynamo.recompile_limit()):
        yield Outside("further inputs", "eager", f"Dynamo compiles a function at most {limit} times", None, True)


def _given_up(node: torch.fx.Node, runs_in: str, reason: str | None) -> Outside:
    name, is_custom = getattr(node.target, "__name__", str(node.target)), _torch.is_custom_operator(node.target)
    overload = _torch.overload_of(node.target)
    is_declared = overload in library_operators() or bool(needs_by_tags(overload))
    why = reason.replace(f"{node.target}", "it", 1).rstrip(".") if reason else "Thunder's splitter gave it up"
    has_needs = is_declared or bool(_WITH_NEEDS.search(name))
    return Outside(
        str(node.target) if is_custom else name,
        runs_in,
        why,
        line_of_node(node),
        has_needs,
        is_custom and not is_declared,
    )
