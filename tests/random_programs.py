"""Seeded random programs of views, mutations and contracted operators.

To run many: python tests/random_programs.py 10000 [--inductor]
"""

import random
import sys

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import thunder
import torch
from random_views import random_step
from support import Kernels, double, embed, increment, raw

from thunder_contracts import (
    ContractError,
    ContractTransform,
    alias_of,
    contiguous,
    dense,
    dense_like,
    fresh,
    inductor_ex,
    unit_stride,
)


def rows(x):
    return x.as_strided(x.shape, (*x.stride()[:-1], 1)).neg().contiguous()


def in_step(a, b):
    out = torch.empty_like(a)
    torch.sub(*(t.as_strided((t.numel(),), (1,)) for t in (a, b)), out=out.as_strided((a.numel(),), (1,)))
    return out.contiguous()


def fill(out, x):
    raw(out).copy_(raw(x) + 3)


def same(x):
    return raw(x)


# Each kernel misreads what its contract rules out. Beside it is what it means.
KERNELS = [
    (double, lambda x: (x * 2).contiguous(), {"needs": {"x": contiguous}, "gives": fresh & contiguous}),
    (rows, lambda x: (-x).contiguous(), {"needs": {"x": unit_stride(-1)}, "gives": fresh}),
    (in_step, lambda a, b: (a - b).contiguous(), {"needs": {"a": dense, "b": dense_like("a")}, "gives": fresh}),
    (same, lambda x: x, {"needs": {"x": contiguous}, "gives": alias_of("x")}),
    (increment, lambda x: x.add_(1), {"needs": {"x": contiguous}, "writes": "x", "meta": lambda x: None}),
    (fill, lambda out, x: out.copy_(x + 3), {"needs": {"*": contiguous}, "writes": "out", "meta": lambda out, x: None}),
]
MEANINGS = {kernel.__name__: meaning for kernel, meaning, _ in KERNELS} | {"torch": torch}
COPIES = [
    *("{0}.clone()", "{0}.repeat([1] * {0}.ndim or [1])", "{0} * 1", "{0} + 0", "{0}.to(copy=True)", "{0}.flip(())"),
    *("torch.zeros_like({0})", "torch.empty_like({0}).copy_({0})", "torch.stack([{0}])", "{0}[None].sum(0)"),
]
"""These make new memory in eager, though a compiler can answer with what it has."""


def owners(tensors):
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [addresses.index(address) for address in addresses]


def inputs_of(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.choice([1, 2, 3, 4]) for _ in range(rng.randint(1, 3))]
    values = torch.randint(-9, 9, (2, *shape), generator=generator).double()  # Whole numbers, so results are exact.
    places = [(rng.sample(range(len(shape)), len(shape)), rng.choice([0, 0, 1]), rng.choice([1, 1, 2])) for _ in values]
    return [embed(x, *place, offset=rng.choice([0, 1])) for x, place in zip(values, places)]


def source_of(seed):
    rng, tensors, lines = random.Random(seed), dict(zip("ab", inputs_of(seed))), []
    made = []
    for number in range(rng.randint(3, 9)):
        name = rng.choice([*tensors, *list(tensors)[-2:]])
        x = tensors[name]
        other = rng.choice([n for n, t in tensors.items() if t.shape == x.shape])
        apart = tensors[other].untyped_storage() is not x.untyped_storage()
        view = random_step(rng, x).replace("torch.ones(", "x.new_ones((")
        view = f"{name} + 1" if "new_ones" in view else name + view[1:]
        pure = [f"{name} * {other}", f"double({name})", f"same({name})", f"in_step({name}, {other})"]
        pure += [f"rows({name})"] * bool(x.ndim)
        pure += rng.sample([*(copy.format(name) for copy in COPIES), *made], 2)
        writes = [
            f"{name}.add_(2)",
            f"increment({name})",
            *[f"fill({name}, {other})", f"{name}.copy_({other})"] * apart,
        ]
        line = rng.choice(rng.choice([[view], pure, [view] if 0 in x.stride() else writes]))
        result = eval(line, {**MEANINGS, **tensors})
        if line not in writes:
            tensors[f"t{number}"] = result
            made += [line] * 4  # Equal lines are merged, and then must not share memory.
            line = f"t{number} = {line}"
        lines.append(line)
    results = rng.sample(list(tensors), min(len(tensors), 3))
    return "def program(a, b):\n" + "".join(f"    {line}\n" for line in lines) + f"    return {', '.join(results)}"


class Runner:
    def __init__(self, *executors):
        self.executors = executors
        self.kernels = Kernels()
        self.operators = {kernel.__name__: self.kernels.add(kernel, **terms) for kernel, _, terms in KERNELS}

    def outcome(self, seed, fixed=True):
        """Return "equal", "refused" or "different", for a program's results and inputs against eager's.

        What has memory of its own in eager must have that too.
        """
        source, spaces = source_of(seed), [{**self.operators, "torch": torch}, dict(MEANINGS)]
        for names in spaces:
            exec(source, names)
        ours, eagers = inputs_of(seed), inputs_of(seed)
        self.kernels.seen.clear()
        try:
            actual = thunder.jit(
                spaces[0]["program"],
                executors=[self.kernels.executor, *self.executors],
                transforms=[ContractTransform()] * fixed,
            )(*ours)
        except ContractError:
            return "refused"
        found, expected = [*ours, *actual], [*eagers, *spaces[1]["program"](*eagers)]
        is_apart = all(
            mine == at or theirs != at for at, (mine, theirs) in enumerate(zip(*map(owners, (found, expected))))
        )
        return "equal" if is_apart and all(map(torch.equal, found, expected)) else "different"


if __name__ == "__main__":
    runner, counts = Runner(*[inductor_ex] * ("--inductor" in sys.argv)), {}
    for seed in range(*map(int, filter(str.isdigit, sys.argv[1:]))):
        try:
            found = runner.outcome(seed)
        except Exception as error:
            found = f"raised {type(error).__name__}"
        counts[found] = counts.get(found, 0) + 1
        if found != "equal":
            print(f"Seed {seed}: {found}\n{source_of(seed)}", flush=True)
    print(counts)
    sys.exit(bool(counts.keys() - {"equal", "refused"}))
