"""Turn autocast into the casts that it stands for.

Thunder's splitter tries each node without autocast, and so gives attention on mixed dtypes to Inductor. It also cuts
through `autocast(enabled=False)`, and the part after the cut then runs under the caller's autocast.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from thunder.core.pytree import tree_iter
from torch import fx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.backend.nodes import example, inner_graphs, run, tensors_of, traced_before
from thunder_contracts.ir.fx import CALLS, name_of

_ELIGIBLE = (torch.float16, torch.bfloat16, torch.float32)
State = Mapping[str, torch.dtype]


def make_casts_explicit(module: fx.GraphModule) -> bool:
    """Rewrite `module` to give without autocast what it gives with it. Return whether the caller has it on."""
    outer = _compilation.callers_autocast()
    _rewrite(module, outer)
    return bool(outer)


def _rewrite(module: fx.GraphModule, outer: State) -> None:
    states, switches = [outer], []
    for node in list(module.graph.nodes):
        if name_of(node) == "_enter_autocast":
            states.append(_compilation.entered(states[-1], *node.args))
            switches.append(node)
        elif name_of(node) == "_exit_autocast":
            states.pop()
            switches.append(node)
        elif inner := list(inner_graphs(node)):
            for function in inner:
                _rewrite(function, states[-1])
        elif states[-1] and node.op in CALLS:
            if _is_opaque(node.target):
                node.target = _under_autocast(node.target, states[-1])
            else:
                _cast_arguments(node, states[-1])
    for node in reversed(switches):
        module.graph.erase_node(node)
    module.recompile()


def _cast_arguments(node: fx.Node, state: State) -> None:
    """If autocast changes what `node` gives, or lets it run at all, cast its arguments to its result's dtype."""
    results = tensors_of(node)
    eligible = [arg for arg in node.all_input_nodes if _is_eligible(example(arg))]
    if not results or not eligible or not _is_eligible(results[0]) or results[0].device.type not in state:
        return
    if callable(node.target) and _torch.is_custom_operator(node.target) and not _thunder.symbol_for(node.target):
        node.target = _under_autocast(node.target, state)
        return
    wanted = results[0].dtype
    is_in_place = any(results[0] is example(arg) for arg in eligible)
    if is_in_place or all(example(arg).dtype == wanted for arg in eligible):
        return
    # A fake tensor's kernel may overlook a mix of dtypes that the real one refuses.
    if not _torch.has_autocast_kernel(name_of(node), results[0].device.type):
        with suppress(Exception):
            if next(tree_iter(run(node))).dtype == wanted:
                return
    for arg in eligible:
        if example(arg).dtype != wanted:
            node.replace_input_with(arg, traced_before(node, lambda tensor: tensor.to(wanted), arg))


def _is_opaque(target: object) -> bool:
    """Return whether `target` is a user's function that Dynamo did not enter, as with `allow_in_graph`."""
    package = (getattr(target, "__module__", None) or "torch").partition(".")[0]
    is_ours = package in ("torch", "thunder", "thunder_contracts") or package in sys.stdlib_module_names
    return callable(target) and not is_ours and not _thunder.symbol_for(target)


def _is_eligible(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _ELIGIBLE


def _under_autocast(operator: Callable[..., Any], state: State) -> Callable[..., Any]:
    """What autocast does inside a custom operator or an opaque function cannot be seen, so that keeps it."""

    def under_autocast(*args: Any, **kwargs: Any) -> Any:
        with _torch.autocast(state):
            return operator(*args, **kwargs)

    return under_autocast
