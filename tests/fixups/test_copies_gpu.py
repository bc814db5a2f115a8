import pytest
import thunder
import torch
from gpu_support import operators, randn
from support import embed, layouts
from torch.profiler import ProfilerActivity, profile

from thunder_contracts import contiguous, dense_in, explain, unit_stride
from thunder_contracts.contracts.need import Need, cheapest_repair
from thunder_contracts.fixups import copy
from thunder_contracts.ir.strides import Layout, dense_strides

pytestmark = pytest.mark.gpu


def repaired(x, **need):
    need = Need(**need or {"orders": frozenset({tuple(range(x.ndim))}), "pointer_alignment": 16})
    repair = cheapest_repair(need, copy.layout_of(x, 16))
    return copy.apply(repair, x) if repair else x


def kernels_of(function):
    function()
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profiled.events() if event.device_type.name == "CUDA"]


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex64])
@pytest.mark.parametrize("shape", [(10_001,), (3, 67, 130), (2, 5, 72, 16)], ids=str)
def test_the_tuned_copy_keeps_the_values_on_every_layout(monkeypatch, shape, dtype):
    monkeypatch.setattr(copy, "TUNED_COPY_BYTES", 0)
    for name, x in layouts(randn(*shape).relu().to(dtype)):
        assert torch.equal(repaired(x), x), name
        assert torch.equal(repaired(x, unit_axes=frozenset({x.ndim - 1}), stride_alignment=16), x), name


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [((3, 67, 131), (3, 67, 136)), ((67, 4104), (67, 4099)), ((61, 72), (64, 72)), ((5,), (8,)), ((9, 9), (16, 16))],
    ids=str,
)
def test_a_tuned_resize_cuts_or_pads_with_zeros_on_every_layout(monkeypatch, shape, wanted):
    monkeypatch.setattr(copy, "TUNED_COPY_BYTES", 0)
    widths = [width for old, new in zip(shape[::-1], wanted[::-1]) for width in (0, new - old)]
    for name, x in layouts(randn(*shape)):
        for order in {tuple(range(x.ndim)), copy.layout_of(x).order}:
            torch.full(wanted, torch.nan, dtype=x.dtype, device="cuda")  # The copy is likely to get this memory.
            resized = copy.resized(x, Layout(wanted, dense_strides(wanted, order), 2))
            assert torch.equal(resized, torch.nn.functional.pad(x, widths)), name


def test_only_large_copies_use_triton_and_new_shapes_reuse_its_kernel():
    from thunder_contracts.fixups.triton_copy import _copy_kernel

    small, large = randn(64, 64).t(), randn(4096, 8192).t()
    assert kernels_of(lambda: repaired(large)) == ["_copy_kernel"] != kernels_of(lambda: repaired(small))
    compiled = _copy_kernel.device_caches[torch.cuda.current_device()][0]
    before = len(compiled)
    for rows in range(4104, 4200, 8):
        x = randn(rows, 2 * rows).t()
        assert torch.equal(repaired(x), x)
    assert len(compiled) == before


@pytest.mark.parametrize("view", [lambda x: x[1:], lambda x: x[:-1].view(2**16, -1).t()], ids=["offset", "transposed"])
def test_more_than_two_to_the_31_elements(view):
    x = view(torch.randint(256, (2**31 + 2**20 + 1,), dtype=torch.uint8, device="cuda"))
    assert torch.equal(repaired(x), x)


@pytest.mark.parametrize("need", [contiguous, dense_in(1, 2, 0), unit_stride(-1)], ids=str)
@pytest.mark.parametrize(
    "produce", [lambda x: x.sin() * 2, lambda x: (x * 2).transpose(0, 2), lambda x: x - x.mean(-1, keepdim=True)]
)
@pytest.mark.nvfuser
def test_nvfuser_writes_the_layout_that_is_needed_with_no_further_kernel(kernels, need, produce):
    op = kernels.add(lambda x: x, needs={"x": need})
    x = embed(randn(32, 64, 128, dtype=torch.float32), (0, 2, 1))

    def function(x):
        return op(produce(x))

    compiled, stock = (jit(function, thunder.get_default_executors()) for jit in (kernels.jit, kernels.stock))
    torch.testing.assert_close(compiled(x), produce(x))
    assert "nvFusion" in operators(compiled)
    assert explain(compiled).bytes_copied == 0
    assert len(kernels_of(lambda: compiled(x))) == len(kernels_of(lambda: stock(x)))
