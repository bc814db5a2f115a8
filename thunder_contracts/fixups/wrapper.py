"""The base of what runs in place of an executor's function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Wrapper:
    """Passes for `kernel` to whoever reads its attributes, as Thunder's tools do with a fusion's."""

    def __init__(self, kernel: Callable[..., Any]) -> None:
        self._kernel = kernel

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_kernel"), name)
