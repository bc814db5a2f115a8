"""Hugging Face's models through `thunder.jit`, with one layer, no dropout, and otherwise their default configs."""

from copy import deepcopy

import pytest
import thunder
import torch

from thunder_contracts import ContractTransform

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 64}
MODELS = {
    "LlamaForCausalLM": {**TEXT, "intermediate_size": 32, "num_key_value_heads": 1},
    "GPT2LMHeadModel": {**TEXT, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "FalconForCausalLM": TEXT,
    "BertForMaskedLM": {**TEXT, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "BartForConditionalGeneration": {**TEXT, "decoder_layers": 1, "decoder_attention_heads": 2, "dropout": 0.0},
    "T5ForConditionalGeneration": {**TEXT, "num_layers": 1, "dropout_rate": 0.0, "decoder_start_token_id": 0},
    "ViTForImageClassification": {**SIZES, "image_size": 8, "patch_size": 4},
}


def build(name, device):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name])).to(device).train()


def batch(name, padding, device):
    """`padding` is how many tokens of the first row a mask hides, or None for no mask."""
    if name.startswith("ViT"):
        return {"pixel_values": torch.randn(2, 3, 8, 8).to(device), "labels": torch.randint(2, (2,)).to(device)}
    ids = torch.randint(3, 64, (2, 8)).to(device)
    if padding is None:
        return {"input_ids": ids, "labels": ids.clone()}
    mask = torch.ones_like(ids)
    mask[0, 8 - padding :] = 0
    return {"input_ids": ids, "labels": ids.masked_fill(mask == 0, -100), "attention_mask": mask}


def results(runner, inputs):
    output = runner(**inputs)
    gradients = torch.autograd.grad(output.loss, list(runner.parameters()), allow_unused=True)
    cache = [(keys, values) for keys, values, *_ in output.get("past_key_values", ())]
    return output.loss, output.logits, cache, gradients


# Tracing takes long, so the CPU has each model either with a mask or without.
MASKED_ON_THE_CPU = ("Llama", "Falcon", "Bert", "T5")
CASES = [
    *((name, name.startswith(MASKED_ON_THE_CPU), "cpu") for name in MODELS),
    *(pytest.param(name, False, "cuda", marks=pytest.mark.gpu) for name in MODELS),
    *(pytest.param(name, True, "cuda", marks=pytest.mark.gpu) for name in MODELS if not name.startswith("ViT")),
]


@pytest.mark.parametrize(("name", "masked", "device"), CASES)
def test_a_model_trains_as_in_eager(name, masked, device):
    model = build(name, device)
    eager, compiled = deepcopy(model), thunder.jit(model, transforms=[ContractTransform()])
    for padding in (0, 3) if masked else (None, None):
        inputs = batch(name, padding, device)
        torch.testing.assert_close(results(compiled, inputs), results(eager, inputs), atol=1e-4, rtol=1e-3)
    assert model.config.to_dict() == eager.config.to_dict()
