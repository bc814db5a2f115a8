"""torch's in-place operators mean what they do in eager."""

import contextlib

import operator_sweep
import pytest
import thunder
import torch
import torch.nn.functional as F
from random_programs import owners
from random_writes import outcome, source_of
from support import inserted

from thunder_contracts import ContractError, ContractsBackend, ContractTransform, inductor_ex


def jit(function, **options):
    return thunder.jit(function, transforms=[ContractTransform(**options)])


def zero_a_column(x):
    y = x.sin()
    y[:, 0].zero_()
    return y


def fill_in_parts(x):
    keys = torch.empty(4, 6, device=x.device)
    keys[..., :4].copy_(x)
    keys[..., 4:].copy_(x[:, :2] * 2)
    return keys.cos()


def write_under_a_view(x):
    y = x.sin()
    rows = y[:2]
    y.mul_(0.25)
    return rows.cos()


def write_through_a_reshape(x):
    y = F.layer_norm(x, (4,)) * x
    y.reshape(-1)[:3].mul_(3)
    return y + 1


def write_through_contiguous(x):
    y = x * 2
    y.contiguous().add_(x)
    return y


def write_unseen_by_autograd(x):
    y = x * 2
    y.detach()[0].mul_(3)
    return y * x


def read_by_strides(x):
    return F.layer_norm(x, (4,)).as_strided((3, 4), (4, 1), 1)


