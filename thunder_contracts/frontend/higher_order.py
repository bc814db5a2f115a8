"""Trace the operators that take graphs: checkpoints, `autograd.Function`, `cond` and flex attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from thunder.core import prims
from thunder.core.proxies import Proxy, ProxyTag, TensorProxy
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.transforms import get_grad, put_grad, register_grad
from torch import fx

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import entries as _entries
from thunder_contracts._compat import fakes as _fakes
from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.frontend import settings
from thunder_contracts.frontend.inductor import graph_of
from thunder_contracts.frontend.rehearsal import Rehearsal
from thunder_contracts.frontend.tracer import OutOfOrderError, Rule, Tracer
from thunder_contracts.frontend.values import UntraceableError, leaves_of, mapped, memory_of, tensors_of
from thunder_contracts.ir.primitives import free_proxies
from thunder_contracts.semantics.for_each_layout import ForEachLayout
from thunder_contracts.semantics.writes.operators import with_gradient


def _inlined(tracer: Tracer, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return tracer.run(args[0], args[1:])


def _checkpoint(tracer: Tracer, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Tag for recomputation all that the function makes, but for its results and what its policy saves."""
    saves, kept = _dynamo.checkpoint_policy(args[0]), list[torch.Tensor]()

    def observe(call: Rehearsal) -> None:
        answers = [
            saves(inner.op, *inner.args, **inner.kwargs) for inner in call.dispatched
        ]  # A policy may count them.
        if any(answers):
            kept.extend(tensors_of(call.made))

    tracer.observers.append(observe)
    with _thunder.tentatively(tracer.trace) as bsyms:
        results = tracer.run(args[0], args[1:])
    tracer.observers.pop()
    saved = {proxy.name for proxy in (*free_proxies(bsyms), *tracer.values.proxies(tensors_of((results, kept))))}
    for output in (output for bsym in bsyms for output in bsym.flat_proxy_outs):
        if output.name not in saved:
            output.tags.add(ProxyTag.RECOMPUTE_IN_BACKWARD)
    return results


