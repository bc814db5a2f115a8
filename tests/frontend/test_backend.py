"""`ContractsBackend`: its keywords, its name, and graphs that Thunder's splitter would cut."""

import subprocess
import sys

import pytest
import thunder
import torch
import torch.nn.functional as F
from thunder.core.proxies import TensorProxy
from thunder.dynamo import ThunderCompiler
from thunder.extend import OperatorExecutor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from thunder_contracts import ContractError, ContractsBackend, ContractTransform, explain
from thunder_contracts.examples.cpu_attention import cpu_attention_ex
from thunder_contracts.ir.attention import switches_of

pytestmark = pytest.mark.versions


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def splits(backend):
    return [entry.reason for entry in explain(backend).outside]


def rotary_attention(x, w, angles):
    q = F.linear(x, w).view(2, 8, 4, 8).transpose(1, 2)
    with torch.autocast("cpu", enabled=False):
        turn = (angles @ angles.t()).cos()
    kv = q[:, :2]
    return F.scaled_dot_product_attention(q * turn, kv * turn, kv, is_causal=True, enable_gqa=True)


def test_attention_under_autocast_stays_in_thunder_where_the_plain_backend_gives_it_up():
    args = torch.randn(2, 8, 32), (torch.randn(32, 32) / 8).requires_grad_(), torch.randn(8, 3) * 9
    backend = ContractsBackend(executors=[cpu_attention_ex])
    compiled = torch.compile(rotary_attention, backend=backend)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = compiled(*args), rotary_attention(*args)
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.03)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), args[1]) for y in (actual, expected)), atol=0.5, rtol=0.05
    )
    assert splits(backend) == []
    assert {edge.op for edge in explain(compiled).edges} >= {"cpu_attention", "cpu_attention_backward"}

    torch._dynamo.reset()
    plain = ThunderCompiler(executors=[cpu_attention_ex], transforms=[ContractTransform()])
    with torch.autocast("cpu", torch.bfloat16), torch.compiler.set_stance("default"):
        torch.compile(rotary_attention, backend=lambda gm, args: (plain(gm, args), gm.forward)[1])(*args)
    assert any("scaled_dot_product_attention" in r.info for info in plain.subgraph_infos for r in info.split_reasons)


@pytest.mark.slow
def test_a_call_in_torch_inside_a_region_without_autocast_leaves_it_off():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            return torch.sinc(x @ x) @ x

    x = torch.randn(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(torch.compile(function, backend=ContractsBackend())(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.addmm(x[0], x, x),
        lambda x: torch.addmm(x, x, x),
        lambda x: x.sin().copy_(x[:1]),
        lambda x: x.narrow(-1, -3, 2).swapaxes(0, 1),
        lambda x: x[0].broadcast_to(2, 4) * x[1].broadcast_to((2, 4)),
        lambda x: torch.diff(x, 2, prepend=x[:, :1]),
        lambda x: x * x.new_ones(4) + x.new_zeros((4, 1), dtype=torch.int32),
    ],
)
def test_common_calls_that_thunder_lacks(function):
    x, backend = torch.randn(4, 4, requires_grad=True), ContractsBackend()
    actual, expected = torch.compile(function, backend=backend)(x), function(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)))
    assert splits(backend) == []


@pytest.mark.slow
def test_a_tuple_beside_a_call_in_torch_keeps_its_gradient():
    def function(x):
        first, second = torch.atleast_2d(x * 3, (x * 2).add_(1))
        return torch.sinc(first) * second

    x = torch.randn(4, requires_grad=True)
    runs = torch.compile(function, backend=ContractsBackend())(x), function(x)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in runs))


@pytest.mark.slow
def test_a_view_that_is_written_after_a_call_in_torch_keeps_its_gradient():
    def function(x):
        y = F.layer_norm(x, (4,)) * 1
        flat = y.view(-1)
        flat[:4].mul_(torch.sinc(x[0]))
        return torch.sinc(y) + flat[:4]

    x = torch.randn(4, 4).t().requires_grad_()
    actual, expected = torch.compile(function, backend=ContractsBackend())(x), function(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))


def _written_while_detached(x, buffer):
    detached = buffer.detach()
    row = detached[0]
    detached.copy_(x * 3)
    return torch.sinc(x) + row


def _written_under_windows(x, buffer):
    detached = buffer.detach()
    windows = detached.unfold(-1, 1, 1)
    detached.copy_(x * 3)
    return torch.cat([windows])


