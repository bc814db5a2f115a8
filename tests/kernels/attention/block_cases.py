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
    from thunder_contracts.kernels.attention import block_launch
    from thunder_contracts.kernels.attention.block_mask import find_blocks
    from thunder_contracts.kernels.attention.levelling import levelled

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

    if fill:
        mask, factors = levelled(mask)
        grad = (grad * factors).to(dtype)
    blocks, bits = find_blocks(mask)
    mask = mask if bits is None else bits
    block_launch.ENOUGH_PROGRAMS, enough = rng.choice([0, 512]), block_launch.ENOUGH_PROGRAMS
    out, *gradients = both_passes(inputs, mask, grad, blocks)
    block_launch.ENOUGH_PROGRAMS = enough
    for name, found, wanted in zip(("out", "dq", "dk", "dv"), (out, *gradients), expected):
        errors = (found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp_min(found.shape[-1] ** 0.5 / 4)
        if not errors.max() < (0.02 if name == "out" else 0.15):
            return f"{seed}: {kind}, {fill=}: a row of {name} is off by {errors.max():.2g}"
    return _unskipped(shown, blocks.cpu()) if fill is None and kind != "random" and not seed // 8 % 4 else None


def both_passes(inputs, mask, grad, blocks=None, seed=None, rate=0.0, is_causal=False, mask_grad=False, any_size=False):
    """Return the output and, if there is a `grad`, the gradients."""
    from thunder_contracts.kernels.attention.block_launch import Attention

    attention = Attention(*inputs, mask, seed, blocks, rate, is_causal, None, (None,) * 3, (), any_size)
    out, stats = attention.forward(True)
    return [out] if grad is None else [out, *attention.backward(out, stats, grad, mask_grad)]


FORMS = ["no mask", "causal", "one bool row", "bool blocks", "a trained bias", "a shared trained bias", "one query"]


def complaint_at_any_size(seed, device):
    """Return what is wrong with one form of attention at random lengths, or None. Half have dropout."""
    from thunder_contracts.kernels.attention.block_mask import find_blocks
    from thunder_contracts.kernels.attention.levelling import levelled

    rng, form = random.Random(seed), FORMS[seed % len(FORMS)]
    torch.manual_seed(seed)
    dtype, rate = torch.float16 if device == "cpu" else torch.bfloat16, 0.25 * (seed // len(FORMS) % 2)
    rows, columns = (rng.choice([64, 128, 192, rng.randint(2, 200), rng.randint(2, 200)]) for _ in range(2))
    rows = 1 if form == "one query" else rows
    *inputs, grad = (
        torch.randn(2, length, heads, 64).transpose(1, 2).to(device, dtype)
        for heads, length in [(2, rows), (1, columns), (1, columns), (2, rows)]
    )
    mask = {
        "one bool row": torch.rand(2, 1, 1, columns) < 0.7,
        "bool blocks": structured(rng.choice(STRUCTURES), rng, 2, rows, columns),
        "a trained bias": torch.randn(2, 2, rows, columns).to(dtype),
        "a shared trained bias": torch.randn(2, rows, columns).to(dtype),
    }.get(form)
    mask, trains_mask = None if mask is None else mask.to(device), "trained" in form
    options = {"seed": torch.randint(2**62, (4,), device=device), "rate": rate, "any_size": True}

    exact = [t.double().requires_grad_() for t in (*inputs, *[mask] * trains_mask)]
    scores = exact[0] @ exact[1].mT / 8 + (exact[3] if trains_mask else 0)
    if form == "causal" or (mask is not None and not trains_mask):
        shown = torch.ones(rows, columns, dtype=torch.bool, device=device).tril() if mask is None else mask
        scores = scores.masked_fill(~shown, -torch.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    if rate:
        kept = _kept(inputs, options)
        if abs(kept.double().mean() - (1 - rate)) > 2.5 / kept.numel() ** 0.5:
            return f"{seed}: dropout keeps {kept.double().mean():.3f}"
        weights = weights * kept / (1 - rate)
    expected = [out := weights @ exact[2], *torch.autograd.grad(out, exact, grad.double())]

    blocks = None
    if form == "bool blocks":
        blocks, mask = find_blocks(mask, True)
    elif form == "a trained bias":
        mask, _ = levelled(mask, True)
    found = both_passes(inputs, mask, grad, blocks, is_causal=form == "causal", mask_grad=trains_mask, **options)
    for name, one, wanted in zip(("out", "dq", "dk", "dv", "dmask"), found, expected):
        if one.shape != wanted.shape or not (one - wanted).norm() <= 0.015 * wanted.norm() + 1e-3:
            return f"{seed}: {form}, {rows} by {columns}, {rate=}: {name} is off"
    return None


def _kept(inputs, options):
    """Return which scores dropout keeps. With equal weights, and values that are one-hot, the output shows that."""
    query, key, value = inputs
    one_hot = torch.eye(key.shape[2], -(-key.shape[2] // 64) * 64, dtype=key.dtype, device=key.device)
    parts = [both_passes([query * 0, key, value * 0 + part], None, None, **options)[0] for part in one_hot.split(64, 1)]
    return torch.cat(parts, -1)[..., : key.shape[2]] > 0


def _unskipped(shown, blocks):
    """Of an exact structure, each 64 queries or keys must get just the range that they see."""
    for sequence, entries in zip(shown[:, 0], blocks):
        for strip, (first, end, full_first, full_end) in zip((*sequence.split(64), *sequence.T.split(64)), entries):
            found = [list(range(first, end)), list(range(full_first, full_end))]
            if found != [strip.any(0).nonzero()[:, 0].tolist(), strip.all(0).nonzero()[:, 0].tolist()]:
                return f"the ranges {first, end, full_first, full_end} are not the tightest"
    return None


if __name__ == "__main__":
    seeds, checks = range(*map(int, sys.argv[2:])), (complaint, complaint_at_any_size)
    found = list(filter(None, (check(seed, sys.argv[1]) for seed in seeds for check in checks)))
    sys.exit("\n".join(found) or None)
