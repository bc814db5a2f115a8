import gc
import json
import os
import weakref

import pytest
import torch

from thunder_contracts import (
    ContractError,
    explain,
)

pytestmark = pytest.mark.versions


def test_explain_describes_both_passes_with_the_users_line(kernels):
    op = kernels.differentiable_doubler()

    def function(x):
        y = x.t()
        return op(y)

    compiled = kernels.jit(function)
    compiled(torch.randn(3, 4, requires_grad=True)).sum().backward()
    report = explain(compiled)
    line = f"{__file__}:{function.__code__.co_firstlineno + 2}"
    assert [(f.op, f.argument, f.producer, f.requirement, f.kind, f.direction, f.source) for f in report.fixups] == [
        ("double_0", "x", "permute", "contiguous", "copy", "forward", line),
        ("double_1", "x", "incoming gradient", "contiguous", "copy", "backward", line),
    ]
    assert report.bytes_copied == 96
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    assert f" at {os.path.relpath(line)}" in str(report)


def test_explain_follows_the_cache_entry_of_the_latest_call(kernels):
    op = kernels.differentiable_doubler()
    compiled = kernels.jit(lambda x: op(x))
    compiled(torch.randn(3, 4))
    compiled(torch.randn(3, 4, requires_grad=True)).sum().backward()
    assert len(explain(compiled).fixups) == 1
    compiled(torch.randn(3, 4))
    assert explain(compiled).fixups == []


def test_explain_keeps_no_tensor_alive(kernels):
    op = kernels.doubler()
    compiled, x = kernels.jit(lambda x: op(x)), torch.randn(3, 4).t()
    compiled(torch.randn(4, 3))
    compiled(x)
    report, tensors = explain(compiled), [weakref.ref(x), weakref.ref(kernels.seen.pop()[0])]
    del x
    gc.collect()
    assert report.fixups
    assert [tensor() for tensor in tensors] == [None, None]


def test_explain_says_what_to_do(kernels):
    stock = kernels.stock(torch.sin)
    stock(torch.randn(2))
    for function in (torch.sin, stock, kernels.jit(torch.sin)):
        with pytest.raises(ContractError, match="ContractTransform"):
            explain(function)
