"""The contracts of the operators by which writes are made explicit, and of our gradient rules."""

from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts.contracts.builtin import own, register
from thunder_contracts.contracts.contract import always, not_capturable, structural
from thunder_contracts.contracts.requirements import Requirement, alias_of, as_in_eager, fresh, same_tensor
from thunder_contracts.semantics.writes.views import MAY_COPY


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

register(
    own("write_done", gives=fresh, is_idle=always),
    own("after_write", gives=same_tensor(0)),
    own("write_target", gives=same_tensor(0)),
    own("unshare", gives=fresh),
    own("is_view", gives=fresh),
    own("scatter", gives=fresh),
    own("apart", gives=alias_of(0)),
    own("with_gradient", gives=alias_of(0)),
    own("store", gives=fresh, writes=0, capture=_STORE_CAPTURE),
    own("view", gives=_view_gives, capture=_VIEW_CAPTURE, is_idle=always),
    own("part", gives=alias_of(0)),
    own("eager_strides", needs={0: as_in_eager}, gives=alias_of(0), capture=_FOLLOWS_EAGER),
    own("convolution_backward", gives=fresh),
)
