"""Write a finding as a test that fails."""

from __future__ import annotations

import ast
import inspect
import math
import sys
import tempfile
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import cloudpickle
import torch
from thunder.core.symbol import Symbol
from torch import Tensor

from thunder_contracts._compat import torch as _torch
from thunder_contracts.testing.findings import Element, Finding
from thunder_contracts.testing.subject import Subject

_MOST_TO_PRINT = 256
"""A tensor with more elements is saved to a temporary file, which the test loads."""


def as_a_test(subject: Subject, finding: Finding, keywords: Mapping[str, Any]) -> str:
    """Return a test of one element of a result or, if no plain call shows the fault, one that checks again."""
    imports, element = {"import torch": None}, finding.element
    is_named = getattr(subject.function, "__name__", "").isidentifier()
    if element and (not isinstance(subject.op, Symbol) or (is_named and not element.leaves)):
        body = _on_one_element(subject, element, imports)
    else:
        body = _checking_again(subject, keywords, imports)
    return "\n".join([*imports, "", "", f"def test_{subject.identifier}():", textwrap.indent("\n".join(body), "    ")])


def _on_one_element(subject: Subject, element: Element, imports: dict[str, None]) -> list[str]:
    kernel = subject.function if isinstance(subject.op, Symbol) else subject.op
    lines, mismatch = _definitions(subject, element.values, element.leaves), element.mismatch
    call = f"{_expression(kernel, 'kernel', imports)}({subject.arguments_text()})"
    lines += [f"results = {call}", "results = [results] if torch.is_tensor(results) else results"]
    if element.slot is None:
        lines.append(f"found = results[{mismatch.position}]")
    elif element.leaves:
        ends = ", ".join(f"results[{position}]" for position in element.incoming)
        lines.append(f"incoming = [{', '.join(map(_literal, element.incoming.values()))}]")
        leaf = subject.variables[element.slot]
        lines.append(f"(found,) = torch.autograd.grad([{ends}], {leaf}, incoming, materialize_grads=True)")
    else:
        lines.append(f"found = {subject.variables[element.slot]}")
    if math.isnan(mismatch.wanted):
        return [*lines, "assert found.isnan().any()"]
    index = list(mismatch.index) if mismatch.index else ""
    return [*lines, f"assert abs(found{index}.item() - {mismatch.wanted!r}) <= {mismatch.allowed:.3g}"]


def _checking_again(subject: Subject, keywords: Mapping[str, Any], imports: dict[str, None]) -> list[str]:
    imports["from thunder_contracts.testing import check_kernel"] = None
    leaves = [slot for slot, example in enumerate(subject.examples) if example.requires_grad]
    kernel, (args, kwargs) = _expression(subject.op, "kernel", imports), subject.named_arguments()
    if kwargs:
        kernel = f"lambda {', '.join(subject.variables)}: {kernel}({subject.arguments_text()})"
    given = (
        f", {name}={_expression(value, name, imports) if callable(value) else repr(value)}"
        for name, value in keywords.items()
        if value
    )
    example = f"({', '.join(subject.variables)},)" if kwargs else repr(tuple(args))
    return [*_definitions(subject, subject.examples, leaves), f"check_kernel({kernel}, [{example}]{''.join(given)})"]


def _definitions(subject: Subject, values: Sequence[Tensor], leaves: Sequence[int]) -> list[str]:
    return [
        f"{name} = {_literal(value)}{'.requires_grad_()' * (slot in leaves)}"
        for slot, (name, value) in enumerate(zip(subject.variables, values))
    ]


def _literal(tensor: Tensor) -> str:
    if not 0 < tensor.numel() <= _MOST_TO_PRINT or tensor.is_complex():
        return f"torch.load({_saved(tensor.detach().clone())!r})"
    digits = 17 if tensor.itemsize == 8 else 9

    def text(item: Any) -> str:
        if isinstance(item, list):
            return f"[{', '.join(map(text, item))}]"
        if not isinstance(item, float):
            return repr(item)
        return f"{item:.{digits}g}".replace("inf", "torch.inf").replace("nan", "torch.nan")

    device = "" if tensor.is_cpu else f', device="{tensor.device}"'
    line = f"torch.tensor({text(tensor.tolist())}, dtype={tensor.dtype}{device})"
    return textwrap.fill(line, 100, subsequent_indent="    ", break_on_hyphens=False, break_long_words=False)


def _expression(function: Any, role: str, imports: dict[str, None]) -> str:
    """Return what names `function`, and add its import. One that cannot be imported must be in scope."""
    if overload := _torch.overload_of(function):
        definition = _torch.definition_of(overload)
        if (module := getattr(definition and definition[1], "__module__", "__main__")) != "__main__":
            imports[f"import {module}  # It defines the operator."] = None
        return f"torch.ops.{overload}"
    name = function.name if isinstance(function, Symbol) else getattr(function, "__name__", "")
    for path in ("torch.nn.functional", "torch", "torch.Tensor"):
        if getattr(reduce(getattr, path.split(".")[1:], torch), name, None) is function:
            return f"{path}.{name}"
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):  # The `apply` of an `autograd.Function`.
        return f"{_expression(owner, role, imports)}.{name}"
    searched = list(sys.modules) if isinstance(function, Symbol) else [getattr(function, "__module__", "")]
    for module in (each for each in searched if each not in ("__main__", "__mp_main__")):
        for variable, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if value is function:
                imports[f"from {module} import {variable}"] = None
                return variable
    if name.isidentifier():
        imports[f"# `{name}` cannot be imported. Paste this where it is in scope."] = None
        return name
    return _source_of_lambda(function, imports) or _pickled(function, role, imports)


def _pickled(function: Any, role: str, imports: dict[str, None]) -> str:
    with suppress(Exception):  # Pickling has no one kind of error.
        loading = f"pickle.loads(torch.load({_saved(cloudpickle.dumps(function))!r}, weights_only=False))"
        imports |= dict.fromkeys(["import pickle", f"{role} = {loading}  # A copy, since it has no name."])
    return role


def _saved(value: Any) -> str:
    with tempfile.NamedTemporaryFile(prefix="finding-", suffix=".pt", delete=False) as file:
        torch.save(value, file)
    return file.name


def _source_of_lambda(function: Callable[..., Any], imports: dict[str, None]) -> str | None:
    with suppress(OSError, TypeError, SyntaxError):
        code, lines = function.__code__, inspect.findsource(function)[0]
        nodes = ast.walk(ast.parse("".join(lines)))
        found = [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
        columns = {column for line, _, column, end in code.co_positions() if line == code.co_firstlineno and end}
        found = [node for node in found if len(found) == 1 or node.body.col_offset in columns]
        if len(found) == 1 and not function.__closure__:
            for name, value in inspect.getclosurevars(function).globals.items():
                if inspect.ismodule(value):
                    imports[f"import {value.__name__}" + f" as {name}" * (name != value.__name__)] = None
                elif function.__module__ != "__main__":
                    imports[f"from {function.__module__} import {name}"] = None
            return f"({ast.unparse(found[0])})"
    return None
