"""Keywords, options and modes: none is taken in silence and then ignored."""

import warnings

import pytest
import thunder
import torch
from thunder.core.compile_data import get_compile_option
from thunder.core.transform_common import Transform
from torch._inductor import compile_fx, config

from thunder_contracts import ContractError, ContractsBackend, ContractsPlugin, ContractTransform, inductor_ex


def run(**settings):
    torch.compiler.reset()
    x = torch.randn(4, 8)
    torch.testing.assert_close(
        torch.compile(lambda x: x.sin() + 1, **{"backend": "thunder_contracts", **settings})(x), x.sin() + 1
    )


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("cuda_graph", "cuda_graphs"),
        ("cudagraphs", "cuda_graphs"),
        ("mdoe", "mode"),
        ("executor", "executors"),
        ("max_autotuen", "max_autotune"),
        ("triton_cudagraphs", "triton.cudagraphs"),
    ],
)
def test_a_near_miss_names_the_right_option(given, meant):
    message = f"no option `{given}`. Did you mean `{meant}`"
    with pytest.raises(ContractError, match=message):
        ContractsBackend(**{given: True})
    with pytest.raises(RuntimeError, match=message):
        run(options={given: True})


def test_the_transform_and_thunder_jit_name_it_too():
    for make in (ContractTransform, ContractsPlugin):
        with pytest.raises(TypeError, match="Did you mean `cuda_graphs`"):
            make(cuda_graph=True)
    for keyword, message in [("executor", "Did you mean `executors`"), ("verify", r"ContractTransform\(verify=")]:
        with pytest.raises(ContractError, match=message):
            thunder.jit(lambda x: x + 1, transforms=[ContractTransform()], **{keyword: True})(torch.ones(2))


def test_another_option_goes_to_thunder_and_warns_unless_something_reads_it():
    class Reader(Transform):
        def transform_traces_pre_prologue(self, *traces, **keywords):
            read.append(get_compile_option("my_tile_size", "The size of a tile."))
            return traces

    read = []
    with pytest.warns(UserWarning, match="`my_tile_size` has no effect"):
        run(options={"my_tile_size": 64})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no effect")
        run(options={"my_tile_size": 64, "transforms": [Reader()], "nv_enable_linear": True})
    assert read == [64]


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mode": "max-autotune"}, (True, True, True)),
        ({"mode": "max-autotune-no-cudagraphs"}, (True, True, True)),
        ({"options": {"epilogue-fusion": False, "triton.cudagraphs": True}}, (False, False, False)),
    ],
)
def test_inductors_modes_and_options_reach_the_fusions(monkeypatch, settings, expected):
    def spy(*args, **kwargs):
        seen.append((config.max_autotune, config.coordinate_descent_tuning, config.epilogue_fusion))
        return inner(*args, **kwargs)

    seen, inner = [], compile_fx.compile_fx_inner
    monkeypatch.setattr(compile_fx, "compile_fx_inner", spy)
    run(backend=ContractsBackend(executors=[inductor_ex]), **settings)
    assert seen == [expected]


@pytest.mark.slow
def test_an_option_of_inductors_that_cannot_apply_is_named():
    with pytest.warns(UserWarning, match="`max_autotune`.* cannot apply.* not among its executors"):
        run(mode="max-autotune")
    with pytest.warns(UserWarning, match="Inductor's `fallback_random`, `freezing` cannot apply"):
        run(options={"fallback_random": True, "freezing": True, "epilogue_fusion": True, "executors": [inductor_ex]})


@pytest.mark.parametrize(("mode", "message"), [("max_autotune", "It takes .*max-autotune"), ("audit", "Pass options=")])
def test_an_unknown_mode_is_refused(mode, message):
    with pytest.raises(RuntimeError, match=message):
        run(mode=mode)


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "has_graphs"), [("max-autotune", True), ("max-autotune-no-cudagraphs", False)])
def test_a_model_trains_under_max_autotune(mode, has_graphs):
    from thunder_contracts import explain

    model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False), torch.nn.GELU()).cuda()
    compiled, x = torch.compile(model, backend=ContractsBackend(), mode=mode), torch.randn(32, 64, device="cuda")
    for _ in range(3):
        actual, expected = (torch.autograd.grad(f(x).sum(), model[0].weight) for f in (compiled, model))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert bool(explain(compiled).graphs) == has_graphs
