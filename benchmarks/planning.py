"""What the transform adds to compile time. None of it needs a GPU."""

import time

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import thunder
import torch
from thunder.core import devices, dtypes, prims
from thunder.core.proxies import TensorProxy
from thunder.core.trace import TraceCtx, tracectx
from thunder.executors import torchex
from thunder.executors.passes import del_last_used
from thunder.extend import OperatorExecutor

from thunder_contracts import ContractTransform, contiguous, contract
from thunder_contracts.examples.cpu_attention import cpu_attention_ex
from thunder_contracts.examples.gpt import GPT


class _Timed(ContractTransform):
    seconds = 0.0

    def _timed(self, hook, *args, **kwargs):
        start = time.perf_counter()
        result = hook(*args, **kwargs)
        self.seconds += time.perf_counter() - start
        return result

    def transform_traces_pre_prologue(self, *args, **kwargs):
        return self._timed(super().transform_traces_pre_prologue, *args, **kwargs)

    def transform_trace_post_optimization(self, *args, **kwargs):
        return self._timed(super().transform_trace_post_optimization, *args, **kwargs)


def first_call(layers: int = 12) -> dict:
    """Return the seconds of a GPT's first forward and backward on the CPU, and those spent in the transform."""
    model = GPT(vocabulary=64, length=32, width=64, heads=2, layers=layers, interleaved=True)
    tokens, transform = torch.randint(64, (2, 32)), _Timed()
    start = time.perf_counter()
    thunder.jit(model, executors=[cpu_attention_ex], transforms=[transform])(tokens, tokens).backward()
    return {"layers": layers, "total_s": time.perf_counter() - start, "transform_s": transform.seconds}


def planning_seconds(symbols: int) -> float:
    """Return the transform's time on a chain in which every second symbol takes a guard, and may return a view."""
    op = OperatorExecutor("planning").register_operator("consume", meta=lambda x: TensorProxy(like=x), fn=torch.clone)
    contract(op, needs={"x": contiguous})
    trace = TraceCtx()
    with tracectx(trace):
        x = TensorProxy(shape=(4, 4), device=devices.cpu, dtype=dtypes.float32)
        trace.args = (x,)
        for index in range(symbols):
            symbol, extra = (op, ()) if index % 2 else (torchex.permute, ((1, 0),))
            trace.add_bound_symbol(symbol.bind(x, *extra, output=(x := TensorProxy(like=x))))
        prims.python_return(x)
    trace, transform = del_last_used(trace), _Timed()
    transform.transform_trace_post_optimization(trace)
    return transform.seconds
