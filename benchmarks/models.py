"""Gradient errors of eight real models, built from small configurations with random weights."""

import copy
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import thunder
import torch
from thunder.dynamo import thunderfx

from benchmarks.processes import has_nvfuser, prepare_child
from thunder_contracts import ContractTransform, explain

BATCH, LENGTH, WIDTH, HEADS, LAYERS, VOCABULARY = 2, 128, 128, 2, 2, 256
STEPS = 4
"""CUDA graphs replay in both passes by the last of these."""

_SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
_TEXT = {**_SIZES, "vocab_size": VOCABULARY, "use_cache": False}
_SIDES = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": 2 * WIDTH}
_BOTH_SIDES = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _SIDES.items()}


def _tokens() -> torch.Tensor:
    return torch.randint(3, VOCABULARY, (BATCH, LENGTH))


def _text() -> dict:
    return {"input_ids": _tokens(), "labels": _tokens()}


def _padded_text() -> dict:
    return _text() | {"attention_mask": (torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH, (BATCH, 1))).long()}


def _images() -> dict:
    return {"pixel_values": torch.randn(BATCH, 3, 64, 64), "labels": torch.randint(10, (BATCH,))}


def _nanogpt() -> torch.nn.Module:
    from thunder.tests.nanogpt_model import GPT, GPTConfig

    sizes = {"n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH}
    return GPT(GPTConfig(block_size=LENGTH, vocab_size=VOCABULARY, dropout=0.0, **sizes))


def _hugging_face(name: str, **settings) -> Callable[[], torch.nn.Module]:
    def build() -> torch.nn.Module:
        import transformers

        kind = getattr(transformers, name)
        config = kind.config_class(**settings)
        config.update({key: 0.0 for key in config.to_dict() if "drop" in key})  # Fused kernels draw other masks.
        return kind(config)

    return build


MODELS: dict[str, tuple[Callable[[], torch.nn.Module], Callable[[], dict]]] = {
    "nanoGPT": (_nanogpt, lambda: {"idx": _tokens(), "targets": _tokens()}),
    "GPT-2": (_hugging_face("GPT2LMHeadModel", **_TEXT, bos_token_id=1, eos_token_id=2), _text),
    "Llama": (_hugging_face("LlamaForCausalLM", **_TEXT, intermediate_size=2 * WIDTH, num_key_value_heads=1), _text),
    "Falcon": (_hugging_face("FalconForCausalLM", **_TEXT), _text),
    "BART": (
        _hugging_face(
            "BartForConditionalGeneration", vocab_size=VOCABULARY, d_model=WIDTH, use_cache=False, **_BOTH_SIDES
        ),
        _text,
    ),
    "BERT with padding": (_hugging_face("BertForMaskedLM", **_TEXT, intermediate_size=2 * WIDTH), _padded_text),
    "T5": (_hugging_face("T5ForConditionalGeneration", **_TEXT, d_ff=2 * WIDTH, decoder_start_token_id=0), _text),
    "ViT": (
        _hugging_face(
            "ViTForImageClassification",
            **_SIZES,
            intermediate_size=2 * WIDTH,
            image_size=64,
            patch_size=8,
            num_labels=10,
        ),
        _images,
    ),
}
WAYS: dict[str, Callable[[], list] | None] = {
    "eager": None,
    "stock": list,
    "contracts": lambda: [ContractTransform()],
    "graphs": lambda: [ContractTransform(cuda_graphs=True)],
}


def _gradient(runner: Callable, model: torch.nn.Module, inputs: dict) -> torch.Tensor:
    weight = next(model.parameters())
    model.zero_grad()
    output = runner(**{k: v.to(weight if v.is_floating_point() else weight.device) for k, v in inputs.items()})
    (output[1] if isinstance(output, tuple) else output.loss).backward()
    return torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten().double() for p in model.parameters()]
    )


def train(name: str, way: str, device: str = "cuda", dtype: torch.dtype = torch.bfloat16, **options) -> dict:
    """Take a few steps. Return the largest relative error of a step's gradient, against float64 eager."""
    torch.manual_seed(0)
    torch.compiler.reset()
    build, batch = MODELS[name]
    model = build().to(device, dtype).train()
    reference, optimizer = copy.deepcopy(model).double(), torch.optim.SGD(model.parameters(), lr=0.01)
    compiler = thunder.jit if name == "nanoGPT" else thunderfx
    runner = model if way == "eager" else compiler(model, transforms=WAYS[way](), **options)
    errors = []
    for _ in range(STEPS):
        inputs = batch()
        reference.load_state_dict(model.state_dict())
        expected = _gradient(reference, reference, inputs)
        errors.append((_gradient(runner, model, inputs) - expected).norm() / expected.norm())
        optimizer.step()
    found = {"error": torch.stack(errors).nan_to_num(nan=1e9, posinf=1e9).max().item()}
    if way in ("contracts", "graphs"):
        report = explain(runner)
        found |= {
            "bytes_copied": report.bytes_copied,
            "guarded": sorted({edge.op for edge in report.edges}),
            "graphs": len(report.graphs),
            "replayed": sum(graph.replays > 0 for graph in report.graphs),
        }
    return found


def _train_apart(name: str, way: str) -> dict:
    """Train in a process of its own, since stock Thunder may fault."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_child, (way == "stock",)) as process:
        job = process.submit(train, name, way)
    return {"fault": repr(job.exception())[:300]} if job.exception() else job.result()


def table() -> Iterator[tuple[str, dict]]:
    """Yield each model's results. As many train at once as there are cores."""
    chosen = [way for way in WAYS if way != "stock" or has_nvfuser()]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        jobs = {name: {way: threads.submit(_train_apart, name, way) for way in chosen} for name in MODELS}
        for name, ways in jobs.items():
            yield name, {way: job.result() for way, job in ways.items()}
