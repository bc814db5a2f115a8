"""Partition a trace into as few CUDA graphs as its operators allow. This is pure, and names no executor.

Calls are put into stages that alternate between the host and a graph. Captured calls keep their order, and so do the
others; a call passes one of the other kind only if neither data nor memory links them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from thunder.core.proxies import FutureTensorProxy, NumberProxy, TensorProxy

from thunder_contracts.graphs import large
from thunder_contracts.ir.primitives import draws
from thunder_contracts.ir.symbols import kind_of
from thunder_contracts.ir.torch_kinds import draws_nothing
from thunder_contracts.plan.aliasing import Aliasing
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.conditions import may_hold, not_captured_because


@dataclass
class Group:
    """Calls that run together: as one graph on `device`, or plainly if that is None."""

    calls: list[Call]
    device: str | None


def partition(calls: Sequence[Call], aliasing: Aliasing, moving: set[str]) -> tuple[list[Group], dict[Call, str]]:
    """Return the groups in the order in which they run, and why each call outside the graphs is not captured.

    `moving` names the inputs that come at a new address on each call.
    """
    reasons = dict.fromkeys(large.calls_on_large_tensors(calls, aliasing, moving), large.REASON)
    reasons |= {call: reason for call in calls if (reason := _obstacle(call))}
    while True:
        groups = list(_groups(_stages(calls, aliasing, reasons)))
        split = [call for call in _split_collectives(groups) if call not in reasons]
        if not split:
            return groups, reasons
        reasons.update(dict.fromkeys(split, "a collective and its wait must share a graph, or both stay outside"))


def _devices(call: Call) -> set[str]:
    proxies = (*call.bsym.flat_proxy_args, *call.bsym.flat_proxy_outs)
    tensors = (proxy for proxy in proxies if isinstance(proxy, (TensorProxy, FutureTensorProxy)))
    return {tensor.device.device_str() for tensor in tensors if tensor.device.type != "meta"}


def _obstacle(call: Call) -> str | None:
    devices = _devices(call)
    if reason := not_captured_because(call):
        return reason
    if any(not device.startswith("cuda") for device in devices):
        return "it reads or makes a CPU tensor"
    if len(devices) > 1:
        return "it spans several GPUs"
    if any(isinstance(proxy, NumberProxy) and proxy.value is None for proxy in call.bsym.flat_proxy_args):
        return "it takes a number that was read from a tensor"
    return None


def _stages(calls: Sequence[Call], aliasing: Aliasing, reasons: dict[Call, str]) -> dict[int, list[Call]]:
    """Give each call the earliest stage that it can have: an odd one if it is captured, an even one if not."""
    stages = defaultdict(list)
    made: dict[str, int] = {}
    read: dict[object, int] = defaultdict(int)
    written: dict[object, int] = defaultdict(int)
    latest = {True: 0, False: 0}
    drawn = 0
    for call in calls:
        captured = call not in reasons
        memories = [aliasing.memory(tensor) for tensor in call.tensors]
        after = [
            latest[captured],
            *(made.get(aliasing.canonical(proxy).name, 0) for proxy in call.bsym.flat_proxy_args),
            *(written[memory] for memory in memories),
            *(read[memories[slot]] for slot in call.changed),
        ]
        if _may_draw(call):  # One seed must give the same numbers with graphs and without.
            after.append(drawn)
        barrier = not captured and _has_hidden_effects(call)
        stage = max(*after, latest[True] if barrier else 0)
        stage += stage % 2 != captured
        latest[captured] = stage
        drawn = stage if _may_draw(call) else drawn
        if barrier:
            latest[True] = stage
        for slot, memory in enumerate(memories):
            read[memory] = max(read[memory], stage)
            if slot in call.changed:
                written[memory] = stage
        made.update((proxy.name, stage) for proxy in call.bsym.flat_proxy_outs)
        stages[stage].append(call)
    return stages


def _has_hidden_effects(call: Call) -> bool:
    """Return whether `call` may matter to another in a way that their tensors do not show."""
    proxies = (*call.bsym.flat_proxy_args, *call.bsym.flat_proxy_outs)
    return call.contract is None or any(isinstance(proxy, FutureTensorProxy) for proxy in proxies)


def _may_draw(call: Call) -> bool:
    may_draw = draws(call.bsym) if kind_of(call.bsym) else not draws_nothing(call.bsym)
    return may_draw and bool(_devices(call) - {"cpu"})


def _groups(stages: dict[int, list[Call]]) -> Iterator[Group]:
    for stage, calls in sorted(stages.items()):
        groups = [Group([], None)]
        for call in calls:
            if stage % 2 and (device := min(_devices(call), default=None)):
                if groups[-1].device not in (None, device):
                    groups.append(Group([], None))
                groups[-1].device = device
            groups[-1].calls.append(call)
        yield from (group if any(map(_may_launch, group.calls)) else Group(group.calls, None) for group in groups)


def _may_launch(call: Call) -> bool:
    """Return whether `call` is worth a graph. Views are not, nor are fix-ups that may return their argument."""
    if call.contract and call.contract.is_idle and may_hold(call, call.contract.is_idle):
        return False
    makes_future = any(isinstance(proxy, FutureTensorProxy) for proxy in call.bsym.flat_proxy_outs)
    return makes_future or bool(call.written) or any(not (p.surely_aliases or p.as_on_meta) for p in call.promises)


def _split_collectives(groups: Sequence[Group]) -> Iterator[Call]:
    """Yield each collective and wait whose handle would cross the edge of a graph."""
    pending: dict[str, tuple[Call, Group]] = {}
    for group in groups:
        for call in group.calls:
            for future in (p for p in call.bsym.flat_proxy_args if isinstance(p, FutureTensorProxy)):
                start, first = pending.pop(future.name, (call, None))
                if first is not group:
                    yield from (start, call)
            pending.update(
                (p.name, (call, group)) for p in call.bsym.flat_proxy_outs if isinstance(p, FutureTensorProxy)
            )
    yield from (call for call, _ in pending.values())
