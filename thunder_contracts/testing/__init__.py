"""Test a contract against its kernel, or find one."""

from thunder_contracts.testing.check import check_contract
from thunder_contracts.testing.draft import draft_contract

__all__ = ["check_contract", "draft_contract"]
