"""Bring to the top of a trace each writer that an executor would only bind later, when it is too late to protect."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from thunder.core.compile_data import using_symbolic_values
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, ProxyTag, TensorProxy, variableify
from thunder.core.pytree import tree_iter
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx
from thunder.extend import Executor, FusionExecutor

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.builtin import builtin_contracts
from thunder_contracts.contracts.registry import contract_of, declares_writes
from thunder_contracts.errors import ContractError
from thunder_contracts.ir import in_torch
from thunder_contracts.ir.gradients import Gradients, passes_gradient
from thunder_contracts.ir.primitives import at_any_depth
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.sources import source_of, tag_origins
from thunder_contracts.ir.symbols import kind_of, replaced
from thunder_contracts.plan.call import Call


@dataclass(frozen=True)
class Step:
    """A bound symbol, and the tensors that running it changes."""

    bsym: BoundSymbol
    targets: tuple[TensorProxy, ...] = ()
    keeps_grad_rule: bool = False


def targets_of(bsym: BoundSymbol) -> tuple[TensorProxy, ...]:
    """Return the arguments that a store, a call that torch runs, or by a user's contract an operator, writes to."""
    if kind_of(bsym) == "store":
        return (bsym.args[0],)
    if by_torch := in_torch.call_of(bsym):
        return tuple(bsym.args[position + 1] for position in by_torch.writes)
    executor = bsym.sym.executor
    if not isinstance(executor, Executor) or not declares_writes(executor) or not (found := contract_of(bsym.sym)):
        return ()
    call = Call(bsym, found, symbolic=using_symbolic_values())
    return tuple(call.tensors[slot] for slot in sorted(call.written))


