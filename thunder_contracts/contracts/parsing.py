"""Put what an author writes for `needs`, `prefers`, `gives` and `writes` into its normal form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from thunder_contracts.contracts.requirements import (
    DEVICE_WORDS,
    NOTHING,
    OUTPUT_WORDS,
    PARTNER_WORDS,
    SHAPE_WORDS,
    Requirement,
    as_requirement,
)
from thunder_contracts.errors import ContractError

Key = str | int
"""An argument's name or position, or "*" for every tensor."""

Needs = tuple[tuple[Key, Requirement], ...]
Gives = Requirement | tuple[Requirement, ...]
Writes = tuple[Key, ...]

_NEVER_PREFERRED = (*PARTNER_WORDS, *SHAPE_WORDS, *DEVICE_WORDS, "pinned", "indexable_with")
"""A preference is about the strides and the address of one tensor."""


def parse_needs(needs: object, subject: str, keyword: str = "needs") -> Needs:
    if needs is None:
        return ()
    if not isinstance(needs, Mapping):
        raise ContractError(
            f'In the {subject}, `{keyword}` is {needs!r}. It must map arguments to requirements, like {{"*": dense}}.'
        )
    parsed: list[tuple[Key, Requirement]] = []
    for keys, value in needs.items():
        place = f"In the {subject}, the {'need' if keyword == 'needs' else 'preference'} of `{keys}`"
        requirement = _without(as_requirement(value, place), OUTPUT_WORDS, place, "gives")
        if keyword == "prefers":
            _without(requirement, _NEVER_PREFERRED, place, "needs")
        parsed += ((key, requirement) for key in _parse_keys(keys, subject))
    return tuple(parsed)


def parse_gives(gives: object, subject: str) -> Gives:
    def parse(value: object) -> Requirement:
        place = f"In the {subject}, `gives`"
        promise = (
            NOTHING
            if value is None
            else _without(as_requirement(value, place), (*SHAPE_WORDS, *DEVICE_WORDS, "same_dtype"), place, "needs")
        )
        if promise.has("fresh") and promise.has("alias_of"):
            raise ContractError(f"{place} is `{promise}`, but new memory is no alias. Keep one of the two.")
        return promise

    return tuple(map(parse, gives)) if isinstance(gives, (tuple, list)) else parse(gives)


def parse_writes(writes: object, subject: str) -> Writes:
    return () if writes is None or writes == "" else _parse_keys(writes, subject)


def _parse_keys(keys: object, subject: str) -> tuple[Key, ...]:
    if isinstance(keys, (tuple, list, set, frozenset)):
        return tuple(key for item in keys for key in _parse_keys(item, subject))
    if isinstance(keys, str) and keys.split():
        return tuple(keys.split())
    if type(keys) is int:
        return (keys,)
    raise ContractError(f'In the {subject}, {keys!r} names no argument. Use names, a position or "*".')


def _without(requirement: Requirement, words: Sequence[str], place: str, home: str) -> Requirement:
    for word in (word for option in requirement.options() for word in words if option.has(word)):
        raise ContractError(f"{place} has `{word}`, which belongs in `{home}`.")
    return requirement
