"""CUDA graphs against eager, over calls with changing inputs."""

import copy
import warnings

import programs
import pytest
import thunder
import torch
from gpu_support import counts, graphed, operators
from support import layouts
from thunder.core.proxies import TensorProxy
from thunder.distributed import prims as collectives
from thunder.transforms.cudagraph import CUDAGraphTransform

from benchmarks.workloads import Decoder
from thunder_contracts import ContractTransform, capturable, contiguous, explain, fresh, on_device, same_device

pytestmark = pytest.mark.gpu

CALLS = 6
CLOSE = {"atol": 1e-3, "rtol": 1e-4}


def matrix(grad=False):
    return torch.randn(16, 16, device="cuda", requires_grad=grad)


@pytest.mark.parametrize(
    ("function", "extra", "graphs"),
    [
        (programs.bart_mask, lambda: [], 1),
        (programs.cpu_input, lambda: [torch.randn(16, 16)], 1),
        (programs.literal, lambda: [], 1),
        (programs.cpu_result, lambda: [], 1),
        (programs.list_index, lambda: [], 2),
        (programs.item_between_matmuls, lambda: [], 2),
        (programs.cpu_scalar, lambda: [torch.rand(())], 1),
    ],
)
def test_programs_that_touch_the_host_and_outputs_that_are_kept(function, extra, graphs):
    compiled, calls = graphed(function), [[matrix(), *extra()] for _ in range(CALLS)]
    kept = [compiled(*inputs) for inputs in calls]
    torch.testing.assert_close(kept, [function(*inputs) for inputs in calls], **CLOSE)
    assert counts(compiled) == [(1, CALLS - 1)] * graphs
    assert bool(explain(compiled).cuts) == (function is not programs.bart_mask)


def mlp(x, w):
    return ((x @ w).tanh() @ w).sin()


def test_two_forwards_before_one_backward():
    compiled, w = graphed(mlp), matrix(grad=True)
    for _ in range(CALLS):
        a, b = matrix(), matrix()
        torch.testing.assert_close(
            *(torch.autograd.grad((f(a, w) * f(b, w)).sum(), w) for f in (compiled, mlp)), **CLOSE
        )
    forward, backward = counts(compiled)
    assert forward == (2, 2 * CALLS - 1)
    assert backward[1] >= 2 * CALLS - 2


def test_more_forwards_than_graphs_and_a_retained_graph():
    compiled, w = graphed(mlp), matrix(grad=True)
    for _ in range(3):
        inputs = [matrix() for _ in range(5)]
        outputs = [compiled(x, w) for x in inputs]
        for x, y in [*zip(inputs, outputs)] * 2:
            expected = torch.autograd.grad(mlp(x, w).sum(), w)
            torch.testing.assert_close(torch.autograd.grad(y.sum(), w, retain_graph=True), expected, **CLOSE)
    assert counts(compiled)[0][0] == 2


@pytest.mark.parametrize("same_tensor", [False, True])
def test_an_input_is_updated_in_place_once_a_call(same_tensor):
    def function(x):
        y = x.mul_(2).add_(1)
        return y, y[1:], y @ y

    compiled, base = graphed(function), torch.randn(16, 32, device="cuda")
    for _ in range(CALLS):
        base = base if same_tensor else torch.randn_like(base)
        other, x = base.clone(), base[:, ::2]
        actual = compiled(x)
        torch.testing.assert_close((actual, base), (function(other[:, ::2]), other), **CLOSE)
        assert (actual[0].data_ptr(), actual[1].data_ptr()) == (x.data_ptr(), x[1:].data_ptr())
    assert counts(compiled) == [(1, CALLS - 1)]


def test_inputs_that_share_memory_still_do():
    def function(x, y):
        x.add_(1)
        return y * 2

    compiled = graphed(function)
    for _ in range(CALLS):
        base = torch.randn(9, device="cuda")
        other = base.clone()
        torch.testing.assert_close((compiled(base[:6], base[4:]), base), (function(other[:6], other[4:]), other))
    assert counts(compiled) == [(1, CALLS - 1)]


def test_rows_of_one_dataset_share_a_graph_and_a_new_precision_does_not():
    data, compiled = torch.randn(64, 16, 16, device="cuda"), graphed(mlp)
    for row in range(CALLS):
        torch.testing.assert_close(compiled(data[row], data[-1 - 2 * row]), mlp(data[row], data[-1 - 2 * row]), **CLOSE)
    assert counts(compiled) == [(1, CALLS - 1)]
    torch.set_float32_matmul_precision("high")
    try:
        compiled(data[0], data[1])
    finally:
        torch.set_float32_matmul_precision("highest")
    assert counts(compiled) == [(1, CALLS - 1)]


