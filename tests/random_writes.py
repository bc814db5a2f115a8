"""Seeded random programs that write through views, with gradients, against eager.

To run many: python tests/random_writes.py 5000 [--start N] [--entry jit|thunderfx|backend] [--device cuda] [--graphs]
"""

import argparse
import random
import re
import sys
from collections import Counter

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import thunder
import torch
import torch.nn.functional as F
from random_views import random_step
from support import embed
from thunder.dynamo import thunderfx

from thunder_contracts import ContractError, ContractsBackend, ContractTransform
from thunder_contracts.fixups.copy import layout_of, overlap

ENTRIES = {
    "jit": lambda function, **options: thunder.jit(function, transforms=[ContractTransform(**options)]),
    "thunderfx": lambda function, **options: thunderfx(function, transforms=[ContractTransform(**options)]),
    "backend": lambda function, **options: torch.compile(function, backend=ContractsBackend(**options)),
    "stock": lambda function, **options: thunder.jit(function),
}


def inputs_of(seed, device="cpu"):
    """Return the leaves, and the arguments made of them: a weight, a buffer, an activation and a second buffer."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.choice([1, 2, 3, 4]) for _ in range(rng.randint(1, 3))]

    def made():
        values = torch.randn(shape, generator=generator, dtype=torch.float64).to(device)
        return embed(
            values, rng.sample(range(len(shape)), len(shape)), rng.choice([0, 0, 1]), rng.choice([1, 1, 2])
        ).detach()

    trains = rng.random() < 0.8
    weight, source = made().requires_grad_(trains), made().requires_grad_(trains)
    buffer, other, both = made(), made(), torch.stack([made(), made()], rng.randrange(len(shape) + 1))
    if rng.random() < 0.25:
        buffer, other = both.unbind(
            next(
                axis for axis in range(both.ndim) if both.select(axis, 0).shape == buffer.shape and both.size(axis) == 2
            )
        )
    elif not trains and rng.random() < 0.3:
        other = buffer.view(shape)
    return [weight, source] if trains else [], [weight, buffer, source * 1, other]


def _view(rng, name, x):
    step = random_step(rng, x)
    if "ones" in step:
        size = min(x.shape[-1], 2)
        extra = ["x.detach()", "x.to(x.dtype)", f"x.narrow(-1, 0, {size})", f"x.unfold(-1, {size}, 1)", "x[..., None]"]
        step = rng.choice([*extra, f"x.as_strided(({size},), (1,))" if x.is_contiguous() else "x[...]"])
    return re.sub(r"\bx\b", name, step)


def _pure(rng, name, other, x):
    norm = [f"F.layer_norm({name}, {name}.shape[-1:]) + 1"] * (x.ndim > 0 and x.shape[-1] > 2)
    same = [f"{name}.clone()", f"{name}.sin()", f"{name} * {other}", f"{name} + {other}", f"torch.zeros_like({name})"]
    same.append(f"torch.sinc({name})")  # Thunder's splitter cuts here.
    return rng.choice([*same, *norm, f"torch.cat([{name}])" if x.ndim else f"-{name}"])


def _write(rng, name, other, x):
    writes = [f"{name}.add_({other} * 2)", f"{name}.mul_(0.5)", f"{name}.copy_({other}.cos())", f"{name}.zero_()"]
    writes += [f"{name}.mul_({other}.cos())", f"F.relu({name}, inplace=True)", f"{name} += 1", f"{name}.copy_({other})"]
    if x.ndim:
        index = f"torch.arange(1, device={name}.device)"
        writes += [
            f"{name}[0] = {other}[-1] * 3",
            f"{name}[..., :1] = 2.0",
            f"{name}.index_copy_(0, {index}, {other}[-1:] * 3)",
        ]
    return "with torch.no_grad(): " * (rng.random() < 0.1) + rng.choice(writes)


def source_of(seed):
    """Return a program that eager runs and differentiates."""
    rng = random.Random(seed)
    while True:
        try:
            source = _attempt(rng, seed)
            observed(function_of(source), seed)
            return source
        except (RuntimeError, IndexError):
            continue


def _attempt(rng, seed):
    tensors, lines = dict(zip("wabc", inputs_of(seed)[1])), []
    for number in range(rng.randint(3, 9)):
        name = rng.choice([*tensors, *list(tensors)[-2:] * 2] if lines else "wb")
        x = tensors[name]
        other = rng.choice([n for n, t in tensors.items() if t.shape == x.shape])
        kind = rng.choice(["view", "view", "pure", "write", "write"])
        if kind == "write":
            line = _write(rng, name, other, x)
            if 0 in x.stride() or torch._debug_has_internal_overlap(x) == 1 or _overlaps(x, tensors[other], line):
                continue
        else:
            line = f"t{number} = {_view(rng, name, x) if kind == 'view' else _pure(rng, name, other, x)}"
        exec(line, {"torch": torch, "F": F}, tensors)
        lines.append(line)
    results = rng.sample(list(tensors), 3)
    return (
        "def program(w, a, b, c):\n" + "".join(f"    {line}\n" for line in lines) + f"    return {', '.join(results)}"
    )


def _overlaps(target, source, line):
    """Eager itself leaves the outcome of these open."""
    if layout_of(target).overlaps_itself():
        return True
    return (
        line.endswith(")")
        and "copy_" in line
        and line.count("(") == 1 + ("no_grad" in line)
        and overlap(target, source)
    )


def function_of(source):
    names = {"torch": torch, "F": F}
    exec(compile(source, f"<program {hash(source)}>", "exec"), names)
    return names["program"]


def observed(function, seed, device="cpu"):
    """Return the results, the arguments afterwards, and the gradients of a loss on both."""
    leaves, args = inputs_of(seed, device)
    tensors = [*function(*args), *args]
    generator = torch.Generator().manual_seed(1)
    loss = sum((t * torch.randn(t.shape, generator=generator, dtype=t.dtype).to(device)).sum() for t in tensors)
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True) if leaves else ()
    return [tensor.detach().clone() for tensor in (*tensors, *gradients)]


@torch.enable_grad()  # An error inside an autograd function may leave gradients off.
def outcome(seed, entry="jit", device="cpu", **options):
    """Return "equal", "refused" or "different"."""
    source = source_of(seed)
    expected = observed(function_of(source), seed, device)
    torch._dynamo.reset() if entry != "jit" else None
    compiled = ENTRIES[entry](function_of(source), **options)
    try:
        runs = [observed(compiled, seed, device) for _ in range(3 if options else 1)]
    except ContractError:
        return "refused"
    same = (a.shape == e.shape and torch.allclose(a, e, 1e-6, 1e-6) for run in runs for a, e in zip(run, expected))
    return "equal" if all(same) else "different"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--entry", choices=ENTRIES, default="jit")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--graphs", action="store_true")
    given, counts = parser.parse_args(), Counter()
    for seed in range(given.start, given.start + given.count):
        try:
            found = outcome(seed, given.entry, given.device, **{"cuda_graphs": True} if given.graphs else {})
        except Exception as error:
            found = f"raised {type(error).__name__}: {' '.join(str(error).split())[:150]}"
        counts[found.partition(":")[0]] += 1
        if found != "equal":
            print(f"Seed {seed}: {found}\n{source_of(seed)}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts.keys() - {"equal", "refused"}))
