"""A cross-entropy that reads half-precision logits where they lie."""

from thunder_contracts.kernels.loss import contracts  # noqa: F401
