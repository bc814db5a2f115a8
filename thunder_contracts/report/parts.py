"""Find what Thunder has compiled of a function or a model, and how often."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import thunder
import torch

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import shapes as _shapes
from thunder_contracts.ir.dynamo import begins_outside, graphs_of, latest_subgraphs
from thunder_contracts.ir.fx import example, inputs_of
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.report.record import Record

RECORD = "thunder_contracts_record"
"""A key in the `meta` of a graph that Inductor runs whole: what was repaired for its `torch.library` operators."""


@dataclass(frozen=True)
class Compilation:
    """How often one compiled part of a model was compiled. Its `name` is empty for the whole."""

    name: str
    count: int
    hint: str | None


@dataclass(frozen=True)
class Part:
    """One thing that the user compiled.

    Attributes:
        name: Its place in the model.
        functions: Every function from `thunder.jit` that has run for it.
        latest: Those of its latest call.
        graphs: Under Dynamo, what the backend knows of each graph.
        eager_line: Where it begins, if Dynamo left that to eager.
    """

    name: str
    functions: list[Any]
    latest: list[Any]
    graphs: list[Any]
    eager_line: str | None = None

    @property
    def has_run(self) -> bool:
        return bool(self.functions or self.graphs)

    @property
    def records_outside(self) -> list[Record]:
        metas = (graph.original_graph_module.meta for graph in self.graphs)
        return [meta[RECORD] for meta in metas if RECORD in meta]

    def compilation(self) -> Compilation:
        """Return how often it was compiled. Under Dynamo, that is for the Python frame that was compiled most often."""
        firsts = [(_dynamo.frame_of(g.original_graph_module), g.thunder_compiled_fns[:1]) for g in self.graphs]
        counts, sizes = Counter[int](), set()
        for frame, functions in firsts or [(0, self.functions)]:
            counts[frame] += max([1, *map(thunder.cache_misses, functions)])
            for traces in (traces for function in functions for traces in _compilation.all_traces(function) if traces):
                sizes.add((frame, frozenset(map(static_shape, tensors_in(traces[0].args)))))
        count = max(counts.values())
        return Compilation(self.name, count, self._for_new_sizes() if count > 2 and len(sizes) > len(counts) else None)

    def _for_new_sizes(self) -> str | None:
        """Return how to compile less often, by a setting that is not on yet."""
        data = list(map(thunder.compile_data, self.functions))
        if not self.graphs:
            is_symbolic = data[0].cache_option is thunder.CACHE_OPTIONS.SYMBOLIC_VALUES
            return None if is_symbolic else 'New sizes compiled again. Give thunder.jit `cache="symbolic values"`.'
        if not any(_compilation.FROM_BACKEND in each.compile_options for each in data):
            return "New sizes compiled again. They do so in an audit and under thunderfx, as in Thunder alone."
        inputs = (node for graph in self.graphs for node in inputs_of(graph.original_graph_module))
        if any(_shapes.is_symbolic(example(node)) for node in inputs):
            return "Run with `TORCH_LOGS=recompiles` to see which of Dynamo's guards failed."
        return "New sizes compiled again. Give torch.compile `dynamic=True`, unless the model needs them fixed."


def parts_of(thing: Any, name: str = "") -> Iterator[Part]:
    """Yield `thing` if it is compiled, and else each compiled module or `forward` inside it."""
    if thunder.compile_stats(thing) is not None:
        functions = [thing] * _has_run(thing)
        yield Part(name, functions, functions, [])
    elif backend := _dynamo.backend_of(thing):
        is_shared = bool(name) or getattr(backend, "is_shared", False)
        graphs = graphs_of(thing, backend) if is_shared else list(backend.subgraph_infos)
        functions = [function for graph in graphs for function in graph.thunder_compiled_fns if _has_run(function)]
        yield Part(name, functions, latest_subgraphs(thing, graphs), graphs, begins_outside(thing, graphs))
    elif isinstance(thing, torch.nn.Module):
        own = list(parts_of(vars(thing).get("forward"), f"{name}.forward".lstrip(".")))
        children = (parts_of(child, f"{name}.{key}".lstrip(".")) for key, child in thing.named_children())
        yield from own or (part for parts in children for part in parts)


def _has_run(function: Any) -> bool:
    return thunder.compile_stats(function).last_traces is not None
