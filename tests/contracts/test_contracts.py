import subprocess
import sys

import pytest
import thunder
import torch
from support import Kernels, double, inserted
from thunder.core.proxies import TensorProxy
from thunder.executors.torch_compile import TorchCompileExecutor, torch_compile_ex

from thunder_contracts import (
    ContractError,
    ContractTransform,
    alias_of,
    aligned,
    contiguous,
    contract,
    dense,
    dense_in,
    dense_like,
    expanded_to,
    explain,
    fresh,
    no_broadcast,
    unit_stride,
)
from thunder_contracts.contracts import builtin


def attend(query, key, mask=None, *, scale=1.0):
    return query + key


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"needs": {"qeury": contiguous}}, "`qeury`.*Did you mean `query`"),
        ({"needs": {"query kye": contiguous}}, "Did you mean `key`"),
        ({"needs": {"query": dense_like("kay")}}, "Did you mean `key`"),
        ({"needs": {"mask": expanded_to(lambda qurey: qurey.shape)}}, "Did you mean `query`"),
        ({"needs": lambda scal: {}}, "Did you mean `scale`"),
        ({"writes": "maks"}, "Did you mean `mask`"),
        ({"gives": alias_of("querry")}, "Did you mean `query`"),
        ({"needs": {3: contiguous}}, "position 3, but there are 3 positional"),
        ({"needs": {-1: contiguous}}, "position -1"),
        ({"needs": {"": contiguous}}, "names no argument"),
        ({"writes": True}, "names no argument"),
        ({"needs": {"query": "contigous"}}, "not a requirement.*Did you mean `contiguous`"),
        ({"needs": {"query": True}}, "True, which is not a requirement"),
        ({"needs": {"query": no_broadcast}}, r"Did you mean `no_broadcast\(...\)`"),
        ({"gives": alias_of}, r"Did you mean `alias_of\(...\)`"),
        ({"gives": (fresh, "dens")}, "Did you mean `dense`"),
        ({"needs": contiguous}, "must map arguments"),
        ({"needs": {"query": fresh}}, "belongs in `gives`"),
        ({"gives": expanded_to(lambda: ())}, "belongs in `needs`"),
        ({"gives": fresh & alias_of("key")}, "new memory is no alias"),
        ({"note": 3}, "must be a string"),
    ],
)
def test_a_malformed_contract_is_refused_at_declaration(kernels, terms, message):
    with pytest.raises(ContractError, match=message):
        kernels.add(attend, **terms)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: aligned(0), "power of two"),
        (lambda: aligned(24), "power of two"),
        (lambda: unit_stride("last"), "integer"),
        (lambda: dense_in(0, 0), "twice"),
        (lambda: dense_in((1, 0)), "integer"),
        (lambda: dense_like(None), "name or position"),
        (lambda: expanded_to((2, 3)), "takes a function"),
        (lambda: contiguous & "dense", "not a requirement"),
        (lambda: None & contiguous, "not a requirement"),
        (lambda: contiguous and dense, "Join them with `&`"),
        (lambda: contract(thunder.torch.sin), "register_operator"),
        (lambda: contract(torch.sin), "register_operator"),
    ],
)
def test_a_malformed_requirement_or_target_is_refused(build, message):
    with pytest.raises(ContractError, match=message):
        build()


def test_a_refused_declaration_leaves_the_earlier_contract(kernels):
    op = kernels.doubler()
    with pytest.raises(ContractError):
        contract(op.symbol, needs={"y": dense})
    x = torch.randn(3, 4).t()
    torch.testing.assert_close(kernels.jit(lambda x: op(x))(x), x * 2)


def test_a_later_contract_replaces_the_earlier(kernels):
    op = kernels.doubler()
    assert contract(op.symbol, needs={"x": dense}, note="why").note == "why"
    x = torch.randn(3, 4).t()
    kernels.jit(lambda x: op(x))(x)
    assert kernels.seen[0][0] is x


def test_operators_of_one_name_in_two_executors_have_their_own_contracts():
    first, second = Kernels(), Kernels()
    strict, loose = first.doubler(), second.add(double)
    assert strict.symbol == loose.symbol
    compiled = second.jit(lambda x: loose(x))
    compiled(torch.randn(3, 4).t())
    assert inserted(compiled) == []


def test_an_executors_contract_covers_operators_without_their_own(kernels):
    contract(kernels.executor, needs={"*": contiguous})
    covered, own = kernels.add(double), kernels.doubler(needs={})
    x = torch.randn(3, 4).t()
    kernels.jit(lambda x: (own(x), covered(x)))(x)
    assert [args[0].is_contiguous() for args in kernels.seen] == [False, True]


