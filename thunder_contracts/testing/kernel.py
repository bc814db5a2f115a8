"""`check_kernel`: look for a fault in a kernel itself, and in its contract."""

from __future__ import annotations

import logging
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from thunder_contracts.contracts.contract import Contract
from thunder_contracts.contracts.registry import contract_of, load_plugins
from thunder_contracts.contracts.schemas import library_contract
from thunder_contracts.errors import ContractError
from thunder_contracts.plan.call import Call
from thunder_contracts.testing.check import refusal_of
from thunder_contracts.testing.findings import Examination, Finding
from thunder_contracts.testing.probes import Depth, Probes, Terms
from thunder_contracts.testing.rerun import as_a_test
from thunder_contracts.testing.sandbox import Sandbox
from thunder_contracts.testing.sizes import Axes
from thunder_contracts.testing.subject import Subject

logger = logging.getLogger("thunder_contracts")

SLOWEST_CALL = 0.2
"""A size is passed over if a call would take more seconds, unless the example is nearly as slow."""
_SLOWEST_FOR_VALUES, _MOST_FOR_VALUES = 0.02, 1 << 18
"""Other values are tried at another size only up to these seconds, or twice the example's, and these elements."""
_LEAST_FOR_VALUES = (17, 1025)
"""They are tried at the first size of each axis from each of these: part of a block, and several blocks."""


def check_kernel(
    op: Any,
    examples: Sequence[Sequence[Any]],
    /,
    *,
    reference: Callable[..., Any] | None = None,
    vary: Mapping[str, str] | None = None,
    keep: str | Collection[str] = (),
    tolerance: float | None = None,
    exclude: str | Mapping[str, str] | None = None,
) -> None:
    """Run `op` on each example, on other layouts, sizes and values, and after other calls. Raise at the first fault.

    Args:
        op: An executor's symbol, a `torch.library` operator, or a plain function. Without a contract it must take every
            layout.
        examples: Each is a tuple of arguments.
        reference: A function of the same arguments that is known to be right. It may return fewer results. Other values
            and gradients are tried only with one.
        vary: For some arguments, a name for each axis that may take other sizes, and `_` for one that may not. Axes
            with equal names change together.
        keep: The arguments whose values must come from the example in their order, such as labels, and the floats
            that must stay.
        tolerance: The relative error to allow, if the dtypes do not tell, as for a kernel that uses TF32.
        exclude: The kinds of value that are outside the kernel's domain, for all arguments or by argument: "negative",
            "large_mean", "large", "small", "zeros", "ties", "infinite", "nan" or "repeats".

    Raises:
        ContractError: For a fault. The message has the kernel's traceback, and a test that fails on a small input.
    """
    if (
        not isinstance(examples, (list, tuple))
        or not examples
        or not all(isinstance(e, (list, tuple)) for e in examples)
    ):
        raise ContractError("check_kernel takes a list of examples, each a tuple of arguments, such as [(x, weight)].")
    check_calls(op, [(args, {}) for args in examples], Terms(reference, vary or {}, keep, tolerance, exclude or {}))


class _Item(NamedTuple):
    """An example, or one with another float, or a `change` of sizes. The example itself is the item at `origin`."""

    said: str
    subject: Subject
    origin: int
    change: Mapping[str, int]


def check_calls(op: Any, calls: Sequence[tuple[Sequence[Any], dict[str, Any]]], terms: Terms) -> None:
    """`check_kernel`, for examples that have keywords too."""
    load_plugins()
    items = [_Item(f"example {at}", Subject(op, *call), at, {}) for at, call in enumerate(calls)]
    for said, subject, origin, _ in list(items):
        if refused := refusal_of(subject, _call_of(subject)):
            raise refused
        floats = subject.with_other_floats(terms.kept_names) if terms.reference else ()
        others = [_Item(f"{said}, where {change}", other, origin, {}) for change, other in floats]
        resized = Axes(subject, terms.vary, terms.kept_names).resized()
        others += [_Item(f"{said}, where {_text_of(change)}", other, origin, change) for change, other in resized]
        items += [other for other in others if not refusal_of(other.subject, _call_of(other.subject))]
    subjects = [item.subject for item in items]
    with closing(sandbox := _sandbox_for(subjects, terms)), closing(unused := Sandbox(sandbox.name, sandbox.examples)):
        unused.fork_now()
        for index, probes, finding in _faults(items, sandbox, terms):
            if index and finding.probe and not _probes(subjects[index], unused, index, terms).repeat(finding):
                finding = finding._replace(condition="other calls have come before", element=None, probe=None)
            raise _error(items[index], items[items[index].origin].subject, probes, finding, terms)


