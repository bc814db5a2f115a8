"""Test a kernel and its contract, or find a contract."""

from thunder_contracts.testing.check import check_contract
from thunder_contracts.testing.draft import draft_contract
from thunder_contracts.testing.kernel import check_kernel

__all__ = ["check_contract", "check_kernel", "draft_contract"]