def test_batch_norms_running_statistics():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16)).cuda()
    ours = copy.deepcopy(model)
    compiled = graphed(ours)
    for _ in range(CALLS):
        x = matrix()
        for runner in (model, compiled):
            runner(x).square().sum().backward()
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), **CLOSE)
    torch.testing.assert_close(ours[1].weight.grad, model[1].weight.grad, **CLOSE)
    assert counts(compiled) == [(1, CALLS - 1)] * 2


def test_one_parameter_in_the_place_of_another():
    first, second = (torch.nn.Parameter(matrix()) for _ in range(2))
    before, compiled = first.detach().clone(), graphed(mlp)
    for w in (first, first, first, second, first, second, second):
        x = matrix()
        torch.testing.assert_close(compiled(x, w).detach(), mlp(x, w).detach(), **CLOSE)
    assert torch.equal(first, before)
    assert counts(compiled)[0] == (2, 5)


def test_contracts_hold_of_the_static_buffers_and_graphs_are_bounded(kernels):
    op = kernels.doubler(capture=capturable)
    compiled = kernels.jit(lambda x: op(x) + 1, transforms=[ContractTransform(cuda_graphs=True)])
    names = [name for name, _ in layouts(torch.empty(2, 3, 4))]
    for name in names[::-1]:
        for _ in range(3):
            x = dict(layouts(torch.randn(2, 3, 4, device="cuda")))[name]
            torch.testing.assert_close(compiled(x), x * 2 + 1, msg=name)
            assert (explain(compiled).bytes_copied == 0) == x.is_contiguous(), name
    assert counts(compiled)[0][0] == 8 < len(names)


def test_a_float_that_always_changes_takes_no_further_capture():
    compiled = thunder.jit(
        lambda x, s: (x @ x) * s,
        executors=[],
        cache="symbolic values",
        transforms=[ContractTransform(cuda_graphs=True)],
    )
    for scale in [*(step + 0.5 for step in range(40)), 0.25, 0.25, 0.25]:
        x = matrix()
        torch.testing.assert_close(compiled(x, scale), (x @ x) * scale)
    assert counts(compiled) == [(1, 42)]  # The product alone is captured.


def test_graphs_share_memory():
    compiled = graphed(lambda x: (x @ x.mT).amax())
    reserved = []
    for rows in range(4096, 4080, -4):
        for _ in range(3):
            compiled(torch.randn(rows, 8, device="cuda"))
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < 4096 * 4096 * 4


def test_cached_decoding_gives_eagers_tokens():
    model = Decoder(layers=2).cuda()
    compiled = graphed(copy.deepcopy(model))

    def decode(runner):
        tokens = [torch.tensor([1], device="cuda")]
        with torch.inference_mode():
            for position in torch.arange(40, device="cuda").split(1):
                tokens.append(runner(tokens[-1], position.clone()).argmax(-1))
        return torch.cat(tokens).tolist()

    assert decode(compiled) == decode(model)
    assert counts(compiled) == [(1, 39)]


def adder(kernels):
    needs = {"mask": same_device("x") & contiguous, "x": contiguous}
    return kernels.add(lambda x, mask: x + mask, needs=needs, gives=fresh, capture=capturable)


@pytest.mark.parametrize("others", ["none", "ours", "Thunder's"])
def test_device_fixups_with_and_without_graphs(kernels, others):
    op = adder(kernels)

    def function(x, given, add=op):
        return add(add(add((x @ x).t(), torch.ones(16, 16).triu()), torch.tensor([2.0] * 16)), given).sin()

    transforms = [ContractTransform(cuda_graphs=others == "ours"), *[CUDAGraphTransform()] * (others == "Thunder's")]
    compiled = kernels.jit(lambda x, given: function(x, given), transforms=transforms)
    for _ in range(CALLS):
        x, given = matrix(), torch.randn(16, 16).t()
        torch.testing.assert_close(compiled(x, given), function(x, given, lambda a, b: a + b.cuda()), **CLOSE)
    assert all(x.is_contiguous() and mask.is_contiguous() and mask.is_cuda for x, mask in kernels.seen)
    assert sorted(fixup.kind for fixup in explain(compiled).fixups if fixup.argument == "mask") == ["build", "transfer"]
    assert counts(compiled) == [(1, CALLS - 1)] * (others == "ours")
    assert ("CUDAGraph" in operators(compiled)) == (others == "Thunder's")


