"""This package's own symbols: fix-ups, the loss, and those in which writes are restated."""

from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts.contracts import Contract, capturable, declare, not_capturable, structural
from thunder_contracts.executors.strided_cudnn import BIAS
from thunder_contracts.executors.vectors import ROW_MAJOR
from thunder_contracts.ir.symbols import kind_of
from thunder_contracts.ir.views import MAY_COPY
from thunder_contracts.requirements import (
    Requirement,
    alias_of,
    as_in_eager,
    contiguous,
    fresh,
    same_tensor,
    unit_stride,
)

# A check of values counts as a write, so that the operator that it protects cannot run first.
_WRITES: dict[str | None, int | str] = {"check": "*", "await": "*", "write_back": 0}
_GIVES: dict[str | None, Requirement] = {
    "unshare": fresh,
    "padded": fresh & ROW_MAJOR,
    "padded_rows": fresh & ROW_MAJOR,
    "uncut": fresh,
    "bias": BIAS,
}


@structural
def _written(bsym: BoundSymbol) -> int | str | None:
    return _WRITES.get(kind_of(bsym))


@structural
def _gives(bsym: BoundSymbol) -> Requirement | None:
    return _GIVES.get(kind_of(bsym))


def _marker(name: str, gives: Requirement, is_backward: bool = False) -> Contract:
    return declare("contracts", f"contract_{name}", gives=gives, capture=capturable, is_backward=is_backward)


_MOVES = not_capturable(
    "it moves data between devices, or reads it on the host",
    when=structural(lambda bsym: kind_of(bsym) in ("restore_device", "check")),
)
_TELLS_THE_HOST = not_capturable(
    "it tells autograd of a write, or compares strides with eager's",
    when=structural(lambda bsym: kind_of(bsym) in ("announce", "eager")),
)


@structural
def _view_gives(bsym: BoundSymbol) -> Requirement | None:
    return None if bsym.args[1] in MAY_COPY else alias_of(0)


@structural
def _indexes_from_host(bsym: BoundSymbol) -> bool:
    """Of torch's ways to index, only slices and numbers are sure not to involve the host."""
    _, method, args = bsym.args
    if method != "__setitem__":
        return method == "index_put_"
    key = args[0] if isinstance(args[0], tuple) else (args[0],)
    indexed = [index for index in key if isinstance(index, (TensorProxy, list, tuple))]
    on_device = all(
        isinstance(i, TensorProxy) and i.ndim and i.dtype not in (dtypes.bool8, dtypes.uint8) for i in indexed
    )
    return bool(indexed) and not (on_device and isinstance(args[1], TensorProxy))


_STORE_CAPTURE = not_capturable("its indices or its value pass through the host", when=_indexes_from_host)
_VIEW_CAPTURE = not_capturable(
    "it may read memory outside its tensor", when=structural(lambda bsym: bsym.args[1] == "as_strided")
)
_FOLLOWS_EAGER = not_capturable("its argument is compared with eager's strides on the host")

CONTRACTS = [
    declare(
        "contracts",
        None,
        gives=_gives,
        writes=_written,
        capture=(_MOVES, _TELLS_THE_HOST),
        note="A fix-up returns its argument or a copy.",
    ),
    _marker("write_done", fresh),
    _marker("after_write", same_tensor(0)),
    _marker("write_target", same_tensor(0)),
    _marker("padded_result", same_tensor(0)),
    _marker("pad_gradient", fresh, is_backward=True),
    _marker("convolution_backward", fresh, is_backward=True),
    _marker("seeds", fresh),
    _marker("is_view", fresh),
    _marker("scatter", fresh),
    _marker("apart", alias_of(0)),
    _marker("with_gradient", alias_of(0)),
    *(
        declare(
            "contracts",
            name,
            needs=needs,
            prefers={"logits": unit_stride(-1)},
            gives=fresh & ROW_MAJOR,
            capture=capturable,
            rebind=True,
            is_backward=name.endswith("backward"),
            note="It follows any strides of the logits. Backward may write over those that nothing else will read.",
        )
        for name, needs in (("contract_loss", {}), ("contract_loss_backward", {"table": contiguous}))
    ),
    declare("contracts", "contract_store", gives=fresh, writes=0, capture=_STORE_CAPTURE),
    declare("contracts", "contract_view", gives=_view_gives, capture=_VIEW_CAPTURE),
    declare("contracts", "contract_eager_strides", needs={0: as_in_eager}, gives=alias_of(0), capture=_FOLLOWS_EAGER),
]
