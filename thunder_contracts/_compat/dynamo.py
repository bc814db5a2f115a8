"""The private parts of Dynamo, FX, and Thunder's backend for them."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

import thunder
import torch
from thunder.core import compile_data
from thunder.dynamo import utils
from thunder.dynamo.compiler import ThunderCompiler, ThunderFXCompiledObject
from torch._dynamo import OptimizedModule
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_symbols


def backend_of(compiled: Any) -> ThunderCompiler | None:
    """Return Thunder's backend, given itself or a result of `thunderfx` or `torch.compile`."""
    if isinstance(compiled, ThunderFXCompiledObject):
        return compiled._backend
    return next((link for link in _links_to_backend(compiled) if isinstance(link, ThunderCompiler)), None)


def keywords_of(compiled: Any) -> dict[str, Any]:
    """Return the `mode` and `options` that `torch.compile` hands to the backend."""
    return next(
        (link.kwargs for link in _links_to_backend(compiled) if isinstance(link, torch._TorchCompileWrapper)), {}
    )


def _links_to_backend(compiled: Any) -> Iterator[Any]:
    found = getattr(compiled, "_compiled_call_impl", None) or compiled
    if isinstance(found, OptimizedModule):
        found = found.dynamo_ctx.callback
    elif inspect.isfunction(found := getattr(found, "__func__", found)) and hasattr(found, "get_compiler_config"):
        found = inspect.getclosurevars(found).nonlocals.get("callback")
    links = ("_torchdynamo_orig_backend", "compiler_fn")
    while found is not None:
        yield found
        found = next((getattr(found, link) for link in links if hasattr(found, link)), None)


def function_behind(compiled: Any) -> Any:
    """Return what `compiled` wraps; for a module, its `forward`."""
    compiled = compiled._func if isinstance(compiled, ThunderFXCompiledObject) else compiled
    compiled = compiled._orig_mod if isinstance(compiled, OptimizedModule) else compiled
    return compiled.forward if isinstance(compiled, torch.nn.Module) else compiled


def frame_of(module: torch.fx.GraphModule) -> int:
    """Return the number of the Python frame that Dynamo traced into `module`. Its recompilations share it."""
    return module.meta["dynamo_compile_id"].frame_id


def generate_lazy_code(model: thunder.ThunderModule) -> None:
    """Have FX write each module's code now. From torch 2.12 it waits for the first call, which Thunder cannot trace."""
    for module in model._model.modules():
        _LazyGraphModule.force_recompile(module)


def node_at(file: str, line: int) -> torch.fx.Node | None:
    """Return the node behind a line of generated code, if the function being compiled is a module from FX."""
    if (root := current_subgraph()) is None:
        return None
    for module in root.modules():
        if isinstance(module, torch.fx.GraphModule) and (code := module.forward.__code__).co_filename == file:
            index = (module._lineno_map or {}).get(line - code.co_firstlineno)
            return None if index is None else next(islice(module.graph.nodes, index, None))
    return None


def call_of_current_subgraph() -> torch.fx.Node | None:
    """Return the node that calls the subgraph being compiled, in the graph that it was cut from.

    A subgraph has no link to that graph. But it is compiled when that graph first calls it.
    """
    subgraph = current_subgraph()
    frame = None if subgraph is None else inspect.currentframe()
    while frame and not (frame.f_code.co_filename.startswith("<eval_with_key>") and "self" in frame.f_locals):
        frame = frame.f_back
    if subgraph is None or frame is None:
        return None
    return next((node for node in frame.f_locals["self"].graph.nodes if graph_called_by(node) is subgraph.graph), None)


def graph_called_by(node: torch.fx.Node) -> torch.fx.Graph | None:
    """Return the subgraph, Thunder's or Inductor's, that a node of a split graph calls."""
    part = getattr(node.graph.owning_module, str(node.target), None) if node.op == "call_module" else None
    return getattr(getattr(part, "graph_module", part), "graph", None)


def calls_fed_by_current_subgraph() -> Iterator[torch.fx.Node]:
    """Yield the nodes of each part that Thunder left to Inductor and that gets a result of the current subgraph."""
    fed = [call] if (call := call_of_current_subgraph()) else []
    for node in fed:
        for user in node.users:
            if user.target is operator.getitem:
                fed.append(user)
            elif (part := graph_called_by(user)) and "inductor" in str(user.target):
                yield from part.nodes


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    torch._dynamo.register_backend(backend, name)


