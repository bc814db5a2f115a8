"""Ordinary Python under `thunder.jit`: attributes, objects made by the call, conditions and starred arguments."""

import gc
import weakref
from collections import deque
from copy import deepcopy
from enum import Enum
from types import SimpleNamespace

import pytest
import thunder
import torch
from torch import nn

from thunder_contracts import ContractError, ContractTransform

pytestmark = pytest.mark.versions


def jit(function, **keywords):
    return thunder.jit(function, transforms=[ContractTransform(**keywords)])


class Phase(Enum):
    EVEN = 1
    ODD = 2


class Box:
    def __init__(self, item=None):
        self.item = item


class Doubling(Box):
    @property
    def level(self):
        return self.item

    @level.setter
    def level(self, value):
        self.item = 2 * value


class Aliased(Box):
    def __getattribute__(self, name):
        return super().__getattribute__("item" if name == "alias" else name)

    def __setattr__(self, name, value):
        super().__setattr__("item" if name == "alias" else name, value)


class Slotted:
    __slots__ = ("item",)


SLOTTED = Slotted()


class Model(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.weight = step, nn.Parameter(torch.randn(3))
        self.note, self.phase, self.log, self.table = None, Phase.EVEN, [], {"calls": 0}
        self.box, self.doubling, self.aliased, self.space = Box(), Doubling(1), Aliased(3), SimpleNamespace()

    def forward(self, x):
        return self.step(self, x * self.weight)


def state(value):
    if isinstance(value, (Box, SimpleNamespace, nn.Module)):
        return type(value), state({name: item for name, item in vars(value).items() if not name.startswith("_")})
    if isinstance(value, dict):
        return {key: state(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), [state(item) for item in value]
    return value.double().round(decimals=4).tolist() if isinstance(value, torch.Tensor) else value


def set_and_restored(self, x):
    old, self.box.item = self.box.item, {"scale": 2}
    x = x * self.box.item["scale"]
    self.box.item = old
    return x


def set_twice(self, x):
    self.box.item = 1
    self.box.item = 2
    self.box.other = 3
    return x


def set_and_deleted(self, x):
    self.box.extra = 2
    x = x * self.box.extra if hasattr(self.box, "extra") else x
    del self.box.extra
    return x + hasattr(self.box, "extra")


def left_changed(self, x):
    self.note = {"name": "last", "values": [x, Box(x + 1)], "kind": torch.float16, "function": state}
    self.space.item = "seen"
    return x


def set_if_none(self, x):
    if self.note is None:
        self.note = x > 0
    return x + self.note


def set_if_absent(self, x):
    if not hasattr(self, "first"):
        self.first = x > 0
    if getattr(self.box, "first", None) is None:
        self.box.first = x < 1
    return x + self.first + self.box.first


def toggled(self, x):
    self.phase = Phase.ODD if self.phase is Phase.EVEN else Phase.EVEN
    return x if self.phase is Phase.ODD else -x


def taken_once(self, x):
    if self.box is not None:
        self.box = None
        x = -x
    if hasattr(self.doubling, "item"):
        del self.doubling.item
        x = x + 1
    return x


def mode_toggled(self, x):
    self.training = not self.training
    return x if self.training else -x


def through_setters(self, x):
    self.doubling.level = self.doubling.level + 1
    self.aliased.alias = self.aliased.alias + 1
    return x * self.doubling.level + self.aliased.item


def containers_changed(self, x):
    self.log.append(Box(x.detach()))
    self.table["calls"] += 1
    return x * len(self.log)


def module_made(self, x):
    loss = nn.CrossEntropyLoss(weight=x.detach().abs())
    loss.ignore_index = 0
    return loss(torch.stack([x, -x]), torch.arange(2))


def object_returned(self, x):
    self.note = box = Box(SimpleNamespace(item=x))
    box.same = box.item
    return box.same.item, box


def starred(self, x):
    return torch.add(*(x * n for n in (1, 2))) + torch.add(*{"a": x, "b": x}.values(), **{"alpha": 2})


def cache_started_empty(self, x):
    return torch.cat([torch.tensor([], dtype=torch.float64), x[None]], dim=-2)


def layer_never_dropped(self, x):
    return x if torch.rand([]) < 0.0 else 2 * x


STEPS = [
    *(set_and_restored, set_twice, set_and_deleted, left_changed, set_if_none, set_if_absent, toggled, through_setters),
    *(containers_changed, module_made, object_returned, starred, cache_started_empty, layer_never_dropped),
    *(taken_once, mode_toggled),
]


@pytest.mark.parametrize("step", STEPS)
def test_each_call_gives_eagers_result_and_state(step):
    model = Model(step)
    eager, compiled = deepcopy(model), jit(model)
    for x in torch.randn(3, 3):
        got, expected = compiled(x), eager(x)
        if step is object_returned:
            (got, box), (expected, _) = got, expected
            assert box is model.note and box.same is box.item
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*map(torch.autograd.grad, (got.sum(), expected.sum()), (model.weight, eager.weight)))
        assert state(model) == state(eager)


@pytest.mark.parametrize("step", [set_and_restored, set_twice, set_and_deleted, left_changed])
def test_a_write_is_repeated_without_compiling_again(step):
    model = Model(step)
    eager, compiled = deepcopy(model), jit(model)
    for x in torch.randn(2, 3):
        for each in (model, eager):
            each.box.item = each.note = None
        compiled(x), eager(x)
        assert state(model) == state(eager)
    assert thunder.cache_misses(compiled) == 1


def test_each_call_writes_to_its_own_argument():
    def function(box, items, x):
        box.item = [x + 1]
        items.append("seen")

    compiled = jit(function)
    for x in torch.randn(2, 3):
        compiled(box := Box(), items := [], x)
        assert torch.equal(box.item[0], x + 1) and items == ["seen"]


def test_a_write_to_a_class_happens_once_a_call():
    class Counter:
        count = 0

    def function(x):
        Counter.count += 1
        return x * Counter.count

    compiled = jit(function)
    assert [compiled(torch.ones(())).item() for _ in range(3)] == [1, 2, 3] and Counter.count == 3


def test_no_cycle_holds_the_first_result():
    compiled = jit(lambda x: x + 1)
    gc.disable()
    try:
        result = weakref.ref(compiled(torch.ones(2)))
        assert result() is None
    finally:
        gc.enable()


def compares_dtypes(x):
    answers = [x.dtype == torch.int64, torch.int64 != x.dtype, x.dtype is torch.int64, x.dtype == torch.float32]
    return x + 1, [*answers, x.dtype in (torch.int32, torch.int64), x.dtype in {torch.int64}, torch.int64 in [x.dtype]]


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_dtype_compares_as_in_eager(dtype):
    x = torch.ones(2, dtype=dtype)
    assert jit(compares_dtypes)(x)[1] == compares_dtypes(x)[1]


def keeps_a_closure(self, x):
    self.note = lambda: x
    return x


def keeps_a_module(self, x):
    self.activation = nn.ReLU()
    return x


def writes_a_slot(self, x):
    SLOTTED.item = 1
    return x


def branches(self, x):
    return x if x.sum() < 0 else -x


def drops_a_layer(self, x):
    return x if torch.rand([]) < 0.1 else -x


def shifts_the_draw(self, x):
    return x if torch.rand([]).sub_(1) < 0 else -x


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (keeps_a_closure, "keeps a `function`"),
        (keeps_a_module, "submodules"),
        (writes_a_slot, "`Slotted.item`"),
        *((step, "branches on the value") for step in (branches, drops_a_layer, shifts_the_draw)),
    ],
)
def test_what_cannot_be_repeated_raises_and_names_the_backend(step, cause):
    model = Model(step)
    with pytest.raises(ContractError, match=f"{cause}.*backend="):
        jit(model)(torch.randn(3))
    assert model.note is None and not hasattr(model, "activation")


