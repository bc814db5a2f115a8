"""Where traces with CUDA proxies are cut. Nothing runs here: the GPU tests replay the graphs."""

import programs
import pytest
import thunder
import torch
from support import built, fake_cuda
from thunder.distributed import prims as collectives
from thunder.transforms.cudagraph import CUDAGraphTransform

from thunder_contracts import ContractError, ContractTransform, capturable, explain, fresh, not_capturable
from thunder_contracts._compat import torch as _torch


def outline(kernels, function, *inputs, **options):
    """Return the trace's operators, with a list for each graph, and the reason for each cut."""
    compiled = kernels.jit(function, transforms=[ContractTransform(cuda_graphs=True)], **options)
    lines = [bsym for bsym in built(compiled, *inputs).bound_symbols if bsym.sym.executor]
    lines = [bsym for bsym in lines if "contract_box" not in bsym.sym.name]
    names = [[part.sym.name for part in b.subsymbols] if "contract_graph" in b.sym.name else b.sym.name for b in lines]
    return names, {cut.op: cut.reason for cut in explain(compiled).cuts}


def test_barts_mask_becomes_one_graph_with_no_transfer(kernels):
    (graph,), cuts = outline(kernels, programs.bart_mask, fake_cuda(4, 4))
    assert ("arange" in graph, cuts) == (True, {})


@pytest.mark.parametrize(
    ("function", "extra", "expected", "reason"),
    [
        (programs.cpu_input, [torch.ones(4, 4)], ["to", ["matmul", "sin"]], "CPU tensor"),
        (programs.literal, [], ["tensor", ["matmul", "__getitem__", "mul"]], "Python values"),
        (programs.cpu_result, [], [["matmul", "sin"], "cpu"], "CPU tensor"),
        (programs.list_index, [], [["matmul"], "__getitem__", ["matmul"]], "Python values"),
        (programs.cpu_scalar, [torch.tensor(2.0)], [["matmul"], "mul"], "CPU tensor"),
        (lambda x: (x @ x).max(1)[0].sum().item() * x @ x, [], [..., "item", "mul", ["matmul"]], "waits for the GPU"),
    ],
)
def test_a_trace_is_cut_into_as_few_graphs_as_it_allows(kernels, function, extra, expected, reason):
    names, cuts = outline(kernels, function, fake_cuda(4, 4), *extra)
    assert [... if wanted is ... else name for name, wanted in zip(names, expected, strict=True)] == expected
    assert set(cuts) == {name for name in names if isinstance(name, str)}
    assert reason in next(iter(cuts.values()))


@pytest.mark.parametrize(
    ("function", "rows", "trains", "expected"),
    [
        (lambda x: (y := x.sin()) @ y.t(), 2**13, False, [["sin", "permute"], "matmul"]),
        (lambda x: (y := x.sin()) @ y.t(), 2**12, False, [["sin", "permute", "matmul"]]),
        (lambda x: (y := x.sin()) + y.cos(), 2**23, False, [["sin", "cos", "add"]]),
        (lambda x: x.sin().sum(0).cos(), 2**23, True, ["sin", "sum", ["cos"]]),
        (lambda x: x.sin().sum(0).cos(), 2**23, False, [["sin", "sum", "cos"]]),
    ],
    ids=["large result", "smaller result", "larger operands", "large activation", "large constant"],
)
def test_a_call_stays_outside_where_a_graph_would_copy_a_large_tensor(kernels, function, rows, trains, expected):
    x = fake_cuda(rows, 4, requires_grad=trains)
    names, cuts = outline(kernels, function, x, disable_torch_autograd=True)
    assert names == expected
    assert all("large tensor" in reason for reason in cuts.values())


def test_backward_reads_large_logits_outside_its_graph_and_the_layers_stay_inside():
    def function(x, w, head):
        logits = (x @ w).sin() @ head
        return logits.square().sum(), logits

    compiled = thunder.jit(function, executors=["inductor"], transforms=[ContractTransform(cuda_graphs=True)])
    weights = (torch.nn.Parameter(fake_cuda(8, size)) for size in (8, 2**15))
    forward = built(compiled, fake_cuda(2**10, 8), *weights)
    for trace in (forward, thunder.last_backward_traces(compiled)[-1]):
        (box,) = (bsym for bsym in trace.bound_symbols if bsym.sym.name == "contract_box0")
        assert max(tensor.numel for tensor in box.args) < 2**20
    assert {cut.direction for cut in explain(compiled).cuts if "large tensor" in cut.reason} == {"forward", "backward"}


def test_only_a_declared_operator_is_captured(kernels):
    when = not_capturable("it seeds on the host", when=lambda p: p > 0)
    ops = [kernels.add(lambda x, p: x, gives=fresh, capture=capture) for capture in (capturable, when, None)]
    for op, p, graphs, reason in [
        (0, 0.5, 1, None),
        (1, 0.0, 1, None),
        (1, 0.5, 2, "seeds"),
        (2, 0.0, 2, "no contract"),
    ]:
        names, cuts = outline(kernels, lambda x, op=ops[op], p=p: op(x.sin(), p).cos(), fake_cuda(4))
        assert sum(isinstance(name, list) for name in names) == graphs
        assert [reason in found for found in cuts.values()] == [True] * (graphs - 1)


