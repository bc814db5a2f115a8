"""Regions compiled by `torch.compile`."""

from thunder_contracts.contracts import declare
from thunder_contracts.executors.from_primitives import fresh_unless_viewed, written_positions
from thunder_contracts.executors.torch_capture import CAPTURE_OF_PARTS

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
