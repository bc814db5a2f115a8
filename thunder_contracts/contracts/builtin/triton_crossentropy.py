"""Thunder's cross-entropy in Triton."""

from thunder_contracts.contracts.contract import declare, not_capturable, unsupported
from thunder_contracts.contracts.requirements import contiguous, fresh, on_device, same_device

CONTRACTS = [
    declare(
        "triton",
        "triton_crossentropy",
        needs={"a": contiguous & on_device("cuda"), "target weight": contiguous & same_device("a")},
        gives=fresh,
        capture=not_capturable("it tunes itself by timing kernels"),
        refuses=unsupported(
            "it ignores no negative label, and would use it as an index. Choose an `ignore_index` of 0 or more",
            when=lambda target: target.ndim == 1,
            if_values=lambda target: (target < 0).any(),
        ),
        note="The kernel is given no strides: row `i` starts at `i` times the number of classes.",
    )
]

CLAIMS = [
    declare(
        "triton",
        "cross_entropy",
        considers=lambda a, target: a.device.type == "cuda" and target.ndim == 1,
        declines=unsupported(
            "it would use a negative `ignore_index` as an index", when=lambda ignore_index: ignore_index < 0
        ),
        note="Whether a label is ignored depends on values, so every call in which one may be is declined.",
    )
]