def test_a_varying_number_gets_the_safe_answer(kernels):
    op = kernels.add(lambda x, p: x, gives=fresh, capture=not_capturable("it seeds", when=lambda p: p > 0))
    _, cuts = outline(kernels, lambda x, p: op(x.sin(), p), fake_cuda(4), 0.0, cache="symbolic values")
    assert list(cuts.values()) == ["it seeds"]


def test_nothing_passes_a_write_to_its_memory_or_an_operator_without_a_contract(kernels):
    reader = kernels.add(lambda x: x + 1, gives=fresh, capture=not_capturable("no"))
    unknown = kernels.add(lambda x: x + 1)

    def function(x, y):
        before = reader(x.sin()), reader(x)
        x.add_(1)
        return before, reader(x)

    names, _ = outline(kernels, function, fake_cuda(4), fake_cuda(4))
    assert names[1:] == ["lambda_0", "lambda_0", ["contract_store", "contract_write_done"], "lambda_0"]
    for op, expected in ((reader, 1), (unknown, 2)):
        names, _ = outline(kernels, lambda x, y, op=op: (x.sin(), op(y), x.cos()), fake_cuda(4), fake_cuda(4))
        assert sum(isinstance(name, list) for name in names) == expected


def test_operators_that_may_draw_keep_their_order(kernels):
    draw = kernels.add(lambda x: x + 1, gives=fresh, capture=not_capturable("it seeds on the host"))
    assert outline(kernels, lambda x: (torch.rand_like(x), draw(x)), fake_cuda(4))[0] == [["uniform"], "lambda_0"]


def test_arithmetic_that_a_gpu_rounds_differently_stays_on_the_cpu(kernels):
    _, cuts = outline(kernels, lambda x: x[(torch.arange(164) / 41).long().to(x.device)], fake_cuda(4))
    assert "true_divide" in cuts


def test_checkpointed_dropout_uses_one_mask_in_both_passes(kernels):
    def function(x):
        return torch.utils.checkpoint.checkpoint(lambda y: torch.nn.functional.dropout(y * 2, 0.5) * 3, x)

    for compiled, right in ((kernels.jit(function), True), (kernels.stock(function), False)):
        x = torch.ones(64, requires_grad=True)
        y = compiled(x)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y.detach()) == right


def test_each_device_has_its_own_graph_and_views_alone_get_none(kernels):
    names, _ = outline(kernels, lambda x, y: (x.sin(), y.cos()), fake_cuda(4), fake_cuda(4, device="cuda:1"))
    assert names == [["sin"], ["cos"]]
    assert outline(kernels, lambda x: x[1:].unsqueeze(0), fake_cuda(4))[0] == ["__getitem__", "unsqueeze"]


def test_on_the_cpu_the_keyword_changes_no_result(kernels):
    compiled, x = kernels.jit(programs.bart_mask, transforms=[ContractTransform(cuda_graphs=True)]), torch.randn(4, 4)
    torch.testing.assert_close(compiled(x), programs.bart_mask(x))
    assert explain(compiled).graphs == []


@pytest.fixture
def group(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


def test_a_collective_and_its_wait_stay_together(kernels, group):
    def function(x):
        future = collectives.all_reduce(x.sin(), collectives.DistributedReduceOps.SUM, group, True)
        return collectives.wait(future).cos()

    names, cuts = outline(kernels, function, fake_cuda(4))
    assert names == [["sin", "contract_guard0"], "torch_all_reduce_prim_impl", "torch_wait_prim_impl", ["cos"]]
    assert "NCCL" in cuts["torch_all_reduce_prim_impl"]
    assert "share a graph" in cuts["torch_wait_prim_impl"]


def test_thunders_graphs_must_come_after_ours():
    with pytest.raises(ContractError, match=r"transforms=\[ContractTransform\(\), CUDAGraphTransform\(\)\]"):
        thunder.jit(torch.sin, transforms=[CUDAGraphTransform(), ContractTransform()])(torch.ones(2))


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: {"capture": True}, "must be `capturable` or"),
        (lambda: {"capture": not_capturable}, "must be `capturable` or"),
        (lambda: {"capture": not_capturable("")}, "reason as a string"),
        (lambda: {"capture": not_capturable("why", when=True)}, "must be a function"),
        (lambda: {"capture": not_capturable("why", when=lambda dropout: True)}, "Did you mean `dropout_p`"),
    ],
)
def test_a_malformed_capture_is_refused(kernels, declare, message):
    with pytest.raises(ContractError, match=message):
        kernels.add(lambda x, dropout_p: x, **declare())


def test_a_graphs_layout_check_takes_one_tensor_twice():
    x, y = torch.ones(2, 3), torch.ones(2, 3)
    has_layouts = _torch.layout_checker([x, y, x, x])
    assert has_layouts(x, y, x, x)
    assert has_layouts(y, x, y, y)
    assert not has_layouts(x, y, x, torch.ones(3, 2).t())
