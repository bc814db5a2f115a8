"""What goes into a region, what forward saves, and when `inductor_ex` is the default. Nothing is compiled here."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from support import built, fake_cuda
from thunder.extend import get_default_executors

from thunder_contracts import ContractTransform, inductor_ex


def traces(function, *inputs, executors=(inductor_ex,)):
    compiled = thunder.jit(function, executors=executors, transforms=[ContractTransform(cuda_graphs=False)])
    entry = thunder.compile_data(compiled).get_computation_and_inputs(*inputs)[0]
    return entry.computation_traces[-1], *entry.backward_traces[-1:]


def names(trace):
    return [bsym.sym.name for bsym in trace.bound_symbols if bsym.sym.executor and bsym.flat_proxy_outs]


def saved(forward):
    return [(tuple(t.shape), t.dtype.bytes) for t in forward.bound_symbols[-1].args[1][0]]


def leaf(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize(
    ("listed", "options", "is_default"),
    [
        (None, {}, True),
        ("the defaults", {}, True),
        (None, {"mode": "strict"}, True),
        (None, {"mode": "audit"}, False),
        (None, {"rebind": False}, False),
        ([], {}, False),
    ],
)
def test_it_is_the_default_for_cuda_tensors(listed, options, is_default):
    if "nvfuser" in [executor.name for executor in get_default_executors()]:
        pytest.skip("thunder.jit keeps nvFuser")
    executors = get_default_executors() if listed == "the defaults" else listed
    compiled = thunder.jit(lambda x: x.sin() + 1, executors=executors, transforms=[ContractTransform(**options)])
    before = thunder.compile_data(compiled).executors_list
    assert ("Inductor0" in names(built(compiled, fake_cuda(4, 4)))) == is_default
    assert "Inductor0" not in names(built(compiled, torch.ones(4, 4)))
    assert thunder.compile_data(compiled).executors_list is before


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: x * x, torch.complex64),
        (lambda x: x // x, torch.int64),
        (lambda x: x**x, torch.int64),
        (lambda x: torch.gather(x, 0, x), torch.int64),
        (lambda x: x[:0] + 1, torch.float32),
        (lambda x: torch.rand_like(x), torch.float64),
    ],
)
def test_what_inductor_gets_wrong_stays_outside(function, dtype):
    (forward,) = traces(function, torch.ones(4, dtype=dtype))
    assert not [name for name in names(forward) if name.startswith("Inductor")]


def test_a_product_that_prefers_padding_stays_outside_and_its_gradient_is_padded_inside():
    x, w = (fake_cuda(*shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((8192, 768), (50257, 768)))
    forward, backward = traces(lambda x, w: F.linear(x, w).tanh().sum(), x, w)
    assert names(forward)[0].startswith(("contract_padded", "contract_uncut"))
    region = next(bsym for bsym in backward.bound_symbols if bsym.sym.is_fusion)
    assert [tuple(output.shape) for output in region.output] == [(8192, 50264)]


def test_backward_computes_again_what_is_cheaper_than_to_save():
    def function(x, up, gate, down):
        h = F.layer_norm(x, (8,))
        return (F.silu(h @ gate) * (h @ up)) @ down

    forward, _ = traces(function, leaf(32, 8), leaf(8, 16), leaf(8, 16), leaf(16, 8))
    activations = sorted(entry for entry in saved(forward) if entry[0] in ((32, 8), (32, 16)))
    assert activations == [((32, 8), 2)] * 2 + [((32, 16), 2)] * 3


def test_dropout_saves_one_byte_an_element():
    forward, _ = traces(lambda x: F.dropout(x, 0.1), leaf(32, 8))
    assert saved(forward) == [((32, 8), 1)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: ((x + 1).sin() + 2).sin(),
        lambda x, mask: (h := x * 2, (h + 1).sin()),
        lambda x, mask: x * mask.float(),
        lambda x, mask: x.to(torch.float64).sin(),
    ],
    ids=["input", "result", "cast of a constant", "cast"],
)
def test_a_tensor_that_eager_does_not_save_is_left_to_the_caller(function):
    forward, _ = traces(function, leaf(32, 8, dtype=torch.float32), torch.ones(32, 8, dtype=torch.bool))
    returned, (kept, _) = forward.bound_symbols[-1].args
    assert not {t.name for t in (*forward.args, *returned["output"])} & {t.name for t in kept}


def test_autocast_casts_a_tensor_once_for_all_its_products():
    weights = [leaf(4, 8, dtype=torch.float32) for _ in range(3)]
    with torch.autocast("cpu", torch.bfloat16):
        forward, _ = traces(lambda x, *ws: [F.linear(x, w) for w in ws], leaf(32, 8, dtype=torch.float32), *weights)
    assert saved(forward).count(((32, 8), 2)) == 1


def test_the_gradient_of_a_transposed_weight_is_no_view():
    _, backward = traces(lambda x, w: F.linear(x, w.t()), torch.randn(32, 8).bfloat16(), leaf(8, 4))
    assert names(backward) == ["Inductor1"]


def test_an_update_of_statistics_does_not_end_a_region():
    model = torch.nn.Sequential(*(torch.nn.BatchNorm1d(4, affine=False) for _ in range(3)))
    forward, _ = traces(model, leaf(8, 4, dtype=torch.float32))
    assert sum(name.startswith("Inductor") for name in names(forward)) == 1
