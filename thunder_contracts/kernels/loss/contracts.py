"""The contracts of the loss and its backward. Both follow any strides of the logits."""

from typing import Any

from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.builtin import own, register
from thunder_contracts.contracts.builtin.vectors import ROW_MAJOR
from thunder_contracts.contracts.requirements import contiguous, fresh, unit_stride


def _with_padding(backward: BoundSymbol, padded: TensorProxy) -> BoundSymbol:
    return _thunder.rebound(backward, args=(*backward.args[:-1], padded.shape[-1]), output=padded)


_BOTH: dict[str, Any] = {"prefers": {"logits": unit_stride(-1)}, "gives": fresh & ROW_MAJOR, "rebind": True}

register(
    own("loss", takes_gaps="in both passes", **_BOTH),
    own(
        "loss_backward",
        needs={"table": contiguous},
        may_destroy="logits",
        with_padding=_with_padding,
        **_BOTH,
    ),
)
