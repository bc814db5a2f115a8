"""Build cuDNN's execution plans, keep the latest, and run them."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cache, lru_cache
from typing import Any

import cudnn
import torch

from thunder_contracts import _compat
from thunder_contracts.cudnn.problem import Problem, Window, row_major

CACHED_PLANS = 256
"""How many plans each pass keeps."""


class Uid(IntEnum):
    """The number under which a graph knows each tensor."""

    Q = auto()
    K = auto()
    V = auto()
    OUT = auto()
    GRAD_OUT = auto()
    STATS = auto()
    BIAS = auto()
    SEED = auto()
    OFFSET = auto()
    QUERY_LENGTHS = auto()
    KEY_LENGTHS = auto()
    GRAD_Q = auto()
    GRAD_K = auto()
    GRAD_V = auto()
    GRAD_BIAS = auto()


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Any
    device: torch.device
    workspace_bytes: int
    results: tuple[Window, ...]
    skips_padding: bool

    def run(self, pointers: dict[Uid, int]) -> None:
        """Queue the kernels on the device's current stream."""
        if torch.cuda.is_current_stream_capturing():
            _captured.add(self)
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.device)
        with _lock, torch.cuda.device(self.device.index):
            _compat.run_cudnn_graph(self.graph, pointers, workspace.data_ptr(), _handle(self.device.index))


# A CUDA graph replays a plan's kernels, so those plans must outlive the cache.
_captured: set[Plan] = set()

# A handle holds a stream, so the threads that share it take turns. They only queue work.
_lock = threading.Lock()


@cache
def _create_handle(index: int) -> Any:
    return cudnn.create_handle()


def _handle(device: int) -> Any:
    """Return the device's handle, set to its current stream. Hold the lock, and make the device current."""
    handle = _create_handle(device)
    cudnn.set_stream(handle, _compat.current_stream(device))
    return handle


@lru_cache(maxsize=CACHED_PLANS)
def forward_plan(problem: Problem) -> Plan:
    """Return the plan whose results are the output and the statistics."""
    with _lock, torch.cuda.device(problem.device):
        graph = _Graph(problem, with_bias_gradient=False)
        out, stats = graph.cudnn.sdpa(**graph.common_arguments(), generate_stats=problem.extra)
        graph.output(out, Uid.OUT, problem.output(), problem.dtype)
        if problem.extra:
            graph.output(stats, Uid.STATS, problem.statistics(), torch.float32)
        return graph.build(problem.output(), problem.statistics())


@lru_cache(maxsize=CACHED_PLANS)
def backward_plan(problem: Problem) -> Plan:
    """Return the plan whose results are the gradients of query, key and value."""
    with _lock, torch.cuda.device(problem.device):
        graph = _Graph(problem, with_bias_gradient=problem.extra)
        arguments = graph.common_arguments()
        if problem.bias and problem.extra:
            shape = problem.described_bias(True).shape
            arguments["dBias"] = graph.tensor(Uid.GRAD_BIAS, row_major(shape), problem.bias[2])
        gradients = graph.cudnn.sdpa_backward(
            **arguments,
            o=graph.tensor(Uid.OUT, problem.operand(3), problem.dtype),
            dO=graph.tensor(Uid.GRAD_OUT, problem.operand(4), problem.dtype),
            stats=graph.tensor(Uid.STATS, problem.statistics(), torch.float32),
            use_deterministic_algorithm=problem.deterministic,
        )
        windows = [problem.gradient(index) for index in range(3)]
        for tensor, uid, window in zip(gradients, (Uid.GRAD_Q, Uid.GRAD_K, Uid.GRAD_V), windows):
            graph.output(tensor, uid, window, problem.dtype)
        return graph.build(*windows)


class _Graph:
    def __init__(self, problem: Problem, with_bias_gradient: bool) -> None:
        self.problem, self._with_bias_gradient = problem, with_bias_gradient
        self._skips_padding = problem.skips_padding(with_bias_gradient)
        self.cudnn = cudnn.pygraph(
            io_data_type=cudnn.data_type.HALF if problem.dtype is torch.float16 else cudnn.data_type.BFLOAT16,
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=_handle(problem.device.index),
        )

    def tensor(self, uid: Uid, window: Window, dtype: torch.dtype) -> Any:
        return self.cudnn.tensor(dim=window.shape, stride=window.strides, data_type=dtype, name=uid.name, uid=int(uid))

    def output(self, tensor: Any, uid: Uid, window: Window, dtype: torch.dtype) -> None:
        tensor.set_output(True).set_dim(window.shape).set_stride(window.strides).set_data_type(dtype).set_uid(int(uid))

    def common_arguments(self) -> dict[str, Any]:
        problem = self.problem
        arguments = {
            name: self.tensor(uid, problem.operand(index), problem.dtype)
            for index, (name, uid) in enumerate({"q": Uid.Q, "k": Uid.K, "v": Uid.V}.items())
        }
        arguments["attn_scale"] = problem.operand(0).shape[3] ** -0.5 if problem.scale is None else float(problem.scale)
        if problem.is_causal:
            arguments["diagonal_band_right_bound"] = 0
        if problem.bias:
            arguments["bias"] = self.tensor(Uid.BIAS, problem.described_bias(self._with_bias_gradient), problem.bias[2])
        if self._skips_padding:
            lengths = row_major((problem.operand(0).shape[0], 1, 1, 1))
            arguments["use_padding_mask"] = True
            arguments["seq_len_q"] = self.tensor(Uid.QUERY_LENGTHS, lengths, torch.int32)
            arguments["seq_len_kv"] = self.tensor(Uid.KEY_LENGTHS, lengths, torch.int32)
        if problem.dropout_p:
            state = (self.tensor(uid, row_major((1, 1, 1, 1)), torch.int64) for uid in (Uid.SEED, Uid.OFFSET))
            arguments["dropout"] = (float(problem.dropout_p), *state)
        return arguments

    def build(self, *results: Window) -> Plan:
        self.cudnn.build([cudnn.heur_mode.A])
        return Plan(self.cudnn, self.problem.device, self.cudnn.get_workspace_size(), results, self._skips_padding)
