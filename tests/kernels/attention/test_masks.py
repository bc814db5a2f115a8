"""Which masks get a block mask, that each is prepared once, and that the block kernels give eager's results."""

import os
import subprocess
import sys

import block_cases
import pytest
import torch
from gpu_support import assert_matches, counts, jit, masked, operators
from gpu_support import randn as on_gpu
from rebound import build, randn
from torch.nn.functional import linear
from torch.nn.functional import scaled_dot_product_attention as attention

from thunder_contracts import explain
from thunder_contracts._compat import triton as _triton
from thunder_contracts.ir.proxies import static_shape
from thunder_contracts.kernels.attention import masks

B, H, S, D = 2, 4, 128, 16


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(masks, "SCORES_WORTH_A_BLOCK_MASK", 0)


def shown(*shape):
    return torch.ones(shape, dtype=torch.bool)


def prepared(symbols):
    """Return how many block masks are built, and how many biases."""
    return len(symbols.get("block_mask", ())), sum(name.startswith("contract_conversion") for name in symbols)


def layers(x, mask, **options):
    for _ in range(3):
        x = attention(x, x, x, mask[..., : x.size(2)].expand(B, H, S, S), **options)
    return x


@pytest.mark.parametrize(
    ("mask", "options", "expected"),
    [
        (shown(B, 1, S, S), {}, (1, 0)),
        (shown(1, 1, S, S + 5), {}, (1, 0)),
        (randn(B, 1, S, S, grad=False), {}, (1, 1)),
        (randn(B, 1, S, S), {}, (0, 1)),
        (shown(B, H, S, S), {}, (0, 1)),
        (shown(B, 1, 1, S), {}, (0, 1)),
        (shown(B, 1, S, S), {"dropout_p": 0.1}, (0, 1)),
    ],
    ids=["bool", "sliced", "additive", "learned", "by head", "one row", "dropout"],
)
def test_a_mask_is_prepared_once_for_all_layers_and_both_passes(any_size, mask, options, expected):
    assert prepared(build(lambda x, mask: layers(x, mask, **options), randn(B, H, S, D), mask)) == expected


def without_gradient(bias, mask):
    with torch.no_grad():
        return torch.where(mask, bias, -1e9)


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (lambda bias, mask: torch.where(mask, bias, -1e9), 1),
        (lambda bias, mask: torch.where(mask, bias, -1e8), 2),
        (lambda bias, mask: torch.where(mask, bias * 2, -1e9), 2),
        (lambda bias, mask: torch.where(mask.logical_not_(), bias, -1e9), 2),
        (without_gradient, 2),
    ],
    ids=["alike", "another fill", "another bias", "after a write", "without gradient"],
)
def test_a_bias_that_each_layer_builds_is_prepared_once_if_they_build_it_alike(second, expected):
    def two_layers(x, bias, mask):
        x = attention(x, x, x, torch.where(mask, bias, -1e9))
        return attention(x, x, x, second(bias, mask))

    assert prepared(build(two_layers, randn(B, H, S, D), randn(1, H, S, S), shown(B, 1, 1, S))) == (0, expected)


def test_a_small_attention_keeps_its_bias_and_without_rebinding_nothing_is_prepared():
    inputs = randn(B, H, S, D), shown(B, 1, S, S)
    assert prepared(build(layers, *inputs)) == prepared(build(layers, *inputs, mode="strict")) == (0, 1)
    assert prepared(build(layers, *inputs, rebind=False)) == prepared(build(layers, *inputs, mode="audit")) == (0, 0)


def twice(x, mask, other):
    x = attention(x, x, x, mask)
    other[..., 7] = 0
    return attention(x, x, x, mask)


@pytest.mark.parametrize(("dtype", "expected"), [(torch.bool, 2), (torch.bfloat16, 1)])
def test_a_mask_is_prepared_again_after_a_write_that_may_reach_it(any_size, dtype, expected):
    symbols = build(twice, randn(B, H, S, D, grad=False), shown(B, 1, S, S), torch.ones(B, 1, S, S, dtype=dtype))
    assert prepared(symbols) == (expected, 0)


def test_a_mask_is_prepared_again_after_a_write_through_another_dtype(any_size):
    x, mask = randn(B, H, S, D, grad=False), shown(B, 1, S, S)
    assert prepared(build(twice, x, mask, mask.view(torch.int32))) == (2, 0)
    assert prepared(build(lambda x, mask: twice(x, mask, mask.view(torch.int32)), x, mask)) == (2, 0)


def decode(q, new, keys, values, position):
    for cache in (keys, values):
        cache.index_copy_(2, position, new)
    batch, groups, length, width = keys.shape
    k, v = (t[:, :, None].expand(-1, -1, 2, -1, -1).reshape(batch, 2 * groups, length, width) for t in (keys, values))
    return attention(q, k, v, (torch.arange(length, device=q.device) <= position).expand(batch, 1, 1, length))


