"""The built-in contracts, tested by `check_contract`, and the tools that need a GPU."""

import random

import pytest
import thunder
import torch
import triton
import triton.language as tl
from gpu_support import counts, randn
from support import assert_needed
from thunder.core.proxies import TensorProxy
from thunder.tests.nanogpt_model import GPT, GPTConfig
from torch.nn.functional import cross_entropy, layer_norm

from thunder_contracts import (
    ContractError,
    ContractTransform,
    capturable,
    contiguous,
    explain,
    fresh,
)
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.examples.triton_scale import scale_op
from thunder_contracts.kernels.attention import operators
from thunder_contracts.testing import check_contract, draft_contract
from thunder_contracts.testing.subject import Subject

pytestmark = pytest.mark.gpu


def symbol(executor, name):
    return next(op for key, op in thunder.get_executor(executor).opmap.items() if key.startswith(name))


def run(op, *args, **kwargs):
    return _thunder.implementation_of(Subject(op, args, kwargs).bsym)(*args, **kwargs)


def examples(name):
    """Return an operator and arguments for it. A backward gets what its forward really returned."""
    q, k, v, grad = (randn(2, 2, 128, 64) for _ in range(4))
    mask, x, w, b = randn(2, 1, 128, 128), randn(16, 256), randn(256), randn(256)
    options = {"dropout_p": 0.0, "is_causal": False, "scale": None, "orders": (None,), "windows": ()}
    family, _, direction = name.partition(" ")
    forward, args, kwargs = {
        "cudnn": lambda: (symbol("cudnn", "cudnn_sdpa_fwd"), (q, k, v, mask), {}),
        "strided": lambda: (operators.attention_forward, (q, k, v, mask, None), options),
        "blocks": lambda: (
            operators.attention_forward,
            (q, k, v, mask, None),
            {**options, "blocks": run(operators.find_blocks, mask, False, 0)[0]},
        ),
        "inference": lambda: (operators.attention, (q, k, v, mask > -1, None), options),
        "flash": lambda: (symbol("sdpa", "sdpafx_grad"), (q, k, v), {}),
        "efficient": lambda: (symbol("sdpa", "sdpaex_grad"), (q, k, v, mask), {}),
        "layernorm": lambda: (
            symbol("cudnn_layernorm", "cudnn_layernorm" + "_aug" * bool(direction)),
            (x, (256,), w, b),
            {},
        ),
        "triton": lambda: (symbol("triton", "triton"), (x.float(), torch.arange(16).cuda(), w.float().abs()), {}),
        "guide": lambda: (scale_op, (x, w), {}),
    }[family]()
    if direction != "backward":
        return forward, args, kwargs
    out, *saved = run(forward, *args, **kwargs)
    return {
        "cudnn": lambda: (
            symbol("cudnn", "cudnn_sdpa_bwd"),
            (grad, *args, 0.0, False, out, *saved),
            {"cat_grad_qkv": False},
        ),
        "strided": lambda: (
            operators.attention_backward,
            (grad, *args, out, *saved),
            {**options, "orders": (None,) * 3, "mask_grad": True},
        ),
        "blocks": lambda: (
            operators.attention_backward,
            (grad, *args, out, *saved),
            {**kwargs, "orders": (None,) * 3, "mask_grad": False},
        ),
        "flash": lambda: (symbol("sdpa", "sdpafx_scaled"), (grad, *args, out, *saved[:5], 0.0, False, *saved[5:7]), {}),
        "efficient": lambda: (symbol("sdpa", "sdpaex_scaled"), (grad, *args, out, *saved, 0.0, False), {}),
        "layernorm": lambda: (
            symbol("cudnn_layernorm", "cudnn_layernorm_bwd"),
            (randn(16, 256), x, w, b, *saved, (256,)),
            {},
        ),
    }[family]()


NEEDED = {
    "cudnn forward": "attn_mask",
    "cudnn backward": "grad_out",
    "strided forward": "query",
    "strided backward": "grad_out",
    "blocks forward": "key",
    "blocks backward": "grad_out",
    "inference": "value",
    "flash forward": "key",
    "flash backward": "value",
    "efficient forward": "query",
    "efficient backward": "out",
    "layernorm": "a",
    "layernorm forward": "weight",
    "layernorm backward": "grad",
    "triton": "target",
    "guide": "x",
}


@pytest.mark.parametrize("name", NEEDED)
def test_a_built_in_contract_holds(name):
    op, args, kwargs = examples(name)
    check_contract(op, *args, **kwargs)


@pytest.mark.parametrize("name", NEEDED)
def test_it_fails_without_one_arguments_need_and_this_process_survives(monkeypatch, name):
    op, args, kwargs = examples(name)
    assert_needed(monkeypatch, op, NEEDED[name], *args, **kwargs)
    assert randn(4).isfinite().all()


