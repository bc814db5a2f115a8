"""The backend for `torch.compile`. It turns each of Dynamo's graphs into one trace, and the transform does the rest."""

from thunder_contracts.frontend.compiler import ContractsBackend

__all__ = ["ContractsBackend"]
