"""cuDNN attention bound with each tensor's true strides, and kernels that follow a block mask."""

from thunder_contracts.kernels.attention import contracts  # noqa: F401
