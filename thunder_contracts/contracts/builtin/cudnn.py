"""cuDNN attention, as Thunder binds it. cuDNN gets bare pointers, and compares none with its description."""

from thunder.core.proxies import TensorProxy

from thunder_contracts.contracts.builtin import cudnn_limits as limits
from thunder_contracts.contracts.builtin.vectors import ROW_MAJOR, ROWS
from thunder_contracts.contracts.contract import declare, not_capturable
from thunder_contracts.contracts.requirements import expanded_to, fresh, same_device

_CAPTURE = not_capturable("it seeds dropout on the host", when=lambda dropout_p: dropout_p > 0)
_HINT = "Under the transform's default keywords, cuDNN is told these strides and needs no copy."
_MASK = ROW_MAJOR & same_device("query")


def _full_rows(query: TensorProxy, key: TensorProxy, attn_mask: TensorProxy) -> tuple[int, ...]:
    """cuDNN's backward is wrong for a mask that broadcasts over rows or columns by its size."""
    return *(1, 1, *attn_mask.shape[:-2])[-2:], query.shape[2], key.shape[2]


CONTRACTS = [
    declare(
        "cudnn",
        "cudnn_sdpa_fwd",
        needs={"query key value": ROWS, "attn_mask": _MASK},
        gives=(fresh & ROW_MAJOR, fresh & ROW_MAJOR, fresh, fresh),
        declines=limits.OF_EVERY_BINDING,
        capture=_CAPTURE,
        order_hint=_HINT,
        note="Thunder passes the strides of query, key and value, but describes the mask as row-major.",
    ),
    declare(
        "cudnn",
        "cudnn_sdpa_bwd",
        needs={
            "query key value": ROWS,
            "grad_out out softmax_stats": ROW_MAJOR,
            "attn_mask": _MASK & expanded_to(_full_rows),
        },
        gives=fresh,
        declines=(*limits.OF_EVERY_BINDING, *limits.OF_BACKWARD_WITHOUT_LENGTHS),
        capture=(_CAPTURE, limits.REPLAY_OF_BACKWARD),
        order_hint=_HINT,
        note="As forward; `grad_out`, `out` and the statistics are described as row-major too.",
    ),
]

CLAIMS = [
    declare(
        "cudnn",
        "scaled_dot_product_attention",
        considers=limits.is_candidate,
        takes_only_considered=True,
        checks_sizes="as traced",
        declines=(*limits.OF_EVERY_BINDING, *limits.OF_THE_CALL),
        note="These are decided before Thunder's checker runs, and so hold for the strided binding too.",
    )
]
