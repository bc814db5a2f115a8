"""Seeded random attention calls on the GPU, against float32 eager.

To run many: python tests/kernels/attention/sweep.py START STOP
"""

import math
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch
from gpu_support import jit, results
from support import embed
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

LENGTHS = [1, 2, *(multiple + step for multiple in range(64, 640, 64) for step in (-1, 0, 0, 1))]
MASKS = ["none", "causal flag", "causal", "left padded", "right padded", "window", "packed", "random", "learned"]


def shown(kind, rng, batch, rows, columns):
    row, column = torch.arange(rows, device="cuda")[:, None] + columns - rows, torch.arange(columns, device="cuda")
    cuts = torch.tensor([rng.randrange(columns) for _ in range(batch)], device="cuda").view(-1, 1, 1, 1)
    causal = (column <= row)[None, None]
    return {
        "causal": causal,
        "left padded": causal & (column >= cuts),
        "right padded": column <= cuts,
        "window": causal & (row - column < rng.randint(1, 200)),
        "packed": causal & ((row >= cuts) == (column >= cuts)),
        "random": torch.rand(batch, 1, rows, columns, device="cuda") < 0.5,
    }[kind]


def case_of(seed):
    """Return a description, a function, its inputs, and the positions of those that get no gradient."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype, kind = rng.choice([torch.bfloat16, torch.float16]), rng.choice(MASKS)
    batch, groups, repeats, size = (
        rng.randint(1, 3),
        rng.randint(1, 2),
        rng.choice([1, 1, 2, 4]),
        rng.choice([16, 32, 64, 64, 72, 128, 256]),
    )
    columns = rng.choice(LENGTHS)
    rows = rng.choice([columns, columns, columns, 1, rng.choice(LENGTHS)])
    scale, is_low = rng.choice([None] * 6 + [0.0, -0.1, 0.3]), rng.random() < 0.25
    q, k, v = (
        torch.randn(batch, heads, length, size, device="cuda")
        for heads, length in ((groups * repeats, rows), (groups, columns), (groups, columns))
    )
    if is_low and scale is None:  # Every score is about -120.
        q, k = q / 8, k / 8
        q[..., 0], k[..., 0] = 32.0, -3.75 * math.sqrt(size)
    layout = rng.choice([{}, {"order": (0, 2, 1, 3)}, {"order": (0, 2, 1, 3), "gap": 8}, {"gap": 4}, {"offset": 1}])
    inputs, fill = [embed(t.to(dtype), **layout) for t in (q, k, v)], None
    if kind == "learned":
        inputs.append(torch.randn(rng.choice([1, batch]), groups * repeats, rows, columns, device="cuda", dtype=dtype))
    elif kind not in ("none", "causal flag"):
        mask, fill = (
            shown(kind, rng, batch, rows, columns),
            rng.choice([None, None, -math.inf, torch.finfo(dtype).min, -1e4]),
        )
        wide = rng.choice([dtype, dtype, torch.float32])
        inputs.append(
            mask if fill is None else torch.zeros(mask.shape, dtype=wide, device="cuda").masked_fill(~mask, fill)
        )

    def function(q, k, v, mask=None):
        return attention(q, k, v, mask, is_causal=kind == "causal flag", scale=scale, enable_gqa=repeats > 1)

    setup = rng.choice(["default"] * 4 + ["default, no rebind", "sdpa"])
    said = (
        f"{seed}: {setup}, {dtype}, {tuple(q.shape)} on {tuple(k.shape)}, {kind} {fill}, {scale=}, {is_low=}, {layout}"
    )
    return said, function, inputs, () if kind == "learned" else (3,), setup


def complaint(seed):
    """Return what is wrong with one case and is not as wrong in eager, or None."""
    said, function, inputs, frozen, setup = case_of(seed)
    grad = torch.randn(inputs[0].shape, device="cuda").to(inputs[0].dtype)
    rows = torch.ones_like(grad[..., :1], dtype=torch.bool)
    if len(inputs) > 3 and inputs[3].is_floating_point() and frozen:
        # Under a finite fill, a row with no key is decided by rounding. No model uses it, but it must be finite.
        rows = (inputs[3] == 0).any(-1, keepdim=True) | (inputs[3] == -math.inf).all(-1, keepdim=True)

    def measured(function, inputs):
        out, *gradients = results(function, inputs, grad * rows, frozen)
        return [out * rows, *gradients]

    def repeated(q, k, v, *mask):
        return function(q, *(t.repeat_interleave(q.size(1) // t.size(1), 1) for t in (k, v)), *mask)

    with sdpa_kernel(SDPBackend.MATH):
        expected = measured(function, [t.double() if t.is_floating_point() else t for t in inputs])
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        tidy = [
            t.contiguous().clone()
            if t.dtype == torch.bool
            else t.to(grad.dtype, memory_format=torch.contiguous_format, copy=True)
            for t in inputs
        ]
        eagers = measured(repeated, tidy)
    compiled = jit(function, setup, cuda_graphs=seed % 2 == 1)
    floor = 1e-2 * max(t.norm() for t in expected)
    for _ in range(3):
        poison = [torch.full_like(t, torch.nan) for t in inputs[:3] * 4]
        del poison
        for name, *tensors, wanted in zip(
            ("out", "dq", "dk", "dv", "dmask"), measured(compiled, inputs), eagers, expected
        ):
            ours, theirs = (((t - wanted).norm() / wanted.norm().clamp_min(floor + 1e-30)).item() for t in tensors)
            if not ours <= max(0.02, 3 * theirs):
                return f"{said}: {name} is off by {ours:.2g}, and in eager by {theirs:.2g}"
    return None


if __name__ == "__main__":
    seeds, found = range(*map(int, sys.argv[1:])), 0
    for seed in seeds:
        try:
            problem = complaint(seed)
        except Exception as error:
            problem = f"{case_of(seed)[0]}: {type(error).__name__}: {str(error)[:200]}"
        if problem:
            found += 1
            print(problem, flush=True)
    print(f"{found} of {len(seeds)} are wrong")
    sys.exit(bool(found))
