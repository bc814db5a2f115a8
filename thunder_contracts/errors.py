"""The package's exception, and the pieces that its messages share."""

from collections.abc import Iterable
from difflib import get_close_matches

USE_THE_BACKEND = 'Use `torch.compile(model, backend="thunder_contracts")` instead.'


class ContractError(RuntimeError):
    """A contract is malformed, or a call breaks it in a way that no fix-up can safely repair."""


def not_compiled(error: Exception) -> str:
    """Return why a kernel runs unfused, as the report and the warning say it."""
    cause = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"it could not be compiled ({type(error).__name__}: {cause[:200]})"


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice nearest to `word` and lists them all, or "" if there are none."""
    choices = list(choices)
    if not choices:
        return ""
    (nearest,) = get_close_matches(word, choices, n=1, cutoff=0)
    return f" Did you mean `{nearest}`? The choices are: {', '.join(choices)}."
