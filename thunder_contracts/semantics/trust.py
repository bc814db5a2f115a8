"""The calls for which Thunder's own formula is used. torch runs any other call, with torch's gradient.

A name is that of a symbol in `thunder.torch`. `tests/operator_sweep.py` compares each with eager, after the passes that
mend its formula.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from thunder.core import dtypes
from thunder.core.prims import OpTags
from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts._compat import entries as _entries
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.gradients import Gradients
from thunder_contracts.ir.primitives import is_elementwise, primitives
from thunder_contracts.ir.proxies import per_spatial_axis, static_shape, static_value, tensors_in
from thunder_contracts.ir.sizes import is_size, varies


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


ANY_DTYPE = _names(
    """
    atleast_1d atleast_2d atleast_3d cat clone contiguous expand expand_as flatten full_like movedim ones_like permute
    reshape squeeze stack t transpose unflatten unsqueeze view view_as view_as_complex view_as_real zeros_like
    """
)
"""These only move or make elements."""

REAL = _names(
    """
    _softmax _softmin abs acos acosh adaptive_avg_pool2d add addcmul all_tensor amax amin any_tensor argmax argmin
    argsort asin asinh atan atanh avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm bitwise_and bitwise_left_shift
    bitwise_not bitwise_or bitwise_right_shift bitwise_xor bmm chunk conv1d conv2d conv3d cos cosh cross_entropy cumsum
    digamma div dropout einsum embedding eq erf erfc erfinv exp exp2 expm1 floor_divide gather ge gelu getitem
    group_norm gt index_add index_copy index_select interpolate isfinite isinf isnan layer_norm le leaky_relu lgamma
    linear local_response_norm log log10 log1p log2 log_softmax logical_and logical_not logical_or logical_xor long lt
    masked_fill matmul max_pool2d maximum mean mse_loss mul multinomial nan_to_num ne neg nll_loss one_hot outer pad pow
    rand_like randn_like reciprocal relu repeat_interleave rms_norm rrelu rsqrt scaled_dot_product_attention scatter
    scatter_add select sign signbit silu sin sinh softplus softsign sort split sqrt square std sub sum tan tanh
    tanhshrink tensor_split threshold to topk tril triu true_divide unbind var where
    """
)
"""Thunder leaves the conjugates out of complex gradients, and cannot differentiate a complex slice."""

ONLY_WITHOUT_GRADIENT = _names(
    """
    addcdiv atan2 bernoulli ceil celu clamp copysign elu flip floor fmod glu hardshrink hardsigmoid hardswish
    hardtanh index_put ldexp lerp logsigmoid logsumexp minimum mish normalize prelu prod relu6 remainder round selu
    sigmoid softshrink torch_max trunc
    """
)
"""For real dtypes too. The gradient is missing, or differs at a bound, a tie, a zero, an overflow or a NaN."""

ONLY_WITH_FIXED_SIZES = _names("interpolate")
"""Their form is judged by their sizes. Any other formula that cannot take a `Size` raises, and torch runs that call."""

NO_FORMULA = _names(
    """
    all_reduce autograd_function_apply checkpoint cuda empty_like torch_type type_as wait
    """
)
"""These hold other calls, are another spelling of `to`, or have no values to compare."""


def _is_fixed(number: Any) -> bool:
    """Return whether `number` is the same in every call."""
    if isinstance(number, NumberProxy):
        return number.value is not None
    return not isinstance(number, TensorProxy) and not is_size(number)


def _is_inexact(value: Any) -> bool:
    return _thunder.is_inexact(value) if isinstance(value, TensorProxy) else isinstance(static_value(value), float)


def _is_bool(a: TensorProxy) -> bool:
    return dtypes.is_boolean_dtype(a.dtype)


def _has_known_alpha(a: Any, b: Any, alpha: Any = 1) -> bool:
    """Return whether `alpha` is known when tracing.

    Thunder takes 1 for an `alpha` that is read from a tensor, which is how Dynamo passes any float that varies.
    """
    return not isinstance(alpha, NumberProxy) or alpha.value is not None


def _rounds_no_float(a: Any, b: Any, rounding_mode: str | None = None, out: None = None) -> bool:
    """Return whether `div` has no rounding mode or no float operand. Thunder first rounds to the operands' dtype."""
    return rounding_mode is None or not (_is_inexact(a) or _is_inexact(b))


