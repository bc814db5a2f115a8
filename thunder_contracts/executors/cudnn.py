"""cuDNN attention, as Thunder binds it. cuDNN gets bare pointers, and compares none with its description."""

from thunder_contracts.contracts import declare
from thunder_contracts.requirements import aligned, contiguous, fresh, unit_stride

_OPERAND = unit_stride(-1) & aligned(16)
_ROW_MAJOR = contiguous & aligned(16, strides=False)

CONTRACTS = [
    declare(
        "cudnn",
        "cudnn_sdpa_fwd",
        needs={"query key value": _OPERAND, "attn_mask": _ROW_MAJOR},
        gives=(fresh & _ROW_MAJOR, fresh & _ROW_MAJOR, fresh, fresh),
        note="Thunder passes the strides of query, key and value, but describes the mask as row-major.",
    ),
    declare(
        "cudnn",
        "cudnn_sdpa_bwd",
        needs={"query key value": _OPERAND, "grad_out attn_mask out softmax_stats": _ROW_MAJOR},
        gives=fresh,
        note="As forward; `grad_out`, `out` and the statistics are described as row-major too.",
    ),
]
