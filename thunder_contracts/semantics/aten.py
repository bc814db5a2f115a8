"""What is known of ATen's operators beyond their tags."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from thunder_contracts._compat import torch as _torch
from thunder_contracts._compat.fakes import TRITON_LAUNCH, Dispatched
from thunder_contracts.ir.in_torch import Kind

_KINDS = {
    Kind.POINTWISE: """
        _to_copy _unsafe_view abs add addcdiv addcmul arange atan2 bitwise_and bitwise_not bitwise_or bitwise_xor cat
        ceil clamp clamp_max clamp_min clone constant_pad_nd copy cos div elu empty empty_like eq erf exp expm1 fill
        flip floor full full_like ge gelu glu gt hardsigmoid hardswish hardtanh isnan le leaky_relu lerp log log1p
        log_sigmoid_forward logical_and logical_not logical_or lt masked_fill maximum minimum mish mul ne neg new_empty
        new_full new_ones new_zeros ones ones_like pow reciprocal relu repeat roll round rsqrt rsub scalar_tensor
        sigmoid sign silu sin softplus sqrt stack sub tanh threshold tril triu trunc where zero zeros zeros_like
        """,
    Kind.FUSIBLE: """
        _log_softmax _softmax all amax amin any binary_cross_entropy_with_logits linalg_vector_norm logsumexp mean
        mse_loss sum var
        """,
    Kind.CHEAP: """
        _adaptive_avg_pool2d _prelu_kernel _unsafe_index _weight_norm_interface adaptive_max_pool2d aminmax argmax
        argmin avg_pool2d avg_pool3d bucketize col2im complex cummax cummin cumsum diag_embed embedding eye floor_divide
        gather grid_sampler_2d huber_loss im2col index_add index_copy index_select linspace logcumsumexp max
        max_pool2d_with_indices min native_batch_norm native_group_norm native_layer_norm nll_loss_forward pixel_shuffle
        pixel_unshuffle polar reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d scatter scatter_add
        select_scatter slice_scatter smooth_l1_loss soft_margin_loss sort std std_mean topk upsample_bicubic2d
        upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d var_mean
        """,
    Kind.CAPTURABLE: """
        _assert_async _native_batch_norm_legit addbmm addmm addmv baddbmm bernoulli bmm convolution cumprod dot
        exponential mm mv native_dropout prod rand rand_like randint randint_like randn randn_like uniform
        """,
}
"""Inductor gets only what the operator sweep has shown it to compute as eager does. For special values it differs in
`remainder`, `logit`, `acosh` and others, so any pointwise operator that is not named here is `CHEAP`."""
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_UNFUSED_ON_INTEGERS = ("div", "pow")
"""torch raises for a zero divisor or a negative exponent, and Inductor does not."""


def kind_of(call: Dispatched) -> Kind:
    if call.op is TRITON_LAUNCH:
        return Kind.CAPTURABLE
    devices = {tensor.device for tensor in (*call.inputs, *call.outputs)}
    if not call.is_aten or len(devices) > 1 or _fills_from_a_tensor(call):
        return Kind.OPAQUE
    name = call.name.removeprefix("_foreach_").removesuffix("_")
    is_pointwise = "pointwise" in call.tags or call.name.startswith("_foreach_")
    kind = _KIND_OF.get(name, Kind.POINTWISE if call.is_view else Kind.CHEAP if is_pointwise else Kind.OPAQUE)
    is_exact = not any(tensor.is_floating_point() for tensor in call.outputs)
    if call.kwargs.get("rounding_mode") or (name in _UNFUSED_ON_INTEGERS and is_exact) or reads_strides(call):
        return max(kind, Kind.CHEAP)
    return max(kind, Kind.CAPTURABLE) if draws(call) else kind


def _fills_from_a_tensor(call: Dispatched) -> bool:
    """Return whether `call` is a `masked_fill` whose value is a tensor, which torch reads on the host."""
    return call.name.startswith("masked_fill") and isinstance(call.args[-1], Tensor)


def draws(call: Dispatched) -> bool:
    """Return whether `call` is tagged as taking random numbers. Only ATen's operators have that tag."""
    return "nondeterministic_seeded" in call.tags


def reads_strides(call: Dispatched) -> bool:
    """Return whether the result may depend on the arguments' strides. Inductor assumes that of custom operators too."""
    return call.name.startswith("as_strided") if call.is_aten else "flexible_layout" not in call.tags


def is_read(argument: Tensor, calls: Sequence[Dispatched]) -> bool:
    """Return whether any of `calls` gets `argument`. One that only gives a dtype or a shape has no gradient."""
    return any(tensor.untyped_storage() is argument.untyped_storage() for call in calls for tensor in call.inputs)


def may_alias(result: Tensor, calls: Sequence[Dispatched]) -> bool:
    """Return whether a new result of `calls` could share an argument's memory on other strides.

    A composite operator dispatches `clone` or `_unsafe_view` where the strides do not allow it a view.
    """
    makers = (call for call in calls if any(t.untyped_storage() is result.untyped_storage() for t in call.outputs))
    if (first := next(makers, None)) is None:
        return True
    return first.name in ("_unsafe_view", "clone") or not (first.is_aten or _torch.is_torch_operator(first.op))


def _sliced(a: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    return Tensor.__getitem__, (a, (*[slice(None)] * (dim % a.ndim), slice(start, end, step))), {}


def _cast(a: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Any:
    is_plain = options.get("memory_format") in (None, torch.preserve_format) and dtype not in (None, a.dtype)
    return (Tensor.to, (a, dtype), {}) if is_plain else None


def _as(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (function, args, kwargs)


_SAME_NAME = """
    detach diagonal expand permute select split squeeze t transpose unbind unsqueeze view view_as_complex view_as_real
    """
SPELLINGS: dict[str, Callable[..., tuple[Callable[..., Any], Any, Any] | None]] = {
    **{name: _as(getattr(Tensor, name, None) or getattr(torch, name)) for name in _SAME_NAME.split()},
    "alias": lambda a: (Tensor.view, (a, a.shape), {}),
    "_unsafe_view": _as(Tensor.reshape),
    "_to_copy": _cast,
    "slice": _sliced,
    "split_with_sizes": _as(Tensor.split),
    "mm": _as(torch.matmul),
    "bmm": _as(torch.matmul),
    "addmm": _as(torch.addmm),
}
"""For views, casts and products, the call that Thunder knows them by. A function that Thunder lacks is traced by these
if it dispatches no others, so that the planner can follow its views, and executors get its products."""
