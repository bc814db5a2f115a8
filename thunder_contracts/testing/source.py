"""The lines ahead of a drafted contract: an import of its operator, or for a plain function, an executor."""

from __future__ import annotations

import ast
import sys
from contextlib import suppress
from inspect import Parameter
from typing import Any

from thunder.core.dtypes import to_torch_dtype
from thunder.core.proxies import TensorProxy

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.testing.subject import Subject


def source_of(subject: Subject) -> tuple[str, str]:
    """Return the lines, and the expression for the operator."""
    name = subject.bsym.sym.name
    if subject.overload:
        return "", f"torch.ops.{subject.overload}"
    importing, found = _import_of(subject.op, getattr(subject.function, "__module__", ""), name)
    if not subject.is_plain:
        return importing, found
    parameters = _thunder.signature_of(subject.bsym.sym).parameters.values()
    stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    listed = [f"{stars.get(p.kind.name, '')}{p.name}{_default(p, found)}" for p in parameters]
    for position in [
        i for i, p in enumerate(parameters) if p.kind is p.KEYWORD_ONLY and "*" not in "".join(listed[:i])
    ][:1]:
        listed.insert(position, "*")
    output = subject.bsym.output
    results = (
        f"({', '.join(_meta(subject, o) for o in output)})" if isinstance(output, tuple) else _meta(subject, output)
    )
    converting = "from thunder.core.dtypes import to_dtype\n" * ("to_dtype" in results)
    converting = "import inspect\n" * ("inspect." in "".join(listed)) + converting
    lines = f"""\
{converting}from thunder.core.proxies import TensorProxy
from thunder.extend import OperatorExecutor
{importing}
{name}_ex = OperatorExecutor("{name}")
{name}_op = {name}_ex.register_operator(
    "{name}_op",
    # Check that these sizes hold for other arguments than the example's.
    meta=lambda {", ".join(listed)}: {results},
    fn={found},
    replaces={found},
)"""
    return lines, f"{name}_op"


def _default(parameter: Parameter, function: str) -> str:
    if parameter.default is parameter.empty:
        return ""
    with suppress(ValueError, SyntaxError):
        return f"={ast.literal_eval(repr(parameter.default))!r}"
    return f'=inspect.signature({function}).parameters["{parameter.name}"].default'


def _import_of(value: Any, module: str, name: str) -> tuple[str, str]:
    """Return the line that imports `value` from `module`, if it is there, and the name that it has."""
    names = [key for key, other in vars(sys.modules.get(module, sys)).items() if other is value]
    return (f"from {module} import {names[0]}\n" * (module != "__main__"), names[0]) if names else ("", name)


def _meta(subject: Subject, output: TensorProxy | None) -> str:
    """Describe an output by the argument that it is most like. Each size is that of some argument's axis, if any is."""
    if output is None:
        return "None"
    tensors = list(zip(subject.labels, subject.call(None).tensors))
    label, like = max(tensors, key=lambda pair: (pair[1].shape == output.shape, pair[1].dtype == output.dtype))
    axes = [(size, f"{its}.shape[{axis}]") for its, tensor in tensors for axis, size in enumerate(tensor.shape)]
    sizes = [next((source for other, source in axes if other == size > 1), str(size)) for size in output.shape]
    shape = f", shape=({', '.join(sizes)}{',' * (len(sizes) == 1)})" * (like.shape != output.shape)
    dtype = f", dtype=to_dtype({to_torch_dtype(output.dtype)})" * (like.dtype != output.dtype)
    return f"TensorProxy(like={label}{shape}{dtype})"