def _written_detached_around_a_call_in_torch(x, buffer):
    detached = (y := x * 2).detach()
    detached[0].mul_(2)
    detached.add_(torch.sinc(buffer + 0.5))
    return y + detached[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [_written_while_detached, _written_under_windows, _written_detached_around_a_call_in_torch]
)
def test_a_write_through_a_detached_or_unfolded_view_gives_eagers_gradient(function):
    def results(function):
        out = function(x, torch.zeros(3, 3))
        return out, torch.autograd.grad(out.sum(), x)

    x = torch.randn(3, 3, requires_grad=True)
    torch.testing.assert_close(results(torch.compile(function, backend=ContractsBackend())), results(function))


@pytest.mark.slow
def test_a_constructor_that_thunder_lacks():
    def function(x):
        return x * torch.linspace(1, 2, 4) + torch.hann_window(4) + x @ torch.eye(4) + torch.arange(4)

    compiled, x = torch.compile(function, backend=ContractsBackend()), torch.randn(4, requires_grad=True)
    torch.testing.assert_close(*([y := run(x), torch.autograd.grad(y.sum(), x)] for run in (compiled, function)))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [(3,), (3, 4, 6)], ids=["static", "dynamic"])
def test_a_call_that_thunder_lacks_runs_with_static_sizes_and_with_any_others(rows):
    def function(x, y):
        return F.smooth_l1_loss(x * 2, y) if len(rows) == 1 else torch.sinc(x * x + 1) + y

    torch.compiler.reset()
    compiled = torch.compile(function, backend=ContractsBackend())
    for x, y in (torch.randn(2, n, 4).requires_grad_().unbind() for n in rows):
        results = ([out := run(x, y), torch.autograd.grad(out.sum(), x)] for run in (compiled, function))
        torch.testing.assert_close(*results)
    assert explain(compiled).outside == []


def _masks(x):
    mask = (x > 0) & (x < 1)
    return x * (mask & (torch.sinc(x) > -5) | (x < -5))


def _size_plus_a_tensor(x):
    total = x.shape[0]
    total += x
    total += torch.sinc(x)
    return total


def _write_by_an_overload(x):
    y = torch.ops.aten.mul_.Tensor(x * 2, x.detach())
    y += 1
    return y * x


@pytest.mark.parametrize("function", [_masks, _size_plus_a_tensor, _write_by_an_overload])
def test_only_what_writes_is_taken_for_a_write(function):
    x = torch.tensor([-1, 0.5, 2], requires_grad=True)
    outputs = torch.compile(function, backend=ContractsBackend(), dynamic=True)(x), function(x)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in outputs))


def _checkpointed(x, number):
    return checkpoint(lambda x: F.hardtanh(x, -number, number), x, use_reentrant=False)


@pytest.mark.parametrize(
    ("function", "recompiles"),
    [
        (lambda x, number: F.dropout(x, number, training=False) * x, True),
        (lambda x, number: F.scaled_dot_product_attention(x, x, x, scale=number), True),
        (lambda x, number: F.interpolate(x, scale_factor=number * 4), True),
        (_checkpointed, True),
        (lambda x, number: number**x * (number // 0.5), True),
        (lambda x, number: torch.sub(x, x * x, alpha=number), True),
        (lambda x, number: x / (number**2 + 1), False),
        (lambda x, number: torch.mul(x, number).add_(-number) * (x > number), False),
    ],
)
def test_a_float_stays_a_variable_only_in_arithmetic(function, recompiles):
    backend, graphs = ContractsBackend(), []
    x = torch.randn(2, 3, 5, 8, dtype=torch.float64, requires_grad=True)
    compiled = torch.compile(function, backend=backend, dynamic=True)
    for number in (0.25, 0.625, 0.75):
        outputs = compiled(x, number), function(x, number)
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in outputs))
        graphs.append(len(backend.subgraph_infos))
    assert graphs[2] - graphs[1] == recompiles  # Older versions of Dynamo take the first value for a constant.


def test_a_float_that_varies_in_training():
    def function(x, number):
        return torch.sinc(x * number) * number

    compiled = torch.compile(function, backend=ContractsBackend())
    x = torch.randn(5, dtype=torch.float64, requires_grad=True)
    for number in (0.25, 0.625, 0.75):
        outputs = compiled(x, number), function(x, number)
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in outputs))


def test_an_audit_takes_dynamic_shapes_too():
    compiled = torch.compile(torch.nn.Dropout(0.5), backend=ContractsBackend(mode="audit"), dynamic=True)
    assert set(compiled(torch.ones(100)).tolist()) == {0, 2}


