"""One compilation for many lengths: through the backend by default, and with `cache="symbolic values"`."""

import copy
import warnings

import pytest
import thunder
import torch
import transformers
from support import relative_error
from thunder.core.interpreter import InterpreterError
from thunder.dynamo import ThunderCompiler
from thunder.executors.torch_compile import torch_compile_xentropy_ex
from thunder.extend import ImplInfo
from torch.nn.attention import SDPBackend, sdpa_kernel

from thunder_contracts import ContractsBackend, ContractTransform, explain
from thunder_contracts.examples.cpu_attention import cpu_attention_ex
from thunder_contracts.examples.gpt import GPT, Attention
from thunder_contracts.kernels.attention import masks
from thunder_contracts.kernels.attention.declined import InTorch, is_declined
from thunder_contracts.kernels.attention.problem import Problem
from thunder_contracts.kernels.loss import rebind as losses


@pytest.mark.parametrize("entry", ["jit", "backend"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_twenty_lengths_through_the_gpt_take_one_compilation_or_two(entry, device):
    torch._dynamo.reset()
    dtype, executors = (torch.bfloat16, None) if device == "cuda" else (torch.float32, [cpu_attention_ex])
    model = GPT(vocabulary=64, length=256, width=128, heads=2, layers=1).to(device, dtype)
    exact, options = copy.deepcopy(model).float(), {"executors": executors}
    backend = ContractsBackend(**options)
    if entry == "jit":
        compiled = thunder.jit(model, transforms=[ContractTransform()], cache="symbolic values", **options)
    else:
        compiled = torch.compile(model, backend=backend)
    for length in range(256, 16, -12):
        tokens = torch.randint(64, (3, length), device=device)
        ours, eagers, expected = (
            torch.cat([g.flatten() for g in torch.autograd.grad(runner(tokens, tokens), list(owner.parameters()))])
            for runner, owner in ((compiled, model), (model, model), (exact, exact))
        )
        assert relative_error(ours, expected) <= max(3 * relative_error(eagers, expected), 1e-4), length
        report = explain(compiled)
        assert (report.bytes_copied, len(report.rebinds)) == (0, 2 * (device == "cuda"))
    assert (thunder.cache_misses(compiled) if entry == "jit" else len(backend.subgraph_infos)) <= 2


def padded(kind, length, device):
    tokens = torch.randint(3, 250, (3, length), device=device)
    shown = torch.arange(length, device=device) < torch.tensor([[length], [length - 3], [length // 2]], device=device)
    labels = tokens[:, : 3 + length // 3].clone() if kind == "t5" else tokens.masked_fill(~shown, -100)
    return {"input_ids": tokens, "attention_mask": shown.long(), "labels": labels}


SIZES = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 1031, "use_cache": False}
MODELS = {
    "llama": ("CausalLM", {"intermediate_size": 128, "num_key_value_heads": 1}),
    "bert": ("MaskedLM", {"intermediate_size": 128, "max_position_embeddings": 192}),
    "t5": ("Seq2SeqLM", {"d_ff": 128, "num_decoder_layers": 1, "decoder_start_token_id": 0}),
}


def model_of(kind, device):
    task, sizes = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **sizes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).to(device, torch.bfloat16).eval()


def assert_trains_at_each_length(compiled, model, kind):
    exact = copy.deepcopy(model).float()
    for length in (100, 128, 77, 64, 192, 9, 129):
        batch = padded(kind, length, model.device)
        with sdpa_kernel(SDPBackend.MATH):
            eagers, expected = (gradient_of(owner(**batch).loss, owner) for owner in (model, exact))
        ours = gradient_of(compiled(**batch).loss, model)
        assert relative_error(ours, expected) <= 3 * relative_error(eagers, expected), length


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_jit_a_padded_llama_compiles_once(device):
    compiled = thunder.jit(
        model := model_of("llama", device), transforms=[ContractTransform()], cache="symbolic values"
    )
    assert_trains_at_each_length(compiled, model, "llama")
    assert (thunder.cache_misses(compiled), explain(compiled).reroutes) == (1, [])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", MODELS)
def test_padded_batches_compile_twice_and_keep_the_fast_paths(kind, device, monkeypatch):
    monkeypatch.setattr(masks, "SCORES_WORTH_A_BLOCK_MASK", 0)
    monkeypatch.setattr(losses, "MANY_LOGITS", 0)
    torch.compiler.reset()
    compiled = torch.compile(model := model_of(kind, device), backend=(backend := ContractsBackend()))
    assert_trains_at_each_length(compiled, model, kind)
    _, (function,) = (info.thunder_compiled_fns for info in backend.subgraph_infos)
    trace = str(thunder.last_traces(function)[-1])
    assert thunder.cache_misses(function) == 1
    assert "contract_loss" in trace
    if device == "cuda":
        assert all(name in trace for name in ("Inductor", "any_size=True", "level" if kind == "t5" else "block_mask"))
        assert not explain(compiled).reroutes


def gradient_of(loss, model):
    found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in found])


@pytest.mark.versions
@pytest.mark.parametrize(("cache", "expected"), [(None, 1), ("symbolic values", 0), ("no caching", 0)])
def test_many_compilations_give_one_warning_that_names_the_function(cache, expected):
    def doubled(x):
        return x * 2

    compiled = thunder.jit(doubled, transforms=[ContractTransform()], cache=cache)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in range(2, 14):
            assert torch.equal(compiled(torch.ones(length)), doubled(torch.ones(length)))
    assert sum("doubled` has been compiled 8 times" in str(each.message) for each in caught) == expected


@pytest.mark.slow
def test_thunder_alone_still_fails_on_a_checker_that_reads_a_symbolic_size():
    torch._dynamo.reset()
    backend = ThunderCompiler(executors=[cpu_attention_ex], cache="symbolic values")
    compiled = torch.compile(Attention(16, 2), backend=backend)
    with pytest.raises((UnboundLocalError, InterpreterError)):  # On later versions of torch, the first call fails.
        compiled(torch.randn(2, 8, 16))
        compiled(torch.randn(2, 12, 16)).sum().backward()


def test_a_size_that_cudnn_declines_runs_in_torch():
    q, k, v, gradient = (torch.randn(2, 2, length, 8, requires_grad=True) for length in (5, 1, 1, 5))
    operands = tuple((t.shape, t.stride(), 0) for t in (q, k, v))
    problem = Problem(0, torch.float32, operands, None, None, 0.0, False, None, (None,), True)
    plan, expected = InTorch(problem), v.expand(q.shape)
    assert is_declined(problem)
    out, stats = plan.run(q, k, v, None, None)
    actual = plan.run(q, k, v, None, None, out, stats, gradient)
    torch.testing.assert_close([out, *actual[2:]], [expected, *torch.autograd.grad(expected, v, gradient), None])


def test_it_then_drops_the_same_weights_in_both_passes():
    q, k, v = torch.zeros(2, 2, 1, 8), torch.zeros(2, 1, 8, 8), torch.eye(8).expand(2, 1, 8, 8)
    operands = tuple((t.shape, t.stride(), 0) for t in (q, k, v))
    plan, seed = (
        InTorch(Problem(0, torch.float32, operands, None, None, 0.5, False, None, (None,), True)),
        torch.ones(4),
    )
    out, stats = plan.run(q, k, v, None, seed)
    assert set(out.flatten().tolist()) == {0, 0.25}
    torch.testing.assert_close(plan.run(q, k, v, None, seed, out, stats, torch.ones_like(out))[2][..., 0], out.sum(1))


@pytest.mark.slow
def test_a_loss_in_an_inductor_region_is_not_compiled_again_for_each_length(monkeypatch):
    def loss(x, labels):
        return torch.nn.functional.cross_entropy(x.view(-1, 7), labels.view(-1))

    torch._dynamo.reset()
    for symbol in torch_compile_xentropy_ex.implmap:  # Its checkers take CUDA tensors alone.
        monkeypatch.setitem(torch_compile_xentropy_ex.implmap, symbol, ImplInfo())
    backend = ContractsBackend(executors=[torch_compile_xentropy_ex])
    compiled = torch.compile(loss, backend=backend)
    for length in range(8, 20):
        x, labels = torch.randn(3, length, 7, requires_grad=True), torch.randint(7, (3, length))
        torch.testing.assert_close(*(torch.autograd.grad(f(x, labels), x) for f in (compiled, loss)))
    assert "TorchCompile" not in str(thunder.last_traces(backend.subgraph_infos[-1].thunder_compiled_fns[0])[-1])
