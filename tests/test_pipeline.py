"""The list of passes, and what the transform leaves as it found it."""

import logging

import pytest
import thunder
import torch
from support import double

from thunder_contracts import ContractTransform, contiguous, contract, explain, pipeline, state
from thunder_contracts.report.record import Record

pytestmark = pytest.mark.versions


def test_the_debug_log_has_the_trace_after_each_pass_that_ran(kernels, caplog):
    op = kernels.doubler()
    with caplog.at_level(logging.DEBUG, "thunder_contracts"):
        kernels.jit(lambda x: op(x), transforms=[ContractTransform(rebind=False)])(torch.randn(3, 4))
    logged = dict(r.getMessage().split(":\n", 1) for r in caplog.records if r.msg.startswith("After"))
    order = [f"After {step.run.__name__}" for step in (*pipeline.BEFORE_CLAIMING, *pipeline.AFTER_FUSION)]
    assert list(logged) == [name for name in order if name in logged]
    assert "After rebind_attention" not in logged
    assert "contract_guard0" not in logged["After order_outputs"]
    assert "contract_guard0" in logged["After insert_fixups"]


def test_a_trace_that_no_pass_outdates_is_planned_once_and_keeps_one_tag(kernels, monkeypatch):
    plans, plan_trace = [], state.plan_trace
    monkeypatch.setattr(state, "plan_trace", lambda *args, **kwargs: plans.append(1) or plan_trace(*args, **kwargs))
    op = kernels.doubler()
    compiled = kernels.jit(lambda x: op(x), transforms=[ContractTransform(cuda_graphs=True, eager_strides=True)])
    compiled(torch.randn(3, 4))
    assert len(plans) == 1
    assert list(map(type, thunder.last_traces(compiled)[-1].tags)) == [Record]


@pytest.mark.parametrize("contract_first", [True, False])
def test_an_executors_lookasides_stay_its_own_and_lines_are_right(kernels, contract_first):
    op = kernels.add(double)

    def function(x):
        y = x.t()
        return op(y)

    if contract_first:
        contract(op.symbol, needs={"x": contiguous})
    compiled = kernels.jit(function)
    contract(op.symbol, needs={"x": contiguous})
    compiled(torch.randn(3, 4))
    assert kernels.executor._lookasides == {op: op.symbol}
    assert explain(compiled).fixups[0].source == f"{__file__}:{function.__code__.co_firstlineno + 2}"


@pytest.mark.parametrize(("given", "expected"), [({}, True), ({"disable_replace_uniform": False}, False)])
def test_a_compile_option_that_the_user_set_stands(given, expected):
    compiled = thunder.jit(torch.sin, transforms=[ContractTransform(cuda_graphs=True)], **given)
    compiled(torch.randn(3))
    assert thunder.compile_data(compiled).compile_options["disable_replace_uniform"] is expected
