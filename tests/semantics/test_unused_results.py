"""A result that the caller does not differentiate costs backward nothing."""

from itertools import combinations

import pytest
import thunder
import torch
import torch.nn.functional as F
from support import relative_error
from thunder.core.proxies import TensorProxy
from thunder.core.transform_common import Transform
from thunder.core.transforms import get_grad, put_grad
from thunder.transforms.cudagraph import CUDAGraphTransform
from torch.utils._python_dispatch import TorchDispatchMode

from thunder_contracts import ContractsBackend, ContractTransform, explain, inductor_ex

ENTRIES = {
    "jit": lambda f, **options: thunder.jit(f, transforms=[ContractTransform()], **options),
    "backend": lambda f, **options: torch.compile(f, backend=ContractsBackend(**options)),
}
SETUPS = [
    ("jit", "cpu", {}),
    ("backend", "cpu", {}),
    pytest.param("jit", "cpu", {"executors": [inductor_ex]}, marks=pytest.mark.slow),
    pytest.param("jit", "cuda", {}, marks=pytest.mark.gpu),
    pytest.param("backend", "cuda", {}, marks=pytest.mark.gpu),
]


def heads(x, w, u):
    logits = x.tanh() @ w
    return logits.square().mean(), logits, torch.cat([(x * u).sin(), logits], 1)


def gradients(function, leaves, used):
    results = function(*leaves)
    return torch.autograd.grad(sum(results[index].cos().sum() for index in used), leaves, allow_unused=True)


@pytest.mark.parametrize(("entry", "device", "options"), SETUPS, ids=str)
def test_any_subset_of_results_gives_eagers_gradients_and_none_for_the_rest(entry, device, options):
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 6), (6, 5), (6,))]
    compiled = ENTRIES[entry](heads, **options)
    for used in (*combinations(range(3), 1), (0, 1), (0, 1, 2), (0,)):
        found, expected = (gradients(function, leaves, used) for function in (compiled, heads))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, msg=lambda text, at=used: f"{at}: {text}")


class Made(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator.overloadpacket.__name__, tuple(getattr(result, "shape", ()))))
        return result


@pytest.mark.parametrize("entry", ENTRIES)
def test_no_zeros_are_made_or_added_for_the_logits_beside_a_loss(entry):
    def function(x, w, labels):
        logits = x @ w
        return F.cross_entropy(logits, labels), logits

    x, w, labels = torch.randn(4, 6), torch.randn(6, 9, requires_grad=True), torch.arange(4)
    compiled = ENTRIES[entry](function)
    loss, _ = compiled(x, w, labels)
    with Made() as made:
        (found,) = torch.autograd.grad(loss, w)
    assert relative_error(found, torch.autograd.grad(function(x, w, labels)[0], w)[0]) < 1e-5
    assert not {("zeros", (4, 9)), ("full", (4, 9)), ("add", (4, 9))} & set(made.calls)


def test_an_unused_result_with_an_infinite_slope_gives_no_nan():
    x = torch.zeros(3, requires_grad=True)
    ENTRIES["jit"](lambda x: (x * 2, x.sqrt()))(x)[0].sum().backward()
    assert x.grad.tolist() == [2] * 3


def test_a_backward_that_is_not_linear_gets_its_zeros(kernels):
    pair = kernels.add(lambda x: (x * 2, x * 3), meta=lambda x: (TensorProxy(like=x), TensorProxy(like=x)))

    def rule(x):
        first, second = pair.symbol(x)
        put_grad(x, get_grad(first) * (get_grad(second) + 2).square())
        return first, second

    kernels.executor.register_implementation(pair.symbol, pair.symbol, grad_transform=rule)
    x = torch.randn(3, requires_grad=True)
    kernels.jit(lambda x: pair(x))(x)[0].sum().backward()
    assert x.grad.tolist() == [4] * 3


def test_the_report_shows_the_variant_that_ran(kernels):
    double = kernels.differentiable_doubler()
    compiled, x = kernels.jit(lambda x: (double(x), x.sin())), torch.randn(3, 4, requires_grad=True)
    copies = []
    for used in (0, 1, 0):
        compiled(x)[used].sum().backward()
        copies.append([fixup.direction for fixup in explain(compiled).fixups])
    assert copies == [["backward"], [], ["backward"]]
    assert sum(total.count for total in explain(compiled).totals) == 2


def test_a_later_transform_also_gets_each_variant():
    seen = []

    class Later(Transform):
        def transform_trace_post_optimization(self, trace, **kwargs):
            seen.append("sqrt" in trace.python() or "div" in trace.python())
            return trace

    x = torch.zeros(3, requires_grad=True)
    compiled = thunder.jit(lambda x: (x * 2, x.sqrt()), transforms=[ContractTransform(), Later()])
    compiled(x)[0].sum().backward()
    assert x.grad.tolist() == [2] * 3
    assert seen == [True, True, False]


@pytest.mark.parametrize(("entry", "device", "options"), SETUPS[:3], ids=str)
@pytest.mark.slow
def test_with_symbolic_sizes_too(entry, device, options):
    def function(x, w, u):
        return *heads(x, w, u), torch.stack([x.relu().sqrt(), x * u]).sum(0), u.relu().sqrt().expand(x.shape[0], -1)

    compiled = ENTRIES[entry](function, cache="symbolic values", **options)
    for rows in (4, 7, 9):
        leaves = [torch.randn(shape, requires_grad=True) for shape in ((rows, 6), (6, 5), (6,))]
        for used in ((0,), (2,), (1, 2)):
            found, expected = (gradients(each, leaves, used) for each in (compiled, function))
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_before_thunders_own_graphs_too():
    compiled = thunder.jit(lambda x: (x * 2, x.sqrt()), transforms=[ContractTransform(), CUDAGraphTransform()])
    for _ in range(3):
        x = torch.zeros(3, device="cuda", requires_grad=True)
        compiled(x)[0].sum().backward()
        assert x.grad.tolist() == [2] * 3
