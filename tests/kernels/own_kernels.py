"""This package's kernels as plain functions, which the checker's process can import, and a check of each."""

from functools import cache, partial

import torch
import torch.nn.functional as F

from thunder_contracts import ContractTransform, inductor_ex
from thunder_contracts.fixups import triton_copy
from thunder_contracts.fixups.tiling import tile
from thunder_contracts.kernels.loss import functions
from thunder_contracts.testing import check_kernel

# isort: split
import thunder


@cache
def jitted(function, cache="constant values"):
    executors = [inductor_ex] if function in FUSED else None
    return thunder.jit(function, executors=executors, cache=cache, transforms=[ContractTransform(cuda_graphs=False)])


def eager_attention(query, key, value, mask):
    q, k, v = (tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for tensor in (query, key, value))
    scores = q @ k.mT / q.shape[-1] ** 0.5 + torch.where(mask, 0, -torch.inf)
    return (scores.softmax(-1) @ v).to(query.dtype)


def masked(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask)


def attention_of_any_length(query, key, value, mask):
    return jitted(masked, "symbolic values")(*(tensor.contiguous() for tensor in (query, key, value, mask)))


def attention_in_cudnn(query, key, value, mask):
    return jitted(masked)(*(tensor.contiguous() for tensor in (query, key, value, mask)))


def check_attention(kernel, device):
    operands = torch.randn(3, 2, 2, 72, 32, device=device, dtype=torch.bfloat16)
    mask = torch.ones(2, 1, 72, 72, device=device, dtype=torch.bool).tril()
    check_kernel(kernel, [(*operands, mask)], reference=eager_attention, keep="mask")


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        result, table = functions.forward(logits, labels, -100, "none", torch.float32)
        ctx.save_for_backward(logits, labels, table)
        return result

    @staticmethod
    def backward(ctx, gradient):
        logits, labels, table = ctx.saved_tensors
        return functions.backward(gradient, logits, labels, table, "none", logits.shape[1]), None


def loss(logits, labels):
    return Loss.apply(logits, labels)


def eager_loss(logits, labels):
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels, reduction="none")


def check_loss(device):
    example = torch.randn(4, 24, device=device, dtype=torch.bfloat16), torch.tensor([1, -100, 0, 2], device=device)
    check_kernel(loss, [example], reference=eager_loss, vary={"logits": "rows n", "labels": "rows"})


def copy(x):
    """The kernel itself, though torch's would get a tensor so small."""
    target = x.new_empty(x.shape)
    if not (x.is_cuda and (tiling := tile(x.shape, x.stride(), target.stride(), x.itemsize))):
        return target.copy_(x.detach())
    triton_copy.copy(x, target, tiling)
    return target


def check_copy(device):
    check_kernel(copy, [(torch.randn(3, 40, 24, device=device),)], reference=torch.clone, vary={"x": "_ rows _"})


def norm_and_gate(x, weight):
    return F.silu(F.layer_norm(x, x.shape[-1:], weight)) * x


def softmax_of_a_sum(x, weight):
    return (x + weight).softmax(-1)


FUSED = (norm_and_gate, softmax_of_a_sum)


def fused(function, x, weight):
    return jitted(function)(x.contiguous(), weight.contiguous())


def check_fusion(function, device):
    example = torch.randn(4, 24, device=device), torch.randn(24, device=device)
    check_kernel(partial(fused, function), [example], reference=function)


CHECKS = {
    "attention of any length": partial(check_attention, attention_of_any_length),
    "attention in cuDNN": partial(check_attention, attention_in_cudnn),
    "loss": check_loss,
    "copy": check_copy,
    **{function.__name__: partial(check_fusion, function) for function in FUSED},
}