def test_a_cache_that_was_just_written_is_read_where_it_lies():
    tensors = [randn(B, heads, length, D, grad=False) for heads, length in ((4, 1), (2, 1), (2, S), (2, S))]
    (call,) = build(decode, *tensors, torch.tensor([5]))["sdpa"]
    assert [tensor.shape[1] for tensor in call.args[:3]] == [4, 2, 2]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_is_read_where_it_lies_beside_weights_that_require_gradients(mode):
    def two_layers(w, q, new, keys, values, more_keys, more_values, position):
        q = decode(q @ w, new @ w, keys, values, position)
        return decode(q @ w, new @ w, more_keys, more_values, position)

    tensors = [randn(B, heads, length, D, grad=False) for heads, length in ((4, 1), (2, 1), *[(2, S)] * 4)]
    weight = randn(D, D)
    with mode():
        calls = build(two_layers, weight, *tensors, torch.tensor([5]))["sdpa"]
    assert [[tensor.shape[1] for tensor in call.args[:3]] for call in calls] == [[4, 2, 2]] * 2


@pytest.mark.slow
def test_on_tritons_interpreter_a_mask_one_element_from_a_structure_is_not_taken_for_it():
    pytest.importorskip("triton")
    command = [sys.executable, block_cases.__file__, "cpu", "4", "16"]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
def test_a_mask_one_element_from_a_structure_is_not_taken_for_it():
    assert not list(filter(None, (block_cases.complaint(seed, "cuda") for seed in range(480))))


@pytest.mark.gpu
@pytest.mark.parametrize("form", range(len(block_cases.FORMS)), ids=block_cases.FORMS)
def test_each_form_is_right_at_any_length_and_compiles_no_kernel_for_it(form):
    seeds, counts = range(form, 40 * len(block_cases.FORMS), len(block_cases.FORMS)), []
    for seed in seeds:
        assert block_cases.complaint_at_any_size(seed, "cuda") is None
        counts.append(len(_triton._compiled))
    assert counts[1] == counts[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}, {"verify": True, "mode": "strict"}], ids=str)
def test_borders_that_move_in_place_need_no_new_capture(any_size, options):
    def function(x, w, mask):
        q, k, v = linear(x, w).view(2, 333, -1, 64).transpose(1, 2).split([4, 2, 2], 1)
        return attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask)

    compiled, mask, captures = jit(function, **options), shown(2, 1, 333, 333).cuda(), []
    for seed, kind in enumerate(block_cases.STRUCTURES * 2):
        mask.copy_(block_cases.structured(kind, block_cases.random.Random(seed), 2, 333, 333))
        mask[0, 0, -1, :2] = True
        assert_matches(compiled, function, [on_gpu(2, 333, 64), on_gpu(512, 64) / 8, mask], case=kind)
        captures.append([captured for captured, _ in counts(compiled)])
    assert "block_mask" in operators(compiled, inside_graphs=True)
    if "cuda_graphs" in options:  # By default, the timing decides when graphs begin.
        assert captures[3] == captures[-1] != []
    assert explain(compiled).fixups == []


@pytest.mark.gpu
def test_a_write_between_two_layers_is_seen(any_size):
    x, mask = on_gpu(B, H, S, D), shown(B, 1, S, S).cuda()
    x[:, :, 7] *= 4
    twin = mask.clone()
    torch.testing.assert_close(jit(twice)(x, mask, mask), twice(x, twin, twin), atol=0.1, rtol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}, {"mode": "strict"}], ids=str)
def test_a_conversion_to_a_bias_is_reported(options):
    compiled, mask = jit(masked, **options), torch.rand(B, 1, S, S, device="cuda") < 0.5
    for _ in range(3):
        assert_matches(compiled, masked, [*(on_gpu(B, H, S, D) for _ in range(3)), mask])
        assert [(f.argument, f.kind, f.bytes) for f in explain(compiled).fixups] == [
            ("attn_mask", "cast", B * S * S * 2)
        ]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}], ids=str)
def test_decoding_reads_only_the_filled_part_of_its_cache(options):
    compiled, caches = jit(decode, **options), [on_gpu(4, 4, 4096, 64) for _ in range(2)]
    for position in (0, 63, 64, 255, 1000, 4095):
        step = on_gpu(4, 8, 1, 64), on_gpu(4, 4, 1, 64)
        expected = decode(*step, *(cache.clone() for cache in caches), torch.tensor([position], device="cuda"))
        poisoned = [cache.clone() for cache in caches]
        for cache in poisoned:
            cache[:, :, position + 256 :] = torch.nan
        found = compiled(*step, *poisoned, torch.tensor([position], device="cuda"))
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_lengths_that_vary_keep_the_block_mask_and_the_grouped_heads(any_size, dropout):
    def function(q, k, v, mask):
        k, v = (t[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v))
        return attention(q.unflatten(-1, (H, D)).transpose(1, 2), k, v, mask, dropout)

    inputs = randn(B, S, H * D), randn(B, 2, S, D), randn(B, 2, S, D), shown(B, 1, S, S)
    symbols = build(function, *inputs, cache="symbolic values")
    (call,) = symbols["sdpa_fwd"]
    assert (prepared(symbols), call.kwargs["any_size"]) == ((1, 0), True)
    assert [static_shape(tensor)[1] for tensor in call.args[:3]] == [4, 2, 2]
