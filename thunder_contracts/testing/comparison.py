"""Judge results element by element, so that an error in a small value is not lost beside a large one.

An element may be off by what rounding the inputs would do to it. That is measured by perturbing them, which
allows for sums that cancel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

Function = Callable[[Sequence[Tensor]], list[Tensor]]

_PERTURBATIONS = 8
_JUMP_AT_A_TIE = 0.03
"""A perturbation breaks a tie. What then moves by more than this share of a result has jumped, and is no rounding."""


class Mismatch(NamedTuple):
    """Which result is wrong, and how. If one element shows it, that is at `index`, and is too far from `wanted`."""

    position: int
    said: str
    index: tuple[int, ...] | None = None  # type: ignore[assignment]
    wanted: float = 0.0
    allowed: float = 0.0


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64) if is_inexact(tensor) else tensor


def _exactly(tensor: Tensor) -> Tensor:
    return widened(tensor) if is_inexact(tensor) else tensor.double()


def difference(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    function: Function,
    values: Sequence[Tensor],
    tolerance: float | None,
    slack: float = 0.0,
) -> Mismatch | None:
    """Return how the first wrong result is wrong, or None.

    Args:
        actual: The results to judge.
        expected: What `function` returns for `values`.
        function: It is called again only if some result is not plainly right.
        values: Its inputs.
        tolerance: The relative error that rounding may cause. By default it follows from the least precise dtype.
        slack: The error that any element may have, as a share of the largest.
    """
    noises: list[Tensor] = []
    for position, (found, wanted) in enumerate(zip(actual, expected)):
        if found.shape != wanted.shape:
            return _of_shapes(position, found, wanted)
        wanted = wanted.to(found.device)
        wrong, allowed = found != wanted, torch.zeros(())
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
                    return Mismatch(position, f"is off by {(error * size).sum() / size.square().sum():.2%} throughout")
                is_biased = error.norm() > allowed.norm() + noise.norm()
                allowed = allowed if is_biased else allowed + 3 * noise + slack * size.max()
            wrong = (error > allowed) | error.isinf()
        elif 0 < wrong.sum() <= max(2, wrong.numel() // 20) and any(map(is_inexact, values)):
            # A few integers may lie at a boundary, as a rounded value or the index of a tie does.
            relative = tolerance or max(map(_rounding, filter(is_inexact, values)))
            noises = noises or _noises(function, values, expected, relative / 2)
            wrong &= noises[position].to(found.device) == 0
        if wrong.any():
            return _of_elements(position, found, wanted, wrong, allowed)
    return None


def _of_shapes(position: int, found: Tensor, wanted: Tensor) -> Mismatch:
    return Mismatch(position, f"has shape {tuple(found.shape)}, not {tuple(wanted.shape)}")


def _of_elements(position: int, found: Tensor, wanted: Tensor, wrong: Tensor, allowed: Tensor) -> Mismatch:
    index, count = tuple(wrong.nonzero()[0].tolist()), f"{int(wrong.sum()):,} of {wrong.numel():,} elements"
    number = wanted[index].item()
    said = f"is off in {count}, first at {list(index)}: {found[index].item():.6g}, not {number:.6g}"
    if not wanted[index].isfinite() or wanted.is_complex():
        return Mismatch(position, said)
    return Mismatch(position, said, index, number, allowed.expand(wrong.shape)[index].item())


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
                torch.maximum(noise, (_exactly(moved) - _exactly(wanted)).abs().nan_to_num(0, 0), out=noise)
    return noises


def against_reference(
    actual: Sequence[Tensor], reference: Function, values: Sequence[Tensor], tolerance: float | None, slack: float = 0.0
) -> Mismatch | None:
    """Like `difference`, but a result may also follow the reference in float64, which the kernel may be nearer to."""
    expected = reference(values)
    given = min((value.itemsize for value in values if is_inexact(value)), default=4)
    for position, (result, wanted) in enumerate(zip(actual, expected)):
        if is_inexact(result) and result.itemsize < min(wanted.itemsize, given) and is_inexact(wanted):
            return Mismatch(position, f"is {result.dtype}, not {wanted.dtype}")
    found = difference(actual, expected, reference, values, tolerance, slack)
    with suppress(Exception):
        if found:

            def exact(values: Sequence[Tensor]) -> list[Tensor]:
                return reference(list(map(widened, values)))

            return found if difference(actual, exact(values), exact, values, tolerance, slack) else None
    return found


def on_hard_values(
    actual: Sequence[Tensor],
    reference: Function,
    values: Sequence[Tensor],
    tolerance: float | None,
    kind: str,
    usual: Sequence[Tensor],
    slack: float,
) -> Mismatch | None:
    """Judge by the reference in float64, wherever it is finite, and allow what it loses in the values' own dtypes.

    The inputs are perturbed by a few roundings only. With more, a large mean would excuse any result.

    Args:
        actual: The results to judge.
        reference: Returns the right ones.
        values: The inputs.
        tolerance: As for `difference`.
        kind: The kind of value that one of them has.
        usual: The reference's results for the example.
        slack: The error that terms which cancel may leave, as a share of the largest usual result.
    """

    def exact(values: Sequence[Tensor]) -> list[Tensor]:
        with suppress(Exception):
            return reference(list(map(widened, values)))
        return reference(values)

    expected, noises = exact(values), list[Tensor]()
    for position, (result, own, wanted, typical) in enumerate(zip(actual, reference(values), expected, usual)):
        if result.shape != own.shape:
            return _of_shapes(position, result, own)
        if wanted.shape != own.shape or not result.numel():
            continue
        found, own, wanted = (_exactly(tensor).to(result.device) for tensor in (result, own, wanted))
        if kind == "nan" and (lost := own.isnan() & wanted.isnan()).any() and found[lost].isfinite().all():
            return Mismatch(position, "is finite wherever the reference passes the NaN on", (), torch.nan)
        judged = own.isfinite() & wanted.isfinite()
        error = torch.where(judged, (found - wanted).abs(), 0).nan_to_num(torch.inf, torch.inf)
        size, loss = torch.where(judged, wanted.abs(), 0), torch.where(judged, (own - wanted).abs(), 0)
        floats = list(filter(is_inexact, (result, *values)))
        relative = tolerance or max(map(_rounding, floats), default=0)
        scale = _exactly(typical).abs().nan_to_num(0, 0, 0).max().item() if typical.numel() else 0.0
        allowed = (
            relative * size + _floor(result, size) + 4 * loss.max() + slack * scale if is_inexact(result) else loss
        )
        if (error > allowed).any() and floats and (is_inexact(result) or kind != "ties"):
            few_roundings = 32 * max(torch.finfo(tensor.dtype).eps for tensor in floats)
            noises = noises or _noises(exact, values, expected, tolerance or min(relative / 2, few_roundings))
            most = _JUMP_AT_A_TIE * max(scale, size.max().item()) if kind == "ties" else torch.inf
            allowed = allowed + 3 * noises[position].to(result.device).clamp(max=most)
        if (wrong := (error > allowed) | error.isinf()).any():
            return _of_elements(position, found, wanted, wrong, allowed)
    return None
