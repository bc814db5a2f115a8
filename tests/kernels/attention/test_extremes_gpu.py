"""Masks and scores at the ends of their range, row by row against torch's math kernel in float32."""

import pytest
import torch
from gpu_support import jit, masked, operators, randn, results
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

from thunder_contracts.kernels.attention import masks

pytestmark = pytest.mark.gpu
S = 333
BF, LOWEST = torch.bfloat16, torch.finfo(torch.bfloat16).min


@pytest.fixture(params=["cuDNN", "blocks"])
def kernels(request, monkeypatch):
    if request.param == "blocks":
        monkeypatch.setattr(masks, "SCORES_WORTH_A_BLOCK_MASK", 0)
    return request.param


def shown(padding=0):
    index = torch.arange(S, device="cuda")
    return ((index <= index[:, None]) & (index >= padding))[None, None]


def operands(size=1.0, dtype=BF):
    return [randn(2, 2, S, 64, dtype=dtype) * factor for factor in (size, size, 1)]


def assert_rows_match(compiled, function, inputs, frozen=(3,), exact_mask=None, limit=0.05):
    exact = [t.float() if t.is_floating_point() else t for t in inputs]
    exact[3] = exact[3] if exact_mask is None else exact_mask
    with sdpa_kernel(SDPBackend.MATH):
        expected = results(function, exact, frozen=frozen)
    for position, (found, wanted) in enumerate(zip(results(compiled, inputs, frozen=frozen), expected)):
        norms = wanted.norm(dim=-1)
        assert ((found - wanted).norm(dim=-1) / (norms + norms.mean())).max() < limit, position


@pytest.mark.parametrize("dtype", [BF, torch.float32], ids=str)
def test_a_row_whose_keys_are_all_hidden_by_a_finite_fill(kernels, dtype):
    compiled = jit(masked)
    for fill in (-1e4, -1e9, -1e30, torch.finfo(dtype).min):
        assert_rows_match(compiled, masked, [*operands(), torch.where(shown(100), 0, fill).to(dtype)])
    assert ("block_mask" in operators(compiled, inside_graphs=True)) == (kernels == "blocks")
    for fill in (-1e6, -1e7):  # These round the scores in eager, so the reference has them taken out.
        mask = torch.where(shown(100), 0, fill).to(dtype)
        assert_rows_match(compiled, masked, [*operands(), mask], exact_mask=(mask - mask.amax(-1, True)).float())


@pytest.mark.parametrize("shape", [(2, 2, S, S), (2, 1, 1, S), (2, 1, S, 1), (S, S)], ids=str)
def test_a_learned_bias_with_such_rows(shape):
    bias = randn(*shape)
    bias[0] = LOWEST
    frozen = (3,) if shape[-1] == 1 else ()  # That gradient is zero in theory.
    assert_rows_match(jit(masked), masked, [*operands(), bias], frozen)


@pytest.mark.parametrize("dtype", [BF, torch.float16], ids=str)
@pytest.mark.parametrize("frozen", [(), (3,)], ids=["learned", "fixed"])
def test_a_float32_bias_keeps_its_digits(kernels, dtype, frozen):
    compiled, bias = jit(masked), torch.where(shown(), 1000 + 0.5 * torch.arange(S, device="cuda"), -1e5)
    assert_rows_match(compiled, masked, [*operands(dtype=dtype), bias], frozen)
    assert ("strided_cudnn_sdpa_fwd" in operators(compiled, inside_graphs=True)) == bool(frozen)


@pytest.mark.parametrize("setup", ["default, no rebind", "sdpa", "torch"])
def test_a_float32_bias_keeps_its_digits_elsewhere(setup):
    bias = torch.where(shown(), 1000 + 0.5 * torch.arange(S, device="cuda"), -1e5)
    assert_rows_match(jit(masked, setup), masked, [*operands(), bias], ())


@pytest.mark.parametrize("scale", [-0.2, 1.0, 3.0])
def test_other_scales(kernels, scale):
    def function(q, k, v, mask):
        return attention(q, k, v, mask, scale=scale)

    assert_rows_match(jit(function), function, [*operands(), shown()], limit=0.2)


@pytest.mark.parametrize("size", [1e3, 3e4, 1e8])
def test_huge_scores_give_the_best_keys_value_and_finite_gradients(monkeypatch, size):
    monkeypatch.setattr(masks, "SCORES_WORTH_A_BLOCK_MASK", 0)
    inputs = [*operands(size), shown()]
    out, *gradients = results(jit(masked), inputs)
    with sdpa_kernel(SDPBackend.MATH):
        expected = masked(*(t.float() for t in inputs[:3]), inputs[3])
    assert ((out - expected).abs().amax(-1) > 0.05).sum() <= 2  # Two keys may tie within float32's rounding.
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("fill", [None, LOWEST])
def test_a_saved_tensor_hook_may_change_strides(kernels, fill):
    compiled, mask = jit(masked), shown(100) if fill is None else torch.where(shown(100), 0, fill).to(BF)

    def hooked(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous().mT if t.ndim > 1 else t, lambda t: t):
            return compiled(*inputs)

    assert_rows_match(hooked, masked, [*operands(), mask])
