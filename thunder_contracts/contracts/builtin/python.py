"""Checks, arithmetic on numbers, and the clearing of collections."""

from thunder_contracts.contracts.contract import capturable, declare

CONTRACTS = [
    declare(
        "python",
        None,
        capture=capturable,
        note="It works on Python values, and neither reads nor writes a tensor's data.",
    )
]