def test_a_write_and_a_result_return_to_their_own_device(kernels):
    op = kernels.add(lambda x: x.add_(1) * 2, needs={"x": on_device("cpu")}, writes="x", gives=fresh)
    x = torch.zeros(4, device="cuda")
    torch.testing.assert_close((kernels.jit(lambda x: op(x))(x), x), (torch.full_like(x, 2), torch.ones_like(x)))
    assert kernels.seen[0][0].is_cpu


def test_inside_the_callers_own_capture(kernels):
    op = kernels.doubler(capture=capturable)
    compiled, x = kernels.jit(lambda x: op(x.t()).sin(), transforms=[ContractTransform(cuda_graphs=True)]), matrix()
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x)
    for _ in range(CALLS):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(y, (x.t() * 2).sin())
    assert counts(compiled) == [(0, 0)]


def syncs(x):
    return x * (x.sum().item() * 0 + 1)


def exhausts_memory(x):
    return x + torch.zeros(2**40 if torch.cuda.is_current_stream_capturing() else 1, device="cuda")[0]


@pytest.mark.parametrize("kernel", [syncs, exhausts_memory])
def test_a_failed_capture_warns_once_and_leaves_everything_usable(kernels, kernel):
    op = kernels.add(kernel, meta=lambda x: TensorProxy(like=x), gives=fresh, capture=capturable)
    compiled = kernels.jit(
        lambda x: op(x.add_(1)) + torch.rand_like(x), transforms=[ContractTransform(cuda_graphs=True)]
    )
    x = torch.zeros(4, device="cuda")
    torch.manual_seed(5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = [compiled(x) for _ in range(CALLS)]
    (warning,) = (str(w.message) for w in caught if "graph" in str(w.message).lower())
    assert f"failed at {kernel.__name__}_0 in {__file__}" in warning
    torch.manual_seed(5)
    torch.testing.assert_close(actual, [call + 1 + torch.rand_like(x) for call in range(CALLS)])
    assert x.eq(CALLS).all()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.empty_cache()
    healthy, w = graphed(mlp), matrix()
    for _ in range(3):
        torch.testing.assert_close(healthy(w, w), mlp(w, w), **CLOSE)
    assert counts(healthy) == [(1, 2)]


def test_nccl_collectives_are_captured_while_other_work_is_in_flight(tmp_path):
    dist = torch.distributed
    dist.init_process_group("nccl", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    group, issued = dist.group.WORLD, []

    def function(x):
        future = collectives.all_reduce(x @ x, collectives.DistributedReduceOps.SUM, group, True)
        return collectives.wait(collectives.all_gather(collectives.wait(future).sin(), group, True))

    try:
        compiled = graphed(function)
        for _ in range(CALLS):
            x = matrix()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(400_000_000)
                earlier = dist.all_reduce(torch.ones(4, device="cuda"), async_op=True)
            assert not earlier.is_completed() or not issued
            before = group._get_sequence_number_for_group()
            y = compiled(x)
            issued.append(group._get_sequence_number_for_group() - before)
            torch.testing.assert_close(y, (x @ x).sin(), **CLOSE)
        assert (counts(compiled), explain(compiled).cuts) == ([(1, CALLS - 1)], [])
        assert issued[0] == 2 >= issued[1]
        assert not any(issued[2:])
    finally:
        del compiled
        dist.destroy_process_group()


def test_large_logits_pass_between_two_functions_outside_their_graphs(monkeypatch):
    def head(x, first, second):
        return (x @ first).sin() @ second

    def loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels)

    monkeypatch.setattr("thunder_contracts.plan.costs.TOO_LARGE_TO_COPY", 1 << 20)
    weights = [torch.nn.Parameter(torch.randn(16, size, device="cuda")) for size in (16, 1024)]
    compiled, steps = (graphed(head), graphed(loss)), []
    for _ in range(5):
        x, labels = torch.randn(256, 16, device="cuda"), torch.randint(1024, (256,), device="cuda")
        for first, second in (compiled, (head, loss)):
            logits = first(x, *weights)
            steps.append((logits, *torch.autograd.grad(second(logits, labels), weights)))
    torch.testing.assert_close(steps[::2], steps[1::2], atol=1e-4, rtol=1e-4)
    report = explain(compiled[0])
    assert {cut.direction for cut in report.cuts if "large tensor" in cut.reason} == {"forward", "backward"}
    assert {graph.direction for graph in report.graphs if graph.replays >= 3} == {"forward", "backward"}
