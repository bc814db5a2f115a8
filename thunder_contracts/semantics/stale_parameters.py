"""A `ThunderModule` keeps the parameters and buffers that its model had at first, though the model may get others."""

from __future__ import annotations

from collections.abc import Sequence
from operator import is_
from typing import Any

from thunder.core.module import ThunderModule

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts.report.record import Record, Workaround

_STALE = Workaround("parameters", "Thunder goes on using the parameters that the model had at first", None)


def follow_parameters(model: ThunderModule, repairs: bool) -> None:
    """Before each call, hand Thunder whatever has been assigned since. What another transform has replaced stays."""
    if places := list(_compilation.snapshots_of(model)):
        model.register_forward_pre_hook(_Refresh(places, repairs))


class _Refresh:
    def __init__(self, places: Sequence[tuple[dict[str, Any], str, dict[str, Any], str]], repairs: bool) -> None:
        self._repairs = repairs
        self._snapshots = [(table, name) for table, name, _, _ in places]
        self._owners = [owner for _, _, owner, _ in places]
        self._keys = [key for _, _, _, key in places]
        self._known = list(map(dict.get, self._owners, self._keys))

    def __call__(self, model: ThunderModule, args: Any) -> None:
        current = list(map(dict.get, self._owners, self._keys))
        if not all(map(is_, current, self._known)):
            for (table, name), old, new in zip(self._snapshots, self._known, current):
                if new is not None and table.get(name) is old:
                    table[name] = new if self._repairs else old
                    _note(model)
            self._known = [old if new is None else new for old, new in zip(self._known, current)]


def _note(model: ThunderModule) -> None:
    records = (tag for trace in _compilation.latest_traces(model) for tag in trace.tags if isinstance(tag, Record))
    if (record := next(records, None)) and _STALE not in record.workarounds:
        record.workarounds.append(_STALE)
