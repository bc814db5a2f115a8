"""Seeded random views of a tensor, as source text."""


def random_step(rng, x, strict=False):
    """Return source text for an operation on `x` that is a view, or (unless `strict`) may be."""
    if x.ndim == 0:
        return "x.unsqueeze(0)"
    a, b = rng.randrange(x.ndim), rng.randrange(x.ndim)
    size = x.shape[a]
    skip = ":, " * a
    steps = [
        f"x.transpose({a}, {b})",
        f"x.permute({rng.sample(range(x.ndim), x.ndim)})",
        f"x.movedim({a}, {b})",
        f"x[{skip}{rng.randrange(size)}::{rng.randint(1, 3)}]",
        f"x[{skip}:{rng.randint(1, size)}]",
        f"x.chunk(2, {a})[-1]",
        f"x.split({rng.randint(1, size)}, {a})[-1]",
        f"x.squeeze({a})",
    ]
    if x.ndim > 1:
        steps += [f"x.select({a}, {rng.randrange(size)})", f"x.unbind({a})[-1]", f"x[{skip}{rng.randrange(size)}]"]
    if x.ndim < 5:
        expanded = [*x.shape[:a], 3, *x.shape[a:]]
        steps += [f"x.unsqueeze({a})", f"x.unsqueeze({a}).expand({expanded})"]
        steps += [f"x.unfold({a}, {min(size, 2)}, 1)"] if strict else []  # Thunder cannot run it.
        if size % 2 == 0:
            steps.append(f"x.view({[*x.shape[:a], 2, size // 2, *x.shape[a + 1 :]]})")
    if a != b:
        steps.append(f"x.diagonal(0, {a}, {b})")
    if not strict:
        rows = x.shape[-1]
        steps += [f"x.flatten({min(a, b)}, {max(a, b)})", f"x.reshape(-1, {rows})", "x.contiguous()"]
        steps += [f"x @ torch.ones({rows}, 4)", f"torch.ones(2, 3, {x.shape[-2:][0]}) @ x" if x.ndim < 3 else "x + 1"]
        steps += [f"torch.nn.functional.linear(x, torch.ones(4, {rows}), torch.ones(4))"]
    return rng.choice(steps)
