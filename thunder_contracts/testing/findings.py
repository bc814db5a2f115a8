"""What the checks look for, one example at a time. The first group makes a contract untrue."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

from thunder.core.dtypes import to_torch_dtype
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter
from torch import Tensor

from thunder_contracts.fixups.observation import Seen
from thunder_contracts.fixups.verification import broken_promise
from thunder_contracts.ir.proxies import static_shape
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.conditions import not_captured_because
from thunder_contracts.testing.comparison import Mismatch
from thunder_contracts.testing.layouts import as_layout, far_apart
from thunder_contracts.testing.memory import Case
from thunder_contracts.testing.sandbox import Sandbox
from thunder_contracts.testing.subject import Subject
from thunder_contracts.testing.trial import Outcome


class Element(NamedTuple):
    """One wrong element of what a plain call gives, from which a test can be written.

    Attributes:
        values: The tensors of the call.
        mismatch: Where it is, and what it should be.
        slot: The argument that has it, or whose gradient does. With None, it is in a result.
        leaves: For a gradient, the slots that need one.
        incoming: For a gradient, those of the results, by position.
    """

    values: Sequence[Tensor]
    mismatch: Mismatch
    slot: int | None
    leaves: Sequence[int] = ()
    incoming: Mapping[int, Tensor] = {}


class Finding(NamedTuple):
    """A problem, the layouts that show it, and what else it takes. `probe` is what has found it."""

    case: Case
    problem: str
    condition: str = ""
    traceback: str = ""
    element: Element | None = None
    advice: str = ""
    probe: Any = None


@dataclass(frozen=True)
class Examination:
    """One example under one contract, and the sandbox that has it at `index`."""

    subject: Subject
    call: Call
    dense: Case
    sandbox: Sandbox
    index: int = 0
    kept: Collection[int] = ()
    """The slots whose values must stay, which rules out layouts that overlap."""

    def ask(self, method: str, *payload: Any) -> Outcome:
        return self.sandbox.ask(self.index, method, *payload)

    def refuses(self, values: Sequence[Tensor]) -> bool:
        return any(refusal(values) for refusal in self.sandbox.examples[self.index].refusals)

    def under(self, contract: Any) -> Examination:
        return replace(self, call=self.subject.call(contract))

    def found(self, outcome: Outcome, condition: str = "", case: Case | None = None) -> Iterator[Finding]:
        if problem := outcome.problem or broken_promise(self.call, outcome.results, outcome.changed):
            yield Finding(case or self.dense, problem, condition, outcome.traceback)

    def describe(self, finding: Finding) -> str:
        subject = self.subject
        culprits = [
            f"`{label}` has {as_layout(placement, example.itemsize)}, at an offset of {placement.offset}"
            for label, example, placement, base in zip(subject.labels, subject.examples, finding.case, self.dense)
            if placement != base
        ]
        when = ", and ".join(filter(None, (*culprits, finding.condition))) or "every tensor is dense"
        raised = finding.traceback and f"\n\n{finding.traceback}\n"
        return f"When {when}, {finding.problem}. {finding.advice}{raised}"


def on_layouts(examination: Examination, mixes_only: int | None = None) -> Iterator[Finding]:
    """Yield the simplest allowed case on which the kernel goes wrong, or breaks a promise, if there is one."""
    subject, call, dense = examination.subject, examination.call, examination.dense

    def finding_on(case: Case | None) -> Finding | None:
        return case and next(examination.found(examination.ask("run", case), case=case), None)  # type: ignore[return-value]

    singles = [case for _, case in subject.singles(dense)] if mixes_only is None else []
    tried = [dense, *singles, *list(subject.mixes(dense))[:mixes_only]]
    allowed = dict.fromkeys(filter(None, (subject.conformed(call, case) for case in tried)))
    keeping = [
        case
        for case in allowed
        if case == dense or not any(as_layout(case[slot], 1).overlaps_itself() for slot in examination.kept)
    ]
    for case in keeping:
        if finding := finding_on(case):
            # Put back each tensor's dense layout, and failing that its offset, as long as the fault stays.
            for slot, base in enumerate(dense):
                for simpler in (base, finding.case[slot]._replace(offset=base.offset)):
                    smaller = subject.conformed(call, (*finding.case[:slot], simpler, *finding.case[slot + 1 :]))
                    if smaller not in (finding.case, dense) and (still := finding_on(smaller)):
                        finding = still
                        break
            yield finding
            return


def with_gradients(examination: Examination) -> Iterator[Finding]:
    """Yield undeclared writes when arguments require gradients: forward may then compute one over its input."""
    outcome = examination.ask("run", examination.dense, True)
    yield from examination.found(Outcome(changed=outcome.changed), "its arguments require gradients")


def aliasing_pairs(examination: Examination) -> Iterator[tuple[int, int]]:
    """Yield the pairs of arguments that the transform would let be one tensor. One that is written comes first."""
    call, examples, dense = examination.call, examination.subject.examples, examination.dense
    apart = {(demand.slot, other) for demand in call.demands for other in demand.apart}
    kinds = list(zip((example.dtype for example in examples), examination.subject.devices(call), dense))
    for a, b in combinations((slot for slot in range(len(examples)) if slot not in call.destroyed), 2):
        if (
            kinds[a] == kinds[b]
            and (a, b) not in apart
            and {a, b}.isdisjoint(examination.kept)
            and not {a, b} <= call.written
        ):
            yield (b, a) if b in call.written else (a, b)


def on_aliases(examination: Examination, judges_results: bool) -> Iterator[Finding]:
    """Yield what goes wrong when two arguments are one tensor.

    A writer may mean its results to see the write, as eager's would. Only a reference can say otherwise.
    """
    labels = examination.subject.labels
    for first, second in aliasing_pairs(examination):
        only = first if first in examination.call.written and not judges_results else None
        condition = f"`{labels[first]}` and `{labels[second]}` are one tensor, which `disjoint_from` would rule out"
        yield from examination.found(examination.ask("aliased", first, second, only), condition)


def in_a_graph(examination: Examination) -> Iterator[Finding]:
    call = examination.call
    may_capture = not not_captured_because(call) and all("cuda" in d for d in examination.subject.devices(call))
    if may_capture and (outcome := examination.ask("replay")).problem:
        problem = f"it is declared `capturable`, but in a CUDA graph {outcome.problem}"
        yield Finding(examination.dense, problem, "", outcome.traceback)


def past_32_bits(examination: Examination, slots: Collection[int]) -> Iterator[Finding]:
    dense = examination.dense
    for slot in slots:
        placement = far_apart(dense[slot], examination.subject.examples[slot].itemsize)
        case = (*dense[:slot], placement or dense[slot], *dense[slot + 1 :])
        if placement and examination.subject.conformed(examination.call, case) == case:
            condition = "its offsets pass 32 bits, which `indexable_with` would rule out"
            yield from examination.found(examination.ask("far_apart", slot, placement), condition, case)


def lying_meta(examination: Examination, results: Sequence[Seen | None]) -> Iterator[Finding]:
    """Yield where `results` differ from what the meta function declares. None behind a tensor proxy is harmless."""
    declared = list(tree_iter([examination.call.bsym.output]))
    if sum(isinstance(leaf, TensorProxy) for leaf in declared) < sum(map(bool, results)) or len(declared) > len(
        results
    ):
        yield Finding(examination.dense, f"it returns {len(results)} results, and its meta function {len(declared)}")
    for position, (proxy, seen) in enumerate(zip(declared, results)):
        if seen and isinstance(proxy, TensorProxy):
            said = static_shape(proxy), str(to_torch_dtype(proxy.dtype)), proxy.device.device_str()
            for name, wanted, found in zip(("shape", "dtype", "device"), said, (seen.shape, seen.dtype, seen.device)):
                is_repaired = name != "shape" and any(demand.need.converts for demand in examination.call.demands)
                if wanted != found and not is_repaired:
                    problem = f"output {position} has {name} {found}, but its meta function says {wanted}"
                    yield Finding(examination.dense, problem)
