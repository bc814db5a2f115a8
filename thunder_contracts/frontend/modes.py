"""What `torch.compile`'s `mode`, and Inductor's names among its `options`, mean to the backend."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from thunder_contracts import keywords
from thunder_contracts._compat import inductor as _inductor
from thunder_contracts._compat.compilation import FOR_INDUCTOR
from thunder_contracts.errors import ContractError

_TUNING = {"max_autotune": True, "coordinate_descent_tuning": True}
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {**_TUNING, "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {**_TUNING, "cuda_graphs": False},
}


def options_of(mode: str) -> dict[str, Any]:
    if mode in ("fix", "audit", "strict"):
        raise ContractError(
            f'{mode!r} is a mode of the transform, not of torch.compile. Pass options={{"mode": "{mode}"}}.'
        )
    if mode not in _MODES:
        raise ContractError(f"The backend has no mode {mode!r}. It takes {', '.join(_MODES)}.")
    return _MODES[mode]


def sorted_out(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with Inductor's gathered under one key. Its switch for CUDA graphs becomes the transform's."""
    if not isinstance(options.get("executors") or (), (list, tuple)):
        raise ContractError(f"`executors` takes a list, such as [{options['executors']!r}].")
    if str(options.get("mode")) in _MODES:
        raise ContractError(f"{options['mode']!r} is a mode of torch.compile. Give it to that, as its `mode`.")
    others = {name: value for name, value in options.items() if name not in keywords.KNOWN}
    inductors = _inductor.option_names() if others else ()
    chosen = {name: others.pop(name) for name in list(others) if name.replace("-", "_") in inductors}
    keywords.refuse_near_misses(others, (*keywords.KNOWN, *inductors))
    settings = {name.replace("-", "_"): value for name, value in chosen.items()}
    graphs = {"cuda_graphs": settings.pop("triton.cudagraphs")} if "triton.cudagraphs" in settings else {}
    rest = {name: value for name, value in options.items() if name not in chosen}
    return {**graphs, **rest, **({FOR_INDUCTOR: settings} if settings else {})}
