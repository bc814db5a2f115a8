"""`cuda_graphs="auto"`: a trace runs as it is and times itself, and hands over to its graphs where they pay."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any
from weakref import WeakSet

import torch
from thunder.core.proxies import FutureTensorProxy, TensorProxy
from thunder.core.trace import TraceCtx
from torch.distributed import ProcessGroup

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.graphs import policy
from thunder_contracts.graphs.capture import with_graphs
from thunder_contracts.graphs.layers import Layers
from thunder_contracts.graphs.region import Region
from thunder_contracts.graphs.variants import with_variants
from thunder_contracts.ir.primitives import LIBRARY_CALLS, primitives
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.sizes import Symbols
from thunder_contracts.ir.symbols import executor, with_bsyms
from thunder_contracts.plan.costs import TOO_LARGE_TO_COPY
from thunder_contracts.plan.plan import direction_of
from thunder_contracts.state import TraceState

logger = logging.getLogger("thunder_contracts")

FIRST_REVIEW = 5
"""The call before which graphs are first considered. The two before it are timed, and the first two compile."""
TIMED_CALLS = 2
REVIEW_EVERY = 32

_graphed: WeakSet[Schedule] = WeakSet()


def capture_where_it_pays(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Return `trace` with a first bound symbol that may hand a call to its graphs, and a last that stops the clock."""
    is_forward = direction_of(trace) == "forward"
    backward = _compilation.pending_backward() if is_forward else None
    schedule = _schedule_for(trace, backward, state) if is_forward else _tagged(trace)
    if schedule is None:
        return trace
    if backward:
        backward.tags.add(schedule)
    graphed = _Graphed(trace, state, schedule, unwraps=is_forward and not backward)
    *bsyms, ending = trace.bound_symbols
    stop = _thunder.operator(executor, "stop_clock", schedule.stop_clock).bind(output=None)
    timed = with_bsyms(trace, [*bsyms, stop, ending])
    choose = partial(schedule.before_forward if is_forward else schedule.before_backward, graphed)
    return with_variants(timed, "graphs", choose, "CUDA graphs run instead, once they are found to pay")


def _tagged(backward: TraceCtx) -> Schedule | None:
    return next((tag for tag in backward.tags if isinstance(tag, Schedule)), None)


def _schedule_for(forward: TraceCtx, backward: TraceCtx | None, state: TraceState) -> Schedule | None:
    """Return a function's schedule, or None if it has collectives, or runs on several GPUs or none."""
    traces = [forward, *filter(None, [backward])]
    bsyms = [bsym for trace in traces for bsym in trace.bound_symbols]
    devices = {t.device.index for bsym in bsyms for t in tensors_in(bsym.output) if t.device.type == "cuda"}
    if len(devices) != 1 or any(isinstance(a, (ProcessGroup, FutureTensorProxy)) for b in bsyms for a in b.flat_args):
        return None
    promises = (promise for planned in state.plan(forward).calls for promise in planned.call.promises)
    made = [promise.output for promise in promises if not promise.aliases]
    inside = [p.output for bsym in bsyms for p in primitives(bsym) if p.sym.id in LIBRARY_CALLS]
    returned = [forward.bound_symbols[-1].args[0]["output"], backward and backward.bound_symbols[-1].args]
    symbols = state.symbols or Symbols(None)
    bytes_of = symbols.function_of([list(map(_bytes, tensors_in(group))) for group in (made, inside, returned)])

    @lru_cache(maxsize=policy.WINDOW)
    def estimate(sizes: tuple[int, ...]) -> tuple[int, int]:
        made, inside, returned = bytes_of(*sizes)
        held = sum(made) + sum(returned) + 2 * max(inside, default=0)
        return held, sum(size for size in returned if size < TOO_LARGE_TO_COPY)

    names = [parameter for parameter, _ in forward.siginfo().args]
    positions = [names.index(proxy.name) for proxy in symbols.used.values()]
    return Schedule(min(devices), estimate, positions, state.shared(Layers))


def _bytes(tensor: TensorProxy) -> int:
    return math.prod(_thunder.shape_of(tensor)) * tensor.dtype.bytes


class _Graphed:
    """One pass with its CUDA graphs. It is partitioned into them when it is first wanted."""

    def __init__(self, trace: TraceCtx, state: TraceState, schedule: Schedule, unwraps: bool) -> None:
        self._trace, self._state, self._schedule, self._unwraps = trace, state, schedule, unwraps

    @cached_property
    def function(self) -> Callable[..., Any] | None:
        trace, regions = with_graphs(self._trace, self._state, self._schedule.allows_capture)
        self._schedule.regions += regions
        return _compilation.function_of(trace, self._unwraps) if regions else None


class _Lap:
    """The time of one pass on the host, and from its first kernel to its last on the GPU."""

    def __init__(self, call: int, stream: torch.cuda.Stream) -> None:
        self.call, self._stream = call, stream
        self._first, self._last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._first.record(stream)
        self._start = time.perf_counter()

    def stop(self) -> None:
        self.host_seconds = time.perf_counter() - self._start
        self._last.record(self._stream)

    def gpu_seconds(self) -> float:
        """Return the time on the GPU without waiting: infinity if it is still behind, and so is not the idle side."""
        return self._first.elapsed_time(self._last) / 1000 if self._last.query() else float("inf")


