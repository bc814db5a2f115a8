"""A `Size` answers only what holds for each of its values."""

import math
import operator
import random

import pytest
from thunder.core.trace import TraceCtx, tracectx

from thunder_contracts._compat import shapes
from thunder_contracts.ir.sizes import Symbols, UndecidedError, if_undecided, is_size

ARITHMETIC = operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod


def sizes(*values):
    symbols = Symbols(shapes.new_env())
    numbers = [shapes.new_symbol(symbols.env, value, True) for value in values]
    with tracectx(TraceCtx()):
        for number in numbers:
            symbols.new_input(number)
    return symbols, numbers, *map(symbols.size, numbers)


def test_what_is_computed_or_answered_holds_for_other_values():
    rng, answered = random.Random(0), 0
    symbols, _, *known = sizes(8, 12)

    def expression(depth):
        if not depth:
            constant = rng.randint(1, 12)
            return rng.choice([operator.itemgetter(0), operator.itemgetter(1), lambda values: constant])
        function, left = rng.choice(ARITHMETIC), expression(depth - 1)
        right = expression(depth - 1 if function in ARITHMETIC[:3] else 0)
        return lambda values: function(left(values), right(values))

    for _ in range(150):
        one, other = expression(rng.randrange(3)), expression(rng.randrange(2))
        compare = rng.choice([operator.eq, operator.ne, operator.lt, operator.ge])
        others = [(rng.randint(2, 30), rng.randint(2, 30)) for _ in range(30)]
        compute = symbols.function_of([one(known)])
        assert all(compute(*values) == [one(values)] for values in others)
        try:
            with if_undecided("raise"):
                answer = compare(one(known), other(known))
        except UndecidedError:
            continue
        answered += is_size(one(known))
        assert {compare(one(values), other(values)) for values in others} == {answer}
    assert answered > 10
    assert not symbols.env.guards


@pytest.mark.parametrize("use", [range, int, float, math.sqrt, lambda n: 1.0 / n, lambda n: [0] * n, lambda n: n < 9])
def test_python_cannot_take_the_first_value_without_a_guard(use):
    symbols, numbers, size = sizes(8)
    assert isinstance(size, int)
    with pytest.raises(UndecidedError):
        use(size)
    with if_undecided("guard"):
        assert use(size) == use(8)
    assert [shapes.guard_on(symbols.env, numbers)(value) for value in (8, 9)] == [True, False]


def test_in_a_formula_sizes_that_are_equal_by_chance_are_unequal():
    symbols, _, rows, columns = sizes(8, 8)
    assert (rows == columns, rows == 8, rows * 4 // 4 == rows, rows - rows) == (False, False, True, 0)
    assert rows != sizes(8)[2]
    assert not symbols.env.guards
    with if_undecided("raise"), pytest.raises(UndecidedError):
        assert rows in {4, 16}
