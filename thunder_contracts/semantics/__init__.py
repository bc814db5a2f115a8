"""Eager's meaning, where Thunder alone would give another: operators, autocast, writes, autograd and Python."""

from thunder_contracts.semantics import contracts  # noqa: F401
