"""Each way into Thunder, and what users combine the transform with."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import thunder
import torch
from support import built, relative_error
from thunder.dynamo import ThunderCompiler, thunderfx
from thunder.recipes.base import BaseRecipe
from torch.fx._lazy_graph_module import _force_skip_lazy_graph_module
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

from thunder_contracts import ContractError, ContractsPlugin, ContractTransform, explain
from thunder_contracts.examples.cpu_attention import cpu_attention_ex
from thunder_contracts.examples.gpt import GPT, Attention

pytestmark = pytest.mark.slow

EXECUTORS = [cpu_attention_ex]
AUDIT = ContractTransform(mode="audit")


class Recipe(BaseRecipe):
    def setup_executors(self):
        return EXECUTORS


def by_backend(model, transforms):
    return torch.compile(model, backend=ThunderCompiler(executors=EXECUTORS, transforms=transforms))


def in_place(model, transforms):
    model.compile(backend=ThunderCompiler(executors=EXECUTORS, transforms=transforms))
    return model


def by_plugin(interpreter):
    def compile_(model, transforms):
        plugins = [ContractsPlugin(mode="audit") if transforms[0] is AUDIT else "contracts"]
        return thunder.compile(model, recipe=Recipe(interpreter=interpreter), plugins=plugins)

    return compile_


ENTRIES = {
    "jit": lambda model, transforms: thunder.jit(model, executors=EXECUTORS, transforms=transforms),
    "thunderfx": lambda model, transforms: thunderfx(model, executors=EXECUTORS, transforms=transforms),
    "torch.compile": by_backend,
    "Module.compile": in_place,
    "plugin": by_plugin("thunder.jit"),
    "plugin under Dynamo": by_plugin("thunder.fx"),
}
jit = ENTRIES["jit"]
both = pytest.mark.parametrize("entry", ["jit", "thunderfx"])


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def source_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getfile(function)}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def results(runner, model, *inputs):
    out = runner(*inputs)
    return torch.cat([t.flatten() for t in (out, *torch.autograd.grad(out.square().sum(), list(model.parameters())))])


def errors(entry, model, *inputs):
    """Return the error with the transform, and the one with no fix-up."""
    expected, twins = results(model, model, *inputs), [copy.deepcopy(model) for _ in range(2)]
    transforms = ContractTransform(), AUDIT  # On torch 2.12, stock `thunderfx` raises.
    runners = [ENTRIES[entry](twin, [transform]) for twin, transform in zip(twins, transforms)]
    return runners[0], *(relative_error(results(*pair, *inputs), expected) for pair in zip(runners, twins))


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_entry_point_is_repaired_and_explained(entry):
    compiled, ours, stock = errors(entry, Attention(16, 2, interleaved=True), torch.randn(2, 8, 16))
    assert ours < 1e-5 < 0.1 < stock
    fixups = explain(compiled).fixups
    assert {(f.argument, f.source) for f in fixups} == {(a, source_of(Attention, "product")) for a in ("key", "value")}


def broken_up(x, flip):
    y = attention(x, x, x)
    torch._dynamo.graph_break()
    if flip:
        return attention(y, y.mT, y)
    return y.sin()


def test_explain_covers_the_subgraphs_of_the_latest_call():
    backend = ThunderCompiler(executors=EXECUTORS, transforms=[ContractTransform()])
    compiled, x = torch.compile(broken_up, backend=backend), torch.randn(1, 2, 8, 8)
    with pytest.raises(ContractError, match="has not run yet"):
        explain(compiled)
    first, second = source_of(broken_up, "(x, x, x)"), source_of(broken_up, "y.mT")
    for given, flip, sources in [(x.mT, 1, {first, second}), (x, 1, {second}), (x.mT, 0, {first}), (x, 0, set())]:
        flip = torch.tensor(flip)
        torch.testing.assert_close(compiled(given, flip), broken_up(given, flip))
        report = explain(compiled)
        assert {fixup.source for fixup in report.fixups} == sources
        assert report.trace().count("def computation") == 2
        assert {fixup.source for fixup in explain(backend).fixups} == sources | {second}


def test_backward_fixups_under_thunderfx_name_the_users_line():
    def function(packed):
        q, k, v = packed.unbind(-1)
        return attention(q, k, v), packed.sin()

    compiled = ENTRIES["thunderfx"](function, [ContractTransform()])
    sum(y.sum() for y in compiled(torch.randn(1, 2, 8, 8, 3, requires_grad=True))).backward()
    found = {(fixup.direction, fixup.source) for fixup in explain(compiled).fixups}
    assert found == {(direction, source_of(function, "attention(")) for direction in ("forward", "backward")}


def test_explain_says_what_is_missing():
    for compiled, message in [
        (thunderfx(torch.sin), "not run with"),
        (torch.compile(torch.cos, backend="eager"), "not compiled"),
    ]:
        with _force_skip_lazy_graph_module():
            compiled(torch.ones(2))
        with pytest.raises(ContractError, match=message):
            explain(compiled)


def test_the_plugin_takes_the_transforms_keywords():
    with pytest.raises(ContractError, match="Did you mean `strict`"):
        ContractsPlugin(mode="stict")
    compiled = thunder.compile(Attention(16, 2, True), recipe=Recipe(), plugins=ContractsPlugin(mode="strict"))
    with pytest.raises(ContractError, match="strict mode forbids"):
        compiled(torch.randn(2, 8, 16))


def test_the_plugin_goes_before_reduce_overhead_in_either_order():
    for plugins in (["contracts", "reduce-overhead"], ["reduce-overhead", "contracts"]):
        compiled = thunder.compile(lambda x: attention(x, x.mT, x), recipe=Recipe(), plugins=plugins)
        (graph,) = (b for b in built(compiled, torch.ones(1, 2, 8, 8)).bound_symbols if "CUDAGraph" in b.sym.name)
        assert any(part.sym.name.startswith("contract_guard") for part in graph.subsymbols)


@both
def test_autocast(entry):
    with torch.autocast("cpu", torch.bfloat16):
        _, ours, stock = errors(entry, Attention(16, 2, interleaved=True), torch.randn(2, 8, 16))
    assert ours < 0.02 < 0.1 < stock


class Checkpointed(Attention):
    def forward(self, x):
        def inner(kv):
            return attention(kv[..., 0].sin(), kv[..., 1], kv[..., 2])

        return self.projection(checkpoint(inner, self.qkv(x).view(2, 1, 8, 16, 3), use_reentrant=False))


@both
def test_activation_checkpointing(entry):
    _, ours, stock = errors(entry, Checkpointed(16, 2), torch.randn(2, 8, 16))
    assert ours < 1e-5 < 0.1 < stock


@both
def test_tied_weights(entry):
    model, tokens = GPT(vocabulary=8, length=8, width=16, heads=2, layers=1, interleaved=True), torch.randint(8, (2, 8))
    model.head.weight = model.tokens.weight
    _, ours, stock = errors(entry, model, tokens, tokens + 0)
    assert ours < 1e-5 < 0.01 < stock


class Convolutional(torch.nn.Conv2d):
    def forward(self, x):
        y = super().forward(x)
        return attention(y, y, y)


@both
def test_channels_last_convolutions(entry):
    model = Convolutional(3, 4, 3).to(memory_format=torch.channels_last)
    _, ours, stock = errors(entry, model, torch.randn(2, 3, 10, 10).to(memory_format=torch.channels_last))
    assert ours < 1e-5
    assert not stock < 0.1


@both
def test_grad_modes_may_alternate_and_a_graph_may_be_retained(entry):
    model, x = Attention(16, 2, interleaved=True), torch.randn(2, 8, 16)
    compiled, weight = ENTRIES[entry](model, [ContractTransform()]), model.qkv.weight
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            torch.testing.assert_close(compiled(x), model(x))
    actual, expected = compiled(x), model(x)
    for grad in (torch.randn(2, 8, 16), torch.randn(16, 8, 2).permute(2, 1, 0)):
        torch.testing.assert_close(
            *(torch.autograd.grad(y, weight, grad, retain_graph=True) for y in (actual, expected))
        )


def test_dynamic_shapes_under_thunderfx():
    compiled = thunderfx(
        lambda x: attention(x, x.mT, x), executors=EXECUTORS, transforms=[ContractTransform()], dynamic=True
    )
    for size in (8, 12, 16):
        x = torch.randn(2, 3, size, size)
        torch.testing.assert_close(compiled(x), attention(x, x.mT, x))
        assert explain(compiled).bytes_copied == x.nbytes


def test_threads_share_a_function_but_not_their_layouts():
    compiled = jit(lambda q, k: attention(q, k, k), [ContractTransform(eager_strides=True)])
    compiled(*(torch.randn(1, 2, 8, 8, requires_grad=True) for _ in range(2)))

    def work(step):
        q, k = torch.randn(1, 2, 8, 8, requires_grad=True), torch.randn(1, 2, 8, 8 * step)[..., ::step].requires_grad_()
        outs = compiled(q, k), attention(q, k, k)
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), (q, k))) for y in outs))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, list(range(1, 50)) * 4))
    assert not is_in_torch_dispatch_mode()  # If it is left set, Dynamo may stop compiling.


@pytest.mark.parametrize("first", [{}, {"mode": "audit"}, {"eager_strides": True}], ids=str)
def test_the_transform_given_twice_does_the_work_of_both_once(first):
    model, x = Attention(16, 2, interleaved=True), torch.randn(2, 8, 16)
    once, twice = jit(model, [ContractTransform()]), jit(model, [ContractTransform(**first), ContractTransform()])
    torch.testing.assert_close((once(x), twice(x)), (model(x),) * 2)
    assert explain(twice).fixups == explain(once).fixups != []
    with pytest.raises(ContractError, match="strict mode"):
        jit(model, [ContractTransform(**first), ContractTransform(mode="strict")])(x)
