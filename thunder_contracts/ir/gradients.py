"""Through which tensors of a trace gradients flow, before it is differentiated."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx, get_tracectx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir import in_torch
from thunder_contracts.ir.proxies import tensors_in


def passes_gradient(bsym: BoundSymbol) -> Iterator[TensorProxy]:
    """Yield the outputs through which a gradient can flow back into `bsym`."""
    name = bsym.sym.name
    if name != "detach" and not name.endswith("_like") and not name.startswith("new_"):
        for output in tensors_in([_differentiable_outputs(bsym)]):
            if _thunder.is_inexact(output) and ProxyTag.DETACHED_AUTOGRAD_GRAPH not in output.tags:
                yield output


def _differentiable_outputs(bsym: BoundSymbol) -> Any:
    if (call := in_torch.call_of(bsym)) is None or in_torch.is_gradient(bsym):
        return bsym.output
    return [output for output, known in zip(bsym.flat_proxy_outs, call.outputs) if not known.is_constant]


class Gradients:
    """The tensors that depend on an input that requires a gradient, in the bound symbols given to `follow`."""

    def __init__(self, trace: TraceCtx, inputs: Iterable[TensorProxy] = ()) -> None:
        self._names = {proxy.name for proxy in inputs or _compilation.inputs_with_grad(trace)}

    @classmethod
    def of(cls, trace: TraceCtx) -> Gradients:
        """Return the `Gradients` of the whole of `trace`."""
        gradients = cls(trace)
        gradients.follow(trace.bound_symbols)
        return gradients

    def reach(self, *values: object) -> bool:
        return any(tensor.name in self._names for tensor in tensors_in(values))

    def follow(self, bsyms: Iterable[BoundSymbol]) -> None:
        for bsym in bsyms:
            if self.reach(bsym.args[1] if bsym.sym.name == "contract_with_gradient" else bsym.flat_proxy_args):
                self._names.update(output.name for output in passes_gradient(bsym))


def requires_grad(tensor: TensorProxy) -> bool:
    """Return eager's answer for a tensor of the trace being made. Thunder says no for any but an input."""
    bsyms = [bsym for scope in get_tracectx().scopes for bsym in scope]
    read = (*tensors_in([bsym.flat_proxy_args for bsym in bsyms]), tensor)
    if not (inputs := [each for each in read if each.requires_grad]):
        return False
    gradients = Gradients(get_tracectx(), inputs)
    gradients.follow(bsyms)
    return gradients.reach(tensor)
