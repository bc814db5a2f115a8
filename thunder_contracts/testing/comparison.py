"""Judge results element by element, so that an error in a small value is not lost beside a large one.

An element may be off by what rounding the inputs would do to it. That is measured by perturbing them, which
allows for sums that cancel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

Function = Callable[[Sequence[Tensor]], list[Tensor]]

_PERTURBATIONS = 8


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64) if is_inexact(tensor) else tensor


def difference(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    function: Function,
    values: Sequence[Tensor],
    tolerance: float | None,
) -> tuple[int, str] | None:
    """Return the position of the first result that is wrong and how, or None.

    Args:
        actual: The results to judge.
        expected: What `function` returns for `values`.
        function: It is called again only if some result is not plainly right.
        values: Its inputs.
        tolerance: The relative error that rounding may cause. By default it follows from the least precise dtype.
    """
    noises: list[Tensor] = []
    for position, (found, wanted) in enumerate(zip(actual, expected)):
        if found.shape != wanted.shape:
            return position, f"has shape {tuple(found.shape)}, not {tuple(wanted.shape)}"
        wanted = wanted.to(found.device)
        wrong = found != wanted
        if is_inexact(found) and wrong.any():
            relative = tolerance or max(map(_rounding, filter(is_inexact, (found, *values))))
            error, size = (widened(found) - widened(wanted)).abs(), widened(wanted).abs().nan_to_num(0, 0, 0)
            error = torch.where(wrong & ~(found.isnan() & wanted.isnan()), error, 0).nan_to_num(torch.inf, torch.inf)
            allowed = relative * size + _floor(found, size)
            # Errors that all lean one way are no rounding, though each is small.
            lean = ((widened(found) - widened(wanted)) * widened(wanted).conj()).real.nan_to_num(0, 0, 0).sum().abs()
            lean -= ((allowed - 2 / 3 * relative * size) * size).sum()
            if (error > allowed).any() or lean > 0:
                noises = noises or _noises(function, values, expected, relative / 2)
                noise = noises[position].to(found.device)
                if lean > 2 * (noise * size).norm() and (error <= allowed).all():
                    return position, f"is off by {(error * size).sum() / size.square().sum():.2%} throughout"
                is_biased = error.norm() > allowed.norm() + noise.norm()
                allowed = allowed if is_biased else allowed + 3 * noise
            wrong = (error > allowed) | error.isinf()
        if wrong.any():
            index = tuple(wrong.nonzero()[0].tolist())
            count = f"{int(wrong.sum()):,} of {wrong.numel():,} elements"
            return (
                position,
                f"is off in {count}, first at {list(index)}: {found[index].item():.6g}, not {wanted[index].item():.6g}",
            )
    return None


def _rounding(tensor: Tensor) -> float:
    """Return the relative error that rounding may cause in `tensor`.

    Half precision is rounded a few times. Wider types also add up long sums in their own precision.
    """
    epsilon = torch.finfo(tensor.dtype).eps
    return 4 * epsilon if tensor.itemsize <= 2 else epsilon**0.6


def _floor(found: Tensor, size: Tensor) -> float:
    """Return the absolute error that is always allowed.

    A formula such as `1 + tanh(x)` cancels against a constant, and no perturbation of x shows that.
    """
    kind = torch.finfo(found.dtype)
    return 8 * min(kind.eps, torch.finfo(torch.float32).eps) * min(size.max().item(), 1) + 2 * kind.tiny * kind.eps


def _noises(function: Function, values: Sequence[Tensor], expected: Sequence[Tensor], step: float) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    noises = [torch.zeros(tensor.shape, dtype=torch.float64, device=tensor.device) for tensor in expected]

    def perturbed(value: Tensor) -> Tensor:
        factor = 1 + step * (2 * torch.rand(value.shape, generator=generator, dtype=torch.float64) - 1)
        return (widened(value) * factor.to(value.device)).to(value.dtype) if is_inexact(value) else value

    for _ in range(_PERTURBATIONS):
        with suppress(Exception):  # The function may insist on exact values, such as rows that sum to 1.
            for noise, moved, wanted in zip(noises, function(list(map(perturbed, values))), expected):
                if is_inexact(wanted):
                    torch.maximum(noise, (widened(moved) - widened(wanted)).abs().nan_to_num(0, 0), out=noise)
    return noises


def against_reference(
    actual: Sequence[Tensor], reference: Function, values: Sequence[Tensor], tolerance: float | None
) -> tuple[int, str] | None:
    """Like `difference`, but a result may also follow the reference in float64, which the kernel may be nearer to."""
    expected = reference(values)
    given = min((value.itemsize for value in values if is_inexact(value)), default=4)
    for position, (result, wanted) in enumerate(zip(actual, expected)):
        if is_inexact(result) and result.itemsize < min(wanted.itemsize, given) and is_inexact(wanted):
            return position, f"is {result.dtype}, not {wanted.dtype}"
    found = difference(actual, expected, reference, values, tolerance)
    with suppress(Exception):
        if found:

            def exact(values: Sequence[Tensor]) -> list[Tensor]:
                return reference(list(map(widened, values)))

            return found if difference(actual, exact(values), exact, values, tolerance) else None
    return found
