"""Seeded masks with a structure, or one element away from it, through the block kernels and in float64.

To run many: python tests/kernels/attention/block_cases.py DEVICE START STOP. The CPU needs TRITON_INTERPRET=1.
"""

import random
import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

STRUCTURES = ["causal", "left padded", "right padded", "causal and right padded", "window", "packed", "empty", "random"]


def structured(kind, rng, batch, rows, columns):
    row, column = torch.arange(rows)[:, None] + columns - rows, torch.arange(columns)
    cuts = torch.tensor([[rng.randrange(columns) for _ in range(3)] for _ in range(batch)]).view(-1, 3, 1, 1)
    causal, cut = column <= row, cuts[:, :1]
    mask = {
        "causal": causal,
        "left padded": causal & (column >= cut),
        "right padded": column <= cut,
        "causal and right padded": causal & (column <= cut),
        "window": causal & (row - column < rng.randint(1, columns)),
        "packed": causal & ((row >= cuts) == (column >= cuts)).all(1, keepdim=True),
        "empty": column < 0,
        "random": torch.rand(rows, columns) < 0.5,
    }[kind]
    return mask.expand(batch, 1, rows, columns).clone()


def complaint(seed, device):
    """Return what is wrong with one case, or None."""
    from thunder_contracts.kernels.attention import block_sparse
    from thunder_contracts.kernels.attention.block_mask import find_blocks
    from thunder_contracts.kernels.attention.levelling import levelled
    from thunder_contracts.kernels.attention.problem import Problem

    rng, kind = random.Random(seed), STRUCTURES[seed % len(STRUCTURES)]
    torch.manual_seed(seed)
    # Triton's interpreter has no bfloat16, and on the GPU each variant takes seconds to compile.
    dtype = torch.float16 if device == "cpu" else torch.bfloat16
    rows, columns, width, value_width = [(256, 256, 64, 64), (130, 269, 72, 24), (192, 128, 16, 16)][seed % 3]
    batch, groups, repeats = [(1, 1, 2), (2, 1, 1), (1, 2, 2)][seed % 3]
    shown = structured(kind, rng, rng.choice([1, batch]), rows, columns)
    query, key, value, grad = (
        torch.randn(batch, length, heads, size).transpose(1, 2)
        for heads, length, size in [
            (groups * repeats, rows, width),
            (groups, columns, width),
            (groups, columns, value_width),
            (groups * repeats, rows, value_width),
        ]
    )
    row, column = rng.randrange(rows), rng.randrange(columns)
    if seed // len(STRUCTURES) % 4:
        shown[-1, 0, row, column] ^= True
    # Wherever that key is shown to that query, it takes nearly all of the weight.
    query[:, :, row] = key[:, :, column].repeat_interleave(repeats, 1) * 12 / width**0.5
    fill = rng.choice([None, None, -torch.inf, torch.finfo(torch.bfloat16).min])
    mask = shown if fill is None else torch.zeros(shown.shape).masked_fill(~shown, fill)
    mask = mask.mT.contiguous().mT if fill is None and seed % 3 == 1 else mask
    mask = mask.to(device, dtype if device != "cpu" and fill else None)
    *inputs, grad = (t.to(device, dtype) for t in (query, key, value, grad))

    exact = [t.double().requires_grad_() for t in inputs]
    with sdpa_kernel(SDPBackend.MATH):
        expected = attention(*exact, mask.double() if fill else mask, enable_gqa=True)
    expected = [expected, *torch.autograd.grad(expected, exact, grad.double())]

    layouts = tuple((t.shape, t.stride(), 0) for t in inputs)
    problem = Problem(mask.get_device(), dtype, layouts, None, None, 0.0, False, None, (None,) * 3, True)
    if fill:
        mask, factors = levelled(mask)
        grad = (grad * factors).to(dtype)
    blocks, bits = find_blocks(mask)
    mask = mask if bits is None else bits
    out, stats = block_sparse.forward(problem, blocks, *inputs, mask)
    block_sparse.ENOUGH_PROGRAMS, enough = rng.choice([0, 512]), block_sparse.ENOUGH_PROGRAMS
    gradients = block_sparse.backward(problem, blocks, out, stats, grad, *inputs, mask)
    block_sparse.ENOUGH_PROGRAMS = enough
    for name, found, wanted in zip(("out", "dq", "dk", "dv"), (out, *gradients), expected):
        errors = (found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp_min(found.shape[-1] ** 0.5 / 4)
        if not errors.max() < (0.02 if name == "out" else 0.15):
            return f"{seed}: {kind}, {fill=}: a row of {name} is off by {errors.max():.2g}"
    return _unskipped(shown, blocks.cpu()) if fill is None and kind != "random" and not seed // 8 % 4 else None


def _unskipped(shown, blocks):
    """Of an exact structure, each 64 queries or keys must get just the range that they see."""
    for sequence, entries in zip(shown[:, 0], blocks):
        for strip, (first, end, full_first, full_end) in zip((*sequence.split(64), *sequence.T.split(64)), entries):
            found = [list(range(first, end)), list(range(full_first, full_end))]
            if found != [strip.any(0).nonzero()[:, 0].tolist(), strip.all(0).nonzero()[:, 0].tolist()]:
                return f"the ranges {first, end, full_first, full_end} are not the tightest"
    return None


if __name__ == "__main__":
    found = list(filter(None, (complaint(seed, sys.argv[1]) for seed in range(*map(int, sys.argv[2:])))))
    sys.exit("\n".join(found) or None)
