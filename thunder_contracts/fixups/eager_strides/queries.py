"""Answer `is_contiguous()` under `thunder.jit` as eager would. Thunder traces without strides, and always says yes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.trace import from_trace, get_tracectx

from thunder_contracts._compat import claiming as _claiming
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import interpreter as _interpreter
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.errors import USE_THE_BACKEND, ContractError
from thunder_contracts.fixups.eager_strides.prediction import Prediction
from thunder_contracts.ir.gradients import requires_grad
from thunder_contracts.ir.liveness import needed_for
from thunder_contracts.ir.primitives import free_proxies
from thunder_contracts.ir.proxies import static_value, tensors_in


def layout_queries() -> dict[Any, Callable[..., Any]]:
    """Return what to trace for each spelling of the question, in the tracing that has begun."""
    real = _interpreter.real_inputs()
    table = {torch.Tensor.is_contiguous: _is_contiguous, torch.Tensor.contiguous: _contiguous}
    return {
        spelling: partial(function, real)
        for method, function in table.items()
        for spelling in (method, _thunder.symbol_for(method))
    }


def _contiguous(real: Mapping[str, Any], tensor: TensorProxy, memory_format: Any = torch.contiguous_format) -> Any:
    """Where eager returns the tensor itself, that keeps its history even under `no_grad`."""
    if (
        _compilation.has_switched_gradients_off()
        and requires_grad(tensor)
        and _is_contiguous(real, tensor, memory_format)
    ):
        return tensor
    return ltorch.contiguous(tensor, memory_format=memory_format)


def _is_contiguous(real: Mapping[str, Any], tensor: TensorProxy, memory_format: Any = torch.contiguous_format) -> bool:
    """Predict the answer from the strides of the inputs, and compile again for inputs that give another."""
    so_far = from_trace(get_tracectx())
    bsyms = needed_for([bsym for scope in get_tracectx().scopes for bsym in scope], {tensor.name})
    bsyms.append(prims.python_return.bind(tensor, output=None))
    so_far.args = free_proxies(bsyms)
    if any(tensor.name not in real for tensor in tensors_in(so_far.args)):
        return True  # It follows from a gradient, which a guard makes contiguous for any kernel that needs that.
    so_far.bound_symbols = [*(prims.unpack_trivial.bind(arg, name=arg.name, output=arg) for arg in so_far.args), *bsyms]
    *bsyms, ending = _claiming.claimed_by_torch(so_far, _compilation.executors_in_use())
    inputs = [proxy for proxy in so_far.args if proxy.name in real or isinstance(proxy, NumberProxy)]
    name = ending.args[0].name
    prediction = Prediction([bsym for bsym in bsyms if bsym.sym.executor is not None], inputs, {}, [name])

    def predicted(*values: Any) -> bool:
        if (expected := prediction(values).get(name)) is None:
            raise ContractError(
                "The function asks whether a tensor is contiguous, and that depends on the layout that an executor's "
                f"operator returns. Declare that in its contract's `gives`. {USE_THE_BACKEND}"
            )
        like = torch.empty_strided(expected.layout.shape, expected.layout.strides, device="meta")
        return like.is_contiguous(memory_format=memory_format)

    answer = predicted(*(real.get(proxy.name, static_value(proxy)) for proxy in inputs))
    if inputs:
        _interpreter.require(lambda *values: predicted(*values) == answer, inputs)
    return answer
