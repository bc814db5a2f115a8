"""What the strided cuDNN binding decides. Traces are built on the CPU and never run: test_binding_gpu runs them."""

import pytest
import thunder
import torch
from rebound import build, randn
from thunder.extend import OperatorExecutor
from torch.nn.functional import linear
from torch.nn.functional import scaled_dot_product_attention as attention

from thunder_contracts import ContractError, ContractTransform
from thunder_contracts.kernels.attention.problem import Problem

B, H, S, D = 2, 4, 16, 8
BSHD = (0, 2, 1, 3)


def heads(t):
    return t.view(B, S, -1, D).transpose(1, 2)


SPLITS = {
    "split": lambda p: map(heads, p.split(H * D, -1)),
    "chunk": lambda p: map(heads, p.chunk(3, -1)),
    "slices": lambda p: (heads(p[..., i * H * D : (i + 1) * H * D]) for i in (2, 0, 1)),
    "unbind": lambda p: p.reshape(B, S, 3, H, D).permute(2, 0, 3, 1, 4).unbind(0),
    "by head": lambda p: (p.view(B, S, H, 3, D)[:, :, :, i].transpose(1, 2) for i in range(3)),
}


@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.slow
def test_a_packed_projection_gets_one_gradient_and_no_cat(name):
    def function(x, w):
        q, k, v = SPLITS[name](linear(x, w))
        return attention(q, k, v).transpose(1, 2).reshape(B, S, H * D)

    symbols = build(function, randn(B, S, 8), randn(3 * H * D, 8))
    ((forward,), (backward,)) = symbols["sdpa_fwd"], symbols["sdpa_bwd"]
    views = SPLITS[name](torch.empty(B, S, 3 * H * D))
    assert forward.kwargs["windows"] == tuple((t.shape, t.stride(), t.storage_offset()) for t in views)
    assert forward.kwargs["orders"] == (BSHD,)
    assert [output is None for output in backward.output] == [False, True, True, True]
    assert not {"cat", "torch_pad_prim_impl"} & set(symbols)


def stopped(p):
    with torch.no_grad():
        return p.split(H * D, -1)


@pytest.mark.parametrize(
    "split",
    [
        lambda p: (heads(p[..., : H * D]),) * 3,
        lambda p: (heads(p[..., i * D : (i + H) * D]) for i in range(3)),
        lambda p: (heads(p[..., i * H * D : (i + 1) * H * D][..., :D]) for i in range(3)),
        lambda p: (heads(t) for t in p.view(B, S, H * D, 3).unbind(-1)),
        lambda p: (heads(t) * 2 for t in p.chunk(3, -1)),
        lambda p: (heads(t.detach()) for t in p.chunk(3, -1)),
        lambda p: map(heads, stopped(p)),
    ],
    ids=["same", "overlapping", "with gaps", "interleaved", "computed", "detached", "no_grad"],
)
@pytest.mark.slow
def test_operands_that_do_not_tile_the_projection_stay_apart(split):
    symbols = build(lambda x, w: attention(*list(split(linear(x, w)))), randn(B, S, 8), randn(3 * H * D, 8))
    assert [bsym.kwargs["windows"] for name in ("sdpa", "sdpa_fwd") for bsym in symbols.get(name, ())] == [()]


@pytest.mark.parametrize(
    ("groups", "repeat", "kept"),
    [
        (1, lambda t: t.expand(B, H, S, D), 1),
        (2, lambda t: t[:, :, None].expand(B, 2, 2, S, D).reshape(B, H, S, D), 2),
        (2, lambda t: t.repeat_interleave(2, 1), 2),
        (2, lambda t: t[:, None].expand(B, 2, 2, S, D).reshape(B, H, S, D), H),
        (2, lambda t: t[:, :1].expand(B, H, S, D), 1),
    ],
    ids=["expand", "repeat_kv", "repeat_interleave", "tiled, which cuDNN does not do", "one of two"],
)
def test_grouped_keys_and_values_stay_unexpanded(groups, repeat, kept):
    inputs = randn(B, H, S, D), randn(B, groups, S, D), randn(B, groups, S, D)
    (forward,) = build(lambda q, k, v: attention(q, repeat(k), repeat(v)), *inputs)["sdpa_fwd"]
    assert [tensor.shape[1] for tensor in forward.args[:3]] == [H, kept, kept]


@pytest.mark.parametrize(("when", "grad", "kept"), [(0, False, 2), (1, False, H), (2, False, 2), (2, True, H)])
def test_a_repeat_stays_if_its_source_may_be_written_before_it_is_read(when, grad, kept):
    def function(q, kv):
        kv.mul_(2) if when == 0 else None
        repeated = kv.repeat_interleave(2, 1)
        kv.mul_(2) if when == 1 else None
        out = attention(q, repeated, repeated)
        kv.mul_(2) if when == 2 else None
        return out

    symbols = build(function, randn(B, H, S, D, grad=grad), randn(B, 2, S, D, grad=False))
    assert symbols["sdpa_fwd" if grad else "sdpa"][0].args[1].shape[1] == kept


