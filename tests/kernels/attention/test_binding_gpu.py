"""The strided cuDNN binding."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import thunder
import torch
from gpu_support import (
    TOLERANCE,
    B,
    D,
    H,
    S,
    assert_matches,
    jit,
    lacks_thunders_functions,
    masked,
    operators,
    qkv,
    randn,
    results,
)
from support import embed, relative_error
from torch.nn.functional import linear
from torch.nn.functional import scaled_dot_product_attention as attention

from thunder_contracts import ContractError, ContractTransform, contiguous, explain

pytestmark = pytest.mark.gpu


def plain(q, k, v):
    return attention(q, k, v)


def test_permuted_and_broadcast_gradients_are_not_copied_and_a_bias_is_levelled_in_its_own_size():
    compiled = jit(masked)
    grads = [embed(randn(B, H, S, D), (0, 2, 1, 3)), randn(D).expand(B, H, S, D)]
    masks = [randn(B, 1, 1, S).expand(B, 1, S, S), randn(B, 1, S + 3, S + 3)[..., :S, :S]]
    for grad in grads:
        for mask in masks:
            assert_matches(compiled, masked, [*qkv(), mask], grad, frozen=(3,))
            distinct = B * S * (S if mask.stride(2) else 1) * mask.itemsize
            assert [(fixup.kind, fixup.bytes) for fixup in explain(compiled).fixups] == [("cast", distinct)]


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_an_expanded_mask_is_never_materialised(dtype):
    length = 4096
    inputs = [randn(2, 1, length, D) for _ in range(3)]
    mask = (torch.rand(2, 1, 1, length, device="cuda") < 0.8).to(dtype).expand(2, 1, length, length)
    compiled = jit(masked)
    assert_matches(compiled, masked, [*inputs, mask], frozen=(3,))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results(compiled, [*inputs, mask], frozen=(3,))
    assert torch.cuda.max_memory_allocated() - before < mask.numel() // 2


HIDDEN = [False, -torch.inf, torch.finfo(torch.bfloat16).min]


@pytest.mark.parametrize("hidden", HIDDEN, ids=str)
@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}], ids=["plain", "graphs"])
def test_trailing_padding_is_skipped_with_the_same_results(monkeypatch, hidden, options):
    from thunder_contracts.kernels.attention import problem

    monkeypatch.setattr(problem, "SCORES_WORTH_SKIPPING", 0)
    compiled, columns = jit(masked, **options), torch.arange(2056, device="cuda")
    for ends in ([2056, 1, 130], [3, 2049, 64], [128, 2055, 1000]):
        shown = columns < torch.tensor(ends, device="cuda").view(3, 1, 1, 1)
        shown[..., 1::7] = False
        mask = shown if hidden is False else randn(*shown.shape).masked_fill(~shown, hidden)
        inputs = [randn(3, 3, length, D) for length in (72, 2056, 2056)]
        poison = [torch.full_like(t, torch.nan) for t in inputs * 8]
        del poison
        assert_matches(compiled, masked, [*inputs, mask.expand(3, 3, 72, -1)], frozen=(3,))


@pytest.mark.parametrize("hidden", HIDDEN, ids=str)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
@pytest.mark.parametrize("ends", [[2056, 1, 130], [2049, 0, 128], [1000]], ids=["own", "one empty", "shared"])
def test_both_passes_find_the_lengths_and_backward_clears_the_hidden_keys_alone(hidden, order, ends):
    from thunder_contracts.kernels.attention import padding, problem
    from thunder_contracts.kernels.attention.operators import additive

    columns = torch.arange(2056, device="cuda")
    shown = (columns < torch.tensor(ends, device="cuda").view(-1, 1, 1, 1)) & (columns % 7 != 6)
    mask = shown if hidden is False else randn(*shown.shape).masked_fill(~shown, hidden)
    bias = additive(mask, torch.bfloat16) if hidden is False else mask
    q, k, v = (embed(randn(3, 2, length, size), order) for length, size in ((72, 40), (2056, 40), (2056, 72)))
    operands, described = tuple((t.shape, t.stride(), 0) for t in (q, k, v)), (bias.shape, bias.stride(), bias.dtype)
    call = problem.Problem(0, q.dtype, operands, None, described, 0.0, False, None, (None,) * 3, False)
    grads = [torch.empty_strided(*b[:2], dtype=b.dtype, device="cuda").fill_(1) for b in call.backward_results()[1:3]]
    for launcher, cleared in ((padding.forward_launcher, []), (padding.backward_launcher, grads)):
        lengths = torch.zeros(call.lengths().shape, dtype=torch.int32, device="cuda")
        launcher(call)(0, *(t.data_ptr() for t in (bias, lengths, *cleared)))
        assert lengths[:, :3].tolist() == [[72] * 3, [end or 2056 for end in ends] * (3 // len(ends))]
    assert all(torch.equal(grad, shown.mT.expand_as(grad).to(grad.dtype)) for grad in grads)


@pytest.mark.parametrize("groups", [1, 2, H])
def test_a_packed_projection_with_grouped_heads(groups):
    def function(x, w):
        q, k, v = linear(x, w).view(B, S, -1, D).transpose(1, 2).split([H, groups, groups], 1)
        k, v = (t[:, :, None].expand(B, groups, H // groups, S, D).reshape(B, H, S, D) for t in (k, v))
        return attention(q, k, v, is_causal=True, scale=0.2).transpose(1, 2).reshape(B, S, H * D)

    compiled = jit(function, "cudnn")
    assert_matches(compiled, function, [randn(B, S, 64), randn((H + 2 * groups) * D, 64) / 8])
    assert "cat" not in operators(compiled, backward=True).split()
    assert explain(compiled).fixups == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_other_lengths_and_head_sizes(dtype):
    def function(q, k, v):
        return attention(q, k, v, is_causal=True)

    inputs = [randn(B, H, length, size, dtype=dtype) for length, size in ((100, 128), (253, 128), (253, 64))]
    compiled = jit(function)
    assert_matches(compiled, function, inputs)
    assert "strided_cudnn" in operators(compiled, backward=True)


def test_the_output_is_written_as_a_contracted_consumer_needs(kernels):
    op = kernels.add(lambda x: x * 2, needs={"x": contiguous})
    inputs = [embed(t, (0, 2, 1, 3)) for t in qkv()]
    compiled = kernels.jit(lambda q, k, v: op(plain(q, k, v)), thunder.get_default_executors())
    assert relative_error(compiled(*inputs), plain(*inputs) * 2) < TOLERANCE
    assert explain(compiled).fixups == []


def test_a_hit_builds_no_graph_and_the_cache_is_bounded():
    from thunder_contracts.kernels.attention import plans

    compiled = jit(plain)
    results(compiled, qkv())
    before = [cache.cache_info() for cache in (plans.forward_plan, plans.backward_plan)]
    results(compiled, qkv())
    for cache, old in zip((plans.forward_plan, plans.backward_plan), before):
        assert cache.cache_info()[:3] == (old.hits + 1, old.misses, plans.CACHED_PLANS)


def test_threads_on_streams_of_their_own():
    compiled, inputs = jit(plain), [qkv() for _ in range(4)]
    expected = [results(compiled, operands) for operands in inputs]
    torch.cuda.synchronize()

    def work(operands):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                # The operands become valid only on this stream, after a delay.
                late = [torch.zeros_like(t) for t in operands]
                torch.cuda._sleep(1_000_000)
                found = results(compiled, [t.copy_(source) for t, source in zip(late, operands)])
            torch.cuda.current_stream().synchronize()
            return found

    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(work, inputs), expected):
            assert max(map(relative_error, found, wanted)) < TOLERANCE


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_device_that_is_not_the_current_one():
    assert_matches(jit(plain), plain, [t.to("cuda:1") for t in qkv()])


def dropped(q, k, v):
    return attention(q, k, v, dropout_p=0.5)


def test_dropout_follows_torchs_seed():
    def draws(compiled):
        torch.manual_seed(3)
        return [compiled(*inputs) for _ in range(2)]

    inputs, ours, stock = qkv(), jit(dropped), thunder.jit(dropped)
    (first, second), (again, _) = draws(ours), draws(ours)
    assert torch.equal(first, again)
    assert not torch.equal(first, second)
    assert lacks_thunders_functions() or not torch.equal(draws(stock)[0], draws(stock)[0])
    assert not torch.equal(*jit(lambda q, k, v: (dropped(q, k, v), dropped(q, k, v)))(*inputs))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_both_passes_use_one_dropout_mask(checkpointed):
    def inner(q, k, v):
        return dropped(q, k, v) * 1.0

    def function(q, k, v):
        return torch.utils.checkpoint.checkpoint(inner, q, k, v) if checkpointed else inner(q, k, v)

    # With the identity for values, the output is the matrix of weights after dropout.
    q, k, grad = (randn(B, H, D, D) for _ in range(3))
    v = torch.eye(D, device="cuda", dtype=torch.bfloat16).expand(B, H, D, D).contiguous()
    weights, *actual = results(jit(function), [q, k, v], grad)
    kept = weights != 0
    assert 0.45 < kept.float().mean() < 0.55
    expected = results(
        lambda q, k, v: ((q @ k.mT / D**0.5).softmax(-1) * kept * 2) @ v, [t.float() for t in (q, k, v)], grad
    )
    assert max(map(relative_error, [weights, *actual], expected)) < TOLERANCE


@pytest.mark.parametrize("keywords", [{"rebind": False}, {"mode": "audit"}], ids=str)
def test_thunders_binding_runs_or_says_that_the_frontend_is_too_new(keywords):
    compiled, inputs = thunder.jit(lambda *args: attention(*args), transforms=[ContractTransform(**keywords)]), qkv()
    with pytest.raises(ContractError, match="lacks") if lacks_thunders_functions() else nullcontext():
        assert relative_error(compiled(*inputs), attention(*inputs)) < TOLERANCE


def test_without_rebinding_thunders_binding_gets_fixups():
    def function(q, k, v):
        return attention(q, k, v).transpose(1, 2).contiguous()

    compiled = jit(function, "cudnn, no rebind")
    assert_matches(compiled, function, qkv())
    assert " cudnn_sdpa_bwd" in operators(compiled, backward=True)
    assert [fixup.argument for fixup in explain(compiled).fixups] == ["grad_out"]


@pytest.mark.parametrize("mask", [None, "bool", "bias"])
@pytest.mark.parametrize("width", [64, 192], ids=["own kernels", "cuDNN"])
def test_one_symbolic_trace_serves_other_lengths(mask, width):
    def function(q, k, v, mask=None):
        return attention(q, k, v, mask).transpose(1, 2).contiguous()

    compiled = thunder.jit(function, executors=["cudnn"], cache="symbolic values", transforms=[ContractTransform()])
    for rows, columns in [(128, 128), (64, 192), (77, 50)]:
        masks = {None: [], "bool": [randn(B, 1, rows, columns) > -1], "bias": [randn(B, 1, 1, columns)]}
        inputs = [qkv(rows, width)[0], *qkv(columns, width)[1:], *masks[mask]]
        assert_matches(compiled, function, inputs, case=(rows, columns))
    assert "strided_cudnn_sdpa_bwd" in operators(compiled, backward=True)
    assert thunder.cache_misses(compiled) == 1
