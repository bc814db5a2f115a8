"""Each test shows Thunder's own fault. Once one fails on the oldest supported Thunder, delete its workaround."""

import pytest
import thunder
import torch
from support import built
from thunder.core import devices, dtypes, prims, rematerialization
from thunder.core.trace import TraceCtx, tracectx
from thunder.transforms.cudagraph import CUDAGraphTransform

pytestmark = pytest.mark.versions


def test_device_rng():
    with tracectx(trace := TraceCtx()):
        prims.python_return(prims.uniform((4,), 0.0, 1.0, device=devices.Device("cuda:0"), dtype=dtypes.float32))
    assert "get_and_update_rng_state" in str(rematerialization.replace_uniform(trace))


def test_host_lines():
    compiled = thunder.jit(lambda x: x.to("cuda:0") * 2, executors=[], transforms=[CUDAGraphTransform()])
    (graph,) = (bsym for bsym in built(compiled, torch.randn(4)).bound_symbols if bsym.sym.is_fusion)
    assert "to" in [part.sym.name for part in graph.subsymbols]
