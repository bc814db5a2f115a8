"""Attention calls that cuDNN or ATen would get wrong are cured in the binding, or go to another executor."""

import pytest
import thunder
import torch
from gpu_support import assert_matches, jit, lacks_thunders_functions, operators, qkv, randn, results
from sweep import complaint
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

from thunder_contracts import ContractsBackend, explain

pytestmark = pytest.mark.gpu


def plain(q, k, v):
    return attention(q, k, v)


def declined(compiled):
    return {reroute.executor: reroute.reason for reroute in explain(compiled).reroutes}


@pytest.mark.parametrize("start", range(0, 64, 8))
def test_a_sweep_finds_nothing_that_eager_does_not_have(start):
    assert list(filter(None, map(complaint, range(start, start + 8)))) == []


@pytest.mark.parametrize(("rows", "columns"), [(64, 64), (192, 192), (576, 576), (1, 128)])
@pytest.mark.parametrize("setup", ["default", "default, no rebind"])
def test_very_low_scores_give_no_nan_and_the_binding_keeps_the_call(rows, columns, setup):
    q, k, v = (randn(2, 2, length, 64) / 8 for length in (rows, columns, columns))
    q[..., 0], k[..., 0] = 32.0, -30.0
    compiled = jit(plain, setup)
    assert all(t.isfinite().all() for t in results(compiled, [q, k, v]))
    assert ("strided_cudnn" in operators(compiled, backward=True)) == (setup == "default")
    assert bool(declined(compiled)) == (setup != "default")
    assert (
        rows == 1
        or lacks_thunders_functions()
        or not all(t.isfinite().all() for t in results(thunder.jit(plain), [q, k, v]))
    )


@pytest.mark.parametrize(
    ("function", "make", "reason"),
    [
        (plain, lambda: [randn(65600, 1, 16, 32) for _ in range(3)], "65,535"),
        (plain, lambda: [randn(1, 65600, 16, 32) for _ in range(3)], "65,535"),
        (plain, lambda: [randn(2, 4, 64, 32), randn(1, 4, 64, 32), randn(1, 4, 64, 32)], "broadcasts"),
        (plain, lambda: [randn(2, 1, 64, 32), randn(2, 4, 64, 32), randn(2, 4, 64, 32)], "broadcasts"),
        (lambda q, k, v, m: attention(q, k, v, m, scale=0.0), lambda: [*qkv(64), randn(1, 1, 64, 64)], "scale"),
    ],
)
def test_what_cudnn_declines_is_right_and_listed(function, make, reason):
    compiled = jit(function)
    assert compiled(*make()).isfinite().all()
    assert_matches(compiled, function, make())
    assert reason in declined(compiled)["cudnn"]


def test_empty_operands_and_dropping_everything():
    for shape in [(0, 4, 64, 32), (2, 4, 0, 32)]:
        inputs = [randn(*shape), *(randn(shape[0], 4, 64, 32) for _ in range(2))]
        torch.testing.assert_close(results(jit(plain), inputs), list(map(torch.zeros_like, [inputs[0], *inputs])))
        assert jit(plain)(*inputs).shape == shape
    drops = jit(lambda q, k, v: attention(q, k, v, dropout_p=1.0))
    assert not any(t.any() for t in (*results(drops, qkv()), drops(*qkv())))


def test_the_switches_are_followed_from_call_to_call_and_inside_the_function():
    def inside(q, k, v):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return attention(q, k, v)

    compiled = jit(plain)
    for allowed, expected in [(SDPBackend.CUDNN_ATTENTION, "cudnn"), (SDPBackend.FLASH_ATTENTION, "sdpafx")] * 2:
        with sdpa_kernel(allowed):
            compiled(*qkv())
        assert expected in operators(compiled)
    assert thunder.cache_misses(compiled) == 2
    assert_matches(compiled := torch.compile(inside, backend=ContractsBackend()), plain, qkv())
    assert "switched it off" in declined(compiled)["cudnn"]


def test_deterministic_training_takes_no_more_memory_than_twice_eagers():
    def peak(function):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results(function, inputs)
        return torch.cuda.max_memory_allocated() - before

    inputs = [randn(1, 16, 8192, 64) for _ in range(3)]
    torch.use_deterministic_algorithms(True)
    try:
        assert peak(jit(plain)) < 2 * peak(plain)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("p", [0.1, 0.3])
def test_dropout_keeps_the_mean(p):
    q, v = torch.zeros(8, 16, 512, 64, device="cuda").half(), torch.ones(8, 16, 512, 64, device="cuda").half()
    assert jit(lambda q, v: attention(q, q, v, dropout_p=p))(q, v).float().mean().item() == pytest.approx(1, abs=0.005)
