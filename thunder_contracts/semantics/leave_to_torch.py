"""Have torch run, and differentiate, each call for which `trust.py` does not trust Thunder's formula."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from inspect import BoundArguments, Parameter
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core.prims import OpTags
from thunder.core.proxies import NumberProxy, Proxy, TensorProxy
from thunder.core.pytree import tree_flatten, tree_iter, tree_unflatten
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import fakes as _fakes
from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.errors import ContractError
from thunder_contracts.ir import in_torch
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.in_torch import Kind, Output, Shapes, TorchCall
from thunder_contracts.ir.proxies import (
    as_example,
    faking,
    for_torch,
    static_shape,
    tensors_in,
)
from thunder_contracts.ir.sizes import is_size, symbols_of, varies
from thunder_contracts.ir.sources import source_of
from thunder_contracts.ir.symbols import replaced, rewritten
from thunder_contracts.semantics import aten, trust
from thunder_contracts.semantics.writes.views import views_of
from thunder_contracts.state import TraceState


def leave_to_torch(trace: TraceCtx, state: TraceState) -> TraceCtx:
    gradients = Gradients.of(trace)

    def replacement(bsym: BoundSymbol) -> list[BoundSymbol]:
        has_gradient = gradients.reach(bsym.output)
        is_trusted = trust.is_trusted(bsym, has_gradient) and not _has_no_kernel(bsym, has_gradient)
        if not is_trusted or trust.broadcasts_a_scalar(bsym, gradients):
            return replaced(trace, bsym, partial(traced_in_torch, bsym, gradients))
        # For these Thunder calls torch too, in a way that a CUDA graph can hold. But it gives every result a history.
        if has_gradient and trust.only_calls_torch(bsym) and not any(views_of(bsym)):
            with suppress(ContractError):
                new = replaced(trace, bsym, partial(traced_in_torch, bsym, gradients))
                call = new[-1].args[0]
                if call.kind <= Kind.CHEAP or any(output.is_constant for output in call.outputs):
                    return new
        return [bsym]

    return rewritten(trace, replacement)


def _has_no_kernel(bsym: BoundSymbol, has_gradient: bool) -> bool:
    """Return whether `bsym` is an attention that would run as matrix products, since its sizes vary."""
    is_attention = bsym.sym is ltorch.scaled_dot_product_attention
    return is_attention and has_gradient and varies(bsym.args) and not trust.is_implemented(bsym, has_gradient)


def certain_faults(trace: TraceCtx, state: TraceState) -> Iterator[BoundSymbol]:
    """Yield the calls that Thunder gets wrong whatever the tensors hold."""
    gradients = Gradients.of(trace)
    for bsym in trace.bound_symbols:
        is_named = bsym.sym.name in trust.ALWAYS_WRONG or OpTags.AUTO_REGISTERED in (bsym.sym.tags or ())
        is_wrong = is_named and not trust.is_trusted(bsym, gradients.reach(bsym.output))
        if is_wrong or trust.broadcasts_a_scalar(bsym, gradients):
            yield bsym


def _is_variable(leaf: Any) -> bool:
    return isinstance(leaf, Proxy) or is_size(leaf)


class _Function:
    """One call of `function`, as a function of the proxies and sizes among its arguments."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._function = function
        leaves, self._tree = tree_flatten((args, kwargs))
        self.proxies = [leaf for leaf in leaves if _is_variable(leaf)]
        self._leaves = [Proxy if _is_variable(leaf) else for_torch(leaf) for leaf in leaves]

    def __call__(self, *values: Any) -> Any:
        given = iter(values)
        args, kwargs = tree_unflatten([next(given) if leaf is Proxy else leaf for leaf in self._leaves], self._tree)
        result = self._function(*args, **kwargs)
        return in_torch.packed(list(result)) if isinstance(result, Sequence) else result

    def __repr__(self) -> str:
        return repr((id(self._function), self._tree, self._leaves))


