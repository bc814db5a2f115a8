"""A `ThunderModule` keeps the parameters and buffers that its model had at first, though the model may get others."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_
from typing import Any

from thunder.core.module import ThunderModule

from thunder_contracts._compat import compilation as _compilation


def follow_parameters(model: ThunderModule) -> None:
    """Before each call, hand Thunder whatever has been assigned since. What another transform has replaced stays."""
    if places := list(_compilation.snapshots_of(model)):
        model.register_forward_pre_hook(_Refresh(places))


class _Refresh:
    def __init__(self, places: Sequence[tuple[dict[str, Any], str, dict[str, Any], str]]) -> None:
        self._snapshots = [(table, name) for table, name, _, _ in places]
        self._owners = [owner for _, _, owner, _ in places]
        self._keys = [key for _, _, _, key in places]
        self._known = list(map(dict.get, self._owners, self._keys))

    def __call__(self, model: ThunderModule, args: Any) -> None:
        current = list(map(dict.get, self._owners, self._keys))
        if not all(map(is_, current, self._known)):
            for (table, name), old, new in zip(self._snapshots, self._known, current):
                if new is not None and table.get(name) is old:
                    table[name] = new
            self._known = current