def _pads_from_the_front(a: TensorProxy, weight: TensorProxy, padding: Any, *options: Any) -> bool:
    """Return whether `padding_idx` is fixed and not negative. Thunder takes a negative one for none."""
    return _is_fixed(padding) and static_value(padding or 0) >= 0


def _has_a_fixed_exponent(a: Any, exponent: Any) -> bool:
    """Return whether the exponent is fixed and not zero. Where it and the base are zero, Thunder's gradient is NaN."""
    return _is_fixed(exponent) and static_value(exponent) != 0


def _names_axes(a: TensorProxy, dim: Any = None, **options: Any) -> bool:
    """Return whether `dim` is no bool. A bool in that place is torch's `unbiased`."""
    return not isinstance(static_value(dim), bool)


def _places_samples_exactly(a: TensorProxy, size: Any, scale: Any, mode: str, *options: Any) -> bool:
    """Return whether Thunder's `interpolate` samples where torch does.

    Thunder places bilinear samples by the rounded size, and shrinks by an even stride.
    """
    lengths = static_shape(a)[2:]
    if mode == "bilinear":
        return size is not None or not any(old * by % 1 for old, by in zip(lengths, per_spatial_axis(a, scale)))
    sizes = zip(lengths, per_spatial_axis(a, size))
    factors = per_spatial_axis(a, scale) if size is None else (new / old for old, new in sizes)
    # ATen multiplies by the inverse in float32, and there 41 * (1 / 41) is less than 1.
    return not any(factor % 1 or factor > 40 for factor in factors)


def _pads_by_numbers(a: TensorProxy, weight: TensorProxy, bias: Any, stride: Any, padding: Any, *options: Any) -> bool:
    """Return whether `padding` is not "same". For that Thunder writes zeros, which an infinite weight turns to NaN."""
    return not (isinstance(padding, str) and padding == "same")


def _is_no_smoothed_mean(a: TensorProxy, labels: TensorProxy, *options: Any) -> bool:
    """Return whether the loss is no smoothed mean over class indices. Thunder's smooths the ignored rows too."""
    *_, reduction, smoothing = options
    return labels.ndim == a.ndim or reduction != "mean" or (_is_fixed(smoothing) and static_value(smoothing) == 0)


def _is_over_rows_or_images(a: TensorProxy, labels: TensorProxy, *options: Any) -> bool:
    """Return whether the loss is of rows, of probabilities, or reduced over images. Else Thunder's backward raises."""
    is_reduced = not any(isinstance(option, str) and option == "none" for option in options)
    return a.ndim <= 2 or labels.ndim == a.ndim or (a.ndim == 4 and is_reduced)


TRUSTED_FORMS: dict[str, Callable[..., bool]] = {
    "cross_entropy": _is_no_smoothed_mean,
    # Thunder promotes a bool tensor to the dtype of the number, and finds no index of a maximum in one.
    "masked_fill": lambda a, mask, value: not _is_bool(a) or isinstance(static_value(value), bool),
    "torch_max": lambda a, *args, **kwargs: not _is_bool(a),
    "interpolate": _places_samples_exactly,
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _pads_by_numbers),
    "add": _has_known_alpha,
    "sub": _has_known_alpha,
    "std": _names_axes,
    "var": _names_axes,
    "div": _rounds_no_float,
    # Thunder returns new zeros, which have no history and hide a NaN.
    "dropout": lambda a, p, training, in_place: not training or static_value(p) != 1,
}
"""Tests of which calls of a listed operator are trusted. Each takes the symbol's arguments."""

