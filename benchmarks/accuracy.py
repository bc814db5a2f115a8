"""Whether a contender gives eager's results."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from benchmarks.workloads import Workload

WRONG_ABOVE = 0.05
"""A relative error. Rounding in bfloat16 stays well below it."""
NOISE_MARGIN = 1.25
"""How many times eager's own error a contender may have, where that is more."""
DRAWS = 8

Results = tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]


def against_eager(workload: Workload, runner: Callable) -> dict:
    """Return the relative error against eager of `runner`, and of eager itself when it runs again.

    Each is that of the outputs or of the gradients, whichever is larger. With dropout on, no two calls agree, and
    turning it off would compile again and check other code. So each side gives the mean of `DRAWS` calls, with masks of
    their own, and a contender is wrong if it is much further from eager than eager is from itself. That finds a mask
    that repeats, but no error that is small beside the noise.
    """
    has_dropout = any(isinstance(m, nn.Dropout) and m.training and m.p for m in workload.model.modules())
    results = _mean_results if has_dropout else Workload.gradients
    expected = results(workload, workload.model)
    own, error = (_error(results(workload, side), expected) for side in (workload.model, runner))
    return {"error": error, "eager_error": own, "wrong": error > max(WRONG_ABOVE, NOISE_MARGIN * own)}


def _mean_results(workload: Workload, runner: Callable) -> Results:
    def share() -> Results:
        return tuple([t.detach().float() / DRAWS for t in tensors] for tensors in workload.gradients(runner))

    mean = share()
    for _ in range(DRAWS - 1):
        for totals, more in zip(mean, share()):
            torch._foreach_add_(totals, more)
    return mean


@torch.no_grad()
def _error(actual: Results, expected: Results) -> float:
    errors = torch.stack([_relative_error(*pair) for pair in zip(actual, expected)])
    return errors.nan_to_num(nan=1e9, posinf=1e9).max().item()


def _relative_error(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> torch.Tensor:
    squares = [torch.stack([(a.float() - e.float()).norm(), e.float().norm()]) ** 2 for a, e in zip(actual, expected)]
    difference, size = sum(squares).sqrt()
    return difference / size
