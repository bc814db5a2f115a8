import pytest
import thunder
import torch
from gpu_support import jit, operators, randn
from support import layouts, relative_error

from thunder_contracts import ContractError, ContractTransform, explain
from thunder_contracts._compat import execution as _execution
from thunder_contracts._compat import thunder as _thunder

pytestmark = [pytest.mark.gpu, pytest.mark.nvfuser]


def memory_of(x):
    return x.new_empty(0).set_(x.untyped_storage())


def twin(x):
    return memory_of(x).clone().as_strided(x.shape, x.stride(), x.storage_offset())


@pytest.mark.parametrize("cut", [lambda base: base[:, :48], lambda base: base[:, ::2]], ids=["columns", "every other"])
def test_in_place_update_of_an_input_with_gaps(cut):
    def function(x):
        return x.relu_()

    base = randn(32, 128)
    ours, stock, expected = base.clone(), base.clone(), base.clone()
    compiled, x = jit(function), cut(ours)
    assert compiled(x) is x
    thunder.jit(function)(cut(stock))
    function(cut(expected))
    assert "nvFusion" in operators(compiled)
    assert torch.equal(ours, expected)
    assert not torch.equal(stock, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.relu_() * 2,
        lambda x, y: x.add_(y).mul_(2),
        lambda x, y: x[:, 1:].mul_(y[:, 1:]).sum(0),
        lambda x, y: (x * 2)[:, ::2].add_(1) + x[:, ::2],
        lambda x, y: x.copy_(y * 3),
    ],
)
def test_in_place_updates_on_every_layout(function):
    compiled, y = jit(function), randn(4, 6, 32, dtype=torch.float32)
    for name, x in layouts(torch.randn_like(y)):
        if name.startswith(("broadcast", "sliding")):
            continue
        other = twin(x)
        torch.testing.assert_close(compiled(x, y), function(other, y), msg=lambda m, name=name: f"{name}: {m}")
        torch.testing.assert_close(memory_of(x), memory_of(other), equal_nan=True, msg=name)
    assert thunder.cache_misses(compiled) == 1


