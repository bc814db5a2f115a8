"""Regions compiled by `torch.compile`."""

from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts import declare, structural, unsupported
from thunder_contracts.executors.from_primitives import fresh_unless_viewed, written_positions
from thunder_contracts.executors.torch_capture import CAPTURE_OF_PARTS
from thunder_contracts.ir.proxies import tensors_in

CONTRACTS = [
    declare(
        executor,
        None,
        gives=fresh_unless_viewed,
        writes=written_positions,
        capture=CAPTURE_OF_PARTS,
        reads_lazy_bits=True,
        note="Dynamo recompiles for new strides, up to its limit. Inductor chooses the outputs' layouts.",
    )
    for executor in ("torchcompile", "torchcompile_cat", "torchcompile_xentropy")
]


@structural
def _sizes_vary(bsym: BoundSymbol) -> bool:
    return any(type(size) is not int for tensor in tensors_in(bsym.args) for size in _thunder.shape_of(tensor))


_RECOMPILES = unsupported("Dynamo would compile it again for each size, and raise at its limit", when=_sizes_vary)

CLAIMS = [
    declare(executor, name, declines=_RECOMPILES)
    for executor in ("torchcompile", "torchcompile_xentropy")
    for name in ("take_along_dim", "take_along_axis")
]
