"""The user's line behind each operation, backward ones included."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

import thunder
from thunder.core.symbol import BoundSymbol

from thunder_contracts.dynamo import users_line

_THUNDER = os.path.dirname(thunder.__file__) + os.sep
_THUNDER_MODELS = os.path.join(_THUNDER, "tests")


@dataclass(frozen=True)
class _LineTag:
    """Thunder drops source lines in a gradient rule, but hands each symbol's tags to everything that the rule binds."""

    line: str


def tag_lines(bsyms: Iterable[BoundSymbol], inherited: str | None = None) -> None:
    """Tag `bsyms` and their decompositions, before autodiff, so that `line_of` works on what becomes of them."""
    for bsym in bsyms:
        line = inherited or _recorded_line(bsym)
        if line:
            bsym.tags.add(_LineTag(line))
        tag_lines(bsym.subsymbols, line)


def line_of(bsym: BoundSymbol) -> str | None:
    """Return the `file:line` that `bsym` came from. For a fusion it is the last known line of its parts."""
    tagged = min((tag.line for tag in bsym.tags if isinstance(tag, _LineTag)), default=None)
    return tagged or _recorded_line(bsym) or next(filter(None, map(line_of, reversed(bsym.subsymbols))), None)


def _recorded_line(bsym: BoundSymbol) -> str | None:
    file, positions = bsym.source_filename, bsym.source_positions
    if not file or not positions or (file.startswith(_THUNDER) and not file.startswith(_THUNDER_MODELS)):
        return None
    return users_line(file, positions.lineno) if file.startswith("<eval_with_key>") else f"{file}:{positions.lineno}"
