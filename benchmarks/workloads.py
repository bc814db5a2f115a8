"""What a workload is, and those beside the headline. These are all in bfloat16."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention

_ADAMW = partial(torch.optim.AdamW, lr=1e-5, fused=True)


@dataclass
class Workload:
    model: nn.Module
    inputs: tuple[torch.Tensor, ...] = ()
    incoming: tuple[torch.Tensor, ...] | None = None
    """The gradient of each output, or None for a loss."""
    optimizer: Callable | None = None
    """Given the parameters, returns what updates them after each call."""
    calls: int = 20
    """In one timed turn."""
    tokens: int | None = None
    """In one call, where the rate is of interest."""
    rewind: Callable[[], object] = lambda: None
    """Undoes, before each call, what the last has changed."""
    keywords: dict[str, object] = field(default_factory=dict)
    pick: Callable = lambda output: output
    """Takes what the step uses from the model's output, outside the compiled code."""
    context: Callable = nullcontext
    """Is entered around the forward."""
    needs_dynamo: bool = False

    def forward(self, runner: Callable) -> tuple[torch.Tensor, ...]:
        self.rewind()
        with self.context():
            outputs = self.pick(runner(*self.inputs, **self.keywords))
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def gradients(self, runner: Callable) -> tuple[tuple[torch.Tensor, ...], tuple[torch.Tensor, ...]]:
        outputs = self.forward(runner)
        if not outputs[0].requires_grad:
            return outputs, outputs
        return outputs, torch.autograd.grad(outputs, self._leaves, self.incoming)

    @cached_property
    def _leaves(self) -> list[torch.Tensor]:
        return [t for t in (*self.model.parameters(), *self.inputs) if t.requires_grad]

    def stepper(self, runner: Callable) -> Callable[[], object]:
        if self.optimizer is None:
            return lambda: self.gradients(runner)
        optimizer = self.optimizer(self.model.parameters())

        def step() -> None:
            torch.autograd.backward(self.forward(runner), self.incoming)
            optimizer.step()
            optimizer.zero_grad()

        return step


def _randn(*shape: int, grad: bool = False) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=grad)


def _on_gpu(model: nn.Module) -> nn.Module:
    return model.to("cuda", torch.bfloat16)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def _attention(width: int, heads: int) -> nn.Module:
    from thunder_contracts.examples.gpt import Attention  # This imports Thunder, so it waits until nvFuser is hidden.

    return Attention(width, heads)


def _block(batch: int, length: int, heads: int, size: int) -> Workload:
    shape = batch, length, heads * size
    return Workload(_on_gpu(_attention(heads * size, heads)), (_randn(*shape, grad=True),), (_randn(*shape),))


class _Masked(nn.Module):
    def forward(self, q, k, v, mask):
        return attention(q, k, v, mask.expand(*q.shape[:3], -1))


def _masked(batch: int = 8, length: int = 2048) -> Workload:
    shape = batch, 16, length, 64
    padding = torch.arange(length) >= torch.randint(length // 2, length, (batch, 1, 1, 1))
    mask = torch.zeros(padding.shape).masked_fill(padding, -torch.inf).to("cuda", torch.bfloat16)
    return Workload(_Masked(), (*(_randn(*shape, grad=True) for _ in range(3)), mask), (_randn(*shape),))


class _MultiQuery(nn.Module):
    heads, size = 71, 64

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(self.heads * self.size, (self.heads + 2) * self.size, bias=False)
        self.projection = nn.Linear(self.heads * self.size, self.heads * self.size, bias=False)

    def forward(self, x, cos, sin):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).view(batch, length, -1, self.size).transpose(1, 2).split([self.heads, 1, 1], 1)
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        y = attention(q, k.expand(q.shape), v.expand(q.shape), is_causal=True)
        return self.projection(y.transpose(1, 2).reshape(x.shape))


def _falcon(batch: int = 4, length: int = 2048) -> Workload:
    shape, angles = (batch, length, _MultiQuery.heads * _MultiQuery.size), _randn(length, _MultiQuery.size)
    return Workload(_on_gpu(_MultiQuery()), (_randn(*shape, grad=True), angles.cos(), angles.sin()), (_randn(*shape),))


class _Split(nn.Module):
    def forward(self, qkv, cos, sin):
        batch, length, _ = qkv.shape
        parts = qkv.view(batch, length, 32, 3, 128).permute(0, 2, 3, 1, 4).split(1, dim=2)
        q, k, v = (part.reshape(batch, 32, length, 128) for part in parts)
        return _rotate(q, cos, sin), _rotate(k, cos, sin), v