def traced_in_torch(bsym: BoundSymbol, gradients: Gradients, /, *args: Any, **kwargs: Any) -> Any:
    """Trace the call of `bsym` on these arguments, as one that torch runs."""
    given = _thunder.signature_of(bsym.sym).bind(*args, **kwargs)
    for function in _spellings(bsym, given):
        with suppress(Exception):  # torch has no one kind of error for arguments that it does not take.
            call, shapes = _rehearsed(bsym, function, gradients)
            break
    else:
        raise ContractError(
            f"No test shows that Thunder's formula for this call of {bsym.sym.name} is right, and torch's function "
            f"does not give the sizes and dtypes that Thunder has traced ({source_of(bsym) or 'at an unknown line'}). "
            'Use torch.compile(..., backend="thunder_contracts").'
        )
    return in_torch.symbol_for(call.name)(call, *function.proxies, shapes=shapes)


def _spellings(bsym: BoundSymbol, given: BoundArguments) -> Iterator[_Function]:
    """Yield the ways to make this call in torch, with the optional arguments first by name and then by position.

    Thunder's parameters mostly have torch's names, and mostly its order. Names are the safer guess.
    """
    parameters = given.signature.parameters

    def is_default(name: str, value: Any) -> bool:
        default = parameters[name].default if name in parameters else Parameter.empty
        return type(value) is type(default) and value == default

    positional = [*zip(parameters, given.args), *(("", value) for value in given.args[len(parameters) :])]
    keywords = {name: value for name, value in given.kwargs.items() if not is_default(name, value)}
    while positional and is_default(*positional[-1]):
        positional.pop()
    required = sum(parameter.default is Parameter.empty for parameter in list(parameters.values())[: len(positional)])
    for count in (required, len(positional)):
        named = {name: value for name, value in positional[count:] if not is_default(name, value)}
        for function in _thunder.functions_of(bsym.sym):
            yield _Function(function, [value for _, value in positional[:count]], named | keywords)
    if any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in parameters.values()):
        for function in _thunder.functions_of(bsym.sym):  # Such as the axes of `flip`, which torch takes as a tuple.
            yield _Function(function, [given.args[0], given.args[1:]], keywords)


def _rehearsed(bsym: BoundSymbol, function: _Function, gradients: Gradients) -> tuple[TorchCall, Shapes]:
    """Run `function` on fake tensors, and describe that call. Raise if its results are unlike those of `bsym`."""
    with faking(function.proxies), _torch.autocast({}), torch.enable_grad():
        values = [_fake(proxy, gradients.reach(proxy) and gradients.reach(bsym.output)) for proxy in function.proxies]
        with _fakes.Watch() as watch:
            results = list(tree_iter([function(*values)]))
    traced = [(static_shape(tensor), _thunder.to_torch(tensor.dtype)) for tensor in tensors_in(bsym.output)]
    memories = [value.untyped_storage() if isinstance(value, torch.Tensor) else None for value in values]
    writes = any(tensor.untyped_storage() in memories for dispatched in watch.calls for tensor in dispatched.written())
    if writes or [(tuple(map(_shapes.value_of, r.shape)), r.dtype) for r in results] != traced:
        raise NotImplementedError

    def output(result: torch.Tensor) -> Output:
        if result.untyped_storage() in memories:
            return Output(result.dtype, result.device, view_of=memories.index(result.untyped_storage()))
        is_constant = gradients.reach(bsym.output) and not result.requires_grad
        return Output(result.dtype, result.device, None, aten.may_alias(result, watch.calls), is_constant)

    outputs = list(map(output, results))
    least = Kind.CHEAP if any(each.view_of is not None for each in outputs) else Kind.POINTWISE
    call = TorchCall(function, bsym.sym.name, repr(function), max([least, *map(aten.kind_of, watch.calls)]))
    call.outputs, call.draws = outputs, any(map(aten.draws, watch.calls))
    has_gradient = any(result.requires_grad for result in results)
    wanted = (has_gradient and getattr(value, "requires_grad", False) for value in values)
    call.wanted = [flag and aten.is_read(value, watch.calls) for flag, value in zip(wanted, values)]
    return call, Shapes(list(map(symbols_of(function.proxies).size, result.shape)) for result in results)


def _fake(proxy: Proxy, requires_grad: bool) -> Any:
    if isinstance(proxy, TensorProxy):
        return as_example(proxy).requires_grad_(requires_grad)
    is_unknown = isinstance(proxy, NumberProxy) and proxy.value is None
    return proxy.python_type(1) if is_unknown else as_example(proxy)