@pytest.mark.parametrize("learned", [True, False])
def test_the_masks_gradient_is_computed_only_if_used(learned):
    inputs = *(randn(B, H, S, D) for _ in range(3)), randn(1, H, S, S, grad=learned)
    (backward,) = build(lambda q, k, v, m: attention(q, k, v, m * 2), *inputs)["sdpa_bwd"]
    assert backward.kwargs["mask_grad"] is learned


@pytest.mark.parametrize("checkpoint", [torch.utils.checkpoint.checkpoint, thunder.torch.checkpoint])
def test_each_dropout_draws_once_even_if_it_is_recomputed(checkpoint):
    def drop(x):
        return thunder.torch.sin(thunder.torch.scaled_dot_product_attention(x, x, x, dropout_p=0.5))

    symbols = build(lambda x: drop(x) + checkpoint(drop, x), randn(B, H, S, D))
    assert [len(symbols[name]) for name in ("rng", "sdpa_fwd", "sdpa_bwd")] == [2, 3, 2]


def test_what_the_binding_cannot_take_is_left_to_thunder():
    x = torch.randn(B, H, S, D)
    assert "sdpa" not in build(lambda x: attention(x, x, x), x)
    assert "sdpa" in build(lambda x: attention(x, x, x), x.bfloat16())


def problem(bias=None, orders=(None,)):
    operand = ((B, H, S, D), (0, D, 3 * H * D, 1), 0)
    return Problem(0, torch.bfloat16, (operand,) * 3, None, bias, 0.0, False, None, orders, True)


def test_results_are_dense_in_their_operands_order_unless_one_is_wanted():
    assert problem().output().strides == (S * H * D, D, H * D, 1)
    assert problem(orders=((0, 1, 2, 3),)).output().strides == (H * S * D, S * D, D, 1)


def test_only_the_results_that_are_wanted_are_allocated():
    def shapes(buffers):
        return [buffer and buffer.shape for buffer in buffers]

    learned = problem((torch.Size((H, S, S)), (0, S, 1), torch.bfloat16), orders=(None,) * 3)
    packed = learned._replace(packed=torch.Size((B, S, 3 * H * D)), extra=False)
    assert shapes(learned.forward_results()) == [(B, H, S, D), (B, H, S, 1)]
    assert shapes(learned.backward_results()) == [*[(B, H, S, D)] * 3, (H, S, S)]
    assert shapes(packed.forward_results()) == [(B, H, S, D), None]
    assert shapes(packed.backward_results()) == [(B, S, 3 * H * D), None, None, None]
    # The allocator takes no `torch.Size`.
    assert all(type(b.shape) is tuple for p in (learned, packed) for b in p.backward_results() if b)


def test_a_single_row_of_bias_is_described_with_stride_zero():
    bias = problem(((B, 1, 1, S), (S, S, S, 1), torch.bfloat16))
    assert (bias.described_bias(False).shape, bias.described_bias(False).strides[2]) == ((B, 1, S, S), 0)


def test_an_executor_that_needs_a_full_batch_of_masks_gets_a_view():
    named_sdpa, seen = OperatorExecutor("sdpa"), []

    def claim(q, k, v, mask, *args, **kwargs):
        seen.append(tuple(mask.shape))
        return q + mask.sum()

    named_sdpa.register_implementation(thunder.torch.scaled_dot_product_attention, execution_transform=claim)
    x = torch.randn(B, H, S, D)
    for shape, expanded in (((S, S), (B, 1, S, S)), ((1, H, 1, S), (B, H, 1, S))):
        thunder.jit(lambda x, m: attention(x, x, x, m), executors=[named_sdpa], transforms=[ContractTransform()])(
            x, torch.randn(shape)
        )
        assert seen[-1] == expanded


def test_rebind_takes_a_bool():
    with pytest.raises(ContractError, match="True or False"):
        ContractTransform(rebind="no")


def test_padding_is_looked_for_only_in_one_row_a_sequence_of_a_large_attention(monkeypatch):
    row, full = (problem(((B, 1, rows, S), (rows * S, S, S, 1), torch.bfloat16)) for rows in (1, S))
    assert not row.skips_padding(False)
    monkeypatch.setattr("thunder_contracts.kernels.attention.problem.SCORES_WORTH_SKIPPING", B * H * S * S)
    assert row.skips_padding(False)
    assert not row.skips_padding(True)
    by_head = problem(((B, H, 1, S), (H * S, S, S, 1), torch.bfloat16))
    assert not any(other.skips_padding(False) for other in (problem(), full, by_head, row._replace(dropout_p=0.1)))


@pytest.mark.usefixtures("any_loss_is_large")
def test_a_rebound_loss_is_not_taken_for_a_write_to_repeated_heads(monkeypatch):
    def function(q, kv, labels):
        repeated = kv.repeat_interleave(2, 1)
        return torch.nn.functional.cross_entropy(attention(q, repeated, repeated).reshape(-1, 16), labels)

    monkeypatch.setattr("thunder_contracts._compat.compilation.is_for_the_backend", lambda: True)
    symbols = build(function, randn(2, 4, 8, 16), randn(2, 2, 8, 16), torch.zeros(64, dtype=torch.int64))
    assert ([t.shape[1] for t in symbols["sdpa_fwd"][0].args[:3]], "contract_loss" in symbols) == ([4, 2, 2], True)
