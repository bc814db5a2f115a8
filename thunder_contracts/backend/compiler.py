"""The backend, and its name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

import torch
from thunder.dynamo import ThunderCompiler

from thunder_contracts._compat import dynamo as _dynamo
from thunder_contracts._compat import torch as _torch
from thunder_contracts.backend.aliases import keep_aliases_together
from thunder_contracts.backend.autocast import make_casts_explicit
from thunder_contracts.backend.floats import specialize_floats
from thunder_contracts.backend.restate import restate_nodes
from thunder_contracts.backend.switches import move_switches_into_calls
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.dynamo import CALLERS, FROM_BACKEND, KEYWORDS
from thunder_contracts.transform import ContractTransform

NAME = "thunder_contracts"
_TRANSFORM_KEYWORDS = frozenset(inspect.signature(ContractTransform).parameters)
_MODES: dict[str | None, dict[str, Any]] = {None: {}, "default": {}, "reduce-overhead": {"cuda_graphs": True}}


class ContractsBackend(ThunderCompiler):
    """A `ThunderCompiler` with `ContractTransform` in it.

    It takes the transform's keywords, and passes the rest, such as `executors` and `cache`, to Thunder. So does
    `torch.compile`'s `options`, and its `mode="reduce-overhead"` means `cuda_graphs=True`.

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
        if mode not in _MODES:
            raise ContractError(
                f'The backend has no mode {mode!r}. It takes "default" and "reduce-overhead". For the transform\'s '
                'mode, pass options={"mode": "audit"}.'
            )
        gm.meta[KEYWORDS] = {name: value for name, value in (("mode", mode), ("options", options)) if value}
        changes = {**_MODES[mode], **(options or {})}
        chosen = self._thunder_options(changes)
        # Thunder appends to the list of transforms that it is given.
        compiler = ThunderCompiler(**{**chosen, "transforms": list(chosen["transforms"]), FROM_BACKEND: True})
        compiler.subgraph_infos = self.subgraph_infos
        specialize_floats(gm)
        if {**self._keywords, **changes}.get("mode") == "audit":
            _dynamo.recompile(gm)
            return compiler(gm, sample_args)
        had_autocast = make_casts_explicit(gm)
        restate_nodes(gm)
        move_switches_into_calls(gm)
        keep_aliases_together(gm, chosen)
        _dynamo.recompile(gm)
        with _torch.autocast({}):
            compiled = compiler(gm, sample_args)
        _dynamo.keep_sizes_static(compiled)
        return _torch.autocast({})(compiled) if had_autocast else compiled

    def _thunder_options(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Return Thunder's options. Equal changes get one transform, so that their CUDA graphs share memory."""
        for known, options in self._variants:
            if known == changes:
                return options
        keywords = {**self._keywords, **changes}
        transform = ContractTransform(**{name: keywords.pop(name) for name in _TRANSFORM_KEYWORDS & keywords.keys()})
        options = {**keywords, "transforms": [transform, *(keywords.get("transforms") or ())]}
        self._variants.append((changes, options))
        return options


class _Shared(ContractsBackend):
    """Unrelated functions use it, so a report must tell their graphs apart."""

    is_shared = True

    def __call__(self, gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        compiled, callers = super().__call__(gm, *args, **kwargs), gm.meta.setdefault(CALLERS, {})

        def run(*inputs: Any) -> Any:
            frame = inspect.currentframe()
            while frame := frame and frame.f_back:
                callers[id(frame.f_code)] = frame.f_code  # Hashing code is slow.
            return compiled(*inputs)

        return run

    def reset(self) -> None:
        """`torch.compiler.reset` calls this, as it drops the compiled code."""
        self.subgraph_infos.clear()


by_name = _Shared()
"""What `backend="thunder_contracts"` stands for."""

# torch refuses a name twice, and registers the entry point itself once it has loaded this module.
if not entry_points(group="torch_dynamo_backends", name=NAME):
    _dynamo.register_backend(NAME, by_name)
