import gc

import thunder
import torch
from torch.nn.functional import scaled_dot_product_attention as attention

from thunder_contracts import ContractTransform
from thunder_contracts.examples.cpu_attention import cpu_attention_ex
from thunder_contracts.need import cheapest_repair


def test_ever_new_layouts_leave_no_objects_behind():
    compiled = thunder.jit(lambda x: attention(x, x, x), executors=[cpu_attention_ex], transforms=[ContractTransform()])
    memory, counts, cached = torch.randn(1 << 16), [], cheapest_repair.cache_info().maxsize
    for first, last in ((0, cached), (cached, 10_000)):
        for call in range(first, last):
            compiled(memory.as_strided((1, 1, 2, 4), (0, 0, 8 + call, 1 + call % 2)))
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 1000
    assert thunder.cache_misses(compiled) == 1