def recompile(module: torch.fx.GraphModule) -> None:
    """Write the code of `module`, and of the functions inside it, anew."""
    for inner in module.modules():
        if isinstance(inner, torch.fx.GraphModule):
            inner.recompile()
            _LazyGraphModule.force_recompile(inner)


class _StaticSizes(FakeTensorMode):
    """AOTAutograd overrides the mode's own `static_shapes`."""

    def from_tensor(self, tensor: torch.Tensor, **options: Any) -> FakeTensor:
        options.update(static_shapes=True, symbolic_context=None)
        return super().from_tensor(tensor, **options)


def keep_sizes_static(split: torch.fx.GraphModule) -> None:
    """Have Inductor compile the parts whose sizes are static for those, and run the other parts in eager.

    Thunder would compile each for symbolic sizes. Some operators then fail, and nothing checks what Inductor assumes.
    """
    kinds = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool
    parts: list[Any] = [part for part in split.children() if hasattr(part, "fake_mode")]
    for part in parts:
        examples = (node.meta.get("example_value") for node in part.graph.nodes)
        if has_free_symbols([example for example in examples if isinstance(example, kinds)]):
            part.compiled_fn = part.graph_module
        else:
            part.fake_mode = _StaticSizes(shape_env=ShapeEnv())


def fake_mode_of(graph: torch.fx.Graph) -> AbstractContextManager[Any]:
    values = (node.meta.get("example_value") for node in graph.nodes)
    mode: Any = next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)
    return mode or torch._guards.detect_fake_mode()  # type: ignore[return-value]


def thunder_takes(node: torch.fx.Node, options: dict[str, Any]) -> bool:
    """Return whether Thunder's splitter will keep `node` in Thunder."""
    return getattr(node.target, "thunder_supported", False) or utils.is_node_supported_by_thunder(node, options)[0]


def kept_in_thunder(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a Python function so that the splitter does not judge it. Thunder then traces it like any other."""
    function.thunder_supported = True  # type: ignore[attr-defined]
    return function


def keep_fallback_in_thunder(node: torch.fx.Node) -> None:
    """Have Thunder run `node`, if the splitter would only give it up because Thunder runs it by calling torch."""
    target = node.target
    function = getattr(torch.Tensor, target, None) if isinstance(target, str) else target
    # Thunder takes `Tensor.unfold` for im2col, so the transform has torch run that too.
    if function not in utils.auto_register_ops and function is not torch.Tensor.unfold:
        return

    def by_torch(first: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(first, target)(*args, **kwargs) if isinstance(target, str) else target(first, *args, **kwargs)

    node.op, node.target = "call_function", kept_in_thunder(by_torch)


def current_subgraph() -> torch.fx.GraphModule | None:
    function = getattr(compile_data.get_compile_data(), "fn", None)
    return function if isinstance(function, torch.fx.GraphModule) else None


def transforms_of_splitter() -> list[Any]:
    """Return the transforms of the backend whose splitter is trying a node, which hands them to no one."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not utils.try_execute_thunder_symbol.__code__:
        frame = frame.f_back
    return list(frame.f_locals.get("thunder_options", {}).get("transforms") or ()) if frame else []


def nodes_outside(info: Any) -> Iterator[tuple[torch.fx.Node, str, str | None]]:
    """Yield each call that the splitter kept from Thunder, with where it runs, and the reason if it gave one."""
    reasons = {
        match[1]: match[2] for r in info.split_reasons if (match := re.search(r"name: (\w+) and target: (.*)", r.info))
    }
    for part, compiled in info.submodule_to_compiled_functions.items():
        modules = part.modules() if compiled.compiler is utils.CompilerType.TORCH_INDUCTOR else ()
        is_eager = isinstance(getattr(compiled.compiled_fn, "compiled_fn", None), torch.fx.GraphModule)
        for node in (
            node for module in modules if isinstance(module, torch.fx.GraphModule) for node in module.graph.nodes
        ):
            if node.op in ("call_function", "call_method") and node.target is not operator.getitem:
                yield node, "eager" if is_eager else "inductor", reasons.get(node.name)


def graph_break_after(module: torch.fx.GraphModule) -> tuple[str, str | None] | None:
    """Return why Dynamo ended this graph early, and the user's line."""
    why = getattr(module, "compile_subgraph_reason", None)
    if why is None or not why.graph_break:
        return None
    return why.reason.strip().splitlines()[0], next(
        (f"{f.filename}:{f.lineno}" for f in reversed(why.user_stack)), None
    )


def recompile_limit() -> int:
    return torch._dynamo.config.recompile_limit
