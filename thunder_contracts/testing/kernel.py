"""`check_kernel`: look for a fault in a kernel itself, and in its contract."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from thunder_contracts.contracts.contract import Contract
from thunder_contracts.contracts.registry import contract_of, load_plugins
from thunder_contracts.contracts.schemas import library_contract
from thunder_contracts.errors import ContractError
from thunder_contracts.plan.call import Call
from thunder_contracts.testing.check import refusal_of, untruths
from thunder_contracts.testing.findings import Examination, Finding, lying_meta, on_layouts, past_32_bits
from thunder_contracts.testing.gradients import in_gradients
from thunder_contracts.testing.sandbox import Sandbox
from thunder_contracts.testing.sizes import Axes
from thunder_contracts.testing.subject import Subject

_LAYOUTS_AT_OTHER_SIZES = 2


def check_kernel(
    op: Any,
    examples: Sequence[Sequence[Any]],
    /,
    *,
    reference: Callable[..., Any] | None = None,
    vary: Mapping[str, str] | None = None,
    keep: str | Collection[str] = (),
    tolerance: float | None = None,
) -> None:
    """Run `op` on each example, on other layouts and at other sizes, and raise at the first fault.

    Args:
        op: An executor's symbol, a `torch.library` operator, or a plain function. Without a contract it must take every
            layout.
        examples: Each is a tuple of arguments.
        reference: A function of the same arguments that is known to be right. It may return fewer results.
        vary: For some arguments, a name for each axis that may take other sizes, and `_` for one that may not. Axes
            with equal names change together.
        keep: The arguments whose values must come from the example in their order, such as labels.
        tolerance: The relative error to allow, if the dtypes do not tell, as for a kernel that uses TF32.

    Raises:
        ContractError: For a fault. The message has the kernel's traceback, and lines that reproduce the call.
    """
    if (
        not isinstance(examples, (list, tuple))
        or not examples
        or not all(isinstance(e, (list, tuple)) for e in examples)
    ):
        raise ContractError("check_kernel takes a list of examples, each a tuple of arguments, such as [(x, weight)].")
    check_calls(op, [(args, {}) for args in examples], reference, vary, keep, tolerance)


def check_calls(
    op: Any,
    calls: Sequence[tuple[Sequence[Any], dict[str, Any]]],
    reference: Callable[..., Any] | None = None,
    vary: Mapping[str, str] | None = None,
    keep: str | Collection[str] = (),
    tolerance: float | None = None,
) -> None:
    """`check_kernel`, for examples that have keywords too."""
    load_plugins()
    work: list[tuple[str, Subject, Call, Axes | None]] = []
    for number, (args, kwargs) in enumerate(calls):
        subject = Subject(op, args, kwargs)
        if refused := refusal_of(subject, call := _call_of(subject)):
            raise refused
        axes = Axes(subject, vary or {}, keep.split() if isinstance(keep, str) else keep)
        kept = axes.kept
        work.append((f"example {number}", subject, call, axes))
        for said, other in axes.resized():
            if not refusal_of(other, call := _call_of(other)):
                work.append((f"example {number}, where {said}", other, call, None))
    work.sort(key=lambda item: item[3] is None)
    layouts = [subject.dense(call) for _, subject, call, _ in work]
    given = [subject.example(call, dense, reference, tolerance) for (_, subject, call, _), dense in zip(work, layouts)]
    with closing(Sandbox(name := work[0][1].bsym.sym.name, given)) as sandbox:
        for index, (said, subject, call, its_axes) in enumerate(work):
            examination = Examination(subject, call, layouts[index], sandbox, index, kept)
            for finding in _faults(examination, its_axes, reference, tolerance):
                if finding.problem == "the reference raised" and its_axes is None:
                    break  # It knows no answer at that size.
                raise ContractError(f"{name} is at fault on {said}. {examination.describe(finding)}")


def _call_of(subject: Subject) -> Call:
    symbol = subject.bsym.sym
    declared = None if subject.is_plain else contract_of(symbol)
    return subject.call(declared or (library_contract(subject.overload) if subject.overload else Contract("", None)))


def _faults(
    examination: Examination, axes: Axes | None, reference: Callable[..., Any] | None, tolerance: float | None
) -> Iterator[Finding]:
    """Yield the faults on one example. `axes` is None at another size, where fewer layouts are tried."""
    expected = examination.ask("reference") if reference else None
    if expected and expected.problem == "the reference raised":
        yield Finding(examination.dense, expected.problem, "", expected.traceback)
    first, contract = examination.ask("run", examination.dense), examination.call.contract
    assert contract is not None
    # With no contract, it may write what the reference does, or else what it always does.
    if not contract.executor:
        labels = (
            examination.subject.labels[slot]
            for slot in (first if not expected or expected.problem else expected).changed
        )
        examination = examination.under(replace(contract, writes=tuple(label.partition("[")[0] for label in labels)))
    yield from examination.found(replace(first, results=[]))
    if not examination.subject.is_plain:
        yield from lying_meta(examination, first.results)
    yield from examination.found(examination.ask("outputs"))
    if expected:
        yield from examination.found(replace(expected, changed=[]))
    yield from untruths(examination, bool(reference)) if axes else on_layouts(examination, _LAYOUTS_AT_OTHER_SIZES)
    if reference:
        yield from in_gradients(examination, reference, tolerance)
    if axes and axes.sizes:
        yield from past_32_bits(examination, [slot for slot, names in enumerate(axes.names) if any(names)])
        yield from _when_huge(examination, axes)


def _when_huge(examination: Examination, axes: Axes) -> Iterator[Finding]:
    """Repeat the example along the first varying axis of its largest tensor, unless the contract may forbid it."""
    examples, call = examination.subject.examples, examination.call
    largest = max(
        (slot for slot, names in enumerate(axes.names) if any(names)), key=lambda s: math.prod(examples[s].shape)
    )
    name = next(filter(None, axes.names[largest]))
    has_limits = any(d.need.offset_limits for d in call.demands) or (
        call.contract and (call.contract.refuses or call.contract.declines)
    )
    if not has_limits and all(names.count(name) <= 1 for names in axes.names):
        along = [names.index(name) if name in names else None for names in axes.names]
        condition = f"it is repeated along `{name}` to over 2**31 elements, which `indexable_with` would rule out"
        yield from examination.found(examination.ask("repeated", along), condition)
