"""Transformer Engine. These are read from Thunder's calls into it, and have not been run."""

from thunder_contracts.contracts.contract import declare, not_capturable
from thunder_contracts.contracts.requirements import same_device

_STATEFUL = not_capturable("it keeps scaling state in Python, and its update may all-reduce")

CONTRACTS = [
    declare(
        "transformer_engine",
        "te_functional_linear_fwd",
        needs={"w bias": same_device("a")},
        capture=_STATEFUL,
        note="Unverified. It quantises its operands into memory of its own.",
    ),
    declare(
        "transformer_engine",
        None,
        capture=_STATEFUL,
        note="Unverified. Backward gets quantised objects behind tensor proxies, which must never be copied.",
    ),
]