@pytest.mark.parametrize(
    "compile_", [thunder.jit, lambda function: jit(function, mode="audit")], ids=["stock", "audit"]
)
@pytest.mark.slow
def test_thunder_alone_still_has_these_faults(compile_):
    for step in (set_and_restored, module_made, starred, cache_started_empty, layer_never_dropped):
        with pytest.raises((AssertionError, IndexError, RuntimeError)) as raised:
            compile_(Model(step))(torch.randn(3))
        assert not isinstance(raised.value, ContractError)
    assert not compile_(compares_dtypes)(torch.ones(2, dtype=torch.int64))[1][0]


@pytest.mark.parametrize(("kind", "change"), [(set, lambda c: c.add(1)), (deque, lambda c: c.append(1))])
def test_a_change_to_a_set_or_deque_raises_unless_the_call_made_it(kind, change):
    class Model(torch.nn.Module):
        def forward(self, x, keeps):
            seen = self.seen if keeps else kind()
            change(seen)
            return x * len(seen)

    model, x = Model(), torch.randn(3)
    model.seen = kind()
    compiled = thunder.jit(model, transforms=[ContractTransform()])
    torch.testing.assert_close(compiled(x, False), x)
    with pytest.raises(ContractError, match="cannot repeat a change to a"):
        compiled(x, True)
    assert not model.seen


LOG = []
STEPS = 0


def test_a_global_or_closed_over_container_is_changed_by_each_call():
    latest = {}

    def function(x):
        LOG.append(x.sum())
        latest["twice"] = x * 2
        return x + 1

    LOG.clear()
    compiled = thunder.jit(function, transforms=[ContractTransform()])
    for value in (1.0, 2.0, 3.0):
        compiled(torch.full((2,), value))
    assert [total.item() for total in LOG] == [2, 4, 6]
    assert latest["twice"].tolist() == [6, 6]


