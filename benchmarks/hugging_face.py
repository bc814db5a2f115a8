"""Hugging Face models with random weights, fed as their users feed them. They need Dynamo."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from benchmarks.workloads import Workload

_WIDE = {
    "num_hidden_layers": 3,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


class ByKeywords(nn.Module):
    """Takes tensors in the order of `names`, and returns the loss, or without labels the logits."""

    def __init__(self, model: nn.Module, names: tuple[str, ...], **fixed: object):
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *tensors):
        output = self.model(**dict(zip(self.names, tensors)), **self.fixed)
        return output.loss if "labels" in self.names else output.logits


def _model(kind: str, device: str, sizes: dict) -> nn.Module:
    import transformers

    auto = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
    with torch.device(device):
        return auto.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()  # So no dropout.


def _padded(tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    batch, length = tokens.shape
    shown = (torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]).to(tokens.device)
    return {"attention_mask": shown.long(), "labels": tokens.masked_fill(~shown, -100)}


def _packed(tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    ends = [tokens.shape[1] * sixteenths // 16 for sixteenths in (1, 4, 6, 10, 11, 14)]
    documents = tokens[0].tensor_split(ends)
    return {"position_ids": torch.cat([torch.arange(len(d), device=tokens.device) for d in documents])[None]}


def _training(
    kind: str, batch: int, length: int, more: Callable = lambda tokens: {}, device: str = "cuda", **sizes: int
) -> Workload:
    model = _model(kind, device, sizes)
    tokens = torch.randint(model.config.vocab_size, (batch, length), device=device)
    inputs = {"input_ids": tokens, "labels": tokens, **more(tokens)}
    return Workload(ByKeywords(model, tuple(inputs)), tuple(inputs.values()), None, calls=5, tokens=tokens.numel())


def _decoding(batch: int = 4, length: int = 4096, device: str = "cuda", **sizes: int) -> Workload:
    from transformers import StaticCache

    model, filled = _model("llama", device, sizes).requires_grad_(False), length // 16
    cache = StaticCache(model.config, max_cache_len=length)
    tokens = torch.randint(model.config.vocab_size, (batch, filled), device=device)
    model(tokens[:, :-1], past_key_values=cache, use_cache=True)
    step = ByKeywords(model, ("input_ids",), past_key_values=cache, use_cache=True)

    def rewind() -> None:
        for layer in cache.layers:
            layer.cumulative_length.fill_(filled - 1)

    return Workload(step, (tokens[:, -1:].clone(),), None, calls=200, tokens=batch, rewind=rewind)


WORKLOADS: dict[str, tuple[str, Callable[..., Workload]]] = {
    "hf-padded": ("Llama, B4 S2048, padded", partial(_training, "llama", 4, length=2048, more=_padded, **_WIDE)),
    "hf-packed": ("Llama, S8192, seven documents", partial(_training, "llama", 1, length=8192, more=_packed, **_WIDE)),
    "hf-window": (
        "Mistral, S8192, window 1,024",
        partial(_training, "mistral", 1, length=8192, sliding_window=1024, **_WIDE),
    ),
    "hf-gpt2": ("GPT-2, 6 layers, B4 S1024", partial(_training, "gpt2", 4, length=1024, num_hidden_layers=6)),
    "hf-bert": (
        "BERT masked LM, 6 layers, B16 S512, padded",
        partial(_training, "bert", 16, length=512, more=_padded, num_hidden_layers=6),
    ),
    "hf-decoding": ("Llama decoding, B4, 256 of 4,096 static cache slots", partial(_decoding, **_WIDE)),
}