def test_the_draft_for_thunders_cudnn_backward():
    op, args, kwargs = examples("cudnn backward")
    draft = draft_contract(op, *args, **kwargs)
    print(f"Draft: {draft}")
    needs = dict(draft.needs)
    assert needs["grad_out"].has("contiguous")
    assert all(needs[name].args_of("aligned") == [16, True] for name in ("query", "key", "value"))
    assert not any(needs[name].has("contiguous") for name in ("query", "key", "value"))


@pytest.mark.parametrize(
    "kernel", [lambda x: x * random.random(), lambda x: x * x.sum().item()], ids=["frozen", "syncs"]
)
def test_a_false_capturable_is_caught(kernels, kernel):
    with pytest.raises(ContractError, match="declared `capturable`"):
        check_contract(kernels.add(kernel, gives=fresh, capture=capturable).symbol, torch.ones(4, device="cuda"))


def test_a_triton_kernel_defined_here_may_fault(kernels):
    @triton.jit
    def far(x, out, jump):
        tl.store(out, tl.load(x + jump))

    def launch(x):
        out = x.new_zeros(x.shape)
        far[(1,)](x, out, 0 if x.is_contiguous() else 2**40)
        return out

    with pytest.raises(ContractError, match="illegal memory access"):
        check_contract(kernels.add(launch, gives=fresh).symbol, randn(4, 4))
    assert randn(4).isfinite().all()


def test_verify_compares_a_first_replay_with_a_plain_run(kernels):
    def compiled(kernel):
        op = kernels.add(kernel, meta=lambda x: TensorProxy(like=x), gives=fresh & contiguous, capture=capturable)
        return kernels.jit(
            lambda x: op(x.add_(1)) + torch.rand_like(x), transforms=[ContractTransform(cuda_graphs=True, verify=True)]
        )

    honest, frozen, x = (
        compiled(lambda x: x * 2),
        compiled(lambda x: x * random.random()),
        torch.zeros(4, device="cuda"),
    )
    for _ in range(3):
        honest(x)
    assert (counts(honest), x.tolist()) == ([(1, 2)], [3] * 4)
    frozen(x)
    with pytest.raises(ContractError, match="wrongly declared `capturable`"):
        frozen(x)


def test_audit_names_the_broken_edge_of_stock_nanogpt():
    model = GPT(GPTConfig(block_size=128, vocab_size=64, n_layer=1, n_head=2, n_embd=128)).cuda().bfloat16()
    reports = {}
    for mode in ("audit", "strict"):
        compiled = thunder.jit(model, executors=["cudnn"], transforms=[ContractTransform(mode=mode, verify=True)])
        compiled(*torch.randint(64, (2, 2, 128), device="cuda"))[1].backward()
        reports[mode] = explain(compiled)
    (fixup,) = reports["audit"].fixups
    file, line = fixup.source.rsplit(":", 1)
    assert (fixup.op, fixup.argument, fixup.direction) == ("cudnn_sdpa_bwd", "grad_out", "backward")
    with open(file) as source:
        assert "scaled_dot_product_attention(" in source.readlines()[int(line) - 1]
    assert [call.op for call in reports["strict"].rebinds] == ["strided_cudnn_sdpa_fwd", "strided_cudnn_sdpa_bwd"]


def test_layer_norm_and_cross_entropy_through_the_transform():
    def jit(function, executor, fixed=True):
        return thunder.jit(function, executors=[executor], transforms=[ContractTransform()] * fixed)

    x, labels = randn(256, 32, dtype=torch.float32).t(), torch.arange(64, device="cuda")[::2]
    for function, executor, inputs in [
        (lambda x, w: layer_norm(x, (256,), w, w), "cudnn_layernorm", (x, x[0].clone())),
        (lambda x, labels: cross_entropy(x[:, :200], labels, ignore_index=0), "triton", (x.contiguous(), labels)),
    ]:
        torch.testing.assert_close(jit(function, executor)(*inputs), function(*inputs), atol=1e-4, rtol=1e-4)
        assert not torch.allclose(jit(function, executor, False)(*inputs), function(*inputs), atol=1e-2)
    for function, executor, inputs in [
        (
            lambda x, w: layer_norm(x, (256,), w, w),
            "cudnn_layernorm",
            (x.reshape(2, 16, 256), x[0].clone().requires_grad_()),
        ),
        (lambda x, labels: cross_entropy(x, labels), "triton", (x.contiguous(), labels.where(labels > 9, -100))),
    ]:
        compiled = jit(function, executor)
        torch.testing.assert_close(compiled(*inputs), function(*inputs), atol=1e-4, rtol=1e-4)
        assert [(reroute.executor, reroute.to) for reroute in explain(compiled).reroutes] == [(executor, "torch")]
    with pytest.raises(ContractError, match="negative label"):
        jit(lambda x, labels: cross_entropy(x, labels, ignore_index=0), "triton")(x.contiguous(), labels - 100)
