"""The keywords of the transform."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from thunder_contracts.errors import ContractError, suggest
from thunder_contracts.report.record import Mode

Graphs = bool | Literal["auto"]


@dataclass(frozen=True)
class Options:
    mode: Mode
    rebind: bool
    cuda_graphs: Graphs
    verify: bool
    eager_strides: bool

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise ContractError(f"There is no mode {self.mode!r}.{suggest(str(self.mode), get_args(Mode))}")
        for flag in ("rebind", "verify", "eager_strides"):
            if not isinstance(value := getattr(self, flag), bool):
                raise ContractError(f"`{flag}` must be True or False, not {value!r}.")
        if not isinstance(self.cuda_graphs, bool) and self.cuda_graphs != "auto":
            raise ContractError(f'`cuda_graphs` must be True or False, or "auto", not {self.cuda_graphs!r}.')

    @property
    def rebinds(self) -> bool:
        return self.mode != "audit" and self.rebind

    @property
    def copies_for_speed(self) -> bool:
        return self.mode == "fix" and self.rebind

    def __and__(self, other: Options) -> Options:
        """Return what does the work of both. An audit's other keywords change nothing, so it yields."""
        if (self.mode == "audit") != (other.mode == "audit"):
            return other if self.mode == "audit" else self
        return Options(
            "strict" if other.mode == "strict" else self.mode,
            self.rebind and other.rebind,
            max(self.cuda_graphs, other.cuda_graphs, key=("auto", False, True).index),
            self.verify or other.verify,
            self.eager_strides or other.eager_strides,
        )