def test_an_executors_contract_names_arguments_that_only_some_operators_have(kernels):
    first, second = kernels.add(double), kernels.add(attend)
    contract(kernels.executor, needs={"x key": contiguous})
    compiled = kernels.jit(lambda x: (first(x), second(x + 1, x - 1)))
    compiled(torch.randn(3, 4).t())
    assert [fixup.argument for fixup in explain(compiled).fixups] == ["x", "key"]
    with pytest.raises(ContractError, match="Did you mean `key`"):
        contract(kernels.executor, needs={"kye": contiguous})


def test_a_typo_in_a_contract_declared_before_any_operator_is_found_on_use(kernels):
    contract(kernels.executor, needs={"kye": contiguous})
    op = kernels.add(attend)
    with pytest.raises(ContractError, match="Did you mean `key`"):
        kernels.jit(lambda x: op(x, x))(torch.randn(2))


def test_an_executors_contract_covers_its_fusions():
    fuser = TorchCompileExecutor("fuser under test")
    fuser.implmap.update(torch_compile_ex.implmap)
    contract(fuser, needs={"*": contiguous})
    compiled = thunder.jit(lambda x: x.sin() + 1, executors=[fuser], transforms=[ContractTransform()])
    x = torch.randn(3, 4).t()
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(compiled(x), x.sin() + 1)
    assert [(fixup.op, fixup.argument) for fixup in explain(compiled).fixups] == [("TorchCompile0", "args[0]")]


def test_keys_reach_positions_keywords_and_lists_and_skip_none(kernels):
    def mix(first, rest, absent=None, *, zeta, alpha):
        return first + sum(rest) + zeta + alpha

    op = kernels.add(mix, needs={0: contiguous, "rest absent zeta": contiguous})
    compiled = kernels.jit(lambda a, b, c, d, e: op(a, [b, c], zeta=d, alpha=e))
    tensors = [torch.randn(3, 4).t() for _ in range(5)]
    torch.testing.assert_close(compiled(*tensors), sum(tensors))
    assert [fixup.argument for fixup in explain(compiled).fixups] == ["first", "rest[0]", "rest[1]", "zeta"]


def test_names_come_from_the_meta_function_behind_like(kernels):
    symbol = kernels.executor.register_operator("my_sin", like=thunder.torch.sin, fn=lambda a: double(a))
    kernels.executor.register_implementation(thunder.torch.sin, symbol)
    contract(symbol, needs={"a": contiguous})
    x = torch.randn(3, 4).t()
    torch.testing.assert_close(kernels.jit(lambda x: x.sin())(x), x * 2)


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
def test_needs_may_depend_on_the_call(kernels, cache):
    op = kernels.add(lambda x, factor: x * factor, needs=lambda factor: {"x": contiguous} if factor > 1 else {})
    compiled = kernels.jit(lambda x, factor: op(x, factor), cache=cache)
    x = torch.randn(3, 4).t()
    for factor in (0.5, 2.0, 0.25):
        torch.testing.assert_close(compiled(x, factor), x * factor)
        assert kernels.seen[-1][0].is_contiguous() == (factor > 1)
    assert thunder.cache_misses(compiled) == (1 if cache == "symbolic values" else 3)


def test_needs_may_depend_on_a_number_computed_in_the_trace(kernels):
    op = kernels.add(lambda x, factor: x * factor, needs=lambda factor: {"x": contiguous} if factor > 1 else {})
    compiled = kernels.jit(lambda x, factor: op(x, factor.item()))
    for factor in (0.5, 2.0):
        compiled(torch.randn(3, 4).t(), torch.tensor(factor))
        assert kernels.seen[-1][0].is_contiguous() == (factor > 1)


def test_a_clause_may_take_the_bound_symbol(kernels):
    op = kernels.doubler(needs=lambda bsym: {len(bsym.args) - 1: contiguous})
    x = torch.randn(3, 4).t()
    torch.testing.assert_close(kernels.jit(lambda x: op(x))(x), x * 2)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"needs": lambda: {"y": contiguous}}, "Did you mean `x`"),
        ({"needs": lambda: {"x": "dense"}}, "not a requirement"),
        ({"writes": lambda: "y"}, "Did you mean `x`"),
        ({"gives": (fresh, fresh)}, "2 entries, but .* has 1 outputs"),
        ({"gives": unit_stride(5)}, "Axis 5 is out of range"),
        ({"gives": contiguous & unit_stride(0)}, "cannot keep"),
    ],
)
def test_what_only_a_call_reveals_is_refused_on_the_first_call(kernels, terms, message):
    op = kernels.add(double, meta=lambda x: TensorProxy(like=x), **terms)
    with pytest.raises(ContractError, match=message):
        kernels.jit(lambda x: op(x))(torch.randn(3, 4))
    assert kernels.seen == []


@pytest.mark.slow
def test_importing_loads_no_contracts_of_thunders_executors():
    code = "import sys, thunder_contracts; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert builtin.__name__ in loaded
    assert {f"{builtin.__name__}.{name}" for names in builtin.EXECUTORS.values() for name in names.split()}.isdisjoint(
        loaded
    )
