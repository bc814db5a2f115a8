"""Hugging Face's models train through the backend, with one trace for each of Dynamo's graphs."""

from copy import deepcopy

import pytest
import thunder
import torch

from thunder_contracts import ContractsBackend, explain
from thunder_contracts.ir.in_torch import call_of

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
TEXT = {**TOKENS, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {**TEXT, "intermediate_size": 32, "num_key_value_heads": 1}
PAIR = {**TEXT, "decoder_start_token_id": 1}
WHISPER = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
MODELS = {
    "LlamaForCausalLM": LLAMA,
    "GPT2LMHeadModel": {**TEXT, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "T5ForConditionalGeneration": {**PAIR, "num_layers": 1, "d_ff": 32, "dropout_rate": 0.0},
    "WhisperForConditionalGeneration": {**PAIR, **WHISPER, "num_mel_bins": 4, "max_source_positions": 8},
    "MixtralForCausalLM": {**LLAMA, "num_local_experts": 4},
    "Mamba2ForCausalLM": {**TEXT, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4, "chunk_size": 4},
}


def results(runner, inputs):
    output = runner(**inputs)
    trained = [parameter for parameter in runner.parameters() if parameter.requires_grad]
    return output.loss, output.logits, torch.autograd.grad(output.loss, trained, allow_unused=True)


def assert_trains_whole(model, inputs, tolerance, excused="graph break"):
    torch.compiler.reset()
    backend = ContractsBackend()
    found = results(torch.compile(model, backend=backend), inputs)
    torch.testing.assert_close(found, results(deepcopy(model), inputs), atol=tolerance, rtol=10 * tolerance)
    assert max(len(info.thunder_compiled_fns) for info in backend.subgraph_infos) == 1
    assert not [
        entry for entry in explain(backend).outside if entry.op != "graph break" and excused not in entry.reason
    ]
    traces = (
        thunder.last_traces(function)[0] for info in backend.subgraph_infos for function in info.thunder_compiled_fns
    )
    in_torch = {call.name for trace in traces for call in filter(None, map(call_of, trace.bound_symbols))}
    assert in_torch.isdisjoint(("linear", "matmul", "add", "mul", "view", "layer_norm", "scaled_dot_product_attention"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_in_eager(name, device):
    kind, ids = getattr(transformers, name), torch.randint(3, 64, (2, 8), device=device)
    model = kind(kind.config_class(**MODELS[name])).to(device).train()
    inputs = {"input_features": torch.randn(2, 4, 16, device=device)} if "Whisper" in name else {"input_ids": ids}
    assert_trains_whole(model, {**inputs, "labels": ids}, 1e-4 if device == "cpu" else 1e-3)


@pytest.mark.gpu
def test_a_llama_on_flex_attention():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**LLAMA, "hidden_size": 128})).cuda().train()
    model.set_attn_implementation("flex_attention")
    ids = torch.randint(3, 64, (2, 128), device="cuda")
    assert_trains_whole(
        model, {"input_ids": ids, "labels": ids}, 1e-3, excused="torch.func"
    )  # It builds the mask by vmap.
