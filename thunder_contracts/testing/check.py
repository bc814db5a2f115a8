"""`check_contract`: look for a call that the contract allows and the kernel gets wrong."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from thunder_contracts.contracts.registry import contract_of, load_plugins
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.sources import titled
from thunder_contracts.plan import messages
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.conditions import refusals_of
from thunder_contracts.testing.findings import Examination, Finding, in_a_graph, on_aliases, on_layouts, with_gradients
from thunder_contracts.testing.sandbox import Sandbox
from thunder_contracts.testing.subject import Subject


def check_contract(op: Any, /, *args: Any, **kwargs: Any) -> None:
    """Run `op` on many layouts of the example arguments that its contract allows, and compare with dense ones.

    The kernel runs in another process, so a fault or a hang harms nothing here. The layouts are the same on every run.
    On a GPU, an operator declared `capturable` is also captured and replayed.

    Raises:
        ContractError: If the contract is untrue. The message has lines that reproduce it.
    """
    load_plugins()
    subject = Subject(op, args, kwargs)
    if subject.is_plain:
        raise ContractError(
            f"{op!r} is no executor's operator, and so has no contract. Pass the symbol that `register_operator` "
            "returned, or use `check_kernel`."
        )
    call = subject.call(contract_of(subject.bsym.sym))
    if call.contract is None:
        raise ContractError(f"{call} has no contract. Declare one with `contract`, or find one with `draft_contract`.")
    if refused := refusal_of(subject, call):
        raise refused
    dense = subject.dense(call)
    with closing(Sandbox(subject.bsym.sym.name, [subject.example(call, dense)])) as sandbox:
        examination = Examination(subject, call, dense, sandbox)
        for finding in untruths(examination):
            lines, described = (
                textwrap.indent(subject.reproducer(call, finding.case), "    "),
                examination.describe(finding),
            )
            raise ContractError(f"The contract of {titled(call.bsym)} is untrue. {described}To reproduce:\n\n{lines}")


def untruths(examination: Examination, judges_results: bool = False) -> Iterator[Finding]:
    yield from on_layouts(examination)
    yield from with_gradients(examination)
    yield from on_aliases(examination, judges_results)
    yield from in_a_graph(examination)


def refusal_of(subject: Subject, call: Call) -> ContractError | None:
    """Return the error for an example that the contract refuses or declines."""
    for refusal in refusals_of(call):
        clause = refusal.if_values
        if not clause or clause(**call.arguments.asked_with(clause, subject.examples)):
            return messages.refused(call.arguments, refusal)
    return None
