"""A backend for `torch.compile`. It prepares Dynamo's graph, which Thunder splits before any transform can see it."""

from thunder_contracts.backend.compiler import ContractsBackend

__all__ = ["ContractsBackend"]
