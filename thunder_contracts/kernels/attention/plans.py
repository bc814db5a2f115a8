"""Build cuDNN's execution plans, keep the latest, and run them."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any

import cudnn
import torch

from thunder_contracts._compat import cudnn as _cudnn
from thunder_contracts._compat import torch as _torch
from thunder_contracts.fixups.keep_alive import keep_alive
from thunder_contracts.ir.strides import round_up
from thunder_contracts.kernels.attention import padding
from thunder_contracts.kernels.attention.declined import InTorch, is_declined
from thunder_contracts.kernels.attention.problem import Buffer, Problem, Window, row_major

CACHED_PLANS = 256
"""How many plans each pass keeps."""
_WORKSPACE_ALIGNMENT = 512
"""What an allocation of its own would have."""


class Place(IntEnum):
    """Where a tensor is among those of a call: first the arguments, then the results, and last the scratch memory."""

    Q = 0
    K = auto()
    V = auto()
    BIAS = auto()
    RNG = auto()
    OUT = auto()
    STATS = auto()
    GRAD_OUT = auto()
    GRAD_Q = auto()
    GRAD_K = auto()
    GRAD_V = auto()
    GRAD_BIAS = auto()
    LENGTHS = -2
    """The plan's own constant lengths, if it has any."""
    SCRATCH = -1
    """Holds the lengths, if any, and then cuDNN's workspace."""


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Any
    device: int
    buffers: tuple[Buffer | None, ...]
    """What a call allocates: the results and the scratch memory."""
    workspace_offset: int
    pointers: tuple[tuple[int, int, int], ...]
    """For each tensor of the graph: its uid, the place of the tensor that it lies in, and how many bytes in."""
    padding: tuple[Callable[..., None], Callable[[list[int]], Any]] | None
    """The launcher that finds the padding, and what picks its addresses."""
    lengths: torch.Tensor | None

    def run(self, *arguments: torch.Tensor | None) -> list[torch.Tensor | None]:
        """Queue the kernels on the device's current stream, and return the results."""
        with _torch.device_guard(self.device):
            stream = _torch.current_stream(self.device)
            if stream and torch.cuda.is_current_stream_capturing():  # The default stream cannot capture.
                keep_alive(self)
            made = [buffer and _torch.empty_on_current_gpu(*buffer) for buffer in self.buffers]
            addresses = [
                0 if tensor is None else tensor.data_ptr()
                for tensor in (*arguments, *made[:-1], self.lengths, made[-1])
            ]
            pointers = {uid: addresses[place] + offset for uid, place, offset in self.pointers}
            workspace = addresses[-1] + self.workspace_offset
            if self.padding:
                launch, pick = self.padding
                launch(stream, *pick(addresses))
            with _lock:
                _cudnn.run_graph(self.graph, pointers, workspace, _handle(self.device, stream))
        return made[:-1]


# A handle holds a stream, so the threads that share it take turns. They only queue work.
_lock = threading.Lock()


@cache
def _create_handle(index: int) -> Any:
    return _cudnn.create_handle()


def _handle(device: int, stream: int) -> Any:
    """Return the device's handle, set to `stream`. Hold the lock, and make the device current."""
    handle = _create_handle(device)
    _cudnn.set_stream(handle, stream)
    return handle


@lru_cache(maxsize=CACHED_PLANS)
def forward_plan(problem: Problem) -> Plan | InTorch:
    """Return the plan that takes the tensors up to `Place.RNG`."""
    if is_declined(problem):
        return InTorch(problem)
    with _lock, torch.cuda.device(problem.device):
        graph = _Graph(problem, with_bias_gradient=False)
        out, stats = graph.cudnn.sdpa(**graph.common_arguments(), generate_stats=problem.extra)
        graph.output(out, Place.OUT, problem.output(), problem.dtype)
        if problem.extra:
            graph.output(stats, Place.STATS, problem.statistics(), torch.float32)
        return graph.build(problem.forward_results(), padding.forward_launcher)


@lru_cache(maxsize=CACHED_PLANS)
def backward_plan(problem: Problem) -> Plan | InTorch:
    """Return the plan that takes the tensors up to `Place.GRAD_OUT`."""
    if is_declined(problem):
        return InTorch(problem)
    with _lock, torch.cuda.device(problem.device):
        graph = _Graph(problem, with_bias_gradient=problem.extra, with_lengths=problem.needs_lengths())
        arguments = graph.common_arguments()
        if problem.bias and problem.extra:
            shape = problem.described_bias(True).shape
            arguments["dBias"] = graph.tensor(Place.GRAD_BIAS, row_major(shape), problem.bias[2])
        gradients = graph.cudnn.sdpa_backward(
            **arguments,
            o=graph.tensor(Place.OUT, problem.operand(3), problem.dtype),
            dO=graph.tensor(Place.GRAD_OUT, problem.operand(4), problem.dtype),
            stats=graph.tensor(Place.STATS, problem.statistics(), torch.float32),
            use_deterministic_algorithm=problem.deterministic,
        )
        for index, (tensor, place) in enumerate(zip(gradients, (Place.GRAD_Q, Place.GRAD_K, Place.GRAD_V))):
            graph.output(tensor, Place.GRAD_Q if problem.packed else place, problem.gradient(index), problem.dtype)
        return graph.build(problem.backward_results(), padding.backward_launcher, Place.GRAD_K, Place.GRAD_V)


