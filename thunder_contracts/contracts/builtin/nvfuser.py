"""nvFuser's fusions."""

from thunder.core import dtypes
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.builtin.from_primitives import fresh_unless_viewed, written_positions
from thunder_contracts.contracts.contract import Refusal, capturable, declare, structural
from thunder_contracts.contracts.requirements import Requirement, dense
from thunder_contracts.ir.sizes import is_size, varies


@structural
def _needs(bsym: BoundSymbol) -> dict[int, Requirement]:
    """What it writes to is `dense`."""
    return dict.fromkeys(written_positions(bsym), dense)


CONTRACTS = [
    declare(
        "nvfuser",
        None,
        needs=_needs,
        gives=fresh_unless_viewed,
        writes=written_positions,
        capture=capturable,
        may_miscompile=True,
        takes_gaps="in forward",
        note="A fusion reads any strides, but writes an in-place result as if its target had no gaps. "
        "It cannot compile some regions, such as ConvNeXt's in channels-last, and compiles a few wrongly, such as a "
        "slice of one row after a layer norm. Those run unfused.",
    )
]


@structural
def _is_inexact(a: TensorProxy) -> bool:
    return _thunder.is_inexact(a)


@structural
def _has_many_odd_classes(a: TensorProxy) -> bool:
    classes = _thunder.shape_of(a)[-1]
    return a.ndim == 2 and a.dtype == dtypes.float32 and type(classes) is int and classes > 2**14 and classes % 2 == 1


@structural
def _is_trained_with_options(bsym: BoundSymbol) -> bool:
    a, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing = bsym.args
    is_plain = (
        (a.ndim, target.ndim, a.dtype, reduction) == (2, 1, dtypes.float32, "mean")
        and all(option is None for option in (weight, size_average, reduce))
        and not any(isinstance(number, Proxy) for number in (ignore_index, label_smoothing))
        and ignore_index < 0
        and label_smoothing == 0
    )
    return not is_plain and _compilation.gets_a_backward(bsym)


_OF_ITS_OWN_LOSS = {
    "its own loss ignores weights, smoothing and other options, and Thunder trains with it all the same": (
        _is_trained_with_options
    ),
    "its own loss does not compile for a large odd number of classes, and cannot run unfused": _has_many_odd_classes,
}

CLAIMS = [
    declare(
        "nvfuser",
        "pad",
        considers=structural(lambda bsym: not any(map(is_size, bsym.flat_args))),
        takes_only_considered=True,
        note="Thunder gives nvFuser the widths as constants, so none may vary.",
    ),
    declare(
        "nvfuser",
        "cross_entropy",
        considers=structural(lambda bsym: not varies(bsym.args)),
        takes_only_considered=True,
        note="Its own loss does not compile for sizes that vary.",
        declines=tuple(
            Refusal(reason, when, evidence="Measured with nvFuser 0.2.36") for reason, when in _OF_ITS_OWN_LOSS.items()
        ),
    ),
    *(
        declare(
            "nvfuser",
            name,
            considers=_is_inexact,
            takes_only_considered=True,
            note="Hugging Face builds masks with these, on integers. Their whole region would run unfused.",
        )
        for name in ("take", "cumsum")
    ),
]
