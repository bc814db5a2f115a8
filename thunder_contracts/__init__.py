"""Layout contracts for Lightning Thunder's executors, and a transform that enforces them."""

from thunder_contracts._compat import importing, versions

versions.check_install()  # Before the imports below, which fail obscurely on other versions of Thunder or torch.
importing.import_thunder()

# ruff: noqa: E402
from thunder_contracts.contracts.contract import capturable, not_capturable, unsupported
from thunder_contracts.contracts.registry import contract
from thunder_contracts.contracts.requirements import (
    alias_of,
    aligned,
    contiguous,
    dense,
    dense_in,
    dense_like,
    disjoint_from,
    expanded_to,
    flattenable,
    fresh,
    indexable_with,
    no_broadcast,
    non_overlapping,
    on_device,
    pinned,
    same_device,
    same_dtype,
    same_strides,
    unit_stride,
)
from thunder_contracts.errors import ContractError
from thunder_contracts.frontend import ContractsBackend
from thunder_contracts.kernels.fusion.executor import inductor_ex
from thunder_contracts.plugin import ContractsPlugin
from thunder_contracts.report.report import explain
from thunder_contracts.transform import ContractTransform

__all__ = [
    "ContractError",
    "ContractTransform",
    "ContractsBackend",
    "ContractsPlugin",
    "alias_of",
    "aligned",
    "capturable",
    "contiguous",
    "contract",
    "dense",
    "dense_in",
    "dense_like",
    "disjoint_from",
    "expanded_to",
    "explain",
    "flattenable",
    "fresh",
    "indexable_with",
    "inductor_ex",
    "no_broadcast",
    "non_overlapping",
    "not_capturable",
    "on_device",
    "pinned",
    "same_device",
    "same_dtype",
    "same_strides",
    "unit_stride",
    "unsupported",
]