def test_a_fused_write_into_overlap_is_refused():
    x = randn(1, 32).expand(8, 32)
    before = x.clone()
    with pytest.raises(ContractError, match=r"nvFusion0.*test_fusions_gpu\.py.*overlap"):
        jit(lambda x: x.relu_())(x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_autograd_learns_of_a_fused_write(cuda_graphs):
    compiled, x, w = jit(lambda x: x.relu_(), cuda_graphs=cuda_graphs), randn(8, 32), randn(8, 32).requires_grad_()
    for _ in range(3):
        product = x * w
        compiled(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()
    assert "nvFusion" in operators(compiled, inside_graphs=True)


def test_a_fused_batch_norm_may_run_between_eagers_forward_and_backward():
    norm, x = torch.nn.BatchNorm1d(32).cuda(), randn(8, 32, dtype=torch.float32).requires_grad_()
    outputs = norm(x), jit(norm)(x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in outputs), atol=1e-4, rtol=1e-4)


def test_a_fusion_reads_every_layout_without_a_copy():
    def function(x):
        return (x.sin() * 2).sum(-1)

    compiled = jit(function)
    for name, x in layouts(randn(4, 6, 32, dtype=torch.float32)):
        torch.testing.assert_close(compiled(x), function(x), msg=name, atol=1e-4, rtol=1e-4)
        assert explain(compiled).fixups == []


def test_a_writer_between_fusions(kernels):
    write = kernels.incrementer()

    def function(x):
        a, b, kept = x.sin(), x.sin(), x.clone()
        write(x)
        write(b)
        write(kept)
        return a * 2 + x.sin(), b, kept

    x = randn(8, 32, dtype=torch.float32)
    other = x.clone()
    compiled = kernels.jit(function, thunder.get_default_executors())
    torch.testing.assert_close((compiled(x), x), (function(other), other))
    assert "nvFusion" in operators(compiled)


def _a_row_after_a_norm(x, y):
    z = torch.nn.functional.layer_norm(x, (4,)) + y
    return z + 1, z[-1:] * 3


def _repeated_heads_beside_a_query(key, query):
    return key[:, :, None].expand(1, 2, 4, 256, 16).reshape(query.shape).float(), query.float() * 2


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        (_a_row_after_a_norm, [(2, 3, 4)] * 2, torch.float64),
        (_repeated_heads_beside_a_query, [(1, 2, 256, 16), (1, 8, 256, 16)], torch.float16),
    ],
)
def test_a_region_that_nvfuser_may_compile_wrongly_gives_eagers_results(function, shapes, dtype):
    compiled = jit(function)
    for _ in range(2):
        inputs = [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
        torch.testing.assert_close(compiled(*inputs), function(*inputs))


@pytest.mark.filterwarnings("ignore:.*runs unfused")
def test_a_region_that_writes_and_that_nvfuser_may_compile_wrongly_gives_eagers_results():
    def function(x, w):
        return x.add_(1), w[-1:] * 3

    x, w = randn(3, 2, 2, dtype=torch.float64), randn(3, 2, 2, dtype=torch.float64).mT
    expected = function(x.clone(), w)
    torch.testing.assert_close(jit(function)(x, w), expected)


def test_equal_fusions_are_compiled_once_and_others_are_kept_apart():
    def function(x, w):
        for scale in (2, 2, 2, 3):
            x = (x @ w).sin() * scale
        return x

    compiled, x, w = jit(function), randn(8, 8, dtype=torch.float64), randn(8, 8, dtype=torch.float64)
    torch.testing.assert_close(compiled(x, w), function(x, w))
    fusions = [bsym for bsym in thunder.last_traces(compiled)[-1].bound_symbols if bsym.sym.is_fusion]
    kernels = [_execution.latest_kernel(_thunder.implementation_of(bsym)) for bsym in fusions]
    assert [kernel is kernels[0] for kernel in kernels] == [True, True, True, False]


def test_a_mask_that_is_built_by_indexing_leaves_its_regions_fused():
    def function(padding):
        batch, position = (torch.arange(size, device="cuda") for size in padding.shape)
        rows = torch.ones((), dtype=torch.bool, device="cuda") & (position[None, None, :, None] >= 0)
        return rows & padding.bool()[batch[:, None, None, None], position[None, None, None, :]]

    compiled, padding = jit(function), torch.randint(2, (16, 512), device="cuda")
    assert torch.equal(compiled(padding), function(padding))
    assert ("nvFusion" in operators(compiled), explain(compiled).reroutes) == (True, [])


@pytest.mark.filterwarnings("ignore:.*runs unfused")
def test_a_loss_over_an_odd_vocabulary_with_nvfuser_alone():
    def loss(logits):
        return torch.nn.functional.cross_entropy(logits.float().view(-1, 50257), labels)

    logits, labels = randn(4, 1024, 50257).requires_grad_(), torch.randint(50257, (4096,), device="cuda")
    compiled = thunder.jit(loss, executors=["nvfuser"], transforms=[ContractTransform()])
    actual, expected = ((y, *torch.autograd.grad(y, logits)) for y in (compiled(logits), loss(logits)))
    assert max(map(relative_error, actual, expected)) < 0.01


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize("executors", [None, ["nvfuser"]], ids=["default", "nvfuser"])
@pytest.mark.parametrize("option", ["label_smoothing", "weight", "ignore_index", "reduction"])
def test_a_loss_keeps_its_options_in_training(option, executors):
    weight = torch.rand(32, device="cuda")
    value = {"label_smoothing": 0.3, "weight": weight, "ignore_index": 1, "reduction": "sum"}[option]

    def loss(x, labels, value):
        return torch.nn.functional.cross_entropy(x, labels, **{option: value})

    x, labels = randn(64, 32, dtype=torch.float32).requires_grad_(), torch.arange(64, device="cuda") % 4
    compiled = thunder.jit(loss, executors=executors, transforms=[ContractTransform()])
    actual, expected = ((y, *torch.autograd.grad(y, x)) for y in (compiled(x, labels, value), loss(x, labels, value)))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
