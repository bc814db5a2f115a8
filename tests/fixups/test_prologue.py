import pytest
import thunder
import torch

from thunder_contracts import ContractTransform

pytestmark = pytest.mark.versions


@pytest.mark.slow
def test_one_comparison_misses_the_cache_wherever_thunders_checks_do():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    compiled, stock, x = thunder.jit(model, transforms=[ContractTransform()]), thunder.jit(model), torch.randn(2, 4)
    for change in (
        lambda: x,
        lambda: x.t().contiguous().t(),
        lambda: x[:1],
        lambda: model[2].requires_grad_(False) and x,
        lambda: model.double() and x.double(),
    ):
        given = change()
        torch.testing.assert_close(compiled(given), stock(given))
        assert thunder.cache_misses(compiled) == thunder.cache_misses(stock)
    assert thunder.cache_misses(compiled) == 4
    assert "check_tensor" not in thunder.last_prologue_traces(compiled)[-1].python(print_depth=1)


def test_one_comparison_tells_numbers_apart_by_type_and_value():
    def function(x, *numbers):
        return [x * number for number in numbers]

    compiled, x = thunder.jit(function, executors=[], transforms=[ContractTransform()]), torch.arange(3)
    for misses, last in [(1, 1), (1, 1), (2, 1.0), (3, True), (4, 2), (5, float("nan")), (5, float("nan")), (5, 1)]:
        torch.testing.assert_close(compiled(x, *range(8), last), function(x, *range(8), last), equal_nan=True)
        assert thunder.cache_misses(compiled) == misses
    assert "check_number" not in thunder.last_prologue_traces(compiled)[-1].python(print_depth=1)


@pytest.mark.parametrize("function", [lambda x, zero: 1 / (x * zero), lambda x, zero: 1 / torch.full_like(x, zero)])
@pytest.mark.parametrize("entry", ["jit", "backend"])
def test_the_sign_of_a_zero_counts(entry, function):
    torch.compiler.reset()
    compiled = {
        "jit": thunder.jit(function, transforms=[ContractTransform()]),
        "backend": torch.compile(function, backend="thunder_contracts", dynamic=True),
    }[entry]
    assert [compiled(torch.ones(1), zero).item() for zero in (0.0, -0.0, 0.0)] == [torch.inf, -torch.inf, torch.inf]
