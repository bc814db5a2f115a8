"""`thunder-contracts check`: check each of an author's operators on the calls that an example makes."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import thunder
import torch
from rich.console import Console
from rich.table import Table
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx
from thunder.core.transform_common import Transform
from thunder.dynamo import ThunderCompiler

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.builtin import builtin_contracts
from thunder_contracts.contracts.registry import contract_of
from thunder_contracts.errors import ContractError
from thunder_contracts.frontend import ContractsBackend
from thunder_contracts.ir import history, library
from thunder_contracts.ir.symbols import with_bsyms
from thunder_contracts.testing.calling import leaves_of
from thunder_contracts.testing.kernel import check_calls
from thunder_contracts.testing.probes import Terms
from thunder_contracts.transform import ContractTransform

Calls = dict[object, tuple[tuple[Any, ...], dict[str, Any]]]
"""One call's arguments for each set of shapes, dtypes and numbers."""


class _Recorder(Transform):
    """Keeps copies of the arguments with which the author's operators run, after their repairs."""

    def __init__(self) -> None:
        self.calls: dict[Symbol, Calls] = {}

    def transform_trace_post_optimization(self, trace: TraceCtx, **kwargs: Any) -> TraceCtx:
        return with_bsyms(trace, (self._recording(b) if _is_authors(b) else b for b in trace.bound_symbols))

    def _recording(self, bsym: BoundSymbol) -> BoundSymbol:
        symbol = bsym.sym.executor.opmap.get(bsym.sym.name, bsym.sym)
        return _thunder.with_implementation(bsym, partial(self.run, symbol, _thunder.implementation_of(bsym)))

    def run(self, symbol: Symbol, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = args, {name: value for name, value in kwargs.items() if name != history.HISTORY}
        key = repr([(leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_iter(given)])
        if key not in (calls := self.calls.setdefault(symbol, {})):
            calls[key] = tree_map(lambda leaf: leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf, given)
        return kernel(*args, **kwargs)


class _InsideBackward(_torch.TorchDispatchMode):
    """An autograd formula is no trace, so the custom operators that it calls are seen as torch dispatches them."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(self._recorder.run, library.symbol_of(op), op) if _torch.is_custom_operator(op) else op
        return run(*args, **kwargs or {})


def _is_authors(bsym: BoundSymbol) -> bool:
    if bsym.sym.executor is history.executor:
        return bsym.sym not in (history.new_history, history.filled, history.backward)
    is_builtin = bsym.sym.executor is None or bool(builtin_contracts(str(bsym.sym.executor.name)))
    return not is_builtin and not bsym.sym.is_fusion and _thunder.has_function(bsym)


def check(example: str) -> int:
    compiled, args = _load(example)
    recorder = _Recorder()
    outputs = leaves_of(_recompiled(compiled, recorder)(*args))
    if ends := [output for output in outputs if isinstance(output, torch.Tensor) and output.requires_grad]:
        with _InsideBackward(recorder):
            torch.autograd.backward(ends, list(map(torch.randn_like, ends)))
    if not recorder.calls:
        raise ContractError(
            f"{example} ran no operator but those of Thunder's own executors. Is yours in its `executors`?"
        )

    table, findings = Table("operator", "executor", "calls", "contract", "reference", "result", box=None), []
    for symbol, calls in recorder.calls.items():
        declared, reference = contract_of(symbol), _reference_for(symbol)
        try:
            check_calls(library.operator_of(symbol) or symbol, list(calls.values()), Terms(reference))
            result = "ok"
        except ContractError as error:
            findings.append(str(error))
            result = "FAULT"
        has_contract = declared is not None and declared.considers is None
        has = ("yes" if found else "none" for found in (has_contract, reference))
        table.add_row(symbol.name, str(symbol.executor.name), str(len(calls)), *has, result)
    Console(width=120).print(table)
    print(*(f"\n{finding}" for finding in findings), sep="\n")
    return int(bool(findings))


def _load(example: str) -> tuple[Any, tuple[Any, ...]]:
    sys.path.insert(0, "")  # As `python -m` does.
    try:
        function = pkgutil.resolve_name(example)
    except (ImportError, AttributeError, ValueError) as error:
        raise ContractError(f"{example!r} is no `module:function` that can be imported from here: {error}") from error
    made = function() if callable(function) else None
    if not isinstance(made, tuple) or len(made) != 2 or not isinstance(made[1], (tuple, list)):
        raise ContractError(
            f"{example} must be a function that returns a jitted function and a tuple of its arguments."
        )
    return made[0], tuple(made[1])


def _recompiled(compiled: Any, recorder: _Recorder) -> Callable[..., Any]:
    """Compile the same function for the same executors, with the recorder inside the transform's repairs."""
    transforms = [recorder, ContractTransform()]
    if data := thunder.compile_data(compiled):
        return thunder.jit(data.fn, executors=data.executors_list, transforms=transforms)
    if backend := _dynamo.backend_of(compiled):
        return torch.compile(
            _dynamo.function_behind(compiled),
            backend=(ContractsBackend if isinstance(backend, ContractsBackend) else ThunderCompiler)(
                **{**backend.thunder_options, "transforms": transforms}
            ),
        )
    raise ContractError(f"The example returned a {type(compiled).__name__} that Thunder has not compiled.")


def _reference_for(symbol: Symbol) -> Callable[..., Any] | None:
    """Return the function that an operator `replaces`, unless that is the kernel itself."""
    replaced = _thunder.replaced_by(symbol)
    return next((function for function in replaced if function is not _thunder.function_of(symbol)), None)
