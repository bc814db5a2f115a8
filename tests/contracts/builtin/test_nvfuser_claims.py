"""Which calls nvFuser's contracts keep from it. That needs no GPU, so another executor takes its name."""

import pytest
import thunder
import thunder.torch as ltorch
import torch
from support import built
from thunder.core.prims import PrimIDs
from thunder.core.transforms import get_grad, put_grad
from thunder.executors.torch_compile import TorchCompileExecutor, torch_compile_ex
from torch.nn.functional import cross_entropy

from thunder_contracts import ContractTransform, explain
from thunder_contracts.ir.primitives import at_any_depth


@pytest.fixture(autouse=True)
def without_inductor():
    with torch.compiler.set_stance("force_eager"):
        yield


def zero_loss(a, *args):
    loss = ltorch.sum(a) * 0
    put_grad(a, a * 0 * get_grad(loss))
    return loss


def jit(function, **options):
    """Like nvFuser, the executor fuses primitives, and has rules of its own for the loss. These give 0."""
    executor, whole = TorchCompileExecutor("nvfuser"), ltorch.cumsum.id
    executor._implmap = {k: v for k, v in torch_compile_ex.implmap.items() if isinstance(k, PrimIDs) or k == whole}
    executor.register_supported(
        ltorch.cross_entropy, execution_transform=lambda a, *args: ltorch.sum(a) * 0, grad_transform=zero_loss
    )
    return thunder.jit(function, executors=[executor], transforms=[ContractTransform(**options)])


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, {"mul", "cumsum", "take"}), (torch.int64, {"mul"})])
def test_integers_are_indexed_and_scanned_outside_fusions_and_that_is_no_reroute(dtype, expected):
    def function(x, index):
        return (x * 2).cumsum(0).index_select(0, index)

    compiled, inputs = jit(function), (torch.arange(6).to(dtype), torch.tensor([4, 1]))
    fusions = [bsym for bsym in built(compiled, *inputs).bound_symbols if bsym.sym.is_fusion]
    assert {bsym.sym.name for bsym in at_any_depth(fusions)} & {"mul", "cumsum", "take"} == expected
    assert torch.equal(compiled(*inputs), function(*inputs))
    assert explain(compiled).reroutes == []


@pytest.mark.parametrize(
    ("classes", "trains", "options"),
    [
        (50257, False, {}),
        (50257, True, {}),
        (6, True, {"label_smoothing": 0.1}),
        (6, True, {"weight": torch.arange(6.0)}),
        (6, True, {"ignore_index": 1}),
        (6, True, {"reduction": "sum"}),
    ],
    ids=str,
)
def test_a_loss_that_it_declines_gets_neither_of_its_rules_though_it_could_fuse_the_parts(classes, trains, options):
    def loss(x, labels):
        return cross_entropy(x, labels, **options)

    x, labels = torch.randn(3, classes, requires_grad=trains), torch.tensor([4, 1, 0])
    compiled, audited = jit(loss), jit(loss, mode="audit")
    actual, expected = compiled(x, labels), loss(x, labels)
    torch.testing.assert_close(*([y, *(torch.autograd.grad(y, x) if trains else ())] for y in (actual, expected)))
    assert [reroute.op for reroute in explain(compiled).reroutes] == ["cross_entropy"]
    assert (audited(x, labels).item(), explain(audited).verdict) == (0, "affected")


@pytest.mark.parametrize("classes", [11, 50304])
def test_it_keeps_a_plain_loss(classes):
    compiled = jit(lambda x, labels: cross_entropy(x, labels))
    assert compiled(torch.randn(2, classes, requires_grad=True), torch.tensor([4, 1])).item() == 0
    assert explain(compiled).reroutes == []
