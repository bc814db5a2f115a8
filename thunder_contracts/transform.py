"""The transform that users pass to Thunder. It connects `pipeline` to Thunder's hooks."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial, reduce
from operator import and_
from typing import Any, TypeVar

import thunder
from thunder.core.compile_data import using_symbolic_values
from thunder.core.module import ThunderModule
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform
from thunder.extend import Executor
from thunder.transforms.cudagraph import CUDAGraphTransform
from torch.fx import GraphModule

from thunder_contracts import keywords
from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import symbolic_values as _symbolic_values
from thunder_contracts._compat.versions import check_executors
from thunder_contracts.contracts.registry import contract_of, load_plugins
from thunder_contracts.errors import ContractError
from thunder_contracts.graphs.layers import Layers
from thunder_contracts.graphs.pool import Pools
from thunder_contracts.ir.sizes import Symbols
from thunder_contracts.options import Graphs, Options
from thunder_contracts.pipeline import BEFORE_TRACING, after_fusion, before_claiming, rebinding
from thunder_contracts.progress import Stage
from thunder_contracts.report.record import Mode, Record
from thunder_contracts.semantics.split_graphs import restore_results
from thunder_contracts.semantics.stale_parameters import follow_parameters
from thunder_contracts.state import TraceState

T = TypeVar("T")

_MANY_COMPILATIONS = 8
"""As Dynamo's default `recompile_limit`."""


class ContractTransform(Transform):
    """Repairs each tensor that breaks the contract of the operator that reads it.

    One instance may serve many functions and threads. Their CUDA graphs then share memory.

    Args:
        mode: "fix" repairs. "audit" changes nothing, whatever the other keywords say, and records what is due.
            "strict" raises `ContractError` rather than copy or transfer, but still takes views and rebinds.
        rebind: Whether an operator may be replaced by an implementation with a looser contract: Thunder's cuDNN
            attention by a binding that tells cuDNN the true strides, and through the backend, a large cross-entropy by
            one that reads half-precision logits. False also ignores `prefers`, and keeps Thunder's own fusers.
        cuda_graphs: Whether to run whatever is capturable as CUDA graphs. "auto" does so once calls repeat, if the host
            is the limit, memory is ample and no other thread could be harmed.
        verify: Whether to check, as they run, what kernels' contracts promise, and each graph's first replay. It waits
            for the GPU around each kernel, so a CUDA fault is pinned on its operator.
        eager_strides: Whether returned tensors get the stride order that eager gives them, so that `.view` works on
            them as it does in eager.

    Example:
        >>> model = thunder.jit(model, transforms=[ContractTransform()])
    """

    keeps_contracts = True
    """The stages below this one know the transform by this."""

    @keywords.naming_the_nearest
    def __init__(
        self,
        *,
        mode: Mode = "fix",
        rebind: bool = True,
        cuda_graphs: Graphs = "auto",
        verify: bool = False,
        eager_strides: bool = False,
    ) -> None:
        self._options = Options(mode, rebind, cuda_graphs, verify, eager_strides)
        self._pools = Pools()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **asdict(self._options)), ()

    def transform_module(self, model: ThunderModule) -> None:
        _dynamo.generate_lazy_code(model)
        if (
            self._options.mode != "audit"
            and _compilation.FROM_BACKEND not in thunder.compile_data(model).compile_options
        ):
            restore_results(model)
        follow_parameters(model, repairs=self._options.mode != "audit")

    def transform_traces_pre_prologue(
        self,
        prologue_trace: TraceCtx,
        computation_trace: TraceCtx,
        epilogue_trace: TraceCtx | None,
        *,
        executors_list: Sequence[Executor] = (),
        **kwargs: Any,
    ) -> tuple[TraceCtx, TraceCtx, TraceCtx | None]:
        if _tag_of(computation_trace, TraceState):
            return prologue_trace, computation_trace, epilogue_trace
        _go_on_to(None)
        load_plugins()
        keywords.check_compile_options()
        _warn_once_of_many_compilations()
        state = replace(
            self._new_state(computation_trace, executors_list), prologue=prologue_trace, epilogue=epilogue_trace
        )
        check_executors(computation_trace, executors_list, rebinding(state))
        with Stage("choosing who runs each call"):
            trace = before_claiming(computation_trace, state)
        _go_on_to("differentiating and fusing")
        return state.prologue, trace, state.epilogue

    def transform_trace_post_optimization(
        self, computation_trace: TraceCtx, *, executors_list: Sequence[Executor] = (), **kwargs: Any
    ) -> TraceCtx:
        if _tag_of(computation_trace, Record):
            return computation_trace
        _go_on_to(None)
        keywords.warn_of_unread_options()
        _claiming.restore_executors()
        earlier = _tag_of(computation_trace, TraceState) or self._new_state(computation_trace, executors_list)
        if earlier.symbols:
            _symbolic_values.suspend()
        try:
            with Stage("planning fix-ups"):
                return after_fusion(computation_trace, earlier)
        finally:
            _symbolic_values.resume()

    def _new_state(self, trace: TraceCtx, executors: Sequence[Executor]) -> TraceState:
        options, symbols = self._options_in_force(), _tag_of(trace, Symbols)
        state = TraceState(
            options,
            executors,
            contract_of,
            symbolic=using_symbolic_values() or symbols is not None,
            symbols=symbols,
            precedes_thunders_graphs=self._precedes_thunders_graphs(),
            has_last_word=_compilation.has_last_word(),
            record=Record(options.mode),
        )
        state.share(self._pools)
        state.share(Layers())
        return state

    def _options_in_force(self) -> Options:
        """The first instance in a list of transforms does the work of them all."""
        given = (t._options for t in _compilation.transforms_in_use() if isinstance(t, ContractTransform))
        return reduce(and_, given, self._options)

    def _precedes_thunders_graphs(self) -> bool:
        """Return whether Thunder's `CUDAGraphTransform` comes later, and so does the capturing."""
        others = [t for t in _compilation.transforms_in_use() if t is self or isinstance(t, CUDAGraphTransform)]
        if any(t is self for t in others) and others[0] is not self:
            raise ContractError(
                "CUDAGraphTransform is listed before ContractTransform, and would hide the operators inside its "
                "graphs. Reorder them as `transforms=[ContractTransform(), CUDAGraphTransform()]`, or better, use "
                "`ContractTransform(cuda_graphs=True)` alone."
            )
        return any(isinstance(t, CUDAGraphTransform) for t in others)


