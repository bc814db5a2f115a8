"""Keywords and options that are misspelt, given in the wrong place, or read by nothing."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields
from difflib import ndiff
from functools import wraps
from typing import Any, TypeVar, cast

from thunder_contracts._compat import compilation as _compilation
from thunder_contracts.errors import ContractError, suggest
from thunder_contracts.options import Options

F = TypeVar("F", bound=Callable[..., Any])

OF_THE_TRANSFORM = tuple(field.name for field in fields(Options))
KNOWN = (*OF_THE_TRANSFORM, *_compilation.THUNDERS_OPTIONS)


def refuse_near_misses(names: Iterable[str], known: Collection[str] = KNOWN) -> None:
    """Raise for a name that is within two letters of a known one. Any other may be for the user's own executor."""
    for name in (name for name in names if name not in known):
        nearest = min(known, key=lambda other: _distance(name, other))
        if _distance(name, nearest) <= 2:
            raise ContractError(f"There is no option `{name}`. Did you mean `{nearest}`?")


def _distance(*names: str) -> int:
    """Return how many letters only one of two names has, whatever their case and separators."""
    one, other = (re.sub(r"[-_. ]", "", name.lower()) for name in names)
    return max(len(one), len(other)) if abs(len(one) - len(other)) > 2 else sum(d[0] in "+-" for d in ndiff(one, other))


def naming_the_nearest(init: F) -> F:
    """Have the transform's constructor say, of a keyword that it lacks, which one may have been meant."""

    @wraps(init)
    def checked(*args: Any, **keywords: Any) -> None:
        for name in keywords.keys() - OF_THE_TRANSFORM:
            raise TypeError(f"ContractTransform has no keyword `{name}`.{suggest(name, OF_THE_TRANSFORM)}")
        init(*args, **keywords)

    return cast(F, checked)


def check_compile_options() -> None:
    """Raise for an option of the current compilation that Thunder would ignore, though it was surely meant."""
    for name in _compilation.options().keys() & OF_THE_TRANSFORM:
        raise ContractError(f"Thunder has no option `{name}`. Give it to the transform: ContractTransform({name}=...).")
    refuse_near_misses(_compilation.options())


def warn_of_unread_options() -> None:
    for name in sorted(_compilation.unread_options().difference(KNOWN)):
        warnings.warn(f"The option `{name}` has no effect: no executor or transform has read it.", stacklevel=1)
