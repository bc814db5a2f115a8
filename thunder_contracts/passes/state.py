"""What the passes know about one trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx
from thunder.extend import Executor

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.analysis.call import Call
from thunder_contracts.analysis.plan import Plan, plan_trace
from thunder_contracts.contracts import Contract
from thunder_contracts.ir.sources import Origin
from thunder_contracts.ir.symbols import structure_of
from thunder_contracts.options import Options
from thunder_contracts.record import Record, Reroute, Workaround

if TYPE_CHECKING:
    from thunder_contracts.cuda_graphs.layers import Layers
    from thunder_contracts.cuda_graphs.pool import Pools
    from thunder_contracts.eager_strides.original import Original
    from thunder_contracts.passes.producer_layouts import PreferredOrder
    from thunder_contracts.passes.unused_results import Variants


@dataclass(eq=False)
class TraceState:
    """Every pass gets this beside the trace. Between the transform's two hooks it is the trace's tag.

    Attributes:
        options: The transform's keywords.
        executors: Those of the compilation, in order of priority.
        contract_of: The contract that covers a symbol.
        pools: The memory of the transform's CUDA graphs.
        layers: How many layers share the function, as far as its graphs have seen.
        symbolic: Whether the trace serves many sizes and numbers.
        precedes_thunders_graphs: Whether Thunder's `CUDAGraphTransform` comes later, and so does the capturing.
        has_last_word: Whether no later transform changes the executable traces, so that they may have variants.
        under_autocast: Whether the call that was traced had autocast on.
        record: What `explain` will read. Forward and backward have one each.
        prologue: The trace that checks and unpacks the arguments. Before claiming, a pass may replace it.
        epilogue: The same for the trace that builds the result. It runs after autograd has been connected.
        reroutes: The calls that executors have declined.
        workarounds: The calls on which Thunder alone would differ from eager.
        eager_arguments: For each call that needs eager's strides, its tensors in the program as written.
        written: The program as it was written, before any pass that changes strides.
        original: That program as torch runs it, if eager's strides will be wanted.
        updated_inputs: The inputs that an in-place operator writes to and a fusion may take, by name. A batch norm's
            statistics are not among them: eager hides that write from autograd.
        constants: The CPU tensors that have the same values on every call, by name.
        preferred_orders: The axis order that a consumer waits for, by the tensor's name.
        zero_padded: The gradients whose rows end in zeros, which a product need not pad again.
        has_history: Which results autograd may differentiate.
        variants: What picks the version of backward for the gradients that it is given.
    """

    options: Options
    executors: Sequence[Executor]
    contract_of: Callable[[Symbol], Contract | None]
    pools: Pools
    layers: Layers
    symbolic: bool
    precedes_thunders_graphs: bool
    has_last_word: bool
    under_autocast: bool
    record: Record
    prologue: TraceCtx | None = None
    epilogue: TraceCtx | None = None
    reroutes: dict[tuple[Any, ...], Reroute] = field(default_factory=dict)
    workarounds: list[Workaround] = field(default_factory=list)
    eager_arguments: dict[Origin, list[TensorProxy]] = field(default_factory=dict)
    written: TraceCtx | None = None
    original: Original | None = None
    updated_inputs: set[str] = field(default_factory=set)
    constants: set[str] = field(default_factory=set)
    preferred_orders: dict[str, PreferredOrder] = field(default_factory=dict)
    zero_padded: list[TensorProxy] = field(default_factory=list)
    has_history: list[bool] = field(default_factory=list)
    variants: Variants | None = None
    _plan: Plan | None = None
    _fusions: dict[object, Callable[..., Any]] = field(default_factory=dict)

    def call(self, bsym: BoundSymbol) -> Call:
        return Call(bsym, self.contract_of(bsym.sym), symbolic=self.symbolic)

    def function_of(self, bsym: BoundSymbol) -> Callable[..., Any]:
        """Return what runs for a line. Equal layers have equal fusions, which then are compiled only once."""
        function = _thunder.implementation_of(bsym)
        if not bsym.sym.is_fusion or not self.options.rebinds:
            return function
        first = self._fusions.setdefault((bsym.sym.executor, structure_of(bsym)), function)
        return _thunder.sharing_kernels(function, first)

    def plan(self, trace: TraceCtx) -> Plan:
        """Return the current plan. It is made from `trace` if there is none yet, or a pass has outdated it."""
        if self._plan is None:
            self._plan = plan_trace(
                trace,
                self.contract_of if self.options.mode != "audit" else self._without_declines,
                symbolic=self.symbolic,
                layouts_may_change=self.precedes_thunders_graphs,
                raises=self.options.mode != "audit",
            )
        return self._plan

    def forget_plan(self) -> None:
        self._plan = None

    def _without_declines(self, symbol: Symbol) -> Contract | None:
        """In an audit a declined call still runs. It is due a reroute, not a refusal."""
        found = self.contract_of(symbol)
        return replace(found, declines=()) if found and found.declines else found