def _split(batch: int = 8, length: int = 4096) -> Workload:
    angles = _randn(length, 128)
    tables = (table.expand(batch, 32, length, 128) for table in (angles.cos(), angles.sin()))
    incoming = tuple(_randn(batch, length, 32, 128).transpose(1, 2) for _ in range(3))
    return Workload(_Split(), (_randn(batch, length, 3 * 4096, grad=True), *tables), incoming)


def _gpt2(batch: int = 16, length: int = 1024) -> Workload:
    from thunder_contracts.examples.gpt import GPT

    model = _on_gpu(GPT(vocabulary=50304, length=length, width=768, heads=12, layers=12))
    return Workload(
        model,
        tuple(torch.randint(50304, (2, batch, length), device="cuda").clone()),
        None,
        _ADAMW,
        calls=5,
        tokens=batch * length,
    )


class _LanguageModel(nn.Module):
    """A Hugging Face model's loss. Some contenders compile each of `layers`, which then share one compilation."""

    def __init__(self, model: nn.Module, layers: nn.ModuleList):
        super().__init__()
        self.model, self.layers = model, list(layers)

    def forward(self, tokens):
        return self.model(tokens, labels=tokens).loss


def _falcon_7b(batch: int = 1, length: int = 2048, layers: int = 32) -> Workload:
    from transformers import AutoModelForCausalLM, FalconConfig

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(
            FalconConfig(use_cache=False, num_hidden_layers=layers), dtype=torch.bfloat16
        )
        tokens = torch.randint(model.config.vocab_size, (batch, length))
    sgd = partial(torch.optim.SGD, lr=1e-4, fused=True)
    wrapped = _LanguageModel(model, model.transformer.h)
    return Workload(wrapped, (tokens,), None, sgd, calls=3, tokens=batch * length, needs_dynamo=True)


def _small_blocks() -> Workload:
    model, shape = _on_gpu(nn.Sequential(*(_Residual(512, 8) for _ in range(6)))), (1, 128, 512)
    return Workload(model, (_randn(*shape),), (_randn(*shape),), _ADAMW)


class _Residual(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.attention = _attention(width, heads)

    def forward(self, x):
        return x + self.attention(x)


class Decoder(nn.Module):
    """Maps one token and its position to the next token's logits, keeping keys and values in a cache of fixed size."""

    def __init__(self, layers: int = 6, length: int = 256, width: int = 512, heads: int = 8, vocabulary: int = 1024):
        super().__init__()
        self.heads = heads
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(_attention(width, heads) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary)
        for layer in self.layers:
            layer.register_buffer("keys", torch.zeros(1, heads, length, width // heads))
            layer.register_buffer("values", torch.zeros(1, heads, length, width // heads))

    def forward(self, token, position):
        x = self.tokens(token) + self.positions(position)
        visible = (torch.arange(self.positions.num_embeddings, device=x.device) <= position).view(1, 1, 1, -1)
        for layer in self.layers:
            q, k, v = layer.qkv(x).view(1, 3 * self.heads, 1, -1).chunk(3, 1)
            keys, values = layer.keys.index_copy_(2, position, k), layer.values.index_copy_(2, position, v)
            x = x + layer.projection(attention(q, keys, values, visible).reshape(1, -1))
        return self.head(x)


def _decoding() -> Workload:
    token, position = (torch.tensor([index], device="cuda") for index in (7, 100))
    return Workload(_on_gpu(Decoder()), (token, position), context=torch.no_grad)


FILL_THE_GPU = ("falcon-7b",)
"""The workloads of which only one contender at a time has room to run."""

WORKLOADS: dict[str, tuple[str, Callable[[], Workload]]] = {
    "gpt2-block": ("GPT-2 attention block, B64 S1024 H12 D64", lambda: _block(64, 1024, 12, 64)),
    "llama-block": ("Llama-size attention block, B4 S2048 H32 D128", lambda: _block(4, 2048, 32, 128)),
    "mask": ("Attention with a (B,1,1,S) mask expanded to (B,H,S,S), B8 S2048 H16 D64", _masked),
    "falcon-block": ("Falcon-7B multi-query block with rotary embedding, B4 S2048", _falcon),
    "qkv-split": ("Llama-2-7B QKV split with rotary embedding, B8 S4096", _split),
    "gpt2-step": ("GPT-2 (124M) training step with AdamW, B16 S1024", _gpt2),
    "falcon-7b": ("Falcon-7B training step with SGD, all 32 layers, B1 S2048", _falcon_7b),
    "falcon-8-layers": ("The same with 8 layers", partial(_falcon_7b, layers=8)),
    "small-blocks": ("Training step of 6 attention blocks with AdamW, B1 S128 H8 D64", _small_blocks),
    "decoding": ("One token of cached decoding, 6 layers, H8 D64, no backward", _decoding),
}
