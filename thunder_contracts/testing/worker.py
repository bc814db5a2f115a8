"""The process in which trials run. This imports torch alone."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Any

import torch

from thunder_contracts.testing.sequences import Sequences
from thunder_contracts.testing.trial import Example, Outcome


def serve(connection: Any, examples: Sequence[Example]) -> None:
    """Answer each request with the seconds of each call that it takes, and then with its outcome.

    With that goes whether the process is still of use, which after a fault in CUDA it is not.
    """
    torch.use_deterministic_algorithms(True, warn_only=True)  # Uninitialised results are filled, so they compare equal.
    torch.set_grad_enabled(False)
    trials = [Sequences(example, connection.send) for example in examples]
    connection.send("ready")
    while True:
        index, method, payload = connection.recv()
        try:
            outcome, usable = getattr(trials[index], method)(*payload), True
        except Exception as error:
            problem = f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            outcome = Outcome(problem, traceback=traceback.format_exc())
            usable = method != "replay" and "CUDA" not in str(error) and "cudnn" not in str(error).lower()
        results, mismatch = [seen and tuple(seen) for seen in outcome.results], outcome.mismatch
        plain = outcome.problem, results, outcome.changed, outcome.traceback, mismatch and tuple(mismatch)
        connection.send((plain, usable))
