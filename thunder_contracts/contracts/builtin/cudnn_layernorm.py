"""cuDNN layer norm."""

import math
from collections.abc import Sequence

from thunder.core.proxies import TensorProxy

from thunder_contracts.contracts.builtin.vectors import ROW_MAJOR
from thunder_contracts.contracts.contract import declare, not_capturable, unsupported
from thunder_contracts.contracts.requirements import fresh, same_device


def _has_more_rows_than_statistics(a: TensorProxy, normalized_shape: Sequence[int]) -> bool:
    return math.prod(a.shape[: a.ndim - len(normalized_shape)]) > a.shape[0]


_OVERRUN = unsupported(
    "it allocates statistics for the first axis alone, and would overrun them",
    when=_has_more_rows_than_statistics,
)

CONTRACTS = [
    declare(
        "cudnn_layernorm",
        name,
        needs={"*": ROW_MAJOR & same_device("a")},
        gives=fresh,
        capture=not_capturable("it runs on cuDNN's default stream, not the current one"),
        declines=declines,
        note="Thunder describes every tensor to cuDNN as row-major and aligned, whatever it is.",
    )
    for name, declines in {
        "cudnn_layernorm": None,
        "cudnn_layernorm_aug_fwd": _OVERRUN,
        "cudnn_layernorm_bwd": _OVERRUN,
    }.items()
]
