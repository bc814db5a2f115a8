"""Through which tensors of a trace gradients flow, before it is differentiated."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from thunder.core.proxies import ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.proxies import tensors_in


def passes_gradient(bsym: BoundSymbol) -> Iterator[TensorProxy]:
    """Yield the outputs through which a gradient can flow back into `bsym`."""
    name = bsym.sym.name
    if name != "detach" and not name.endswith("_like") and not name.startswith("new_"):
        for output in tensors_in(bsym.output):
            if _thunder.is_inexact(output) and ProxyTag.DETACHED_AUTOGRAD_GRAPH not in output.tags:
                yield output


class Gradients:
    """The tensors that depend on an input that requires a gradient, among the lines that it has been shown."""

    def __init__(self, trace: TraceCtx) -> None:
        self._names = {proxy.name for proxy in _compilation.inputs_with_grad(trace)}

    def reach(self, *values: object) -> bool:
        return any(tensor.name in self._names for tensor in tensors_in(values))

    def follow(self, bsyms: Iterable[BoundSymbol]) -> None:
        for bsym in bsyms:
            if self.reach(bsym.args[1] if bsym.sym.name == "contract_with_gradient" else bsym.flat_proxy_args):
                self._names.update(output.name for output in passes_gradient(bsym))


def differentiable_result(trace: TraceCtx, epilogue: TraceCtx | None) -> TensorProxy | None:
    """Return an argument of the epilogue whose history will be the function's backward, if there is one."""
    if epilogue is None or not _compilation.inputs_with_grad(trace):
        return None
    gradients = Gradients(trace)
    gradients.follow(trace.bound_symbols)
    outputs = trace.bound_symbols[-1].args[0]["output"]
    inputs = {arg.name for arg in tensors_in(trace.args)}
    for output, argument in zip(outputs, epilogue.args[len(epilogue.args) - len(outputs) :]):
        if isinstance(output, TensorProxy) and output.name not in inputs and gradients.reach(output):
            return argument
    return None
