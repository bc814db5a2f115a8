"""The attention calls that cuDNN gets wrong, or that torch keeps from it, each with its versions and its source.

Each binding has cuDNN build a graph, which rules out the head sizes and dtypes that it lacks.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from thunder.core import dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.contract import Refusal, not_capturable, structural, unsupported
from thunder_contracts.ir.attention import switches_of

_TORCH = "torch's `sdp_utils.cpp`"
_MEASURED = "Measured with cuDNN 9.19"
_LARGEST_GRID = 65535


def cudnn_is(versions: str) -> bool:
    """Return whether the cuDNN that torch has loaded, and the frontend uses, is among `versions`."""
    number = torch.backends.cudnn.version() or 0
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}" in SpecifierSet(versions)


def _limit(reason: str, when: Callable[..., Any], source: str, versions: str = "") -> Refusal:
    @wraps(when)
    def holds(**arguments: Any) -> bool:
        return bool(when(**arguments)) and cudnn_is(versions)

    evidence = f"{source}; cuDNN {versions}" if versions else source
    return replace(unsupported(reason, when=holds if versions else when), evidence=evidence)


def is_candidate(query: TensorProxy) -> bool:
    return query.device.type == "cuda" and query.ndim == 4 and query.dtype in (dtypes.float16, dtypes.bfloat16)


def _broadcasts(query: TensorProxy, key: TensorProxy, value: TensorProxy) -> bool:
    if not key.ndim == value.ndim == 4 or not query.shape[0] == key.shape[0] == value.shape[0]:
        return True
    return any(query.shape[1] < tensor.shape[1] for tensor in (key, value))


OF_EVERY_BINDING = (
    _limit(
        "an operand is empty, which kills the process",
        lambda query, key, value: 0 in (*query.shape, *key.shape, *value.shape),
        f"{_TORCH}. {_MEASURED}",
    ),
    _limit("an operand broadcasts over the batch, or the query over the heads", _broadcasts, f"{_TORCH}. {_MEASURED}"),
    _limit(
        "it launches at most 65,535 sequences or heads",
        lambda query: max(query.shape[:2]) > _LARGEST_GRID,
        f"{_TORCH}. {_MEASURED}",
    ),
    _limit("it takes no single key", lambda key: key.shape[2] == 1, f"{_TORCH}, and cuDNN's release notes"),
    _limit("it cannot drop everything", lambda dropout_p: dropout_p >= 1, _MEASURED),
    _limit(
        "it takes no dropout with a single query",
        lambda dropout_p, query: dropout_p > 0 and query.shape[2] == 1,
        _TORCH,
    ),
    _limit("its dropout is wrong in these versions", lambda dropout_p: dropout_p > 0, _TORCH, ">9.11.0,<9.14"),
    _limit("it gives NaN for a scale of 0 or less", lambda scale: scale is not None and scale <= 0, _MEASURED),
    _limit(
        "it may be wrong for a single causal query, whose heads may be grouped",
        lambda query, is_causal: is_causal and query.shape[2] == 1,
        "cuDNN's release notes, known issues of 9.18.1",
    ),
)
OF_THE_CALL = (
    _limit(
        "`sdpa_kernel` or `enable_cudnn_sdp` has switched it off",
        structural(lambda bsym: not switches_of(bsym).cudnn),
        _TORCH,
    ),
    _limit(
        "its deterministic backward keeps every score in memory",
        structural(lambda bsym: switches_of(bsym).deterministic and _compilation.gets_a_backward(bsym)),
        f"{_TORCH}. {_MEASURED}: five times eager's memory",
    ),
)
OF_BACKWARD_WITHOUT_LENGTHS = (
    _limit(
        "its backward can give NaN if the keys are 64 modulo 128, or there is one query",
        lambda query, key: key.shape[2] % 128 == 64 or query.shape[2] == 1,
        f"pytorch#196678, cudnn-frontend#1072. {_MEASURED}",
    ),
)
"""The strided binding cures these, by telling cuDNN each sequence's length."""


@structural
def _replay_may_fault(bsym: BoundSymbol) -> bool:
    windows = bsym.kwargs.get("windows")
    keys = (windows[1][0] if windows else _thunder.shape_of(bsym.args[2]))[2]
    return cudnn_is("<9.15.1") and not (type(keys) is int and keys % 128 == 0)


REPLAY_OF_BACKWARD = not_capturable(
    "before cuDNN 9.15.1, a replay can fault unless the keys are a multiple of 128", when=_replay_may_fault
)
"""For the backward of either binding. The source is cuDNN's release notes."""
