"""The backend, and its name."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import thunder
import torch
from thunder.dynamo import ThunderCompiler
from thunder.extend import Executor

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.registry import load_plugins
from thunder_contracts.errors import ContractError
from thunder_contracts.frontend import modes
from thunder_contracts.frontend.floats import specialize_floats
from thunder_contracts.frontend.graph import CompiledGraph
from thunder_contracts.frontend.inductor import compile_whole, reason_to_leave
from thunder_contracts.frontend.streams import without_streams
from thunder_contracts.frontend.values import UntraceableError
from thunder_contracts.ir.dynamo import CALLERS, FOLLOWERS, KEYWORDS, is_inlined
from thunder_contracts.keywords import OF_THE_TRANSFORM
from thunder_contracts.report.outside import left_to_inductor
from thunder_contracts.transform import ContractTransform

NAME = "thunder_contracts"


class ContractsBackend(ThunderCompiler):
    """A `ThunderCompiler` with `ContractTransform` in it, which makes one trace of each of Dynamo's graphs.

    It takes the transform's keywords and Inductor's options, and passes the rest, such as `executors`, to Thunder. So
    does `torch.compile`'s `options`, and its `mode` means what it does with Inductor.

    Example:
        >>> model = torch.compile(model, backend=ContractsBackend(cuda_graphs=True))
        >>> model = torch.compile(model, backend="thunder_contracts", mode="reduce-overhead")
    """

    def __init__(self, **keywords: Any) -> None:
        self._keywords = keywords
        self._variants: list[tuple[dict[str, Any], dict[str, Any]]] = []
        super().__init__(**self._thunder_options({}))

    def __call__(
        self,
        gm: torch.fx.GraphModule,
        sample_args: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        gm.meta[KEYWORDS] = {name: value for name, value in (("mode", mode), ("options", options)) if value}
        changes = {**modes.options_of(mode or "default"), **(options or {})}
        chosen = self._thunder_options(changes)
        _warn_of_inlined_functions(gm, chosen.get("executors") or ())
        specialize_floats(gm)
        _dynamo.recompile(gm)
        # Thunder appends to the list of transforms that it is given.
        stock = ThunderCompiler(**{**chosen, "transforms": list(chosen["transforms"])})
        if {**self._keywords, **changes}.get("mode") == "audit":
            stock.subgraph_infos = self.subgraph_infos
            return stock(gm, sample_args)
        return without_streams(gm, lambda: self._compile(gm, sample_args, stock.thunder_options))

    def __deepcopy__(self, memo: dict[int, Any]) -> ContractsBackend:
        """Return a backend with the same keywords, which has compiled nothing."""
        return type(self)(**self._keywords)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Keep the keywords alone. An executor is kept by its name."""
        keywords = dict(self._keywords)
        if listed := keywords.get("executors"):
            keywords["executors"] = list(map(_name_of, listed))
        return partial(type(self), **keywords), ()

    def _compile(self, gm: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Callable[..., Any]:
        load_plugins()
        self.subgraph_infos.append(info := _dynamo.new_info(gm))
        if not (found := reason_to_leave(gm, inputs)):
            try:
                compiled = CompiledGraph(gm, options, info)
                compiled.compile_for_any_size(inputs)
                return compiled.__call__
            except UntraceableError as reason:
                found = str(reason), None
        return compile_whole(gm, inputs, options, left_to_inductor(info, *found))

    def _thunder_options(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Return Thunder's options. Equal changes get one transform, so that their CUDA graphs share memory."""
        for known, options in self._variants:
            if known == changes:
                return options
        keywords = modes.sorted_out({**self._keywords, **changes})
        transform = ContractTransform(**{name: keywords.pop(name) for name in keywords.keys() & OF_THE_TRANSFORM})
        options = {**keywords, "transforms": [transform, *(keywords.get("transforms") or ())]}
        self._variants.append((changes, options))
        return options


def _warn_of_inlined_functions(module: torch.fx.GraphModule, executors: Sequence[Any]) -> None:
    for executor in (each for each in executors if isinstance(each, Executor)):
        for function in (each for each in _thunder.functions_replaced_by(executor) if is_inlined(each, module)):
            warnings.warn(
                f"Dynamo has traced into `{function.__name__}`, so the executor {executor.name!r} cannot replace it, "
                "and its contract does not apply. Make it a `torch.library` operator, or use thunder.jit.",
                stacklevel=1,
            )


def _name_of(executor: Any) -> Any:
    name = getattr(executor, "name", executor)
    if thunder.get_executor(name) is None:
        raise ContractError(f"To save a model that uses the executor {name!r}, call `register_executor` on that first.")
    return name


_latest = threading.local()
"""The followers of the graph that ran last in this thread, unless that one ended its call."""


class _Shared(ContractsBackend):
    """Unrelated functions use it, so a report must tell their graphs apart."""

    is_shared = True

    def __call__(self, gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        compiled, followers = super().__call__(gm, *args, **kwargs), gm.meta.setdefault(FOLLOWERS, set())
        gm.meta[CALLERS], is_nested = _dynamo.callers()
        is_interrupted = _dynamo.graph_break_after(gm) is not None

        def run(*inputs: Any) -> Any:
            if is_nested and (earlier := getattr(_latest, "followers", None)) is not None:
                earlier.add(gm)
            _latest.followers = followers if is_interrupted or is_nested else None
            return compiled(*inputs)

        return run

    def __deepcopy__(self, memo: dict[int, Any]) -> ContractsBackend:
        return self

    def __reduce__(self) -> str:
        return "by_name"

    def reset(self) -> None:
        """`torch.compiler.reset` calls this, as it drops the compiled code."""
        self.subgraph_infos.clear()


by_name = _Shared()
"""What `backend="thunder_contracts"` stands for."""

# torch refuses a name twice, and registers the entry point itself once it has loaded this module.
if not entry_points(group="torch_dynamo_backends", name=NAME):
    _dynamo.register_backend(NAME, by_name)
