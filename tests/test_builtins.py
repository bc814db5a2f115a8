"""Built-in contracts, as far as the CPU can show them, and contracts from other packages."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import thunder
import torch
from support import double, embed
from thunder.distributed import prims as collectives
from thunder.executors.sdpaex import _attention_mask_memory_efficient_helper

from thunder_contracts import ContractError, ContractTransform, catalogue, contiguous, contract, dense
from thunder_contracts._compat import signature_of
from thunder_contracts.executors import EXECUTORS, builtin_contracts
from thunder_contracts.fixups.copy import apply, layout_of
from thunder_contracts.need import cheapest_repair
from thunder_contracts.registry import contract_of
from thunder_contracts.requirements import sole_unit_stride, unit_stride


def test_every_shipped_executor_has_contracts_that_name_real_arguments():
    for executor in thunder.get_all_executors():
        declared = builtin_contracts(executor.name)
        assert declared, executor
        for name, symbol in executor.opmap.items():
            assert name in declared or None in declared, name
            if declared.get(name):
                declared[name].check_arguments([signature_of(symbol)])
    assert all(found.capture for name in EXECUTORS for found in builtin_contracts(name).values() if found)


def test_the_table_in_the_docs_is_current():
    assert (Path(__file__).parent.parent / "docs" / "executors.md").read_text() == catalogue.markdown()


def rank_main(rank, store):
    dist = torch.distributed
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    group, total = dist.group.WORLD, collectives.DistributedReduceOps.SUM
    values = torch.arange(24.0).view(4, 6)
    x = embed(values, (1, 0) if rank else None)
    cases = [
        (lambda x: collectives.all_reduce(x, total, group, False), values * 2, True),
        (lambda x: collectives.wait(collectives.all_reduce(x, total, group, True)), values * 2, True),
        (lambda x: collectives.broadcast(x, 0, group, False), values, True),
        (lambda x: collectives.reduce_scatter(x, total, group, False), values.chunk(2)[rank] * 2, True),
        (lambda x: collectives.all_gather(x, group, False), values.repeat(2, 1), False),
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
    dist.destroy_process_group()


def test_collectives_agree_when_ranks_hold_different_layouts(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_main, args=(tmp_path / "store",), nprocs=2)


def test_versions_limits_a_contract(kernels):
    op = kernels.add(double, needs={"x": contiguous}, versions="torch>=2")
    kept = contract_of(op.symbol)
    for versions in ("torch<2", "no-such-package"):
        contract(op.symbol, needs={"x": dense}, versions=versions)
        assert contract_of(op.symbol) is kept is not None
    with pytest.raises(ContractError, match="must read like"):
        contract(op.symbol, versions=">=3")


PLUGIN = """
from thunder.core.proxies import TensorProxy
from thunder.extend import OperatorExecutor
ex = OperatorExecutor("shipped")
op = ex.register_operator("op", meta=lambda x: TensorProxy(like=x), fn=lambda x: x + 1)
ready = False
def register():
    from thunder_contracts import contiguous, contract
    assert ready
    contract(op, needs={"x": contiguous})
"""
USER = """
import shipped, thunder, torch
from thunder_contracts import *
compiled = thunder.jit(lambda x: shipped.op(x), transforms=[ContractTransform()])
try:
    compiled(torch.ones(3, 4).t())
except ContractError as error:
    print(error)
shipped.ready = True
compiled(torch.ones(3, 4).t())
print(explain(compiled).bytes_copied)
"""


def test_contracts_load_through_an_entry_point_and_a_broken_one_is_named(tmp_path):
    info = tmp_path / "shipped-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: shipped\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[thunder_contracts]\nshipped = shipped:register\n")
    (tmp_path / "shipped.py").write_text(PLUGIN)
    script = f"import sys; sys.path.append({str(tmp_path)!r})\n{USER}"
    error, copied = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert ("`shipped = shipped:register` failed to load" in error, copied) == (True, "48")


def test_a_repaired_mask_comes_out_of_thunders_own_copy_with_rows_that_the_kernel_reads():
    rng, need = random.Random(0), (unit_stride(-1) & sole_unit_stride).resolve(4, None)
    for _ in range(3000):
        shape = [rng.choice(sizes) for sizes in [(1, 2, 20), (1, 3), (1, 4, 30), (2, 8, 11)]]
        mask = torch.empty(3000).as_strided(shape, rng.choices([0, 1, 1, 2, 5, 40], k=4))
        repair = cheapest_repair(need, layout_of(mask))
        copied = _attention_mask_memory_efficient_helper(
            apply(repair, mask) if repair else mask, torch.empty(1, 3, 1, 64)
        )
        assert copied.stride(-1) == 1, (shape, mask.stride())
