"""Run in torch the sizes that cuDNN declines, when sizes that vary bring them to the binding."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor

from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.builtin.cudnn_limits import OF_EVERY_BINDING
from thunder_contracts.contracts.contract import parameters_of
from thunder_contracts.kernels.attention.problem import ABSORBING_FILL, Problem


def is_declined(problem: Problem) -> bool:
    shapes = {name: shape for name, (shape, _, _) in zip(("query", "key", "value"), problem.operands)}
    given = {**problem._asdict(), **{name: torch.empty(shape, device="meta") for name, shape in shapes.items()}}
    conditions = (limit.when for limit in OF_EVERY_BINDING if limit.when)
    return any(when(**{p.name: given[p.name] for p in parameters_of(when)}) for when in conditions)


class InTorch:
    """Stands in for a plan, with results that meet the binding's contract."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def run(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, rng: Tensor | None, *rest: Tensor | None
    ) -> list[Tensor | None]:
        """Return what a plan would. In backward, the last argument is the output's gradient."""
        problem, is_backward = self._problem, bool(rest)
        inputs = [t.detach().requires_grad_(is_backward) for t in (query, key, value, bias) if t is not None]
        q, k, v, mask = (*inputs, None)[:4]
        with torch.set_grad_enabled(is_backward):
            options = {"is_causal": problem.is_causal, "scale": problem.scale, "enable_gqa": True}
            out, weights = _torch.math_attention(q, k, v, mask, **options)  # type: ignore[arg-type]
            if rng is not None:
                out = _dropped(weights, problem.dropout_p, rng) @ cast(Tensor, v).repeat_interleave(
                    query.shape[1] // value.shape[1], 1
                )
        if is_backward:
            # Unlike a fused kernel, this one needs no factor on the rows that were levelled.
            counts = 1 if bias is None else (bias.float() == ABSORBING_FILL).sum(-1, keepdim=True).clamp_min(1)
            gradients = torch.autograd.grad(out, inputs, cast(Tensor, rest[-1]) * counts, materialize_grads=True)
            return [*(gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients), None][:4]
        return [
            out.clone(memory_format=torch.contiguous_format),
            out.new_zeros((*out.shape[:3], 1), dtype=torch.float32),
        ]


def _dropped(weights: Tensor, rate: float, rng: Tensor) -> Tensor:
    generator = torch.Generator(weights.device).manual_seed(int(rng[0]))
    return weights * (torch.rand(weights.shape, generator=generator, device=weights.device) >= rate) / (1 - rate)
