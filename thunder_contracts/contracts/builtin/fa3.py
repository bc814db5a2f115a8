"""FlashAttention 3. These are read from Thunder's calls into it, and have not been run."""

from thunder_contracts.contracts.builtin.vectors import ROWS
from thunder_contracts.contracts.contract import capturable, declare, unsupported
from thunder_contracts.contracts.requirements import fresh

CONTRACTS = [
    declare(
        "fa3",
        "fa3_fwd",
        needs={"q k v": ROWS},
        gives=fresh,
        capture=capturable,
        note="Unverified. Hopper's tensor copy engine takes only 16-byte addresses and strides.",
    ),
    declare(
        "fa3",
        "fa3_bwd",
        writes="q k v",
        capture=capturable,
        declines=unsupported("it writes the gradients over q, k and v while it reads them"),
        note="Unverified. Thunder passes q, k and v as the buffers for their own gradients.",
    ),
]
