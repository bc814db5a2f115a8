"""What the passes know about one trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx
from thunder.extend import Executor

from thunder_contracts.analysis.call import Call
from thunder_contracts.analysis.plan import Plan, plan_trace
from thunder_contracts.contracts import Contract
from thunder_contracts.options import Options
from thunder_contracts.record import Record

if TYPE_CHECKING:
    from thunder_contracts.cuda_graphs.pool import Pools
    from thunder_contracts.eager_strides.original import Original
    from thunder_contracts.passes.producer_layouts import PreferredOrder


@dataclass(eq=False)
class TraceState:
    """Every pass gets this beside the trace. Between the transform's two hooks it is the trace's tag.

    Attributes:
        options: The transform's keywords.
        executors: Those of the compilation, in order of priority.
        contract_of: The contract that covers a symbol.
        pools: The memory of the transform's CUDA graphs.
        symbolic: Whether the trace serves many sizes and numbers.
        layouts_may_change: Whether Thunder's `CUDAGraphTransform` comes later, and so does the capturing.
        record: What `explain` will read. Forward and backward have one each.
        original: The program as it was written, if eager's strides will be wanted.
        constants: The CPU tensors that have the same values on every call, by name.
        preferred_orders: The axis order that a consumer waits for, by the tensor's name.
    """

    options: Options
    executors: Sequence[Executor]
    contract_of: Callable[[Symbol], Contract | None]
    pools: Pools
    symbolic: bool
    layouts_may_change: bool
    record: Record
    original: Original | None = None
    constants: set[str] = field(default_factory=set)
    preferred_orders: dict[str, PreferredOrder] = field(default_factory=dict)
    _plan: Plan | None = None

    def call(self, bsym: BoundSymbol) -> Call:
        return Call(bsym, self.contract_of(bsym.sym), symbolic=self.symbolic)

    def plan(self, trace: TraceCtx) -> Plan:
        """Return the current plan. It is made from `trace` if there is none yet, or a pass has outdated it."""
        if self._plan is None:
            self._plan = plan_trace(
                trace,
                self.contract_of,
                symbolic=self.symbolic,
                layouts_may_change=self.layouts_may_change,
                raises=self.options.mode != "audit",
            )
        return self._plan

    def forget_plan(self) -> None:
        self._plan = None
