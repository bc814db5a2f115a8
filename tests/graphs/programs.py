"""Programs that CUDA graphs get wrong unless they are cut and fed with care."""

import torch


def bart_mask(x):
    length = x.shape[-1]
    mask = torch.full((length, length), -1e4)
    positions = torch.arange(length)
    mask.masked_fill_(positions < (positions + 1).view(length, 1), 0)
    return (x @ x + mask.to(x.dtype)[None].expand(2, length, length).to(x.device)).softmax(-1)


def cpu_input(x, on_cpu):
    return (x @ on_cpu.to("cuda:0")).sin()


def literal(x):
    return (x @ x)[:, :2] * torch.tensor([1.0, 2.0], device="cuda:0")


def cpu_result(x):
    y = x @ x
    return y.cpu(), y.sin()


def list_index(x):
    return (x @ x)[[0, 2]] @ x


def item_between_matmuls(x):
    y = x @ x
    return (y * y.max().item()) @ x


def cpu_scalar(x, scale):
    return (x @ x) * scale