class Lowering:
    """Walks a trace from before autodiff, and yields its bound symbols, with every writer at the top level."""

    def __init__(self, trace: TraceCtx, executors: Sequence[Executor]) -> None:
        self._trace = trace
        self._executors = executors
        # An executor that we do not know may call another's writer.
        unknown = [
            executor for executor in executors if declares_writes() and not builtin_contracts(str(executor.name))
        ]
        self._suspects = [*filter(declares_writes, executors), *unknown]
        self._swaps: dict[Any, Proxy] = {}
        self._gradients = Gradients(trace)

    def steps(self, bsyms: Sequence[BoundSymbol]) -> Iterator[Step]:
        for original in bsyms:
            bsym = original.from_bsym_swap_proxies(self._swaps, skip_output=True)
            if _is_users_composite(bsym) and any(map(targets_of, at_any_depth([whole := self._whole(bsym)]))):
                bsym = whole
            needs_grad = self.reads_grad(bsym) and (bsym.output is None or any(True for _ in passes_gradient(bsym)))
            for step in self._lower(bsym, needs_grad):
                self._gradients.follow([step.bsym])
                yield step

    def _whole(self, bsym: BoundSymbol) -> BoundSymbol:
        """Trace a user's composite symbol again. Thunder has dropped each subsymbol whose result is not used."""
        if not _is_users_composite(bsym):
            return bsym
        return _thunder.rebound(bsym, subsymbols=list(map(self._whole, replaced(self._trace, bsym, bsym.sym.meta))))

    def reads_grad(self, bsym: BoundSymbol) -> bool:
        return self._gradients.reach(bsym.flat_proxy_args)

    def _lower(self, bsym: BoundSymbol, needs_grad: bool) -> Iterator[Step]:
        claimant = self._claimant(bsym)
        if claimant and needs_grad and bsym.flat_proxy_outs and (rule := _autodiff.executor_grad_rule(bsym)):
            yield Step(bsym, self._targets_of_rule(bsym, rule), keeps_grad_rule=True)
            return
        if targets := targets_of(bsym):
            yield Step(bsym, targets)
            return
        if claimant and (not needs_grad or _autodiff.has_grad_rule(bsym)):
            implementation = claimant.get_execution_transform(bsym) or claimant.implmap[bsym.sym.id].symbol
            if needs_grad:
                yield Step(bsym, self._targets_of_rule(bsym, implementation), keeps_grad_rule=True)
                return
            subsymbols, result = self._expand(bsym, implementation)
            if any(map(targets_of, subsymbols)):
                for output in tensors_in([sub.flat_proxy_outs for sub in subsymbols]):
                    output.tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
                pairs = zip(tree_iter(bsym.output), tree_iter(result))
                self._swaps.update((variableify(old), new) for old, new in pairs if isinstance(old, Proxy))
                yield from (Step(sub, targets_of(sub)) for sub in subsymbols)
                return
        elif self._hides_writer(bsym):
            subsymbols = list(self.steps(bsym.subsymbols))
            if writer := next((sub for sub in subsymbols if sub.targets), None):
                if needs_grad and _autodiff.is_differentiated_whole(bsym):
                    raise _unprotectable(writer.bsym, f"{bsym.sym.name} calls it", "Call it outside that function")
                yield from subsymbols
                return
        yield Step(bsym)

    def _claimant(self, bsym: BoundSymbol) -> Executor | None:
        """Return the executor that will run `bsym`, if it may use a writer."""
        if not any(bsym.sym.id in suspect.implmap for suspect in self._suspects):
            return None
        executor = _claiming.claimant(bsym, self._executors, self._trace)
        return executor if executor in self._suspects and not isinstance(executor, FusionExecutor) else None

    def _hides_writer(self, bsym: BoundSymbol) -> bool:
        """Return whether `bsym` is only a name for its subsymbols, and a writer may be among them."""
        return _thunder.is_composite(bsym) and any(
            targets_of(sub) or self._claimant(sub) or self._hides_writer(sub) for sub in bsym.subsymbols
        )

    def _expand(self, bsym: BoundSymbol, function: Callable[..., Any]) -> tuple[list[BoundSymbol], Any]:
        with _thunder.recording(self._trace) as subsymbols:
            result = function(*bsym.args, **bsym.kwargs)
        tag_origins(subsymbols, source_of(bsym))
        return subsymbols, result

    def _targets_of_rule(self, bsym: BoundSymbol, rule: Callable[..., Any]) -> tuple[TensorProxy, ...]:
        """Return the arguments that `rule` writes to. Thunder applies it later, so it must protect its own writes."""
        subsymbols, result = self._expand(bsym, rule)
        read_later = {tensor.name for tensor in tensors_in(result)}
        written = set()
        for sub in reversed(subsymbols):
            if targets := {target.name for target in targets_of(sub)}:
                if targets & read_later or read_later.isdisjoint(output.name for output in sub.flat_proxy_outs):
                    remedy = "Have the operator return the tensor that it writes, and use only that result afterwards"
                    raise _unprotectable(sub, f"it is bound while {bsym.sym.name} is differentiated", remedy)
                written |= targets
            if any(output.name in written for output in sub.flat_proxy_outs) and _thunder.may_view(sub):
                written.add(sub.flat_proxy_args[0].name)
            # The first argument of these two says whose gradient is meant, and is not read.
            names_gradient = sub.sym.id in (PrimIDs.GET_GRAD, PrimIDs.PUT_GRAD)
            read_later.update(proxy.name for proxy in sub.flat_proxy_args[int(names_gradient) :])
        return tuple(tensor for tensor in tensors_in((bsym.args, bsym.kwargs)) if tensor.name in written)


def _is_users_composite(bsym: BoundSymbol) -> bool:
    is_composite = bsym.sym.executor is None and not bsym.sym.is_prim
    return is_composite and not getattr(bsym.sym.module, "__name__", "thunder").startswith("thunder")


def _unprotectable(writer: BoundSymbol, cause: str, remedy: str) -> ContractError:
    call = Call(writer, contract_of(writer.sym))
    labels = ", ".join(f"`{call.labels[slot]}`" for slot in sorted(call.written))
    return ContractError(
        f"{call} writes to {labels}, but {cause}, where Thunder may drop or reorder the write. {remedy}."
    )
