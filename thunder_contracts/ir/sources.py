"""The user's source line behind each operation, backward ones included."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

import thunder
from thunder.core.symbol import BoundSymbol

from thunder_contracts.ir.dynamo import users_line

_THUNDER = os.path.dirname(thunder.__file__) + os.sep
_THUNDER_MODELS = os.path.join(_THUNDER, "tests")


@dataclass(frozen=True, eq=False)
class Origin:
    """The one tag that this package gives a bound symbol. It stands for that call, and holds its source line.

    Thunder's passes replace bound symbols, and drop source lines in a gradient rule, but they hand tags on. So a call
    is found again in a later trace by its origin.
    """

    line: str | None


def tag_origins(bsyms: Iterable[BoundSymbol], inherited: str | None = None) -> None:
    """Tag `bsyms` and their decompositions, before autodiff, so that `source_of` works on what becomes of them."""
    for bsym in bsyms:
        line = inherited or _recorded_line(bsym)
        bsym.tags.add(Origin(line))
        tag_origins(bsym.subsymbols, line)


def new_origin(bsym: BoundSymbol) -> Origin:
    """Return a tag that `bsym` alone has, and will hand to whatever takes its place."""
    origin = Origin(source_of(bsym))
    bsym.tags.add(origin)
    return origin


def source_of(bsym: BoundSymbol) -> str | None:
    """Return the `file:line` that `bsym` came from. For a fusion it is the last known one of its subsymbols."""
    tagged = min((tag.line for tag in bsym.tags if isinstance(tag, Origin) and tag.line), default=None)
    return tagged or _recorded_line(bsym) or next(filter(None, map(source_of, reversed(bsym.subsymbols))), None)


def _recorded_line(bsym: BoundSymbol) -> str | None:
    file, positions = bsym.source_filename, bsym.source_positions
    if not file or not positions or (file.startswith(_THUNDER) and not file.startswith(_THUNDER_MODELS)):
        return None
    return users_line(file, positions.lineno) if file.startswith("<eval_with_key>") else f"{file}:{positions.lineno}"


def titled(bsym: BoundSymbol) -> str:
    return f'{bsym.sym.name} (executor "{getattr(bsym.sym.executor, "name", None)}")'


def located(bsym: BoundSymbol) -> str:
    """Return how a message names a call: its operator, its executor and the user's line."""
    line = source_of(bsym)
    return f"{titled(bsym)} at {line}" if line else titled(bsym)
