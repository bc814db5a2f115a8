"""What the passes know about one trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx
from thunder.extend import Executor

from thunder_contracts._compat import execution as _execution
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.contract import Contract
from thunder_contracts.ir.sizes import Symbols
from thunder_contracts.ir.sources import Origin
from thunder_contracts.ir.symbols import structure_of
from thunder_contracts.options import Options
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.plan import Plan, plan_trace
from thunder_contracts.report.record import Record, Reroute, Workaround

T = TypeVar("T")


@dataclass(eq=False)
class TraceState:
    """Every pass gets this beside the trace. Between the transform's two hooks it is the trace's tag.

    Attributes:
        options: The transform's keywords.
        executors: Those of the compilation, in order of priority.
        contract_of: The contract that covers a symbol.
        symbolic: Whether the trace serves many sizes and numbers.
        symbols: If so, what its sizes depend on. An audit leaves Thunder's own symbolic sizes, and has none.
        precedes_thunders_graphs: Whether Thunder's `CUDAGraphTransform` comes later, and so does the capturing.
        has_last_word: Whether no later transform changes the executable traces, so that they may have variants.
        record: What `explain` will read. Forward and backward have one each.
        prologue: The trace that checks and unpacks the arguments. Before claiming, a pass may replace it.
        epilogue: The same for the trace that builds the result. It runs after autograd has been connected.
        reroutes: The calls that executors have declined.
        workarounds: The calls on which Thunder alone would differ from eager.
        eager_arguments: For each call that needs eager's strides, its tensors in the program as written.
        written: The program as it was written, before any pass that changes strides.
        updated_inputs: The inputs that an in-place operator writes to and a fusion may take, by name. A batch norm's
            statistics are not among them: eager hides that write from autograd.
        constants: The CPU tensors that have the same values on every call, by name.
        has_history: Which results autograd may differentiate.
    """

    options: Options
    executors: Sequence[Executor]
    contract_of: Callable[[Symbol], Contract | None]
    symbolic: bool
    symbols: Symbols | None
    precedes_thunders_graphs: bool
    has_last_word: bool
    record: Record
    prologue: TraceCtx | None = None
    epilogue: TraceCtx | None = None
    reroutes: dict[tuple[Any, ...], Reroute] = field(default_factory=dict)
    workarounds: list[Workaround] = field(default_factory=list)
    eager_arguments: dict[Origin, list[TensorProxy]] = field(default_factory=dict)
    written: TraceCtx | None = None
    updated_inputs: set[str] = field(default_factory=set)
    constants: set[str] = field(default_factory=set)
    has_history: list[bool] = field(default_factory=list)
    _shared: dict[type, Any] = field(default_factory=dict)
    _plan: Plan | None = None
    _fusions: dict[object, Callable[..., Any]] = field(default_factory=dict)

    def share(self, value: object) -> None:
        """Keep `value` for the later passes of its own feature, which ask for it by its class."""
        self._shared[type(value)] = value

    def shared(self, kind: type[T]) -> T:
        return self._shared[kind]

    def has(self, kind: type) -> bool:
        return kind in self._shared

    @property
    def has_automatic_graphs(self) -> bool:
        """Whether CUDA graphs are captured where they help.

        With `verify`, the host always seems to be the limit.
        """
        return self.options.cuda_graphs == "auto" and self.has_last_word and not self.options.verify

    @property
    def may_get_graphs(self) -> bool:
        return self.precedes_thunders_graphs or self.options.cuda_graphs is True or self.has_automatic_graphs

    def call(self, bsym: BoundSymbol) -> Call:
        return Call(bsym, self.contract_of(bsym.sym), symbolic=self.symbolic)

    def function_of(self, bsym: BoundSymbol) -> Callable[..., Any]:
        """Return the function that runs `bsym`. Equal layers have equal fusions, which are compiled only once."""
        function = _thunder.implementation_of(bsym)
        if not bsym.sym.is_fusion or not self.options.rebinds:
            return function
        first = self._fusions.setdefault((bsym.sym.executor, structure_of(bsym)), function)
        return _execution.sharing_kernels(function, first)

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
        """Return the contract less its `declines`. In an audit a declined call runs: a reroute is due, no refusal."""
        found = self.contract_of(symbol)
        return replace(found, declines=()) if found and found.declines else found