TRUSTED_FORMS_WITH_GRADIENT: dict[str, Callable[..., bool]] = {
    "cross_entropy": _is_over_rows_or_images,
    # With nvFuser, a weight of NaN gives another gradient.
    "nll_loss": lambda *args: args[2] is None and _is_over_rows_or_images(*args),
    "embedding": _pads_from_the_front,
    "group_norm": lambda *args: 0 not in static_shape(args[0]),
    "layer_norm": lambda *args: any(static_value(size) != 1 for size in args[1]),
    "pow": _has_a_fixed_exponent,
}
"""The same, for calls that are differentiated."""

ALWAYS_WRONG = _names("embedding index_put unfold")
"""Where these are not trusted, the result or gradient differs for any values. Thunder runs im2col for `unfold`."""


def is_trusted(bsym: BoundSymbol, has_gradient: bool) -> bool:
    """Return whether `bsym`, which no executor has claimed yet, may stay as it is."""
    name = bsym.sym.name
    if not _has_a_formula(bsym):
        return True
    if OpTags.AUTO_REGISTERED in (bsym.sym.tags or ()):  # Thunder calls torch, but for the tensors in a list.
        is_listed = not (has_gradient and list(tensors_in([a for a in bsym.args if isinstance(a, (list, tuple))])))
    else:
        is_real = not any(dtypes.is_complex_dtype(t.dtype) for t in tensors_in((bsym.args, bsym.kwargs, bsym.output)))
        is_listed = name in ANY_DTYPE or (
            is_real and (name in REAL or (name in ONLY_WITHOUT_GRADIENT and not has_gradient))
        )
    forms = [
        table[name] for table in (TRUSTED_FORMS, TRUSTED_FORMS_WITH_GRADIENT if has_gradient else {}) if name in table
    ]
    is_listed = is_listed and all(form(*bsym.args, **bsym.kwargs) for form in forms)
    if is_listed and not (name in ONLY_WITH_FIXED_SIZES and varies((bsym.args, bsym.kwargs))):
        return True
    return is_implemented(bsym, has_gradient)


def is_implemented(bsym: BoundSymbol, with_gradient: bool) -> bool:
    """Return whether an executor has its own implementation of `bsym`. A checker may fail on a size that varies."""
    with suppress(Exception) if varies((bsym.args, bsym.kwargs)) else nullcontext():
        return _entries.is_implemented(bsym, with_gradient)
    return False


def only_calls_torch(bsym: BoundSymbol) -> bool:
    """Return whether Thunder has registered the symbol of `bsym` with no formula, and no executor has one for it."""
    is_automatic = OpTags.AUTO_REGISTERED in (bsym.sym.tags or ()) and _has_a_formula(bsym)
    return is_automatic and not is_implemented(bsym, with_gradient=False)


def broadcasts_a_scalar(bsym: BoundSymbol, gradients: Gradients) -> bool:
    """Return whether Thunder takes a CPU tensor with no axes for a number, and so would not sum its gradient."""

    def scalars(call: BoundSymbol) -> list[TensorProxy]:
        return [t for t in tensors_in(call.args) if t.ndim == 0 and t.device.type == "cpu"]

    if not (gradients.reach(scalars(bsym)) and _has_a_formula(bsym)):
        return False
    return any(is_elementwise(prim) and prim.output.ndim and scalars(prim) for prim in primitives(bsym))


def _has_a_formula(bsym: BoundSymbol) -> bool:
    """Return whether Thunder computes new plain tensors from others, where torch has a function to do so."""
    if bsym.sym.executor is not None:
        return False
    if bsym.sym.name in NO_FORMULA or bsym.sym.name.endswith("_") or not _thunder.functions_of(bsym.sym):
        return False
    inputs, outputs = list(tensors_in((bsym.args, bsym.kwargs))), list(tensors_in([bsym.output]))
    is_new = not {tensor.name for tensor in outputs} <= {tensor.name for tensor in inputs}
    return bool(inputs) and is_new and all(type(tensor) is TensorProxy for tensor in (*inputs, *outputs))
