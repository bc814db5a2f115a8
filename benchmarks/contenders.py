"""The ways to run a workload. Each returns the runner, and a function for what more it can tell once it has run.

Each imports Thunder by itself, so that its process can hide nvFuser first.
"""

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
from torch import nn

from benchmarks.workloads import Workload

Contender = tuple[Callable, Callable[[], dict]]


def _sharing_weights(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _by_layer(workload: Workload, backend: str) -> nn.Module:
    """Return a twin of the model with each layer compiled."""
    twin = _sharing_weights(workload.model)
    for layer in twin.layers:
        layer.compile(backend=backend)
    return twin


def _reduce_overhead(workload: Workload) -> Contender:
    compiled = torch.compile(workload.model, mode="reduce-overhead")

    def run(*inputs, **keywords):
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs, **keywords)

    for buffer in workload.model.buffers():
        torch._dynamo.mark_static_address(buffer)
    return run, dict


def _flex_attention(workload: Workload) -> Contender:
    twin = _sharing_weights(workload.model)
    twin.set_attn_implementation("flex_attention")
    return torch.compile(twin), dict


def import_thunder() -> ModuleType:
    import_module("thunder_contracts")  # From torch 2.13, Thunder imports only after it.
    return import_module("thunder")


def _stock_thunder(workload: Workload, **options: object) -> Contender:
    thunder = import_thunder()
    from thunder.dynamo import thunderfx

    return (thunderfx if workload.needs_dynamo else thunder.jit)(workload.model, **options), dict


def _copy_every_input(workload: Workload) -> Contender:
    import_thunder()
    from benchmarks.copy_every_input import CopyEveryInput

    transform = CopyEveryInput()
    compiled, _ = _stock_thunder(workload, transforms=[transform])

    def run(*inputs, **keywords):
        transform.copied = 0
        return compiled(*inputs, **keywords)

    return run, lambda: {"bytes_copied": transform.copied}


def _explained(compiled: Callable) -> dict:
    from thunder_contracts import explain

    report = explain(compiled)
    return {
        "bytes_copied": report.bytes_copied,
        "graphs": len(report.graphs),
        "captures": sum(graph.captures for graph in report.graphs),
        "replays": sum(graph.replays for graph in report.graphs),
        "graph_failures": [graph.failure for graph in report.graphs if graph.failure],
        "outside": len(report.outside),
        "reroutes": len(report.reroutes),
    }


def _contracts(workload: Workload, executors: list | None = None, **options: object) -> Contender:
    thunder = import_thunder()

    from thunder_contracts import ContractsBackend, ContractTransform

    chosen = {"executors": executors} if executors else {}
    if workload.needs_dynamo:
        backend = ContractsBackend(**chosen, **options) if chosen or options else "thunder_contracts"
        compiled = torch.compile(workload.model, backend=backend)
    else:
        compiled = thunder.jit(workload.model, transforms=[ContractTransform(**options)], **chosen)
    return compiled, partial(_explained, compiled)


def _contracts_with_nvfuser(workload: Workload) -> Contender:
    thunder = import_thunder()

    # In a list that equals Thunder's default, the backend would put Inductor in nvFuser's place.
    return _contracts(
        workload, [executor for executor in thunder.get_default_executors() if executor.name != "custom_op"]
    )


def _contracts_by_layer(workload: Workload) -> Contender:
    import thunder_contracts  # noqa: F401  It registers the backend's name.

    twin = _by_layer(workload, "thunder_contracts")
    return twin, partial(_explained, twin)


CONTENDERS: dict[str, Callable[[Workload], Contender]] = {
    "eager": lambda workload: (workload.model, dict),
    "torch.compile": lambda workload: (torch.compile(workload.model), dict),
    "torch.compile, reduce-overhead": _reduce_overhead,
    "torch.compile, flex attention": _flex_attention,
    "torch.compile, by layer": lambda workload: (_by_layer(workload, "inductor"), dict),
    "stock Thunder": _stock_thunder,
    "stock Thunder, copy every input": _copy_every_input,
    "contracts": _contracts,
    "contracts, no graphs": partial(_contracts, cuda_graphs=False),
    "contracts, nvFuser": _contracts_with_nvfuser,
    "contracts, by layer": _contracts_by_layer,
}


def needs_nvfuser(contender: str) -> bool:
    """Return whether `contender` runs with nvFuser. It is hidden from all others."""
    return "nvFuser" in contender or contender.startswith("stock")


def contenders_for(workload: str) -> list[str]:
    if workload == "falcon-7b":
        return ["eager", "torch.compile, by layer", "contracts, by layer", "contracts"]
    if workload == "falcon-8-layers":
        return ["contracts"]
    if workload.startswith("hf-") or workload in ("nanogpt", "small-blocks", "decoding"):
        flex = ["torch.compile, flex attention"] * (workload in ("hf-padded", "hf-packed", "hf-window"))
        return ["eager", "torch.compile", "torch.compile, reduce-overhead", *flex, "contracts"]
    blunt = ["stock Thunder, copy every input"] * (workload in ("gpt2-block", "mask"))
    return ["eager", "torch.compile", "stock Thunder", *blunt, "contracts"]
