"""The private parts of torch's tensors, allocator and dispatcher."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import compress
from types import FunctionType
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.nn import attention
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def fake_tensors() -> AbstractContextManager[Any]:
    mode = FakeTensorMode()
    mode.cache_enabled = False  # Its cache is global, and keeps an entry for every layout.
    return mode


def real_tensors() -> AbstractContextManager[Any]:
    return unset_fake_temporarily()


def may_alias(op: torch._ops.OpOverload) -> bool:
    """Return whether an ATen operator writes to an argument, or returns a view of one."""
    return op.__name__.startswith("_unsafe_view") or any(argument.alias_info for argument in op._schema.arguments)


def is_torch_operator(function: object) -> bool:
    return isinstance(function, torch._ops.OpOverload)


def definition_of(value: object) -> tuple[str, Callable[..., Any]] | None:
    """Return the name and the Python function of a `torch.library.custom_op`, or None for any other value."""
    value = value.overloadpacket if isinstance(value, torch._ops.OpOverload) else value
    if isinstance(value, torch._ops.OpOverloadPacket):
        value = OPDEFS.get(value._qualified_op_name)
    return (value._qualname, value._init_fn) if isinstance(value, CustomOpDef) else None


def current_stream(device: int) -> int:
    """Return the handle of a device's current stream, without the cost of making a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device)


device_guard = torch.cuda._DeviceGuard
"""`torch.cuda.device`, for an index alone."""

empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
"""Inductor's allocation, which skips the dispatcher. It takes a shape and strides, as plain tuples, and a dtype."""


def user_counter(storages: Sequence[torch.UntypedStorage]) -> Callable[[], int]:
    """Return a fast count of all that holds these storages. The caller keeps them alive."""
    handles = [storage._cdata for storage in storages]
    return lambda: sum(map(torch._C._storage_Use_Count, handles))


def unowned(storage: torch.UntypedStorage, keeping: object = None) -> torch.UntypedStorage:
    """Return a storage at the same address that owns no memory. `keeping` lives as long as any tensor on it."""
    twin = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    twin.keeping = keeping  # type: ignore[attr-defined]
    return twin  # type: ignore[return-value]


def has_modes_or_saved_tensor_hooks() -> bool:
    """Return whether the caller watches each operator, or decides what becomes of saved tensors."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._autograd._top_saved_tensors_default_hooks(True))


keeps_saved_tensors = torch._C._autograd._get_current_graph_task_keep_graph
"""Returns false only inside a backward pass without `retain_graph`."""

_SETTINGS = """
    _get_blas_preferred_backend _get_linalg_preferred_backend _cuda_tunableop_is_enabled _get_sm_carveout_experimental
    _get_cublas_allow_fp16_accumulation _get_cublas_allow_fp16_reduced_precision_reduction
    _get_cublas_allow_bf16_reduced_precision_reduction _get_cudnn_enabled _get_cudnn_benchmark _get_cudnn_deterministic
    _get_cudnn_sdp_enabled _get_flash_sdp_enabled _get_mem_efficient_sdp_enabled
    _get_math_sdp_enabled _get_math_sdp_allow_fp16_bf16_reduction _get_deterministic_algorithms
    _get_deterministic_algorithms_warn_only _get_deterministic_fill_uninitialized_memory get_default_dtype
    """
_getters = [getattr(torch._C, name) for name in _SETTINGS.split()]
if hasattr(torch._C, "_get_fa3_sdp_enabled"):  # From torch 2.11.
    _getters.append(torch._C._get_fa3_sdp_enabled)
_getters.append(lambda: tuple(torch._C._get_sdp_priority_order()))
_getters += [partial(torch._C._get_fp32_precision_getter, "cuda", op) for op in ("matmul", "conv", "rnn")]


is_deterministic = torch._C._get_deterministic_algorithms


def kernel_settings() -> tuple[Any, ...]:
    """Return each of torch's global settings that decides which kernel an operator launches on a GPU."""
    return tuple([getter() for getter in _getters])


def layout_checker(tensors: Sequence[torch.Tensor], any_size: bool = False) -> Callable[..., bool]:
    """Return a fast test that tensors have these types and flags, under the same inference mode.

    They must also have these sizes and strides, unless `any_size` will do.
    """
    # TensorGuards fails any call that holds one tensor twice, so repeats go to a checker of their own.
    firsts = {id(tensor): position for position, tensor in reversed(list(enumerate(tensors)))}
    is_first = [firsts[id(tensor)] == position for position, tensor in enumerate(tensors)]
    if not all(is_first):
        is_repeat = [not first for first in is_first]
        one, other = (layout_checker(list(compress(tensors, mask)), any_size) for mask in (is_first, is_repeat))
        return lambda *given: one(*compress(given, is_first)) and other(*compress(given, is_repeat))
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    if any_size:
        sizes = strides = [[None] * t.ndim for t in tensors]  # type: ignore[list-item]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[arg-type]