def test_keywords_go_to_the_transform_or_to_thunder_however_they_are_given(kernels):
    def options(**keywords):
        torch._dynamo.reset()
        compiled = torch.compile(lambda x: x.sin() * 2, **keywords)
        compiled(torch.randn(3))
        report = explain(compiled)
        return report.audit, bool(report.cuts)

    assert options(backend="thunder_contracts") == (False, False)
    assert options(backend="thunder_contracts", mode="reduce-overhead") == (False, True)
    assert options(backend="thunder_contracts", options={"mode": "audit", "executors": []}) == (True, False)
    assert options(backend=ContractsBackend(cuda_graphs=True)) == (False, True)
    assert options(backend=ContractsBackend(), mode="reduce-overhead") == (False, True)
    backend = ContractsBackend(cache="no caching", verify=True)
    options(backend=backend)
    assert (backend.thunder_options["cache"], len(backend.thunder_options["transforms"])) == ("no caching", 1)
    with pytest.raises(ContractError, match="no mode 'fast'"):
        ContractsBackend(mode="fast")
    with pytest.raises(Exception, match="no mode 'fastest'"):
        options(backend="thunder_contracts", mode="fastest")


def test_attention_switches_inside_the_function():
    def function(q):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, q, q) * 2

    q = torch.randn(1, 2, 4, 8)
    backend = ContractsBackend()
    torch.testing.assert_close(torch.compile(function, backend=backend)(q), function(q))
    assert torch.backends.cuda.flash_sdp_enabled()
    assert splits(backend) == []
    first = thunder.last_traces(backend.subgraph_infos[0].thunder_compiled_fns[0])[0]
    assert [switches_of(b).cudnn for b in first.bound_symbols if "attention" in b.sym.name] == [False]


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def attend_by_products(x):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(x)


def checkpoint_before_the_context(x):
    return attend_by_products(checkpoint(torch.sin, x, use_reentrant=False).sinc()).cos()


def checkpoint_inside_the_context(x):
    with sdpa_kernel(SDPBackend.MATH):
        return checkpoint(attend, x.sinc(), use_reentrant=False).cos()


def checkpoint_around_the_context(x):
    return checkpoint(attend_by_products, x.sinc(), use_reentrant=False).cos()


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [checkpoint_before_the_context, checkpoint_inside_the_context, checkpoint_around_the_context]
)
def test_attention_switches_beside_a_checkpoint_end_with_their_context(function):
    compiled = torch.compile(function, backend=ContractsBackend())
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]):  # It also cleans up after a failure.
        for length in (8, 9, 10):
            x = torch.randn(1, 2, length, 8, requires_grad=True)
            found = [(y, *torch.autograd.grad(y.sum(), x)) for y in [compiled(x)]]
            assert torch.backends.cuda.mem_efficient_sdp_enabled()
            torch.testing.assert_close(found, [(y, *torch.autograd.grad(y.sum(), x)) for y in [function(x)]])


def test_a_checkpointed_attention_after_a_context_stays_in_thunder():
    def function(x):
        return checkpoint(attend, attend_by_products(x), use_reentrant=False)

    x, backend = torch.randn(1, 2, 4, 8, requires_grad=True), ContractsBackend()
    torch.testing.assert_close(torch.compile(function, backend=backend)(x), function(x))
    assert splits(backend) == []


@pytest.mark.slow
@pytest.mark.parametrize("finish", [torch.neg, torch.Tensor.float], ids=["half", "float32"])
def test_autocast_works_inside_a_function_that_dynamo_does_not_enter(finish):
    @torch.compiler.allow_in_graph
    def embedded(steps, weight):
        return finish(F.linear(steps.sin(), weight))

    def function(steps, weight):
        return embedded(steps, weight) * 2

    steps, weight = torch.rand(4, 16) * 1000, torch.randn(8, 16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        results = torch.compile(function, backend=ContractsBackend())(steps, weight), function(steps, weight)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), weight)) for y in results))


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import thunder_contracts"])
def test_the_name_works_with_or_without_an_import(first, tmp_path):
    code = f"{first}\nimport torch\nprint(torch.compile(lambda x: x + 1, backend='thunder_contracts')(torch.ones(1)))"
    assert "2." in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path).stdout


def test_a_function_that_dynamo_inlines_cannot_be_replaced_and_a_warning_says_so():
    def twice(x):
        return x * 2

    executor = OperatorExecutor("inlined")
    executor.register_operator("inlined_twice", meta=lambda x: TensorProxy(like=x), fn=twice, replaces=twice)
    with pytest.warns(UserWarning, match="traced into `twice`"):
        torch.compile(lambda x: twice(x) + 1, backend=ContractsBackend(executors=[executor]))(torch.ones(2))
