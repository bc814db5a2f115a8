"""Built-in contracts, as far as the CPU can show them, and contracts from other packages."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import thunder
import torch
from support import double
from thunder.executors.sdpaex import _attention_mask_memory_efficient_helper

from thunder_contracts import ContractError, contiguous, contract, dense
from thunder_contracts._compat.thunder import signature_of
from thunder_contracts.contracts import catalogue
from thunder_contracts.contracts.builtin import builtin_contracts, executors
from thunder_contracts.contracts.need import cheapest_repair
from thunder_contracts.contracts.registry import contract_of
from thunder_contracts.contracts.requirements import sole_unit_stride, unit_stride
from thunder_contracts.fixups.copy import apply, layout_of


def test_every_shipped_executor_has_contracts_that_name_real_arguments():
    for executor in thunder.get_all_executors():
        declared = builtin_contracts(executor.name)
        assert declared, executor
        for name, symbol in executor.opmap.items():
            assert name in declared or None in declared, name
            if declared.get(name):
                declared[name].check_arguments([signature_of(symbol)])
    assert all(found.capture for name in executors() for found in builtin_contracts(name).values() if found)


def test_the_table_in_the_docs_is_current():
    assert (Path(__file__).parents[3] / "docs" / "executors.md").read_text() == catalogue.markdown()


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
from thunder_contracts import *
import shipped, thunder, torch
compiled = thunder.jit(lambda x: shipped.op(x), transforms=[ContractTransform()])
try:
    compiled(torch.ones(3, 4).t())
except ContractError as error:
    print(error)
shipped.ready = True
compiled(torch.ones(3, 4).t())
print(explain(compiled).bytes_copied)
"""


@pytest.mark.slow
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
