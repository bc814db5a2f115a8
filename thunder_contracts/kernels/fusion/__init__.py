"""`inductor_ex`, the fusion executor that hands regions of a trace to Inductor."""

from thunder_contracts.kernels.fusion import contracts  # noqa: F401
