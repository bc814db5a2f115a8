"""What a kernel that loads 16-byte vectors needs."""

from thunder_contracts.contracts.requirements import aligned, contiguous, unit_stride

ROWS = unit_stride(-1) & aligned(16)
POINTER = aligned(16, strides=False)
ROW_MAJOR = contiguous & POINTER
