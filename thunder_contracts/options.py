"""The keywords of the transform."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import get_args

from thunder_contracts.errors import ContractError, suggest
from thunder_contracts.record import Mode


@dataclass(frozen=True)
class Options:
    mode: Mode
    rebind: bool
    cuda_graphs: bool
    verify: bool
    eager_strides: bool

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise ContractError(f"There is no mode {self.mode!r}.{suggest(str(self.mode), get_args(Mode))}")
        for flag in fields(self)[1:]:
            if not isinstance(value := getattr(self, flag.name), bool):
                raise ContractError(f"`{flag.name}` must be True or False, not {value!r}.")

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
            self.cuda_graphs or other.cuda_graphs,
            self.verify or other.verify,
            self.eager_strides or other.eager_strides,
        )
