"""A small GPT."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F


class Attention(nn.Module):
    """Causal self-attention with one projection for q, k and v.

    With `interleaved`, the projection's channels for k and v alternate, so each has stride 2 on its last axis.
    """

    def __init__(self, width: int, heads: int, interleaved: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.interleaved = interleaved
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        if self.interleaved:
            q, kv = self.qkv(x).split([width, 2 * width], dim=-1)
            k, v = kv.view(batch, length, width, 2).unbind(-1)
        else:
            q, k, v = self.qkv(x).split(width, dim=-1)
        q, k, v = (t.view(batch, length, self.heads, width // self.heads).transpose(1, 2) for t in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.projection(y.transpose(1, 2).reshape(batch, length, width))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, interleaved: bool) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), Attention(width, heads, interleaved))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(x)
        return x + self.mlp(x)


class GPT(nn.Module):
    """Maps tokens and their targets, of any length up to `length`, to the loss."""

    def __init__(
        self, *, vocabulary: int, length: int, width: int, heads: int, layers: int, interleaved: bool = False
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads, interleaved) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # Thunder can differentiate this for a symbolic length, but not a slice.
        positions = F.embedding(torch.arange(tokens.size(1), device=tokens.device), self.positions)
        logits = self.head(self.norm(self.blocks(self.tokens(tokens) + positions)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