def is_inexact(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy tensors of one dtype. The one launch does not take the wider unsigned integers."""
    if len(targets) == 1 or targets[0].dtype in (torch.uint16, torch.uint32, torch.uint64):
        for target, source in zip(targets, sources):
            target.copy_(source)
    else:
        torch._foreach_copy_(targets, sources)


math_attention = torch._scaled_dot_product_attention_math
"""Attention as matrix products, with no switch to set that all threads share. Its first result is the output."""


def with_lazy_bits(tensor: torch.Tensor, *, conj: bool, neg: bool) -> torch.Tensor:
    tensor = tensor.conj() if conj else tensor
    return torch._neg_view(tensor) if neg else tensor


def abandon_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Tell the allocator that a capture into `pool` is over, which torch omits if CUDA rejects the capture."""
    torch._C._cuda_endAllocateToPool(device.index, pool)
    torch._C._cuda_releasePool(device.index, pool)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def keeping_version(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    return torch.autograd._unsafe_preserve_version_counter(tensor)  # type: ignore[attr-defined]


def running_autograd_node() -> Any:
    return torch._C._current_autograd_node()


@contextmanager
def autocast(state: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Have autocast on for just these types of device, with no cache of casts."""
    with ExitStack() as stack:
        for device in ("cpu", "cuda"):
            if device in state or torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, state.get(device), device in state, cache_enabled=False))
        yield


def has_autocast_kernel(name: str, device: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = (
        [getattr(packet, overload) for overload in packet.overloads()]
        if isinstance(packet, torch._ops.OpOverloadPacket)
        else []
    )
    key = f"Autocast{device.upper()}"
    names = (op.name() for op in overloads if torch._C._dispatch_has_kernel(op.name()))
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for name in names)


def is_custom_operator(function: object) -> bool:
    """Return whether `function` is an operator of `torch.library`, or of a C++ extension."""
    return isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)) and not str(function).startswith(
        ("aten.", "prims.")
    )


def allow_writes_to_function_output(tensor: torch.Tensor) -> None:
    """Lift autograd's ban on writing to a view that an `autograd.Function` returned, as an earlier subgraph does."""
    autograd = torch._C._autograd
    if tensor._base is not None and autograd._get_creation_meta(tensor) == autograd.CreationMeta.IN_CUSTOM_FUNCTION:
        autograd._set_creation_meta(tensor, autograd.CreationMeta.DEFAULT)


def overload_of(value: object) -> torch._ops.OpOverload | None:
    """Return the overload that a custom operator, its packet or its definition stands for, if there is just one."""
    if isinstance(value, CustomOpDef):
        return value._opoverload
    if isinstance(value, torch._ops.OpOverloadPacket) and len(value.overloads()) == 1:
        value = getattr(value, value.overloads()[0])
    return value if isinstance(value, torch._ops.OpOverload) and is_custom_operator(value) else None


def signature_of(op: torch._ops.OpOverload) -> inspect.Signature:
    def parameter(argument: Any) -> inspect.Parameter:
        kind = inspect.Parameter.KEYWORD_ONLY if argument.kwarg_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
        default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
        return inspect.Parameter(argument.name, kind, default=default)

    return inspect.Signature(list(map(parameter, op._schema.arguments)))


def written_by(op: torch._ops.OpOverload) -> tuple[str, ...]:
    return tuple(arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write)


def has_one_kernel(op: Any) -> bool:
    """Return whether a `custom_op` runs the function that defined it, on every device."""
    return len(OPDEFS[op.name()]._backend_fns) <= 1


def returns_views(op: torch._ops.OpOverload) -> bool:
    return any(result.alias_info for result in op._schema.returns)


OPERATOR_CALLS = torch._ops.OpOverload.__call__, torch._ops.OpOverloadPacket.__call__, CustomOpDef.__call__

profiled = torch._C._profiler._RecordFunctionFast
"""`record_function`, at next to no cost while no profiler runs."""


def attention_backends() -> tuple[Any, ...]:
    """Return the kernels that attention may use, as `sdpa_kernel` has them."""
    return tuple(attention._cur_sdpa_kernel_backends())


set_attention_backends = attention._sdpa_kernel


def shared_memory(tensors: Sequence[torch.Tensor]) -> tuple[int, ...] | None:
    """Return for each tensor the position of the first in its memory, or None if no two share any."""
    addresses = list(map(torch._C._data_address, tensors))  # type: ignore[attr-defined]
    return None if len(set(addresses)) == len(addresses) else tuple(map(addresses.index, addresses))


def is_torchs(function: object) -> bool:
    """Return whether `function` is one of torch's own, or one of Python's operators."""
    owner = getattr(function, "__objclass__", getattr(function, "__self__", None))
    owner = getattr(owner, "__objclass__", owner)  # The getter of a property.
    module = getattr(function, "__module__", None) or getattr(owner, "__module__", None) or ""
    return module.partition(".")[0] in ("torch", "_operator", "builtins") and not is_custom_operator(function)


def belongs_to_func(function: object) -> bool:
    """Return whether Dynamo records `function` for `torch.func`, or for other gradients inside a graph."""
    module, name = (getattr(function, attribute, None) or "" for attribute in ("__module__", "__name__"))
    is_transform = "functorch" in module and not isinstance(function, torch._ops.HigherOrderOperator)
    is_for_gradients = "dual" in name.split("_") or name == "_saved_tensors_hooks_disable"
    return (is_transform and name != "is_batchedtensor") or is_for_gradients or function is torch.autograd.grad


def without_overrides(function: Any) -> Callable[..., Any] | None:
    """If `function` is Python around attention, or only rearranges, return a twin that a mode can see inside."""
    if getattr(function, "__module__", None) == "einops.einops":
        return function
    if function is not torch.nn.functional.multi_head_attention_forward:
        return None
    names = {**function.__globals__, "has_torch_function": lambda tensors: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)
