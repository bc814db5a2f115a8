"""NCCL at world size 1."""

import copy
import copyreg

import pytest
import thunder
import torch
import torch.distributed as dist
from gpu_support import TOLERANCE, randn
from support import assert_needed, relative_error
from thunder.distributed.prims import DistributedReduceOps
from thunder.executors import torchex

from thunder_contracts import ContractTransform, explain
from thunder_contracts.examples.distributed import PARALLEL, plugin_for
from thunder_contracts.examples.gpt import Attention
from thunder_contracts.testing import check_contract

pytestmark = pytest.mark.gpu


def world_of_one():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    return dist.group.WORLD


@pytest.fixture
def group(monkeypatch):
    """The process that `check_contract` starts gets a world of its own in this one's place."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setitem(copyreg.dispatch_table, dist.ProcessGroup, lambda _: (world_of_one, ()))
    yield world_of_one()
    torch.cuda.synchronize()
    dist.destroy_process_group()


COLLECTIVES = {
    "all_gather": lambda group: (group, False),
    "all_reduce": lambda group: (DistributedReduceOps.SUM, group, False, False),
    "all_reduce in place": lambda group: (DistributedReduceOps.SUM, group, False, True),
    "broadcast": lambda group: (0, group, False),
    "reduce_scatter": lambda group: (DistributedReduceOps.SUM, group, False, None),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collectives_contract_holds(group, monkeypatch, name):
    op, args = torchex.ex.opmap[f"torch_{name.split()[0]}_prim_impl"], (randn(4, 8), *COLLECTIVES[name](group))
    check_contract(op, *args)
    if name in ("all_gather", "all_reduce in place"):  # The need of the others shows only between ranks.
        assert_needed(monkeypatch, op, "a", *args)


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("parallel", PARALLEL)
def test_data_parallel_training(group, parallel, cuda_graphs):
    model = Attention(128, 2).cuda().bfloat16()
    reference = copy.deepcopy(model).float()
    transforms = plugin_for(parallel, torch.device("cuda", 0)).setup_transforms()
    compiled = thunder.jit(model, transforms=[ContractTransform(cuda_graphs=cuda_graphs), *transforms])
    for _ in range(5):
        x, grad = randn(2, 128, 128), randn(2, 128, 128)
        actual = torch.autograd.grad(
            compiled(x), [compiled.get_parameter(n) for n, _ in reference.named_parameters()], grad
        )
        expected = torch.autograd.grad(reference(x.float()), list(reference.parameters()), grad.float())
        assert max(map(relative_error, actual, expected)) < TOLERANCE
    report = explain(compiled)
    assert len(report.rebinds) >= 2
    assert any(graph.replays for graph in report.graphs) == cuda_graphs
