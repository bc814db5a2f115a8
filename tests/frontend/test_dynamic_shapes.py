"""What Dynamo makes symbolic is symbolic in the trace, so Dynamo alone decides when to compile again."""

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.core.proxies import TensorProxy
from thunder.extend import OperatorExecutor
from torch import nn
from torch.testing import assert_close

from thunder_contracts import ContractsBackend, ContractTransform, contiguous, contract, explain, inductor_ex


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def traces(backend):
    return sum(thunder.cache_misses(f) for info in backend.subgraph_infos for f in info.thunder_compiled_fns)


def assert_like_eager(compiled, function, *args):
    def results(run):
        out = run(*args)
        return out, torch.autograd.grad(out, args[0], torch.arange(out.numel()).view(out.shape).cos())

    assert_close(results(compiled), results(function))


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


TABLE = torch.randn(16, 8)
PROGRAMS = {
    "views": lambda x: x.view(-1, 2, 4).transpose(0, 1).reshape(2, -1).sin(),
    "a slice up to the end of a table": lambda x: x + TABLE[: x.shape[1]],
    "slices": lambda x: x[:, 1:] * x[:, :-1].cos() + x[:, -1:],
    "halves": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1).exp(),
    "a mean": lambda x: x.mean(1) * x.var(1) / x.shape[1] ** 0.5,
    "interpolate": lambda x: F.interpolate(x.mT, scale_factor=2.0, mode="linear").sin(),
    "a causal mask": lambda x: (x @ x.mT).tril() + torch.arange(x.shape[1]),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    "a loss": lambda x: F.cross_entropy(x.flatten(0, 1), x.argmax(2).flatten()),
    "a write through a view": lambda x: (y := x * 2, y[:, 0].mul_(3), y[:, -1].zero_())[0],
    "a write to a slice that may be empty": lambda x: (y := x * 2, y[:, 4:].mul_(3), y[:, :-2].add_(y[:, :1] * 2))[0],
    "a write to every other row": lambda x: (y := x * 2, part := y[:, ::2], y.sin_(), part.mul_(3), y + part.sum())[-1],
    "a write through detach": lambda x: (y := x * 2, y.detach().clamp_(-1, 1), y + x)[-1],
    "a branch": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "a checkpoint": lambda x: torch.utils.checkpoint.checkpoint(lambda y: y.sin().view(3, -1), x, use_reentrant=False),
}


