"""The ways to run a workload. Each returns the runner, and a function for the bytes that its fix-ups last copied."""

import copy
from collections.abc import Callable
from functools import partial

import thunder
import torch
from thunder.core.trace import from_trace
from thunder.core.transform_common import Transform
from thunder.dynamo import ThunderCompiler, thunderfx
from thunder.transforms.cudagraph import CUDAGraphTransform

from thunder_contracts import ContractsBackend, ContractTransform, explain
from thunder_contracts._compat import thunder as _thunder


class CopyEveryInput(Transform):
    """The blunt cure: `.contiguous()` on every tensor that goes into cuDNN."""

    def __init__(self):
        self.copied = 0

    def transform_trace_post_optimization(self, trace, **kwargs):
        wrapped = from_trace(trace)
        for bsym in trace.bound_symbols:
            if bsym.sym.name.startswith("cudnn_sdpa"):
                bsym = _thunder.with_implementation(bsym, partial(self._call, _thunder.implementation_of(bsym)))
            wrapped.bound_symbols.append(bsym)
        return wrapped

    def _call(self, kernel, *args, **kwargs):
        dense = [arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args]
        self.copied += sum(new.nbytes for new, old in zip(dense, args) if new is not old)
        return kernel(*dense, **kwargs)


def _copy_every_input(model):
    transform = CopyEveryInput()
    compiled = thunder.jit(model, transforms=[transform])

    def run(*inputs):
        transform.copied = 0
        return compiled(*inputs)

    return run, lambda: transform.copied


def _contracts(model, **options):
    compiled = thunder.jit(model, transforms=[ContractTransform(**options)])
    return compiled, lambda: explain(compiled).bytes_copied


def _one_thread(model):
    """Run backward on the calling thread, where autograd would hand it to the device's. It holds for this process."""
    torch.autograd.set_multithreading_enabled(False)
    return _contracts(model)


def _reduce_overhead(model):
    compiled = torch.compile(model, mode="reduce-overhead")

    def run(*inputs):
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs)

    for buffer in model.buffers():
        torch._dynamo.mark_static_address(buffer)
    return run, lambda: None


def _thunders_graphs(model):
    compiled = thunder.jit(model, transforms=[ContractTransform(), CUDAGraphTransform()])
    return compiled, lambda: explain(compiled).bytes_copied


def _sharing_weights(model):
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _by_layer(model, backend):
    """Return a twin of `model` with each layer compiled."""
    twin = _sharing_weights(model)
    for layer in twin.layers:
        layer.compile(backend=backend)
    return twin


def _contracts_by_layer(model):
    backend = ThunderCompiler(transforms=[ContractTransform()])
    return _by_layer(model, backend), lambda: explain(backend).bytes_copied * len(model.layers)


def _backend(model, **options):
    compiled = torch.compile(model, backend=ContractsBackend(**options))
    return compiled, lambda: explain(compiled).bytes_copied


def _flex_attention(model):
    twin = _sharing_weights(model)
    twin.model.set_attn_implementation("flex_attention")
    return torch.compile(twin), lambda: None


_USUAL = {
    "eager": lambda model: (model, lambda: None),
    "torch.compile": lambda model: (torch.compile(model), lambda: None),
    "stock Thunder": lambda model: (thunder.jit(model), lambda: None),
    "copy every input": _copy_every_input,
    "contracts, rebind off": partial(_contracts, rebind=False),
    "contracts": _contracts,
}
_GRAPHS = {
    "torch.compile, reduce-overhead": _reduce_overhead,
    "contracts, Thunder's graphs": _thunders_graphs,
    "contracts, cuda_graphs": partial(_contracts, cuda_graphs=True),
}
_BY_LAYER = {
    "torch.compile, by layer": lambda model: (_by_layer(model, "inductor"), lambda: None),
    "contracts, by layer": _contracts_by_layer,
}
_DYNAMO = {
    "stock thunderfx": lambda model: (thunderfx(model), lambda: None),
    "contracts, backend": _backend,
    "contracts, backend, cuda_graphs": partial(_backend, cuda_graphs=True),
}
_SPECIAL = {"contracts, one thread": _one_thread, "torch.compile, flex attention": _flex_attention}
CONTENDERS: dict[str, Callable] = _USUAL | _GRAPHS | _BY_LAYER | _DYNAMO | _SPECIAL


def contenders_for(workload: str) -> list[str]:
    if workload.startswith("hf-"):
        flex = ["torch.compile, flex attention"] * (workload in ("hf-padded", "hf-packed", "hf-window"))
        return ["eager", "torch.compile", "torch.compile, reduce-overhead", *flex, *_DYNAMO]
    if workload in ("small-blocks", "decoding"):
        return ["eager", "stock Thunder", "contracts", *_GRAPHS]
    if workload in ("mask", "gpt2-step"):  # The host is the limit here, on a slow one.
        return [*_USUAL, "contracts, one thread", "contracts, cuda_graphs"]
    return ["eager", *_BY_LAYER] if workload == "falcon-7b" else list(_USUAL)
