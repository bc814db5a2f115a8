"""The outputs that may follow an argument to another device or dtype, and must then be brought back."""

from __future__ import annotations

from collections.abc import Iterator

from thunder.core.proxies import TensorProxy

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.need import Need
from thunder_contracts.contracts.requirements import DEVICE_WORDS, NOTHING
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.demands import Demand


def moved_outputs(call: Call) -> Iterator[tuple[TensorProxy, Demand]]:
    if call.decided_late:
        # Any argument may move, so any output may.
        if len({tensor.device.device_str() for tensor in call.tensors}) > 1:
            yield from ((promise.output, Demand(0, NOTHING, Need(), False)) for promise in call.promises)
        return
    placed = [demand for demand in call.demands if any(map(demand.requirement.has, DEVICE_WORDS))]
    for promise in call.promises:
        for demand in placed:
            device = min(demand.need.devices, default=call.tensors[demand.slot].device.device_str())
            if device != promise.output.device.device_str():
                yield promise.output, demand
                break


def cast_outputs(call: Call) -> Iterator[tuple[TensorProxy, Demand]]:
    if call.decided_late:
        if len({tensor.dtype for tensor in call.tensors if _thunder.is_inexact(tensor)}) > 1:
            yield from ((promise.output, Demand(0, NOTHING, Need(), False)) for promise in call.promises)
        return
    for promise in call.promises:
        for demand in call.demands:
            if demand.need.dtypes and promise.output.dtype == call.tensors[demand.slot].dtype:
                yield promise.output, demand
                break