PROGRAMS = [
    zero_a_column,
    fill_in_parts,
    write_under_a_view,
    write_through_a_reshape,
    write_through_contiguous,
    write_unseen_by_autograd,
    read_by_strides,
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def with_gradient(function, x):
    out = function(x)
    return out, torch.autograd.grad(out, x, torch.arange(out.numel(), device=x.device).view(out.shape).sin())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_gradients_on_both_layouts_from_one_trace(program, device):
    compiled = jit(program)
    for x in (torch.randn(4, 4, device=device), torch.randn(4, 4, device=device).t()):
        torch.testing.assert_close(
            *(with_gradient(f, x.requires_grad_()) for f in (compiled, program)), atol=1e-4, rtol=1e-4
        )
    assert thunder.cache_misses(compiled) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("view", [torch.t, lambda y: y.unsqueeze(-1), lambda y: y[1:]], ids=["t", "unsqueeze", "slice"])
def test_writes_through_views_of_symbolic_sizes_from_one_trace(view, device):
    def program(x, given):
        y = x.sin()
        part = view(y)
        part.mul_(2)
        y.add_(x)
        view(given).add_(1)
        return y.cos(), part * 3, given * 2

    compiled = thunder.jit(program, transforms=[ContractTransform()], cache="symbolic values")
    for x in (torch.randn(3, 4, device=device), torch.randn(5, 6, device=device)):
        torch.testing.assert_close(compiled(x, x.clone()), program(x, x.clone()), atol=1e-4, rtol=1e-4)
    assert thunder.cache_misses(compiled) == 1


@pytest.mark.parametrize("program", [program for program in PROGRAMS if program is not write_unseen_by_autograd])
@pytest.mark.slow
def test_stock_thunder_gets_each_wrong_on_one_layout(program):
    with pytest.raises((AssertionError, RuntimeError)):
        for x in (torch.randn(4, 4), torch.randn(4, 4).t()):
            torch.testing.assert_close(*(with_gradient(f, x.requires_grad_()) for f in (thunder.jit(program), program)))


def test_a_write_to_what_the_program_made_leaves_nothing_in_the_trace():
    compiled = jit(lambda x: F.relu(x.sin().add_(x), inplace=True), mode="strict")
    compiled(torch.randn(4, requires_grad=True))
    assert inserted(compiled) == []
    assert "copy_" not in str(thunder.last_traces(compiled)[-1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("program", "views"),
    [
        (lambda left, right: left.mul_(3) + right, lambda x: x.chunk(2, 1)),
        (lambda x, part: (x.mul_(3), part.add_(10), x.cos())[2], lambda x: (x, x[:, 2:5])),
        (lambda x, turned: (turned * 1, x.add_(1) * turned), lambda x: (x, x.t())),
        (lambda x: x.add_(x.t() * 2) * 1, lambda x: (x,)),
        (lambda x: x.copy_(torch.cat((x[1:], x[:1])) * 2) + 1, lambda x: (x,)),
        (lambda count, x: x * count.add_(1), lambda x: (x[0, 0], x[1:])),
        (lambda x: (x.clone(), x.zero_())[0], lambda x: (x,)),
    ],
    ids=["halves", "overlapping", "transposed", "symmetric", "shifted", "counter", "kept"],
)
def test_inputs_are_written_in_order_whatever_they_share(program, views, device):
    ours = torch.randn((8, 8) if device == "cpu" else (2048, 2048), device=device)
    eagers = ours.clone()
    torch.testing.assert_close((jit(program)(*views(ours)), ours), (program(*views(eagers)), eagers))


def test_a_tensor_that_the_function_holds_may_be_its_argument_too():
    held = torch.zeros(4)
    assert jit(lambda x: (x[1:].add_(1), held * 2)[1])(held).tolist() == [0, 2, 2, 2]


@pytest.mark.parametrize("device", DEVICES)
def test_a_cache_is_updated_where_it_lies(device):
    def step(cache, position, new):
        cache.index_copy_(1, position, new)
        return cache.sum(1) + cache[:, 0]

    compiled, caches = jit(step), torch.zeros(2, 2, 8, 4, device=device)
    for position in torch.arange(3, device=device).view(3, 1):
        new = torch.randn(2, 1, 4, device=device)
        torch.testing.assert_close(compiled(caches[0], position, new), step(caches[1], position, new))
    assert torch.equal(*caches)
    assert "index_copy(" not in thunder.last_traces(compiled)[-1].python(print_depth=1)


def test_a_written_input_gets_the_history_of_what_was_written():
    def gradient(function):
        buffer = torch.ones(2, 4)
        function(buffer[0], w)
        return torch.autograd.grad(buffer.square().sum(), w)

    w, function = torch.randn(4, requires_grad=True), lambda buffer, w: buffer.mul_(w)
    torch.testing.assert_close(gradient(jit(function)), gradient(function))


def test_a_leaf_is_written_only_where_eager_allows_it():
    def function(w):
        w[0].add_(1)

    w = torch.zeros(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        jit(function)(w)
    with torch.no_grad():
        jit(function)(w)
    assert w.tolist() == [1, 0]


def test_a_gradient_that_cannot_follow_a_write_is_refused():
    w, x = torch.randn(4, requires_grad=True), torch.zeros(4)
    with pytest.raises(ContractError, match=r"writes through the `unfold` at .*test_in_place"):
        jit(lambda w: ((y := w * 2).unfold(0, 2, 2).mul_(3), y)[1])(w)
    with pytest.raises(ContractError, match="another input of the function shares"):
        jit(lambda x, part, w: (x.copy_(w), part * 2)[1])(x, x[:2], w)
    assert x.tolist() == [0] * 4


@pytest.mark.parametrize(("entry", "seeds"), [("jit", range(60)), ("backend", range(30))])
@pytest.mark.slow
def test_random_programs_match_eager(entry, seeds):
    outcomes = {seed: outcome(seed, entry) for seed in seeds}
    for seed, found in outcomes.items():
        assert found != "different", source_of(seed)
    assert list(outcomes.values()).count("refused") <= len(seeds) // 20


@pytest.mark.gpu
@pytest.mark.parametrize("start", range(0, 40, 10))
def test_random_programs_match_eager_on_the_gpu(start):
    for seed in range(start, start + 10):
        assert outcome(seed, "backend" if seed % 2 else "jit", "cuda", cuda_graphs=True) != "different", source_of(seed)


@pytest.mark.parametrize(("seed", "device"), [(23094, "cpu"), pytest.param(21045, "cuda", marks=pytest.mark.gpu)])
def test_an_output_that_is_an_input_in_eager_keeps_its_gradient(seed, device):
    assert outcome(seed, "backend", device) == "equal", source_of(seed)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*runs unfused")
def test_a_slice_in_a_fusion_that_writes_keeps_its_offset():
    assert outcome(2398, "backend", "cuda") == "equal", source_of(2398)


def test_an_input_that_is_written_on_both_sides_of_a_cut_keeps_its_gradient():
    def function(x, y):
        x += 1
        return x.mul_(torch.sinc(y)) * 2

    def gradient(run):
        leaf = torch.ones(3, requires_grad=True)
        run(x := leaf.clone(), torch.full((3,), 0.5))
        return torch.autograd.grad(x.sum(), leaf)

    torch._dynamo.reset()
    torch.testing.assert_close(gradient(torch.compile(function, backend=ContractsBackend())), gradient(function))


@pytest.mark.slow
def test_without_the_transform_many_do_not():
    right = 0
    for seed in range(20):
        with contextlib.suppress(Exception):
            right += outcome(seed, "stock") == "equal"
    assert 0 < right < 16


@pytest.mark.parametrize("entry", ["jit", "backend"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ((y := torch.empty_like(x).copy_(x)), y.contiguous()),
        lambda x: ((y := torch.empty_like(x).copy_(x)), y.reshape(-1), x.view(-1) if x.is_contiguous() else x.t()),
        lambda x: (torch.zeros_like(x), torch.zeros_like(x), x.sin(), x.sin()),
    ],
)
@pytest.mark.slow
def test_results_share_memory_just_where_eagers_do(function, entry):
    for x in (torch.randn(3, 4), torch.randn(4, 3).t()):
        for options in ({}, {"executors": [inductor_ex]}):
            compiled = operator_sweep.ENTRIES[entry](function, **options)
            assert owners([x, *compiled(x)]) == owners([x, *function(x)]), (x.stride(), options)
