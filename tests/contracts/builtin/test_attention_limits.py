"""Which attention calls the built-in contracts decline. That is decided on proxies, and so needs no GPU."""

import pytest
import thunder
import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder.core import devices, dtypes
from thunder.core.proxies import TensorProxy
from thunder.core.trace import detached_trace
from thunder.extend import OperatorExecutor

from thunder_contracts import ContractTransform, explain
from thunder_contracts.contracts.builtin import claim_contracts
from thunder_contracts.contracts.builtin.cudnn_limits import cudnn_is
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.conditions import declined_because

USUAL = (2, 4, 192, 64)


def reason(executor, query=USUAL, key=None, mask=None, dropout_p=0.0, is_causal=False, scale=None):
    with detached_trace():
        q, k, m = (
            shape and TensorProxy(shape=shape, device=devices.Device("cuda:0"), dtype=dtypes.bfloat16)
            for shape in (query, key or query, mask)
        )
        bsym = ltorch.scaled_dot_product_attention.bind(q, k, k, m, dropout_p, is_causal, scale=scale, output=q)
    return declined_because(Call(bsym, claim_contracts(executor)["scaled_dot_product_attention"]))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({"query": (0, 4, 64, 64)}, "empty"),
        ({"key": (1, 4, 192, 64)}, "broadcasts"),
        ({"query": (65536, 1, 16, 64)}, "65,535"),
        ({"query": (1, 65536, 16, 64)}, "65,535"),
        ({"key": (2, 4, 1, 64)}, "single key"),
        ({"dropout_p": 1.0}, "drop everything"),
        ({"query": (2, 4, 1, 64), "key": USUAL, "dropout_p": 0.1}, "no dropout"),
        ({"query": (2, 4, 1, 64), "key": USUAL, "is_causal": True}, "single causal query"),
        ({"scale": 0.0}, "scale"),
    ],
)
def test_cudnn_declines(call, expected):
    assert expected in reason("cudnn", **call)


@pytest.mark.parametrize("executor", ["sdpa", "torch"])
@pytest.mark.parametrize("call", [{"query": (65536, 1, 16, 64)}, {"dropout_p": 1.0}, {"scale": 0.0}])
def test_what_no_fused_kernel_takes_is_left_to_matrix_products(executor, call):
    assert reason(executor, **call)
    assert reason(executor) is None


@pytest.mark.parametrize("length", [64, 192, 576])
def test_common_lengths_stay_with_cudnn_unless_it_is_switched_off(length):
    assert reason("cudnn", (2, 4, length, 64), is_causal=True) is None
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert all("switched" in reason(executor, (2, 4, length, 64)) for executor in ("cudnn", "sdpa"))


def test_aten_declines_a_mask_whose_offsets_would_wrap():
    assert reason("sdpa", (1, 1, 65536, 64), mask=(1, 1, 65536, 65536)) is None
    assert "2**32" in reason("sdpa", (1, 1, 69632, 64), mask=(1, 1, 69632, 69632))


def test_versions_are_those_of_the_cudnn_that_torch_has():
    assert cudnn_is(">=9,<10")
    assert not cudnn_is("<9")


def test_cudnns_checker_is_not_asked_about_a_call_that_it_could_never_take():
    def checker(*args, **kwargs):
        raise ValueError("As cuDNN's does, for dropout 1 in float32.")

    executor = OperatorExecutor("cudnn")
    executor.register_implementation(ltorch.scaled_dot_product_attention, checker=checker, execution_transform=checker)
    compiled = thunder.jit(
        lambda q: F.scaled_dot_product_attention(q, q, q), executors=[executor], transforms=[ContractTransform()]
    )
    q = torch.randn(2, 2, 4, 8)
    torch.testing.assert_close(compiled(q), F.scaled_dot_product_attention(q, q, q))
    assert explain(compiled).reroutes == []