def has_plans(problem: Problem, trains: bool) -> bool:
    """Return whether cuDNN has kernels for a problem as backward has it, and for its forward."""
    try:
        with _torch.real_tensors():
            forward_plan(problem._replace(operands=problem.operands[:3], extra=trains))
            if trains:
                backward_plan(problem._replace(orders=(None,) * 3))
    except cudnn.cudnnGraphNotSupportedError:
        return False
    return True


def _full_lengths(problem: Problem) -> torch.Tensor:
    lengths = torch.tensor(
        [[problem.operand(0).shape[2]], [problem.operand(1).shape[2]]], dtype=torch.int32, device="cpu"
    )
    return lengths.expand(problem.lengths().shape).contiguous().to(problem.device)


class _Graph:
    def __init__(self, problem: Problem, with_bias_gradient: bool, with_lengths: bool = False) -> None:
        self.problem, self._with_bias_gradient = problem, with_bias_gradient
        self._skips_padding = problem.skips_padding(with_bias_gradient)
        self._lengths = _full_lengths(problem) if with_lengths and not self._skips_padding else None
        self._pointers: list[tuple[int, int, int]] = []
        self.cudnn = _cudnn.Graph(
            io_data_type=cudnn.data_type.HALF if problem.dtype is torch.float16 else cudnn.data_type.BFLOAT16,
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=_handle(problem.device, _torch.current_stream(problem.device)),
        )

    def tensor(self, place: Place, window: Window, dtype: torch.dtype) -> Any:
        uid = self._new_uid(place, window, dtype)
        return self.cudnn.tensor(dim=window.shape, stride=window.strides, data_type=dtype, name=place.name, uid=uid)

    def output(self, tensor: Any, place: Place, window: Window, dtype: torch.dtype) -> None:
        uid = self._new_uid(place, window, dtype)
        tensor.set_output(True).set_dim(window.shape).set_stride(window.strides).set_data_type(dtype).set_uid(uid)

    def _new_uid(self, place: Place, window: Window, dtype: torch.dtype) -> int:
        uid = len(self._pointers) + 1
        self._pointers.append((uid, place.value, window.offset * dtype.itemsize))
        return uid

    def common_arguments(self) -> dict[str, Any]:
        problem = self.problem
        arguments = {
            place.name.lower(): self.tensor(place, problem.operand(place), problem.dtype)
            for place in (Place.Q, Place.K, Place.V)
        }
        arguments["attn_scale"] = problem.softmax_scale()
        if problem.is_causal:
            arguments["diagonal_band_right_bound"] = 0
        if problem.bias:
            bias = problem.described_bias(self._with_bias_gradient)
            arguments["bias"] = self.tensor(Place.BIAS, bias, problem.bias[2])
        if self._skips_padding or self._lengths is not None:
            place = Place.SCRATCH if self._skips_padding else Place.LENGTHS
            row = row_major((problem.operand(0).shape[0], 1, 1, 1))
            arguments["use_padding_mask"] = True
            for name, offset in (("seq_len_q", 0), ("seq_len_kv", problem.lengths().strides[0])):
                arguments[name] = self.tensor(place, row._replace(offset=offset), torch.int32)
        if problem.dropout_p:  # The seed and the offset lie 16 bytes apart, so that both are aligned.
            state = (self.tensor(Place.RNG, Window((1,) * 4, (1,) * 4, offset), torch.int64) for offset in (0, 2))
            arguments["dropout"] = (float(problem.dropout_p), *state)
        return arguments

    def build(
        self, results: tuple[Buffer | None, ...], launcher: Callable[[Problem], Callable[..., None]], *cleared: Place
    ) -> Plan:
        self.cudnn.build([cudnn.heur_mode.A])
        offset, finder = 0, None
        if self._skips_padding:
            offset = round_up(math.prod(self.problem.lengths().shape) * torch.int32.itemsize, _WORKSPACE_ALIGNMENT)
            finder = launcher(self.problem), itemgetter(Place.BIAS, Place.SCRATCH, *cleared)
        scratch = Buffer((offset + self.cudnn.get_workspace_size(),), (1,), torch.uint8)
        return Plan(
            self.cudnn, self.problem.device, (*results, scratch), offset, tuple(self._pointers), finder, self._lengths
        )
