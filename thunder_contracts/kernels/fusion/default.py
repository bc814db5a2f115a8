"""Put `inductor_ex` among Thunder's default executors, for CUDA tensors, and give it the user's options."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from thunder.core.trace import TraceCtx
from thunder.extend import FusionExecutor, TemporaryExecutor, get_always_executors, get_default_executors

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import inductor as _inductor
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.kernels.fusion.executor import InductorExecutor, inductor_ex
from thunder_contracts.state import TraceState

_for_gpus = InductorExecutor(("cuda",), {})


def choose_fuser(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Put `inductor_ex` in place of Thunder's own fusion executors. Only the backend prefers it to nvFuser."""
    if state.may_get_graphs:  # Else nvFuser reads torch's generator on the host, which a replay cannot.
        _compilation.options().setdefault("disable_replace_uniform", True)
    always, executors = get_always_executors(), state.executors
    listed = [other for other in executors if not isinstance(other, TemporaryExecutor) and other not in always]
    keeps_nvfuser = any(other.name == "nvfuser" for other in listed) and not _compilation.is_for_the_backend()
    on_gpu = any(t.device.type == "cuda" for bsym in trace.bound_symbols for t in tensors_in(bsym.output))
    if state.options.rebinds and listed == list(get_default_executors()) and on_gpu and not keeps_nvfuser:
        others = [other for other in executors if not (isinstance(other, FusionExecutor) and _is_thunders(other))]
        place = next(index for index, other in enumerate(others) if other in always)
        state.executors = [*others[:place], _for_gpus, *others[place:]]
    if given := _compilation.options().get(_compilation.FOR_INDUCTOR):
        settings = _applicable(given, inductor_ex in state.executors)
        state.executors = [
            InductorExecutor(other.devices, settings) if other == inductor_ex else other for other in state.executors
        ]
    _claiming.use_executors(state.executors)
    return trace


def _applicable(given: Mapping[str, Any], fuses: bool) -> dict[str, Any]:
    """Return those of the user's options for Inductor that its regions can have, and warn of the others."""
    settings = {name: value for name, value in given.items() if fuses and _inductor.applies_to_regions(name, value)}
    if names := ", ".join(f"`{name}`" for name in given if name not in settings):
        why = (
            "Inductor compiles only its fusions"
            if fuses
            else "`inductor_ex` is not among its executors, as by default it is only on a GPU"
        )
        warnings.warn(f"Inductor's {names} cannot apply to this graph, because {why}.", stacklevel=1)
    return settings


def _is_thunders(executor: FusionExecutor) -> bool:
    return type(executor).__module__.startswith("thunder.")
