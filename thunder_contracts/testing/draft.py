"""`draft_contract`: find the weakest contract that a kernel keeps."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial, reduce
from itertools import combinations
from typing import Any

import torch
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter

from thunder_contracts.contracts.contract import Contract, capturable, declare
from thunder_contracts.contracts.need import cheapest_repair
from thunder_contracts.contracts.requirements import (
    NOTHING,
    Requirement,
    alias_of,
    aligned,
    contiguous,
    dense,
    dense_in,
    dense_like,
    disjoint_from,
    flattenable,
    fresh,
    indexable_with,
    no_broadcast,
    non_overlapping,
    pinned,
    same_strides,
    unit_stride,
)
from thunder_contracts.errors import ContractError
from thunder_contracts.fixups.observation import Seen
from thunder_contracts.ir.strides import Layout
from thunder_contracts.testing.findings import Examination, aliasing_pairs, on_layouts, past_32_bits
from thunder_contracts.testing.layouts import MISALIGNMENTS, as_layout
from thunder_contracts.testing.memory import Case
from thunder_contracts.testing.sandbox import Sandbox
from thunder_contracts.testing.source import source_of
from thunder_contracts.testing.subject import Subject
from thunder_contracts.testing.trial import Outcome

_MOST_TERMS = 3


def draft_contract(op: Any, /, *args: Any, **kwargs: Any) -> Contract:
    """Return the weakest contract that `op` was seen to keep on layouts of the example arguments.

    `op` is an executor's symbol, a `torch.library` operator or a plain function. The contract is not registered. Its
    `str` is source that does so. It holds for these shapes, dtypes and numbers. Others may take other paths.

    Raises:
        ContractError: If the kernel fails on dense tensors in the examples' own axis order.
    """
    subject = Subject(op, args, kwargs)
    base, name = subject.as_given(), subject.bsym.sym.name
    with closing(Sandbox(name, [subject.example(subject.call(None), base)])) as sandbox:
        examination = Examination(subject, subject.call(None), base, sandbox)
        run = partial(examination.ask, "run")
        if (first := run(base)).problem:
            problem = f"{first.problem}.\n{first.traceback}".strip()
            raise ContractError(f"No contract can be drafted for {name}: on the examples, made dense, {problem}")
        subject.learn_outputs(first.results)
        evidence = _Evidence(subject, base, first)
        evidence.written.update(run(base, True).changed)
        for slot, case in subject.singles(base):
            if not (slot in evidence.written and evidence.layout(slot, case).overlaps_itself()):
                evidence.add([slot], case, run(case))

        # Layouts that are harmless singly may fail together. Each failure rules out more, down to the dense ones.
        while finding := next(on_layouts(examination.under(draft := evidence.contract())), None):
            evidence.add(
                [slot for slot, it in enumerate(finding.case) if it != base[slot]], finding.case, run(finding.case)
            )
            if evidence.contract() == draft:
                raise ContractError(f"No contract can be drafted for {name}: even under\n{draft}\n{finding.problem}.")
        for looser in _in_step(draft, subject):
            if not any(on_layouts(examination.under(looser))):
                draft = looser
        draft = _with_needs(draft, _beyond_layouts(examination.under(draft)))
        if all(example.is_cuda for example in subject.examples) and not examination.ask("replay").problem:
            draft = replace(draft, capture=(capturable,))
    return replace(draft, source=source_of(subject))


def _beyond_layouts(examination: Examination) -> Iterator[tuple[str, Requirement]]:
    """Yield, by argument, what the kernel needs of memory: kept apart, within 32 bits, or pinned."""
    names = [label.partition("[")[0] for label in examination.subject.labels]
    for first, second in aliasing_pairs(examination):
        if examination.ask("aliased", first, second, first if first in examination.call.written else None).problem:
            yield names[second], disjoint_from(names[first])
    for slot, example in enumerate(examination.subject.examples):
        if any(past_32_bits(examination, [slot])):
            yield names[slot], indexable_with(torch.int32)
        if example.is_cpu and example.is_pinned() and examination.ask("unpinned", slot).problem:
            yield names[slot], pinned


def _with_needs(draft: Contract, more: Iterable[tuple[str, Requirement]]) -> Contract:
    assert not callable(draft.needs)
    needs = dict(draft.needs)
    for name, requirement in more:
        needs[name] = needs.get(name, NOTHING) & requirement
    return replace(draft, needs=tuple(needs.items()))


class _Evidence:
    """The layouts of each argument that passed and failed, and what the results were like."""

    def __init__(self, subject: Subject, base: Case, first: Outcome) -> None:
        self._subject, self._base = subject, base
        self._names = [label.partition("[")[0] for label in subject.labels]
        self._passed: list[list[Layout]] = [[] for _ in base]
        self._failed: list[list[Layout]] = [[] for _ in base]
        self._results = [first.results]
        self.written = set(first.changed)

    def layout(self, slot: int, case: Case) -> Layout:
        return as_layout(case[slot], self._subject.examples[slot].itemsize)

    def add(self, slots: Sequence[int], case: Case, outcome: Outcome) -> None:
        for slot in slots:
            (self._failed if outcome.problem else self._passed)[slot].append(self.layout(slot, case))
        if outcome.results and not outcome.problem:
            self._results.append(outcome.results)
            self.written.update(outcome.changed)

    def contract(self) -> Contract:
        by_name: dict[str, Requirement] = {}
        for slot, name in enumerate(self._names):
            weakest = _weakest(self.layout(slot, self._base), self._passed[slot], self._failed[slot])
            by_name[name] = by_name.get(name, NOTHING) & weakest
        output = self._subject.bsym.output
        promises = iter([self._promise(seen) for seen in zip(*self._results)])
        items = output if isinstance(output, (tuple, list)) else (output,)
        gives = [[(next(promises, NOTHING), leaf) for leaf in tree_iter(item)] for item in items]
        terms = [
            g[0][0] if len({p for p, _ in g}) == 1 and isinstance(g[0][1], TensorProxy) else NOTHING for g in gives
        ]
        symbol = self._subject.bsym.sym
        return declare(
            str(symbol.executor.name),
            symbol.name,
            needs={name: requirement for name, requirement in by_name.items() if requirement.terms},
            gives=terms[0] if len(set(terms)) == 1 else tuple(terms),
            writes=list(dict.fromkeys(self._names[slot] for slot in sorted(self.written))),
        )

    def _promise(self, results: Sequence[Seen | None]) -> Requirement:
        seen = [result for result in results if result]
        shared = {result.shares_with for result in seen}
        promise = fresh if shared == {()} else NOTHING
        if len(shared) == 1 and len(slots := min(shared)) == 1:
            promise = alias_of(self._names[slots[0]])
        row_major = (Layout(*result[:3]).is_dense_in(tuple(range(len(result.shape)))) for result in seen)
        return promise & contiguous if seen and seen[0].shape and all(row_major) else promise


def _weakest(base: Layout, passed: Sequence[Layout], failed: Sequence[Layout]) -> Requirement:
    """Return the requirement that rules out every failed layout and as few passed ones as it can."""
    ndim = len(base.shape)

    def admits(requirement: Requirement, layouts: Sequence[Layout]) -> int:
        need = requirement.resolve(ndim, lambda shape_of: shape_of())
        fits = (need.is_met_by(layout) and cheapest_repair(need, layout) is None for layout in layouts)
        return sum(fit << index for index, fit in enumerate(fits))

    own_order = contiguous if base.order == tuple(range(ndim)) else dense_in(*base.order)
    # From the weakest to the strongest, since the first of equals is taken.
    words = [
        *(no_broadcast(axis) for axis in range(ndim)),
        no_broadcast(),
        non_overlapping,
        *(unit_stride(axis - ndim) for axis in range(ndim)),
        *(aligned(n, strides=strides) for n in (*MISALIGNMENTS, 128) for strides in (False, True)),
        dense,
        own_order,
        *(flattenable(start, end - ndim) for start, end in combinations(range(ndim), 2)),
        *(unit_stride(a - ndim) | unit_stride(b - ndim) for a, b in combinations(range(ndim), 2)),
        *(own_order | dense_in(*base.order[:-2], *base.order[:-3:-1]) for _ in range(ndim > 1)),
    ]
    table = {word: (admits(word, failed), admits(word, passed)) for word in words if admits(word, [base])}
    choices = (choice for size in range(_MOST_TERMS + 1) for choice in combinations(table, size))

    def score(choice: Sequence[Requirement]) -> tuple[int, int]:
        everything = (1 << len(failed)) - 1, (1 << len(passed)) - 1
        bad, good = (reduce(operator.and_, masks) for masks in zip(everything, *(table[word] for word in choice)))
        return -bad.bit_count(), good.bit_count()

    return reduce(operator.and_, max(choices, key=score), NOTHING)


def _in_step(draft: Contract, subject: Subject) -> Iterator[Contract]:
    """Yield ever weaker drafts for a kernel that walks several tensors in one order, or by one set of strides."""
    assert not callable(draft.needs)
    shapes = dict(zip(subject.labels, (example.shape for example in subject.examples)))
    names = [name for name, need in draft.needs if need.has("contiguous") and name in shapes]
    if len(names) < 2 or len({shapes[str(name)] for name in names}) > 1:
        return

    def without_order(promise: Requirement) -> Requirement:
        return Requirement(tuple(term for term in promise.terms if term.word != "contiguous"))

    gives = tuple(map(without_order, draft.gives)) if isinstance(draft.gives, tuple) else without_order(draft.gives)  # type: ignore[arg-type]
    follows = same_strides(names[0])
    for first, others in ((dense, dense_like(names[0])), (unit_stride(-1), follows), (NOTHING, follows)):
        common = {name: first if name == names[0] else others for name in names}
        needs = ((name, common[name] & without_order(need) if name in common else need) for name, need in draft.needs)
        yield replace(draft, needs=tuple((name, need) for name, need in needs if need.terms), gives=gives)
