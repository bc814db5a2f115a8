"""Whether memory stays bounded while every call brings a layout that was never seen."""

import gc
import itertools

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import psutil
import thunder
import torch
from torch.nn.functional import scaled_dot_product_attention as attention

from thunder_contracts import ContractTransform
from thunder_contracts.examples.cpu_attention import cpu_attention_ex


def growth(device: str, calls: int, **options) -> dict:
    """Return the MiB in use after each fifth of `calls` forwards and backwards. The first fifth fills the caches."""
    on_gpu = device == "cuda"
    executors, dtype = (["cudnn"], torch.bfloat16) if on_gpu else ([cpu_attention_ex], torch.float32)
    compiled = thunder.jit(lambda x: attention(x, x, x), executors=executors, transforms=[ContractTransform(**options)])
    memory, found = torch.randn(1 << 20, device=device, dtype=dtype), {"host_mib": [], "device_mib": []}
    for call, (row, head) in zip(range(1, calls + 1), itertools.product(range(64, 10**4), range(8192, 8292))):
        x = memory.as_strided((1, 2, 16, 64), (0, head, row, 1 + call % 2), call % 7).requires_grad_()
        compiled(x).sum().backward()
        if call % (max(calls // 5, 1)) == 0:
            gc.collect()
            found["host_mib"].append(psutil.Process().memory_info().rss / 2**20)
            found["device_mib"].append(torch.cuda.memory_reserved() / 2**20 if on_gpu else 0)
    return found
