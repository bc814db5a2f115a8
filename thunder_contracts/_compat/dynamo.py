"""The private parts of Dynamo, FX, and Thunder's backend for them."""

from __future__ import annotations

import gc
import inspect
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from traceback import walk_stack
from types import CodeType
from typing import Any

import thunder
import torch
from thunder.core import compile_data
from thunder.dynamo import utils
from thunder.dynamo.compiler import ThunderCompiler, ThunderFXCompiledObject
from torch._dynamo import OptimizedModule
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch._dynamo.utils import orig_code_map
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils.checkpoint import SAC_IGNORED_OPS, CheckpointPolicy, SelectiveCheckpointContext

from thunder_contracts._compat.compilation import is_for_the_backend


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
    """Return the node that calls the subgraph being compiled, in the graph that it was split from.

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
    partition = getattr(node.graph.owning_module, str(node.target), None) if node.op == "call_module" else None
    return getattr(getattr(partition, "graph_module", partition), "graph", None)


def inductors_parts(split: torch.fx.Graph) -> Iterator[tuple[torch.fx.Node, Any]]:
    """Yield each call of a split graph that goes to Inductor, and the module whose `compiled_fn` runs it."""
    for node in split.find_nodes(op="call_module"):
        if isinstance(partition := getattr(split.owning_module, str(node.target)), utils.LazyInductorModule):
            yield node, partition


def calls_fed_by_current_subgraph() -> Iterator[torch.fx.Node]:
    """Yield the nodes of each partition left to Inductor that gets a result of the current subgraph."""
    fed = [call] if (call := call_of_current_subgraph()) else []
    for node in fed:
        for user in node.users:
            if user.target is operator.getitem:
                fed.append(user)
            elif (partition := graph_called_by(user)) and "inductor" in str(user.target):
                yield from partition.nodes


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    torch._dynamo.register_backend(backend, name)


def recompile(module: torch.fx.GraphModule) -> None:
    """Write the code of `module`, and of the functions inside it, anew."""
    for inner in module.modules():
        if isinstance(inner, torch.fx.GraphModule):
            inner.recompile()
            _LazyGraphModule.force_recompile(inner)


@contextmanager
def compiling() -> Iterator[None]:
    """Hold Dynamo's lock, and look for cycles seldom. Among so many objects, that takes a tenth of its time."""
    with compile_lock:
        thresholds = gc.get_threshold()
        gc.set_threshold(thresholds[0] and max(thresholds[0], 100_000))
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)


def new_info(module: torch.fx.GraphModule) -> utils.SubgraphInfo:
    """Return an entry for a backend's `subgraph_infos`, for a graph that is not split."""
    return utils.SubgraphInfo(module, None, None, [], [], {}, [])


def callers() -> tuple[list[CodeType], bool]:
    """Return the code of each running function, and whether Dynamo has compiled one of them."""
    codes = [frame.f_code for frame, _ in walk_stack(None)]
    return codes, any(code in orig_code_map for code in codes)


def checkpoint_policy(function: torch.fx.GraphModule) -> Callable[..., bool]:
    """Return what says of an operator and its arguments whether a checkpoint around `function` saves the result."""
    contexts = function.meta.get("_checkpoint_context_fn", tuple)()
    policy = next((context.policy_fn for context in contexts if hasattr(context, "policy_fn")), lambda *a, **k: False)
    saving = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
    context = SelectiveCheckpointContext(is_recompute=False)
    return lambda op, *args, **kwargs: op not in SAC_IGNORED_OPS and policy(context, op, *args, **kwargs) in saving


def autograd_function_arguments(operands: Sequence[Any], options: dict[str, Any]) -> tuple[list[None], Sequence[Any]]:
    """Return what the graphs of an `autograd.Function` take first, and the operands for which backward has a result."""
    if "args_tensor_mask" in options:  # Before torch 2.11.
        return [None], operands[: sum(options["args_tensor_mask"])]
    return [], operands


def is_for_streams(node: torch.fx.Node) -> bool:
    """Return whether `node` waits for, records on or switches a stream."""
    return str(node.target).startswith("streams.") or node.target in _WAITS_AND_SWITCHES


_WAITS_AND_SWITCHES = (torch.cuda.synchronize, torch.accelerator.synchronize, torch.cuda.set_stream)


def streams_named_by(node: torch.fx.Node) -> list[int]:
    """Return the indices of the stream on which `node` runs, and of the streams and events that it is given."""
    given = node.args if str(node.target).startswith("streams.") else ()
    return [index for index in (*given, node.meta.get("custom", {}).get("stream")) if isinstance(index, int)]


external_object = get_external_object_by_index


def current_subgraph() -> torch.fx.GraphModule | None:
    """Return the partition of Dynamo's graph that is being compiled, if Thunder's splitter has made it."""
    function = getattr(compile_data.get_compile_data(), "fn", None)
    return function if isinstance(function, torch.fx.GraphModule) and not is_for_the_backend() else None


def transforms_of_splitter() -> list[Any]:
    """Return the transforms of the backend whose splitter is trying a node, which hands them to no one."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not utils.try_execute_thunder_symbol.__code__:
        frame = frame.f_back
    return list(frame.f_locals.get("thunder_options", {}).get("transforms") or ()) if frame else []


def nodes_outside(info: Any) -> Iterator[tuple[torch.fx.Node, str | None]]:
    """Yield each call that Thunder's splitter gave to Inductor, with the reason if it gave one."""
    reasons = {
        match[1]: _in_plain_words(reason)
        for reason in info.split_reasons
        if (match := re.search(r"name:? (\w+) and target", reason.info))
    }
    for partition, compiled in info.submodule_to_compiled_functions.items():
        modules = partition.modules() if compiled.compiler is utils.CompilerType.TORCH_INDUCTOR else ()
        for node in (
            node for module in modules if isinstance(module, torch.fx.GraphModule) for node in module.graph.nodes
        ):
            if node.op in ("call_function", "call_method") and node.target is not operator.getitem:
                yield node, reasons.get(node.name)


def _in_plain_words(reason: utils.SplitReason) -> str:
    if reason.exception:
        return f"Thunder could not trace it ({str(reason.exception).strip().partition(chr(10))[0][:200]})"
    if "unsupported context" in reason.info:
        return "it is in a context that Thunder's splitter does not take, such as autocast"
    return "Thunder has no rule of its own for it"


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
