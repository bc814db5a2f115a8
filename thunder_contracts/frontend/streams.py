"""Take CUDA streams and events out of a graph. Its kernels then run in order on the caller's stream.

That keeps every order that the program asks for: the graph begins after all that its streams had queued, and all
that they get later follows it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts.frontend.values import tensors_of
from thunder_contracts.ir.fx import CALLS, example, name_of, nodes_at_any_depth

_KINDS = (torch.Stream, torch.Event)


def without_streams(module: fx.GraphModule, compile: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Remove the nodes for streams from `module`, and return the function that `compile` then makes, amid them."""
    nodes = list(module.graph.nodes)
    removed: list[fx.Node] = []
    for node in nodes:
        follows = any(arg in removed for arg in node.all_input_nodes)
        if node.op in CALLS and (follows or isinstance(example(node), _KINDS) or _dynamo.is_for_streams(node)):
            removed.append(node)
    indices = {index for node in nodes_at_any_depth(module) for index in _dynamo.streams_named_by(node)}
    if not removed and not indices:
        return compile()
    first = next((at for at, node in enumerate(nodes) if node.op in CALLS and tensors_of(example(node))), len(nodes))
    # Every tensor is recorded on every stream, which leaves nothing to do for `record_stream`.
    steps = [_Step(node, nodes.index(node) > first) for node in removed if "record_stream" not in name_of(node)]
    ending: Any = module.graph.output_node()
    returned = {position: result.name for position, result in enumerate(ending.args[0]) if result in removed}
    ending.args = (tuple(None if result in removed else result for result in ending.args[0]),)
    for node in reversed(removed):
        module.graph.erase_node(node)
    for node in nodes_at_any_depth(module):
        if node.kwargs.get("non_blocking"):  # What waited for the copy now comes too late.
            node.update_kwarg("non_blocking", False)
    module.recompile()
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    return _AmidStreams(compile(), names, steps, indices, returned)


class _Step:
    """One removed call. `is_late` says that the program makes it after some kernel."""

    def __init__(self, node: fx.Node, is_late: bool) -> None:
        self.name, self.is_late = node.name, is_late
        self._target, self._arguments = node.target, (node.args, node.kwargs)

    def run(self, values: dict[str, Any]) -> None:
        args, kwargs = fx.node.map_arg(self._arguments, lambda node: values[node.name])
        if isinstance(self._target, str):
            values[self.name] = operator.methodcaller(self._target, *args[1:], **kwargs)(args[0])
        else:
            values[self.name] = self._target(*args, **kwargs)


class _AmidStreams:
    def __init__(
        self,
        function: Callable[..., Any],
        names: Sequence[str],
        steps: Sequence[_Step],
        indices: set[int],
        returned: dict[int, str],
    ) -> None:
        self._function, self._names, self._steps = function, names, steps
        self._indices, self._returned = indices, returned

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self._names, args))
        for step in self._steps:
            step.run(values)
        objects = [*values.values(), *map(_dynamo.external_object, self._indices)]
        streams = [each for each in objects if isinstance(each, torch.Stream) and each.device.type != "cpu"]
        for stream in streams:
            torch.accelerator.current_stream(stream.device).wait_stream(stream)
        results = list(self._function(*args))
        for stream in streams:
            stream.wait_stream(torch.accelerator.current_stream(stream.device))
            for tensor in tensors_of((args, results)):
                if tensor.device == stream.device:
                    tensor.record_stream(stream)
        for step in self._steps:
            if step.is_late:
                step.run(values)
        return tuple(
            values[self._returned[at]] if at in self._returned else result for at, result in enumerate(results)
        )