def _cond(tracer: Tracer, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Trace `cond`. Each branch gets a trace of its own, so that executors claim its calls."""
    predicate, if_true, if_false, operands = args
    if not isinstance(predicate, torch.Tensor) and _shapes.value_of(predicate) is not None:
        return tracer.run(if_true if predicate else if_false, operands)

    def cond(predicate: Any, *operands: Any) -> Any:
        pairs = zip(leaves_of(if_true(*operands)), leaves_of(if_false(*operands)))
        return tuple(other if getattr(other, "requires_grad", False) else one for one, other in pairs)

    branches = tracer.compile_inner(if_false), tracer.compile_inner(if_true)
    call = Rehearsal(cond, (predicate, *operands), {})
    tracer.add(call, instead=lambda predicate, *operands: branches[bool(predicate)](*operands))
    return call.result


def _by_inductor(tracer: Tracer, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Trace a call that Inductor runs on a GPU. torch's own way is far slower, and writes every score to memory."""
    module, operands = graph_of(node, args, kwargs)
    if any(map(_shapes.is_symbolic, operands)):
        raise UntraceableError("it has a flex attention whose sizes vary")
    call = Rehearsal(node.target, args, kwargs)  # type: ignore[arg-type]
    call.args, call.kwargs = operands, {}
    tracer.add(call, instead=ForEachLayout(module, call.name) if call.tensors[0].is_cuda else module)
    return call.result


class _Backward:
    """The bound symbols of an `autograd.Function`'s backward, traced anew each time that autodiff asks for them."""

    def __init__(self, bsyms: Sequence[BoundSymbol], parameters: Sequence[Proxy], results: Sequence[Any]) -> None:
        self._bsyms, self._parameters, self._results = bsyms, parameters, results

    def __call__(self, *args: Proxy) -> list[Any]:
        current = {old.name: new for old, new in zip(self._parameters, args)}

        def read(leaf: Any) -> Any:
            return current.get(leaf.name, leaf) if isinstance(leaf, Proxy) else leaf

        for bsym in self._bsyms:
            result = bsym.sym(*mapped(read, bsym.args), **mapped(read, bsym.kwargs))
            pairs = zip(leaves_of(bsym.output), leaves_of(result))
            current.update((old.name, new) for old, new in pairs if isinstance(old, Proxy))
        return mapped(read, self._results)


def _function_meta(outputs: Any, inputs: Any, saved: Any, backward: _Backward) -> list[TensorProxy]:
    return [prims.shallow_copy(output) for output in outputs]


def _function_gradient(outputs: Any, inputs: Any, saved: Any, backward: _Backward) -> list[TensorProxy]:
    results = _function_meta(outputs, inputs, saved, backward)
    for tensor, gradient in zip(inputs, backward(*map(get_grad, results), *saved)):
        put_grad(tensor, gradient)
    return results


_with_backward = Symbol("autograd_function", _function_meta, id="thunder_contracts.autograd_function")
"""Returns `outputs`, which were computed without gradients, and gives them `backward` as their way to `inputs`."""
register_grad(_with_backward, _function_gradient)


def _autograd_function(tracer: Tracer, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Inline the forward of an `autograd.Function`, and add a bound symbol that ties it to its backward."""
    forward, backward, *operands = args
    context, inputs = _dynamo.autograd_function_arguments(operands, kwargs)
    is_wanted = [getattr(each, "requires_grad", False) and torch.is_grad_enabled() for each in inputs]
    with torch.no_grad():
        results, saved = tracer.run(forward, (*context, *operands))
    if not any(is_wanted):
        return results
    leaves = leaves_of(results)
    chosen = [
        position
        for position, leaf in enumerate(leaves)
        if _torch.is_inexact(leaf) and position not in kwargs["non_differentiable_idx"]
    ]
    with torch.no_grad(), _thunder.recording(tracer.trace) as bsyms:
        incoming = [_new_gradient(tracer, leaves[position]) for position in chosen]
        given = [
            incoming[chosen.index(position)] if position in chosen else _zeros(tracer, leaf)
            for position, leaf in enumerate(leaves)
        ]
        parameters = tracer.values.proxies(incoming)
        found = _run_backward(tracer, backward, (*context, *given, *saved))
        pairs = [
            (t, _as_autograd(tracer, g, t)) for t, g, flag in zip(inputs, found, is_wanted) if flag and g is not None
        ]
        gradients = tracer.values.proxies([gradient for _, gradient in pairs])
    bsyms = [bsym for bsym in bsyms if not _thunder.switches_a_mode(bsym)]
    ending = prims.python_return.bind(gradients, output=None)
    free = [proxy for proxy in free_proxies([*bsyms, ending]) if proxy.name not in {p.name for p in parameters}]
    _entries.follow_grad_mode()
    outputs, tensors = tracer.values.proxies(([leaves[position] for position in chosen], [t for t, _ in pairs]))
    given_memory = set(map(memory_of, tensors_of(operands)))
    for index, position in enumerate(chosen):
        if memory_of(leaves[position]) in given_memory:  # Autograd must not get the argument itself as a result.
            outputs[index] = with_gradient(outputs[index], None)
            outputs[index].tags.add(ProxyTag.DETACHED_AUTOGRAD_GRAPH)
    proxies = _with_backward(outputs, tensors, free, _Backward(bsyms, [*parameters, *free], gradients))
    for position, proxy in zip(chosen, proxies):
        leaves[position] = _fakes.with_history(leaves[position])
        tracer.values.bind(leaves[position], proxy)
    return mapped(lambda _: leaves.pop(0), results)


def _run_backward(tracer: Tracer, backward: fx.GraphModule, args: Sequence[Any]) -> list[Any]:
    """Trace `backward` and return its results. If it writes to shared memory or launches Triton, it is one call."""

    def whole_backward(*args: Any) -> list[Any]:
        """Return detached results: a returned argument may be a copy by then. The graph ends by enabling gradients."""
        with torch.no_grad():
            return [None if result is None else result.detach() for result in leaves_of(backward(*args))]

    outer = tracer.before_backward, tracer.forwards_autocast, tracer.observers
    tracer.before_backward, tracer.observers = set(map(memory_of, tensors_of(args))), []
    tracer.forwards_autocast = settings.autocast()
    try:
        with settings.applied(settings.NO_AUTOCAST):
            try:
                with _thunder.tentatively(tracer.trace):
                    return leaves_of(tracer.run(backward, args))
            except OutOfOrderError:
                tracer.add(call := Rehearsal(whole_backward, args, {}), is_whole=True)
                return call.result
    finally:
        tracer.before_backward, tracer.forwards_autocast, tracer.observers = outer


def _new_gradient(tracer: Tracer, result: torch.Tensor) -> torch.Tensor:
    gradient = torch.empty_like(result)
    tracer.values.bind(gradient, TensorProxy(like=tracer.values.proxies(result)))
    return gradient


def _zeros(tracer: Tracer, result: Any) -> torch.Tensor | None:
    return tracer.call(torch.zeros_like, (result,), {}) if isinstance(result, torch.Tensor) else None


def _as_autograd(tracer: Tracer, gradient: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Return `gradient` summed and cast to fit `tensor`, as autograd does with what a backward returns."""
    summed = tracer.call(torch.Tensor.sum_to_size, (gradient, tensor.shape), {})
    return tracer.call(torch.Tensor.to, (summed, tensor.device, tensor.dtype), {})


RULES: dict[str, Rule] = {
    "autograd_function_apply": _autograd_function,
    "cond": _cond,
    "flex_attention": _by_inductor,
    "hints_wrapper": lambda tracer, node, args, kwargs: tracer.run(args[0], args[1]),
    "invoke_subgraph": lambda tracer, node, args, kwargs: tracer.run(args[0], args[2:]),
    "tag_activation_checkpoint": _checkpoint,
    "wrap": _inlined,
}
"""Any other higher-order operator runs in torch."""
