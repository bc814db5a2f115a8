import gc

import pytest
import thunder
import torch
from torch.nn.functional import scaled_dot_product_attention as attention

from thunder_contracts import ContractTransform
from thunder_contracts.contracts.need import cheapest_repair
from thunder_contracts.examples.cpu_attention import cpu_attention_ex


@pytest.mark.parametrize(("eager_strides", "calls"), [(False, 10_000), (True, 300)])
@pytest.mark.slow
def test_ever_new_layouts_leave_no_objects_behind(eager_strides, calls):
    transform = ContractTransform(eager_strides=eager_strides)
    compiled = thunder.jit(lambda x: attention(x, x, x), executors=[cpu_attention_ex], transforms=[transform])
    memory, counts = torch.randn(1 << 16), []
    for first, last in ((0, 100), (100, calls)):
        for call in range(first, last):
            compiled(memory.as_strided((1, 1, 2, 4), (0, 0, 8 + call, 1 + call % 2)))
        assert cheapest_repair.cache_info().currsize <= 4096
        cheapest_repair.cache_clear()
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 300
    assert thunder.cache_misses(compiled) == 1
