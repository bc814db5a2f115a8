"""Matrix products on operands that are padded to the sizes which cuBLAS prefers."""

from thunder_contracts.kernels.products import contracts  # noqa: F401