def _error(item: _Item, example: Subject, probes: Probes, finding: Finding, terms: Terms) -> ContractError:
    shrunk, finding = _shrunk(probes, finding, terms)
    test = as_a_test(shrunk.examination.subject if finding.probe else example, finding, terms._asdict())
    sizes = {name: size for name, size in shrunk.axes.sizes.items() if size != probes.axes.sizes[name]}
    smaller = f"It shows too where {_text_of(sizes)}. " if sizes else ""
    return ContractError(
        f"{example.bsym.sym.name} is at fault on {item.said}. {smaller}{shrunk.examination.describe(finding)}"
        f"To reproduce:\n\n{textwrap.indent(test, '    ')}"
    )


def _faults(items: Sequence[_Item], sandbox: Sandbox, terms: Terms) -> Iterator[tuple[int, Probes, Finding]]:
    """Yield each finding with the index of its item."""
    too_slow, examples, had_values = [], dict[int, Probes](), set[object]()
    for index, item in enumerate(items):
        seconds, usual = _estimate(items, index, sandbox), sandbox.seconds.get(item.origin, 0)
        if seconds > max(SLOWEST_CALL, 2 * usual):
            too_slow.append(_text_of(item.change))
            continue
        sandbox.progress.begin(item.said)
        probes = _probes(item.subject, sandbox, index, terms)
        is_quick = seconds <= max(_SLOWEST_FOR_VALUES, 2 * usual) and item.subject.size <= _MOST_FOR_VALUES
        stages = {
            (item.origin, n, least) for n, size in item.change.items() for least in _LEAST_FOR_VALUES if size >= least
        }
        has_values = is_quick and not stages <= had_values
        depth = Depth.ALL if index == item.origin else Depth.VALUES if has_values else Depth.LEAST
        for finding in probes.findings(depth):
            yield index, probes, finding
        had_values |= stages if has_values and probes.has_answer else set()
        examples.setdefault(item.origin, probes)
        for origin in {0, item.origin}:
            for finding in examples[origin].after(item.said):
                yield origin, examples[origin], finding
    if too_slow:
        logger.warning("%s is too slow here to be tried where %s.", sandbox.name, ", or ".join(too_slow))


def _estimate(items: Sequence[_Item], index: int, sandbox: Sandbox) -> float:
    """Return the seconds of a call, from the nearest smaller size of the same axes that has been timed."""
    item = items[index]
    timed = [
        at
        for at, other in enumerate(items[:index])
        if at in sandbox.seconds
        and other.origin == item.origin
        and (at == item.origin or other.change.keys() == item.change.keys())
    ]
    nearest = max(timed, key=lambda at: items[at].subject.size, default=None)
    return 0 if nearest is None else sandbox.seconds[nearest] * item.subject.size / max(items[nearest].subject.size, 1)


def _shrunk(probes: Probes, finding: Finding, terms: Terms) -> tuple[Probes, Finding]:
    """Give each axis that may vary the smallest size at which the same probe still finds the same."""
    for name in list(probes.axes.sizes) if finding.probe else ():
        smaller = [other for other in probes.axes.shrunk(name) if not refusal_of(other, _call_of(other))]
        with closing(_sandbox_for([probes.examination.subject, *smaller], terms)) as sandbox:
            for index, subject in enumerate(smaller, 1):
                sandbox.progress.begin(f"a smaller `{name}`")
                if again := (tried := _probes(subject, sandbox, index, terms)).repeat(finding):
                    probes, finding = tried, again
                    break
    return probes, finding


def _sandbox_for(subjects: Sequence[Subject], terms: Terms) -> Sandbox:
    calls = map(_call_of, subjects)
    given = [s.example(call, s.dense(call), terms.reference, terms.tolerance) for s, call in zip(subjects, calls)]
    return Sandbox(subjects[0].bsym.sym.name, given)


def _probes(subject: Subject, sandbox: Sandbox, index: int, terms: Terms) -> Probes:
    axes = Axes(subject, terms.vary, terms.kept_names)
    return Probes(
        Examination(subject, _call_of(subject), sandbox.examples[index].dense, sandbox, index, axes.kept), axes, terms
    )


def _call_of(subject: Subject) -> Call:
    symbol = subject.bsym.sym
    declared = None if subject.is_plain else contract_of(symbol)
    return subject.call(declared or (library_contract(subject.overload) if subject.overload else Contract("", None)))


def _text_of(sizes: Mapping[str, int]) -> str:
    return " and ".join(f"`{name}` is {size}" for name, size in sizes.items())
