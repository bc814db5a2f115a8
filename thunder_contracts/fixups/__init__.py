"""Carry out a plan: the passes that insert guards and repairs, and the functions that those run."""

from thunder_contracts.fixups import contracts  # noqa: F401
