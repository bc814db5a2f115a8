"""`check_contract`: look for a layout that the contract allows and the kernel gets wrong."""

from __future__ import annotations

import textwrap
from typing import Any, NamedTuple

from thunder.core.symbol import Symbol

from thunder_contracts.analysis.call import Call
from thunder_contracts.analysis.conditions import not_captured_because, raise_if_refused
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.sources import titled
from thunder_contracts.registry import contract_of, load_plugins
from thunder_contracts.runtime.verification import broken_promise
from thunder_contracts.testing.layouts import as_layout
from thunder_contracts.testing.sandbox import Sandbox
from thunder_contracts.testing.subject import Subject
from thunder_contracts.testing.trial import Case


class Finding(NamedTuple):
    case: Case
    problem: str


def check_contract(op: Symbol, /, *args: Any, **kwargs: Any) -> None:
    """Run `op` on many layouts of the example arguments that its contract allows, and compare with dense ones.

    The kernel runs in another process, so a fault or a hang harms nothing here. The layouts are the same on every run.
    On a GPU, an operator declared `capturable` is also captured and replayed.

    Raises:
        ContractError: If the contract is untrue. The message has lines that reproduce it.
    """
    load_plugins()
    subject = Subject(op, args, kwargs)
    call = subject.call(contract_of(op))
    if call.contract is None:
        raise ContractError(f"{call} has no contract. Declare one with `contract`, or find one with `draft_contract`.")
    raise_if_refused(call)
    dense = subject.dense(call)
    with subject.sandbox(call, dense) as sandbox:
        finding = find_fault(subject, call, sandbox, dense)
        may_capture = not not_captured_because(call) and all("cuda" in device for device in subject.devices(call))
        if finding is None and may_capture and (problem := sandbox.run(None).problem):
            finding = Finding(dense, f"it is declared `capturable`, but in a CUDA graph {problem}")
    if finding:
        changed = zip(subject.labels, subject.examples, finding.case, dense)
        culprits = [
            f"`{label}` has {as_layout(placement, example.itemsize)}, at an offset of {placement.offset}"
            for label, example, placement, base in changed
            if placement != base
        ]
        raise ContractError(
            f"The contract of {titled(call.bsym)} is untrue. "
            f"When {', and '.join(culprits) or 'every tensor is dense'}, {finding.problem}. "
            f"To reproduce:\n\n{textwrap.indent(subject.reproducer(call, finding.case), '    ')}"
        )


def find_fault(subject: Subject, call: Call, sandbox: Sandbox, dense: Case) -> Finding | None:
    """Return the simplest allowed case on which the kernel goes wrong, or breaks a promise, if there is one."""

    def problem_of(case: Case | None) -> str | None:
        if case is None:
            return None
        outcome = sandbox.run(case)
        return outcome.problem or broken_promise(call, outcome.results, outcome.changed)

    tried = [dense, *(case for _, case in subject.singles(dense)), *subject.mixes(dense)]
    allowed = dict.fromkeys(filter(None, (subject.conformed(call, case) for case in tried)))
    for case in subject.progress(list(allowed), "Checking"):
        if problem := problem_of(case):
            # Put back each tensor's dense layout, and failing that its offset, as long as the fault stays.
            for slot, base in enumerate(dense):
                for simpler in (base, case[slot]._replace(offset=base.offset)):
                    smaller = subject.conformed(call, (*case[:slot], simpler, *case[slot + 1 :]))
                    if smaller not in (case, dense) and (still := problem_of(smaller)):
                        case, problem = smaller, still
                        break
            return Finding(case, problem)
    return None