def test_an_assignment_to_a_global_or_outer_variable_is_refused_and_one_to_an_inner_is_not():
    calls = 0

    def counts_globally(x):
        global STEPS
        STEPS += 1
        return x

    def counts_outside(x):
        nonlocal calls
        calls += 1
        return x

    def counts_inside(x):
        def add():
            nonlocal x
            x = x + 1

        add()
        return x

    for function, name in ((counts_globally, "STEPS"), (counts_outside, "calls")):
        with pytest.raises(ContractError, match=f"`{name}`; keep it in an attribute"):
            thunder.jit(function, transforms=[ContractTransform()])(torch.ones(2))
    assert (STEPS, calls) == (0, 0)
    assert thunder.jit(counts_inside, transforms=[ContractTransform()])(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("kind", "change"),
    [(list, lambda c: c.append(1)), (dict, lambda c: c.update(n=1)), (set, lambda c: c.add(1))],
    ids=["list", "dict", "set"],
)
def test_a_change_to_a_default_argument_is_refused_and_undone_but_a_read_is_not(kind, change, is_nested):
    default = kind()

    class Counter(nn.Module):
        def forward(self, x, changes=False, *, seen=default):
            if changes:
                change(seen)
            return x + len(seen)

    model = Counter()
    compiled = jit((lambda *args: model(*args)) if is_nested else model)
    assert compiled(torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(ContractError, match=r"default argument of `.*forward`"):
        compiled(torch.ones(2), True)
    assert not default


def test_a_parameter_that_was_none_for_a_while_is_followed_again():
    compiled, x = thunder.jit(model := nn.Linear(2, 2), transforms=[ContractTransform()]), torch.ones(2)
    compiled(x)
    model.bias = None
    compiled(x)
    model.bias = nn.Parameter(torch.full((2,), 9.0))
    torch.testing.assert_close(compiled(x), model(x))


def test_what_the_function_only_reads_of_its_surroundings_is_followed():
    factor, activation, terms, table = None, torch.sin, [1.0], {}

    def function(x):
        y = activation(x if factor is None else x * factor)
        return sum(y * term for term in terms) * table.get("scale", 1.0)

    compiled, x = thunder.jit(function, transforms=[ContractTransform()]), torch.ones(2)
    for change in range(6):
        factor, activation = 3.0 if change else None, torch.cos if change > 1 else torch.sin
        terms += [2.0] * (change == 3)
        table.update({"scale": 5.0} if change == 4 else {})
        torch.testing.assert_close(compiled(x), function(x))
    assert thunder.cache_misses(compiled) == 5


def test_an_iterator_from_before_the_call_is_refused():
    numbers = iter([1.0, 2.0])
    with pytest.raises(ContractError, match="iterator"):
        thunder.jit(lambda x: x * next(numbers), transforms=[ContractTransform()])(torch.ones(2))


def test_a_result_knows_whether_it_requires_a_gradient():
    def function(x):
        return x * 1, (x * 2).requires_grad, (x.detach() * 2).requires_grad, x.requires_grad, (x > 0).requires_grad

    compiled = thunder.jit(function, transforms=[ContractTransform()])
    for x in (torch.ones(2), torch.ones(2, requires_grad=True)):
        assert compiled(x)[1:] == function(x)[1:]


def test_a_buffer_may_be_assigned():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))

        def forward(self, x):
            self.mean = 0.5 * self.mean + x
            return x * 2

    for wrap in (lambda model: model, nn.Sequential):
        compiled = thunder.jit(wrap(model := Average()), transforms=[ContractTransform()])
        for _ in range(3):
            compiled(torch.ones(2))
        assert model.mean.tolist() == [1.75, 1.75]


LIBRARY = """
CALLS, READY, CACHE, SEEN, KEPT = 0, None, {}, [], {}

def counts(x):
    global CALLS
    CALLS += 1
    return x * CALLS

def logs(x):
    SEEN.append(1)
    return x * len(SEEN)

def keeps(x):
    KEPT["latest"] = x * 2
    return x

def prepares(x):
    global READY
    if READY is None:
        READY = 2.0
    if "scale" not in CACHE:
        CACHE["scale"] = 3.0
    return x * 6
"""


def test_an_installed_library_may_fill_a_cache_but_not_count_calls_or_keep_a_tensor():
    library = {}
    exec(compile(LIBRARY, torch.__file__.replace("__init__", "installed"), "exec"), library)
    for name in ("counts", "logs", "keeps"):
        with pytest.raises(ContractError, match=f"cannot repeat .* in `{name}`"):
            jit(library[name])(torch.ones(2))
    assert (library["CALLS"], library["SEEN"], library["KEPT"]) == (0, [], {})
    compiled = jit(library["prepares"])
    assert [compiled(torch.ones(1)).item() for _ in range(2)] == [6, 6]
