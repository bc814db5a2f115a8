"""Compare a kernel's gradients with its reference's. A gradient rule is Thunder's, so this runs in this process."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import thunder
import torch
from torch import Tensor

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts.fixups.observation import are_close
from thunder_contracts.testing.calling import Bound, leaves_of
from thunder_contracts.testing.comparison import against_reference, is_inexact
from thunder_contracts.testing.findings import Examination, Finding
from thunder_contracts.testing.subject import Subject
from thunder_contracts.transform import ContractTransform

_RETAINED = "backward runs a second time"


def in_gradients(examination: Examination, reference: Callable[..., Any], tolerance: float | None) -> Iterator[Finding]:
    subject, dense = examination.subject, examination.dense
    slots = [slot for slot, example in enumerate(subject.examples) if example.requires_grad]
    slots = slots or [s for s, t in enumerate(subject.examples) if is_inexact(t) and s not in examination.call.written]
    if not slots or (kernel := _differentiable(subject)) is None:
        return
    ours, theirs = (partial(_forward, subject.bound(function), slots) for function in (kernel, reference))
    values = [example.detach() for example in subject.examples]
    try:
        outputs = theirs(values)[1]
    except RuntimeError:
        return  # The reference has no gradient to compare with.
    try:
        is_random = not all(map(are_close, ours(values)[1], ours(values, seed=1)[1]))
    except Exception:
        is_random = False
        if subject.is_plain and not any(example.requires_grad for example in subject.examples):
            return  # It takes no tensors that require gradients, and nobody said that it should.
    if is_random:
        return  # Its draws need not be the reference's.
    generator, count = torch.Generator().manual_seed(0), len(values)
    seeds = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]

    def gradients(forward: Callable[..., Any], given: Sequence[Tensor], again: bool = False) -> list[Tensor]:
        leaves, results = forward(given[:count])
        pairs = [(out, seed) for out, seed, its in zip(results, given[count:], outputs) if its.requires_grad]
        if not pairs or not all(out.requires_grad for out, _ in pairs):
            return []
        ends, starts = [out for out, _ in pairs], [seed.to(out.dtype) for out, seed in pairs]
        if again:
            torch.autograd.grad(
                ends, leaves, list(map(Tensor.clone, starts)), retain_graph=True, materialize_grads=True
            )
        return list(torch.autograd.grad(ends, leaves, starts, materialize_grads=True))

    for condition, lay_out in (
        ("", Tensor.clone),
        ("the incoming gradient is transposed", _transposed),
        (_RETAINED, Tensor.clone),
    ):
        given = list(map(lay_out, seeds))
        try:
            actual = gradients(ours, [*values, *given], again=condition == _RETAINED)
        except Exception as error:
            if "no autograd formula" not in str(error):
                yield Finding(
                    dense, f"differentiating it raised {type(error).__name__}", condition, traceback.format_exc()
                )
            return
        if found := actual and against_reference(actual, partial(gradients, theirs), [*values, *seeds], tolerance):
            problem = f"the gradient of `{subject.labels[slots[found[0]]]}` differs from the reference's: it {found[1]}"
            yield Finding(dense, problem, condition)
        if not all(map(torch.equal, given, seeds)):
            yield Finding(
                dense, "its backward changed the incoming gradient, which `destroys` does not name", condition
            )


def _differentiable(subject: Subject) -> Callable[..., Any] | None:
    if subject.is_plain:
        return subject.function
    symbol, function = subject.bsym.sym, subject.overload or subject.bsym.sym
    if not _autodiff.has_own_grad_rule(symbol):
        return None
    return thunder.jit(
        lambda *args, **kwargs: function(*args, **kwargs), executors=[symbol.executor], transforms=[ContractTransform()]
    )


def _forward(
    function: Bound, slots: Sequence[int], values: Sequence[Tensor], seed: int = 0
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the leaves, and the results that can have a gradient."""
    tensors = [value.detach().requires_grad_(slot in slots) for slot, value in enumerate(values)]
    with torch.enable_grad(), torch.random.fork_rng({value.device for value in values if value.is_cuda}):
        torch.manual_seed(seed)
        results = leaves_of(function([tensor.clone() for tensor in tensors]))
    return [tensors[slot] for slot in slots], [r for r in results if isinstance(r, Tensor) and is_inexact(r)]


def _transposed(tensor: Tensor) -> Tensor:
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(order)
