"""Put `inductor_ex` among Thunder's default executors, for CUDA tensors."""

from __future__ import annotations

from thunder.core.trace import TraceCtx
from thunder.extend import FusionExecutor, TemporaryExecutor, get_always_executors, get_default_executors

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.kernels.fusion.executor import InductorExecutor
from thunder_contracts.state import TraceState

_for_gpus = InductorExecutor(("cuda",))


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
        _claiming.use_executors(state.executors)
    return trace


def _is_thunders(executor: FusionExecutor) -> bool:
    return type(executor).__module__.startswith("thunder.")
