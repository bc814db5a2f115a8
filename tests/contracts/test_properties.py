"""Seeded random checks of the pure parts against real tensors."""

import functools
import itertools
import operator
import random

import pytest
import torch
from random_views import random_step
from thunder.core.prims import PrimIDs
from thunder.core.trace import from_trace
from thunder.core.transform_common import Transform

from thunder_contracts import (
    ContractTransform,
    aligned,
    contiguous,
    dense,
    dense_in,
    fresh,
    no_broadcast,
    non_overlapping,
    unit_stride,
)
from thunder_contracts.contracts.need import UnmeetableError, cheapest_repair
from thunder_contracts.contracts.registry import contract_of
from thunder_contracts.fixups.copy import apply, layout_of
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.strides import share_an_element, transplant
from thunder_contracts.ir.symbols import bind
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.inference import Inference, Verdict


def random_chain(rng, x, length, strict=False):
    steps = []
    for _ in range(length):
        steps.append(random_step(rng, x, strict))
        x = eval(steps[-1], {"torch": torch, "x": x})
    return x, steps


def random_tensor(rng, dtype=torch.float32):
    shape = [rng.choice([1, 2, 3, 4, 8]) for _ in range(rng.randint(1, 4))]
    return random_chain(rng, torch.randn(shape).to(dtype), rng.randint(0, 4), strict=True)[0]


def addresses(x):
    offsets = itertools.product(*(range(0, n * s, s) if s else [0] * n for n, s in zip(x.shape, x.stride())))
    return [x.storage_offset() + sum(offset) for offset in offsets]


def random_requirement(rng, ndim):
    """Return a requirement, and an independent test of it on a real tensor."""
    axis, n = rng.randrange(ndim), rng.choice([8, 16, 128])
    order = rng.sample(range(ndim), ndim)

    def strides(x):
        return [s for s, size in zip(x.stride(), x.shape) if size > 1]

    def is_aligned(x):
        return x.data_ptr() % n == 0 and [s for s in strides(x) if s * x.itemsize % n] in ([], [1])

    pairs = [
        (contiguous, lambda x: x.is_contiguous()),
        (dense, lambda x: sorted(addresses(x)) == list(range(x.storage_offset(), x.storage_offset() + x.numel()))),
        (dense_in(*order), lambda x: x.permute(order).is_contiguous()),
        (unit_stride(axis - ndim), lambda x: x.shape[axis] == 1 or x.stride(axis) == 1),
        (aligned(n), is_aligned),
        (aligned(n, strides=False), lambda x: x.data_ptr() % n == 0),
        (no_broadcast(axis), lambda x: x.shape[axis] == 1 or x.stride(axis) != 0),
        (no_broadcast(), lambda x: 0 not in strides(x)),
        (non_overlapping, lambda x: len(set(addresses(x))) == x.numel()),
    ]
    requirements, tests = zip(*rng.sample(pairs, rng.randint(1, 3)))
    return functools.reduce(operator.and_, requirements), lambda x: all(test(x) for test in tests)