@pytest.mark.parametrize(
    "executors", [None, pytest.param([inductor_ex], marks=pytest.mark.slow)], ids=["torch", "fused"]
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_one_trace_serves_all_that_dynamo_sends_it(name, executors):
    """The first length equals the width, and the last that of the table."""
    function, backend, graphs = PROGRAMS[name], ContractsBackend(executors=executors), []
    compiled = torch.compile(function, backend=backend)
    counted = torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for length in (8, 5, 12, 7, 16):
        x = leaf(3, length, 8)
        torch._dynamo.maybe_mark_dynamic(x, 1)
        assert_like_eager(compiled, function, x)
        counted(x)
    assert len(backend.subgraph_infos) == len(graphs)
    assert traces(backend) <= len(graphs) * (3 if name == "a branch" else 1)


@pytest.mark.versions
@pytest.mark.parametrize(("dynamic", "expected"), [(None, 2), (True, 1), (False, 4)])
def test_dynamic_means_what_it_does_with_inductor(dynamic, expected):
    def function(x, step):
        return (x * step).sin().sum(0)

    compiled = torch.compile(function, backend=(backend := ContractsBackend()), dynamic=dynamic)
    for step in range(5, 9):
        assert_like_eager(compiled, function, leaf(step + 5, 3), step)
    assert (len(backend.subgraph_infos), traces(backend)) == (expected, expected)


def test_sizes_and_numbers_that_vary_can_be_returned():
    def function(x, step):
        return x.sin(), x.shape[0] * 2 + step, x.shape[0] / 4, step

    compiled = torch.compile(function, backend=ContractsBackend(), dynamic=True)
    for step in (2, 3, 7):
        assert_close(compiled(x := leaf(step + 2), step), function(x, step))


def test_under_fail_on_recompile_a_call_raises_or_compiles_nothing():
    compiled = torch.compile(nn.Linear(8, 8), backend=(backend := ContractsBackend()), dynamic=True)
    compiled(torch.randn(4, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(torch.randn(5, 8))
        with pytest.raises(RuntimeError, match="fail_on_recompile"):
            compiled(torch.randn(1, 8))
    assert traces(backend) == 1


def executor_for_sine(seen, checker, meta=lambda x: TensorProxy(like=x)):
    executor = OperatorExecutor(f"sine_{id(seen)}")
    sine = executor.register_operator("sine", meta=meta, fn=lambda x: (seen.append(len(x)), x.sin())[1])
    executor.register_implementation(thunder.torch.sin, sine, checker=checker)
    return executor, sine


@pytest.mark.parametrize("checker", [lambda x: x.shape[0] % 4 == 0, lambda x: x.shape[0] not in {5, 7, 9}])
def test_what_a_checker_asks_of_a_size_becomes_one_of_dynamos_guards(checker):
    executor, _ = executor_for_sine(seen := [], checker)
    backend = ContractsBackend(executors=[executor])
    compiled = torch.compile(torch.sin, backend=backend, dynamic=True)
    for rows in (8, 7, 12, 9, 4, 5):
        assert_close(compiled(x := torch.randn(rows)), x.sin())
    assert seen == [8, 12, 4]
    assert traces(backend) == len(backend.subgraph_infos)


def test_a_meta_function_that_needs_a_size_has_dynamo_fix_it():
    executor, _ = executor_for_sine(seen := [], lambda x: True, lambda x: TensorProxy(like=x, shape=(int(x.shape[0]),)))
    compiled = torch.compile(torch.sin, backend=(backend := ContractsBackend(executors=[executor])), dynamic=True)
    for rows in (4, 5, 4):
        assert_close(compiled(x := torch.randn(rows)), x.sin())
    assert (seen, len(backend.subgraph_infos), traces(backend)) == ([4, 5, 4], 2, 2)


@pytest.mark.parametrize(("view", "verdict"), [(lambda y: y.view(-1, 2, 4), "proven"), (lambda y: y.mT, "guarded")])
def test_a_layout_that_follows_from_the_sizes_is_proven(view, verdict):
    executor, sine = executor_for_sine([], lambda x: True)
    contract(sine, needs={"x": contiguous})
    compiled = torch.compile(lambda x: view(x @ TABLE).sin(), backend=ContractsBackend(executors=[executor]))
    for rows in (4, 6, 9):
        assert_close(compiled(x := torch.randn(rows, 16)), view(x @ TABLE).sin())
    assert [edge.verdict for edge in explain(compiled).edges if edge.op == "sine"] == [verdict]
    assert bool(explain(compiled).bytes_copied) == (verdict == "guarded")


def test_inputs_that_come_to_overlap_get_one_more_trace_for_any_size():
    def function(x, y):
        return x.add_(1) * y

    compiled = torch.compile(function, backend=(backend := ContractsBackend()), dynamic=True)
    for rows, shift in ((4, 4), (5, 2), (7, 2), (6, 6), (9, 2)):
        found, expected = (
            run((base := torch.arange(20.0))[:rows], base[shift : shift + rows]) for run in (compiled, function)
        )
        assert_close(found, expected)
    assert traces(backend) <= 2 * len(backend.subgraph_infos)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 3), nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            out = self.add(out, x, weights, torch.where(chosen == number)[0], expert)
        return out

    def add(self, out, x, weights, rows, expert):
        return out.index_add(0, rows, F.silu(expert(x[rows])) * weights[rows, None])


@pytest.mark.slow
def test_a_mixture_of_experts_stops_compiling_after_three_batches():
    torch.manual_seed(0)
    compiled, counts = torch.compile(model := Experts(), backend=(backend := ContractsBackend())), []
    for _ in range(10):
        assert_like_eager(compiled, model, leaf(96, 8))
        counts.append(traces(backend))
    assert 0 < counts[2] == counts[-1]


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name.startswith("a write")])
def test_a_write_fixes_no_size(name):
    for compiled in (
        torch.compile(PROGRAMS[name], backend=ContractsBackend()),
        jitted := thunder.jit(PROGRAMS[name], transforms=[ContractTransform()], cache="symbolic values"),
    ):
        for length in (4, 7, 9, 11, 13, 3):
            x = leaf(3, length, 8)
            torch._dynamo.mark_dynamic(x, 1) if length > 4 else torch._dynamo.maybe_mark_dynamic(x, 1)
            assert_like_eager(compiled, PROGRAMS[name], x)
    assert thunder.cache_misses(jitted) <= 3


def test_multi_head_attention_takes_a_rate_of_zero_that_dynamo_has_made_variable():
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    function = lambda x: attention(x, x, x)[0]  # noqa: E731
    assert_like_eager(torch.compile(function, backend=ContractsBackend(), dynamic=True), function, leaf(3, 5, 8))
