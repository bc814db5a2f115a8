"""The private parts of Dynamo, FX, and Thunder's backend for them."""

from __future__ import annotations

import inspect
from itertools import islice
from typing import Any

import thunder
import torch
from thunder.core import compile_data
from thunder.dynamo.compiler import ThunderCompiler, ThunderFXCompiledObject
from torch._dynamo import OptimizedModule
from torch.fx._lazy_graph_module import _LazyGraphModule


def backend_of(compiled: Any) -> ThunderCompiler | None:
    """Return Thunder's backend, given itself or a result of `thunderfx` or `torch.compile`."""
    if isinstance(compiled, ThunderFXCompiledObject):
        return compiled._backend
    found = getattr(compiled, "_compiled_call_impl", None) or compiled
    if isinstance(found, OptimizedModule):
        found = found.dynamo_ctx.callback
    elif inspect.isfunction(found := getattr(found, "__func__", found)) and hasattr(found, "get_compiler_config"):
        found = inspect.getclosurevars(found).nonlocals.get("callback")
    links = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "compiler_fn")
    while found is not None and not isinstance(found, ThunderCompiler):
        found = next((getattr(found, link) for link in links if hasattr(found, link)), None)
    return found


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
    root = getattr(compile_data.get_compile_data(), "fn", None)
    if not isinstance(root, torch.fx.GraphModule):
        return None
    for module in root.modules():
        if isinstance(module, torch.fx.GraphModule) and (code := module.forward.__code__).co_filename == file:
            index = (module._lineno_map or {}).get(line - code.co_firstlineno)
            return None if index is None else next(islice(module.graph.nodes, index, None))
    return None
