"""Build on the CPU the traces that the cuDNN binding would have on a GPU. They are never run."""

from dataclasses import replace
from unittest.mock import patch

import thunder
import torch

from thunder_contracts import ContractTransform, pipeline
from thunder_contracts.kernels.attention.rebind import rebind_attention, rebind_where


def randn(*shape, grad=True):
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=grad)


def rebind_everywhere(trace, state):
    return rebind_where(trace, lambda bsym: True, state.executors)


def build(function, *inputs, cache=None, **options):
    """Return the final traces' symbols by name, forward and backward together."""
    compiled = thunder.jit(function, executors=[], cache=cache, transforms=[ContractTransform(**options)])
    passes = [replace(p, run=rebind_everywhere) if p.run is rebind_attention else p for p in pipeline.BEFORE_CLAIMING]
    with patch.object(pipeline, "BEFORE_CLAIMING", passes):
        entry, _, _ = thunder.compile_data(compiled).get_computation_and_inputs(*inputs)
    symbols = {}
    for trace in (entry.computation_traces[-1], *entry.backward_traces[-1:]):
        for bsym in trace.bound_symbols:
            symbols.setdefault(bsym.sym.name.removeprefix("strided_cudnn_"), []).append(bsym)
    return symbols