def _tag_of(trace: TraceCtx, kind: type[T]) -> T | None:
    return next((tag for tag in trace.tags if isinstance(tag, kind)), None)


_thunders = threading.local()
"""Holds the stage that Thunder itself is in, between two of the transform's hooks."""


def _go_on_to(name: str | None) -> None:
    if stage := vars(_thunders).pop("stage", None):
        stage.end()
    if name:
        _thunders.stage = Stage(name, _compilation.while_compiling())


def _warn_once_of_many_compilations() -> None:
    function, earlier = _compilation.traces_for_fixed_sizes()
    if earlier == _MANY_COMPILATIONS:
        name = getattr(function, "__qualname__", type(function).__name__)
        subject, remedy = f"`{name}`", 'pass `cache="symbolic values"`, or pad them'
        if isinstance(function, GraphModule):
            subject = "One of Dynamo's graphs"
            remedy = (
                "pad them" if _compilation.is_for_the_backend() else 'use `backend="thunder_contracts"`, or pad them'
            )
        warnings.warn(
            f"{subject} has been compiled {earlier} times, and is being compiled again, as it is for each new size and "
            f"Python number. If sizes vary, {remedy} to a few.",
            stacklevel=1,
        )


def _before_tracing() -> None:
    transform = next((t for t in _compilation.transforms_in_use() if isinstance(t, ContractTransform)), None)
    if transform:
        _thunders.stage = Stage("tracing", _compilation.while_compiling())
        with suppress(ContractError):  # The interpreter would wrap it in its own error. The next hook raises it.
            load_plugins()
        _claiming.restore_executors()  # The last compilation may have raised before it could.
        _symbolic_values.resume()
        for prepare in BEFORE_TRACING:
            prepare(transform._options_in_force().mode != "audit")


_compilation.before_tracing(_before_tracing)
