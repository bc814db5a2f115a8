"""Two Gloo processes on the CPU."""

import copy
import subprocess
import sys
from datetime import timedelta

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import pytest
import thunder
import torch
import torch.distributed as dist
from support import Kernels, embed, relative_error
from thunder.distributed import prims
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils._python_dispatch import TorchDispatchMode

from thunder_contracts import ContractError, ContractTransform, explain
from thunder_contracts.examples.cpu_attention import cpu_attention_ex
from thunder_contracts.examples.distributed import PARALLEL, plugin_for

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def on_two_ranks(function, tmp_path, *args):
    torch.multiprocessing.spawn(rank_main, args=(tmp_path / "store", function, *args), nprocs=2)


def rank_main(rank, store, function, *args):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    function(rank, *args)
    dist.destroy_process_group()


def collectives_on_different_layouts(rank):
    group, total = dist.group.WORLD, prims.DistributedReduceOps.SUM
    values = torch.arange(24.0).view(4, 6)
    x = embed(values, (1, 0) if rank else None)
    cases = [
        (lambda x: prims.all_reduce(x, total, group, False), values * 2, True),
        (lambda x: prims.wait(prims.all_reduce(x, total, group, True)), values * 2, True),
        (lambda x: prims.broadcast(x, 0, group, False), values, True),
        (lambda x: prims.reduce_scatter(x, total, group, False), values.chunk(2)[rank] * 2, True),
        (lambda x: prims.all_gather(x, group, False), values.repeat(2, 1), False),
    ]
    for function, expected, wrong_on_stock in cases:
        assert torch.equal(thunder.jit(function, transforms=[ContractTransform()])(x), expected)
        if wrong_on_stock:
            right = torch.tensor(int(torch.equal(thunder.jit(function)(x), expected)))
            dist.all_reduce(right)
            assert right < 2
    base, expected = values.clone(), values.clone()
    expected[:, ::2] *= 2
    thunder.jit(lambda x: dist.all_reduce(x, group=group), transforms=[ContractTransform()])(base[:, ::2])
    assert torch.equal(base, expected)


def test_collectives_agree_when_ranks_hold_different_layouts(tmp_path):
    on_two_ranks(collectives_on_different_layouts, tmp_path)


def collectives_on_views(rank):
    group = dist.group.WORLD

    def reduce_a_half(first, second):
        dist.all_reduce(first, group=group)
        return first + 10 * second

    def reduce_a_view(first, second):
        total = first * 2
        dist.all_reduce(total[1:], group=group)
        return total + second

    def gather(first, second):
        dist.all_gather_into_tensor(first, second[:2] + 1, group=group)
        return first * second

    def scatter(first, second):
        dist.reduce_scatter_tensor(first[:2], second, group=group)
        return first * second

    def results(function):
        bucket = torch.arange(8.0) + rank
        return function(bucket[:4], bucket[4:]), bucket

    for function in (reduce_a_half, reduce_a_view, gather, scatter):
        jitted = thunder.jit(function, transforms=[ContractTransform()])
        for compiled in (jitted, torch.compile(function, backend="thunder_contracts")):
            torch.testing.assert_close(results(compiled), results(function), msg=f"{function.__name__}, {compiled}")
            assert torch._C._distributed_c10d._get_work_registry_size() == 0


def test_collectives_write_through_views_and_are_waited_for(tmp_path):
    on_two_ranks(collectives_on_views, tmp_path)


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.issued = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.issued.append(
                (str(op), [t.shape for t in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(t)])
            )
        return op(*args, **kwargs or {})


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.out = torch.nn.Linear(8, 8), torch.nn.Linear(8, 5)  # Five rows do not divide among two ranks.
        self.scale = torch.nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        return self.out(attention(self.query(x), x, x)).sin(), x[0, 0] * self.scale  # Its gradient lies as `x` does.


def data_parallel(rank, parallel):
    torch.manual_seed(0)
    model, batches = Model(), torch.randn(2, 1, 1, 8, 8)
    x, loss_of = embed(batches[rank], (0, 1, 3, 2) if rank else None), lambda ys: sum(y.sin().mean() for y in ys)
    expected = torch.autograd.grad(
        loss_of(model(batches[0])) / 2 + loss_of(model(batches[1])) / 2, list(model.parameters())
    )
    if parallel != "ddp":
        expected = [torch.cat([g, g.new_zeros(len(g) % 2, *g.shape[1:])]).chunk(2)[rank] for g in expected]

    def run(before, after):
        transforms = [*before, *plugin_for(parallel, torch.device("cpu")).setup_transforms(), *after]
        compiled = thunder.jit(copy.deepcopy(model), executors=[cpu_attention_ex], transforms=transforms)
        with Collectives() as collectives:
            loss_of(compiled(x)).backward()
        grads = [compiled.get_parameter(name).grad for name, _ in model.named_parameters()]
        return compiled, max(map(relative_error, grads, expected)), collectives.issued

    _, stock_error, stock_issued = run([], [])
    assert stock_error > 0.01
    ours = ContractTransform(eager_strides=True)
    for order in (([ours], []), ([], [ours])):
        compiled, error, issued = run(*order)
        assert error < 1e-4, order
        assert issued == stock_issued != []
        assert any(fixup.argument == "key" for fixup in explain(compiled).fixups) == bool(rank)


@pytest.mark.parametrize("parallel", PARALLEL)
def test_a_guard_that_fires_on_one_rank_changes_no_collective(tmp_path, parallel):
    on_two_ranks(data_parallel, tmp_path, parallel)


def distributed_tensors(rank):
    local, kernels = torch.randn(3, 4).t(), Kernels()
    x = DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)]).requires_grad_()
    for options in ({}, {"eager_strides": True, "verify": True, "cuda_graphs": True}):
        y = thunder.jit(lambda a, b: torch.mul(a, b), transforms=[ContractTransform(**options)])(x, x.detach() * 2)
        (grad,) = torch.autograd.grad(y, x, x)
        torch.testing.assert_close((y.to_local(), grad.to_local()), (2 * local * local,) * 2)
    op = kernels.doubler()
    with pytest.raises(ContractError, match="It is a DTensor"):
        kernels.jit(lambda x: op(x))(x.detach())
    assert kernels.seen == []
    with pytest.raises(AssertionError, match="Expected all inputs to be TensorProxy"):  # So no write can be lost.
        thunder.jit(lambda x: x.add_(x), transforms=[ContractTransform()])(x.detach())


def test_dtensors_pass_unless_a_kernel_needs_a_layout(tmp_path):
    on_two_ranks(distributed_tensors, tmp_path)


def test_the_torchrun_example():
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    example = ["-m", "thunder_contracts.examples.distributed", "--parallel=zero3", "--device=cpu"]
    output = subprocess.run([*launch, *example], capture_output=True, text=True, check=True, timeout=600).stdout
    losses = [
        [float(word.strip(",")) for word in line.split()[3::3]] for line in output.splitlines() if "in eager" in line
    ]
    ours, eagers = zip(*losses)
    assert ours == pytest.approx(eagers, abs=2e-4)
    assert ours[-1] < ours[0]