class Schedule:
    """Says whether a forward and its backward run as graphs now, and reviews that from time to time.

    Args:
        device: The index of their GPU.
        estimate: For some values of the symbols, the bytes that their graphs would keep, and would copy out each step.
        positions: Where those values are among forward's arguments.
        layers: How many layers share them. Each would keep and copy that much.
    """

    def __init__(
        self, device: int, estimate: Callable[..., tuple[int, int]], positions: list[int], layers: Layers
    ) -> None:
        self.regions: list[Region] = []
        self.device, self._estimate, self._positions, self._layers = device, estimate, positions, layers
        self._held = self._copied = 0
        self._recent, self._repeats = policy.RecentSizes(), True
        self._buffers = 0
        self._has_run = self._is_graphed = False
        self._calls, self._next_review = 0, FIRST_REVIEW
        self._caller, self._host_seconds = 0, 0.0
        self._running: dict[int, _Lap] = {}
        self._laps: deque[_Lap] = deque(maxlen=4 * TIMED_CALLS)

    @property
    def held(self) -> int:
        return self._held * self._layers.count + self._buffers

    def before_forward(self, graphed: _Graphed, *args: Any) -> Callable[..., Any] | None:
        if not self._has_run:
            self._has_run = True
            self._held, self._copied = self._estimate(self._sizes_in(args))
            _make_room(self.device, self.held)
        if _torch.current_stream(self.device) or _torch.has_modes_or_saved_tensor_hooks():
            return None
        if self._positions and not self._note_sizes(self._sizes_in(args)):
            return None
        self._calls += 1
        self._caller = threading.get_ident()
        if self._calls >= self._next_review:
            self._review()
        return self.before_backward(graphed)

    def before_backward(self, graphed: _Graphed, *args: Any) -> Callable[..., Any] | None:
        if not self._repeats or _torch.current_stream(self.device) or _torch.has_modes_or_saved_tensor_hooks():
            return None
        if self._is_graphed:
            return graphed.function
        if self._calls >= self._next_review - TIMED_CALLS:
            self._running[threading.get_ident()] = _Lap(self._calls, torch.cuda.default_stream(self.device))
        return None

    def stop_clock(self) -> None:
        lap = self._running.pop(threading.get_ident(), None) if self._running else None
        if lap and not _torch.current_stream(self.device):
            lap.stop()
            self._laps.append(lap)

    def allows_capture(self, copied: int) -> bool:
        """Return whether a region may be captured now, with buffers for `copied` bytes of its arguments."""
        is_allowed = policy.is_cheap(copied, self._host_seconds) and not self._risk(_held_on(self.device) + copied)
        self._buffers += copied * is_allowed
        return is_allowed

    def release(self) -> None:
        """Run without graphs, and give their memory back once nothing that they saved is left."""
        self._is_graphed, self._next_review = False, 4 * self._calls
        _graphed.discard(self)
        for region in self.regions:
            region.release()

    def _sizes_in(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple([args[position] for position in self._positions])

    def _note_sizes(self, sizes: tuple[int, ...]) -> bool:
        """Return whether these sizes are worth graphs. Only such calls are counted and timed."""
        repeating = self._recent.repeating_after(sizes)
        self._repeats = sizes in repeating
        if self._repeats:
            held, copied = zip(*map(self._estimate, repeating))
            self._held, self._copied = max(sum(held), self._held * self._is_graphed), max(copied)
        return self._repeats

    def _review(self) -> None:
        if self._is_graphed:
            self._next_review = self._calls + REVIEW_EVERY * self._layers.count
            replays, plain = map(sum, zip((0, 0), *(region.latest_runs() for region in self.regions)))
            if not self.regions or plain >= max(replays, 1):
                self.release()
            _make_room(self.device, 0)
        elif obstacle := self._obstacle():
            logger.info("No CUDA graphs after %d calls: %s.", self._calls, obstacle)
            self._next_review = 2 * self._calls
        else:
            self._is_graphed, self._next_review = True, self._calls + REVIEW_EVERY
            _graphed.add(self)

    def _obstacle(self) -> str | None:
        laps = list(self._laps)
        self._laps.clear()
        steps = [[lap for lap in laps if lap.call == call] for call in {lap.call for lap in laps}]
        self._host_seconds = min((sum(lap.host_seconds for lap in step) for step in steps), default=0)
        gpu_seconds = min((sum(lap.gpu_seconds() for lap in step) for step in steps), default=0)
        if not policy.pays(self._host_seconds, gpu_seconds, self._copied):
            return f"the host takes {self._host_seconds * 1000:.2f} ms, and the GPU {gpu_seconds * 1000:.2f}"
        if torch.cuda.get_allocator_backend() != "native" or not torch.cuda.memory_reserved(self.device):
            return "graphs need the pools of torch's caching allocator"
        return self._risk(_held_on(self.device) + self.held)

    def _risk(self, held: int) -> str | None:
        if policy.threads_at_risk(self._caller):
            return "another thread may be using the GPU"
        return None if policy.has_headroom(held, _unused_memory(self.device)) else "too little memory is unused"


def _held_on(device: int) -> int:
    return sum(schedule.held for schedule in list(_graphed) if schedule.device == device)


def _make_room(device: int, wanted: int) -> None:
    """Release every automatic graph on a GPU, if `wanted` more bytes would leave half of their headroom or less."""
    if not (held := _held_on(device)) or torch.cuda.is_current_stream_capturing():
        return
    if not policy.has_headroom(held, 2 * (_unused_memory(device) - wanted)):
        for schedule in [schedule for schedule in list(_graphed) if schedule.device == device]:
            schedule.release()


def _unused_memory(device: int) -> int:
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
