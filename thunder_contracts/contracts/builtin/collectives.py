"""The collectives of the torch executor. They send raw memory, so every rank must lay its tensor out alike."""

import torch

from thunder_contracts.contracts.contract import capturable, declare, not_capturable
from thunder_contracts.contracts.requirements import contiguous, fresh

_NCCL_ONLY = not_capturable(
    "only NCCL's collectives can be captured", when=lambda group: "nccl" not in torch.distributed.get_backend(group)
)

CONTRACTS = [
    *(
        declare(
            "torch",
            f"torch_{name}_prim_impl",
            needs={"a": contiguous},
            gives=fresh,
            capture=_NCCL_ONLY,
            note="Elements are paired across ranks by their place in memory.",
        )
        for name in ("all_gather", "broadcast", "reduce_scatter")
    ),
    declare(
        "torch",
        "torch_all_reduce_prim_impl",
        needs={"a": contiguous},
        writes=lambda skip_clone: "a" if skip_clone else None,
        capture=_NCCL_ONLY,
        note="Elements are paired across ranks by their place in memory, and an in-place sum also fills the gaps.",
    ),
    declare("torch", "torch_wait_prim_impl", capture=capturable, note="With NCCL, one stream waits for another."),
]
