"""NVIDIA Apex. These are read from Thunder's calls into it, and have not been run."""

from thunder_contracts.contracts.builtin.vectors import ROW_MAJOR
from thunder_contracts.contracts.contract import capturable, declare, unsupported
from thunder_contracts.contracts.requirements import fresh, on_device, same_device

_RAW = ROW_MAJOR & on_device("cuda") & same_device(0)

_IGNORED_LABELS = unsupported(
    "Thunder never passes `ignore_index` on, so a negative label would be used as an index, and counted in the mean",
    if_values=lambda target: (target < 0).any(),
)

CONTRACTS = [
    declare(
        "apex",
        name,
        needs={"*": _RAW},
        gives=fresh,
        capture=capturable,
        refuses=_IGNORED_LABELS if name == "apex_cross_entropy" else None,
        note="Unverified. Thunder calls the extension directly, without the copies that Apex's Python layer makes.",
    )
    for name in (
        "apex_cross_entropy",
        "apex_cross_entropy_backward",
        "apex_fused_rms_norm_forward_affine",
        "apex_fused_rms_norm_forward_affine_mixed_dtypes",
        "apex_fused_rms_norm_backward_affine",
    )
]

CLAIMS = [
    declare(
        "apex",
        "cross_entropy",
        considers=lambda a: a.device.type == "cuda",
        declines=unsupported("Thunder never passes `ignore_index` on, so an ignored label would count in the loss"),
        note="Unverified. Whether a label is ignored depends on values, so every call is declined.",
    )
]
