"""Whole models with random weights, called as their users call them: each returns all that it has, and the step picks.

Those "under autocast" have float32 weights and their own dropout. The others are in bfloat16, with none.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from operator import attrgetter, itemgetter

import torch
from torch import nn

from benchmarks.contenders import import_thunder
from benchmarks.workloads import Workload

_WIDE = {
    "num_hidden_layers": 3,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_QWEN = {
    "num_hidden_layers": 4,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
_TASKS = {
    "bert": "MaskedLM",
    "roberta": "SequenceClassification",
    "t5": "Seq2SeqLM",
    "vit": "ImageClassification",
    "whisper": "SpeechSeq2Seq",
}


def _model(kind: str, device: str, dtype: torch.dtype, sizes: dict) -> nn.Module:
    import transformers

    auto = getattr(transformers, f"AutoModelFor{_TASKS.get(kind, 'CausalLM')}")
    with torch.device(device):
        return auto.from_config(transformers.AutoConfig.for_model(kind, use_cache=False, **sizes), dtype=dtype)


def _text(config, batch: int, length: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(config.vocab_size, (batch, length))
    return {"input_ids": tokens, "labels": tokens}


def _padded(config, batch: int, length: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(config.vocab_size, (batch, length))
    shown = torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]
    return {"input_ids": tokens, "attention_mask": shown.long(), "labels": tokens.masked_fill(~shown, -100)}


def _packed(config, batch: int, length: int) -> dict[str, torch.Tensor]:
    documents = torch.arange(length).tensor_split([length * sixteenths // 16 for sixteenths in (1, 4, 6, 10, 11, 14)])
    return _text(config, batch, length) | {"position_ids": torch.cat([torch.arange(len(d)) for d in documents])[None]}


def _classified(config, batch: int, length: int) -> dict[str, torch.Tensor]:
    return _padded(config, batch, length) | {"labels": torch.randint(config.num_labels, (batch,))}


def _translated(config, batch: int, length: int) -> dict[str, torch.Tensor]:
    return _padded(config, batch, length) | {"labels": torch.randint(config.vocab_size, (batch, length // 4))}


def _images(config, batch: int, length: int) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(batch, 3, length, length), "labels": torch.randint(config.num_labels, (batch,))}


def _speech(config, batch: int, length: int) -> dict[str, torch.Tensor]:
    features = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": features, "labels": torch.randint(config.vocab_size, (batch, length))}


def _training(
    kind: str, feed: Callable, batch: int, length: int, autocast: bool = False, device: str = "cuda", **sizes: int
) -> Workload:
    model = _model(kind, device, torch.float32 if autocast else torch.bfloat16, sizes).train(autocast)
    with torch.device(device):
        keywords = feed(model.config, batch, length)
    return Workload(
        model,
        keywords=keywords,
        pick=attrgetter("loss"),
        context=partial(torch.autocast, device, torch.bfloat16) if autocast else nullcontext,
        needs_dynamo=True,
        calls=5,
        tokens=batch * length if "input_ids" in keywords else None,
    )


def _decoding(batch: int = 4, length: int = 4096, device: str = "cuda", **sizes: int) -> Workload:
    from transformers import StaticCache

    model, filled = _model("llama", device, torch.bfloat16, sizes).eval(), length // 16
    cache = StaticCache(model.config, max_cache_len=length)
    tokens = torch.randint(model.config.vocab_size, (batch, filled), device=device)
    with torch.no_grad():
        model(tokens[:, :-1], past_key_values=cache, use_cache=True)

    def rewind() -> None:
        for layer in cache.layers:
            layer.cumulative_length.fill_(filled - 1)

    return Workload(
        model,
        keywords={"input_ids": tokens[:, -1:].clone(), "past_key_values": cache, "use_cache": True},
        pick=attrgetter("logits"),
        context=torch.no_grad,
        needs_dynamo=True,
        calls=200,
        tokens=batch,
        rewind=rewind,
    )


def _nanogpt(batch: int = 8, length: int = 1024, device: str = "cuda", **sizes: int) -> Workload:
    import_thunder()
    from thunder.tests.nanogpt_model import GPT, GPTConfig

    with torch.device(device):
        model = GPT(GPTConfig(block_size=length, **sizes))
        inputs = tuple(torch.randint(model.config.vocab_size, (batch, length)) for _ in range(2))
    autocast = partial(torch.autocast, device, torch.bfloat16)
    return Workload(model, inputs, pick=itemgetter(1), context=autocast, calls=5, tokens=batch * length)


_mixed = partial(_training, autocast=True)

WORKLOADS: dict[str, tuple[str, Callable[..., Workload]]] = {
    "hf-padded": ("Llama, B4 S2048, padded", partial(_training, "llama", _padded, batch=4, length=2048, **_WIDE)),
    "hf-packed": ("Llama, S8192, seven documents", partial(_training, "llama", _packed, batch=1, length=8192, **_WIDE)),
    "hf-window": (
        "Mistral, S8192, window 1,024",
        partial(_training, "mistral", _text, batch=1, length=8192, sliding_window=1024, **_WIDE),
    ),
    "hf-decoding": ("Llama decoding, B4, 256 of 4,096 static cache slots", partial(_decoding, **_WIDE)),
    "hf-gpt2": (
        "GPT-2, 6 layers, B4 S1024",
        partial(_training, "gpt2", _text, batch=4, length=1024, num_hidden_layers=6),
    ),
    "hf-bert": (
        "BERT masked LM, 6 layers, B16 S512, padded",
        partial(_training, "bert", _padded, batch=16, length=512, num_hidden_layers=6),
    ),
    "hf-qwen": (
        "Qwen2 under autocast, 4 layers, vocabulary 151,936, B4 S509",
        partial(_mixed, "qwen2", _text, batch=4, length=509, **_QWEN),
    ),
    "hf-roberta": (
        "RoBERTa classifier under autocast, 6 layers, B32 S256, padded, dropout",
        # With two random labels, the gradients nearly cancel, and their noise varies too much to judge an error by.
        partial(_mixed, "roberta", _classified, batch=32, length=256, num_hidden_layers=6, num_labels=20),
    ),
    "hf-t5": (
        "T5-small under autocast, 3 + 3 layers, B16, padded source S512, target S128, dropout",
        partial(_mixed, "t5", _translated, batch=16, length=512, num_layers=3, decoder_start_token_id=0),
    ),
    "hf-vit": (
        "ViT-base under autocast, 6 layers, B64, 224 pixels",
        partial(_mixed, "vit", _images, batch=64, length=224, num_hidden_layers=6, num_labels=1000),
    ),
    "hf-whisper": (
        "Whisper-tiny under autocast, 4 + 4 layers, B8, 30 s of audio, target S128",
        partial(_mixed, "whisper", _speech, batch=8, length=128),
    ),
    "nanogpt": ("nanoGPT under autocast through thunder.jit, 6 layers, B8 S1024", partial(_nanogpt, n_layer=6)),
}