def some_layout_meets(test, x):
    for order in itertools.permutations(range(x.ndim)):
        for pad in (0, -x.shape[order[-1]] % 64):
            sizes = [x.shape[axis] + (pad if axis == order[-1] else 0) for axis in order]
            memory = x.new_empty(torch.Size(sizes).numel() + 64)
            memory = memory[-memory.data_ptr() % 128 // x.itemsize :][: torch.Size(sizes).numel()].view(sizes)
            if test(memory[..., : x.shape[order[-1]]].permute([order.index(axis) for axis in range(x.ndim)])):
                return True
    return False


@pytest.mark.parametrize("seed", range(8))
def test_every_repair_meets_its_requirement_and_keeps_the_values(seed):
    rng = random.Random(seed)
    for _ in range(250):
        x = random_tensor(rng, rng.choice([torch.float32, torch.bfloat16]))
        if x.ndim == 0:
            continue
        requirement, holds = random_requirement(rng, x.ndim)
        need, case = requirement.resolve(x.ndim, None), (requirement, x.shape, x.stride(), x.storage_offset())
        try:
            repair = cheapest_repair(need, layout_of(x, 128))
        except UnmeetableError:
            assert not some_layout_meets(holds, x), case
            continue
        assert (repair is not None and repair.kind == "copy") == (not holds(x)), case
        if repair is not None:
            repaired = apply(repair, x)
            assert holds(repaired), case
            assert torch.equal(repaired, x), case
            assert cheapest_repair(need, layout_of(repaired, 128)) is None, case
            assert repair.bytes == (len(set(addresses(repaired))) * x.itemsize if repair.kind == "copy" else 0), case


def test_overlap_and_viewability_agree_with_brute_force_and_torch():
    rng, memory = random.Random(0), torch.empty(1000)
    for _ in range(2000):
        shapes = [[rng.randint(1, 4) for _ in range(rng.randint(1, 3))] for _ in range(2)]
        a, b = (memory.as_strided(s, [rng.choice([0, 1, 2, 3, 4, 6, 12]) for _ in s], rng.randrange(9)) for s in shapes)
        assert layout_of(a).overlaps_itself() == (len(set(addresses(a))) < a.numel())
        shared = share_an_element(layout_of(a), layout_of(b), b.data_ptr() - a.data_ptr())
        assert shared == bool(set(addresses(a)) & set(addresses(b)))
        first = rng.choice([n for n in range(1, a.numel() + 1) if a.numel() % n == 0])
        shape = (first, 1, a.numel() // first)
        assert layout_of(a).can_view_as(shape) == (a.reshape(shape).data_ptr() == a.data_ptr())


def test_a_view_of_a_copy_becomes_the_same_view_of_the_original():
    rng = random.Random(0)
    for _ in range(1000):
        original = random_tensor(rng)
        copy = original.clone(memory_format=torch.contiguous_format)
        view, steps = random_chain(rng, copy, rng.randint(1, 3), strict=True)
        strides, offset = transplant(layout_of(view), view.storage_offset(), layout_of(copy), layout_of(original))
        assert torch.equal(original.as_strided(view.shape, strides, original.storage_offset() + offset), view), steps


class CheckFacts(Transform):
    """Compares, as the trace runs, each inferred fact and each promise about aliasing with the real tensor."""

    def __init__(self, rng):
        self.rng, self.layouts_checked = rng, 0

    def transform_trace_post_optimization(self, trace, **kwargs):
        inference, checked = Inference({}), from_trace(trace)
        for bsym in trace.bound_symbols:
            if bsym.sym.id is not PrimIDs.DEL:
                checked.bound_symbols.append(bsym)
            if bsym.sym.executor is not None:
                call = Call(bsym, contract_of(bsym.sym))
                inference.visit(call)
                for promise in call.promises:
                    check = functools.partial(self.check, bsym, promise, inference.facts(promise.output))
                    checked.bound_symbols.append(
                        bind(
                            "test",
                            len(checked.bound_symbols),
                            check,
                            [promise.output, *tensors_in(bsym.args)],
                            None,
                            "",
                            bsym,
                        )
                    )
        return checked

    def check(self, bsym, promise, facts, tensor, *arguments):
        shared = {slot for slot, a in enumerate(arguments) if a.untyped_storage() is tensor.untyped_storage()}
        assert shared or not promise.surely_aliases, bsym
        assert not shared or promise.aliases, bsym
        real = layout_of(tensor, 64)
        assert facts.holds.is_met_by(real), bsym
        if facts.layout:
            self.layouts_checked += 1
            assert all(facts.layout.strides[axis] == real.strides[axis] for axis in real.stepped), bsym
            assert (facts.layout.shape, real.alignment % facts.layout.alignment) == (real.shape, 0), bsym
        for _ in range(10 if tensor.ndim else 0):
            requirement, holds = random_requirement(self.rng, tensor.ndim)
            need = requirement.resolve(tensor.ndim, None)
            verdict = facts.verdict(need, real.shape)
            assert verdict is not Verdict.BROKEN or not holds(tensor), (bsym, requirement)
            if verdict is Verdict.PROVEN:
                assert holds(tensor), (bsym, requirement)
                assert cheapest_repair(need, layout_of(tensor, 128)) is None, (bsym, requirement)


def as_function(steps, **names):
    exec(
        "def chain(x):\n" + "".join(f"    x = {step}\n" for step in steps) + "    return x",
        names := {"torch": torch, **names},
    )
    return names["chain"]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_every_inferred_fact_is_true_of_the_real_tensor(kernels, seed):
    rng = random.Random(seed)
    x = random_tensor(rng).unsqueeze(-1).requires_grad_(seed % 2 == 1)
    steps = ["x @ torch.ones(1, 8)"]
    while len(steps) < 8:
        step = random_chain(rng, as_function(steps)(x), 1)[1]
        steps += [s for s in step if not (x.requires_grad and "diagonal" in s)]  # Thunder has no gradient for it.
    checker = CheckFacts(rng)
    torch.testing.assert_close(kernels.jit(as_function(steps), transforms=[checker])(x), as_function(steps)(x))
    assert checker.layouts_checked, steps


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
def test_a_kernel_at_the_end_of_any_chain_gets_what_it_needs(kernels, seed):
    rng = random.Random(seed)
    x = torch.randn(4, 6, 8)
    view, steps = random_chain(rng, x, 5)
    requirement, holds = random_requirement(rng, view.ndim + 1)
    while not some_layout_meets(holds, view[None]):
        requirement, holds = random_requirement(rng, view.ndim + 1)
    op = kernels.add(lambda x: x.clone(), needs={"x": requirement}, gives=fresh)
    compiled = kernels.jit(as_function([*steps, "op(x[None])"], op=op), transforms=[ContractTransform()])
    torch.testing.assert_close(compiled(x), view[None])
    assert holds(kernels.seen[0][0]), (requirement, steps)
