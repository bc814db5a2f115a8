"""`check_contract` on the contracts of torch, of fusions and of custom operators, on each device."""

import pytest
import thunder
import torch
from support import assert_needed, built, double
from thunder.core.proxies import TensorProxy
from thunder.executors import torchex
from thunder.executors.custom_op_ex import custom_op_ex
from thunder.torch.custom_op import _register_custom_op

from thunder_contracts import capturable
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.builtin import builtin_contracts
from thunder_contracts.contracts.registry import contract_of
from thunder_contracts.plan.call import Call
from thunder_contracts.plan.conditions import not_captured_because
from thunder_contracts.testing import check_contract, sandbox

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
on_each_device = pytest.mark.parametrize("device", ["cpu", GPU])

EXAMPLES = {
    "sin": lambda x: (x,),  # For the contract of any other operator.
    "chunk": lambda x: (x, 2, 1),
    "diagonal": lambda x: (x, 0, 0, 1),
    "expand": lambda x: (x[:1], (3, 4, 2)),
    "movedim": lambda x: (x, 0, 2),
    "permute": lambda x: (x, (2, 0, 1)),
    "select": lambda x: (x, 1, 2),
    "split": lambda x: (x, 3, 1),
    "squeeze": lambda x: (x[:1], 0),
    "tensor_split": lambda x: (x, 3, 1),
    "torch_slice_prim_impl": lambda x: (x, [0, 1, 0], [3, 3, 2], [1, 1, 1]),
    "transpose": lambda x: (x, 0, 1),
    "unbind": lambda x: (x, 0),
    "unsqueeze": lambda x: (x, 1),
    "view_as_real": lambda x: (x.cfloat(),),
    "flatten": lambda x: (x, 0, 1),
    "reshape": lambda x: (x, (6, 4)),
    "torch_prims_reshape_impl": lambda x: (x, (6, 4)),
    "bmm": lambda x: (x, x.mT),
    "linear": lambda x: (x, x[0], x[0, :, 0]),
    "matmul": lambda x: (x, x[0].T),
    "view": lambda x: (x, 6, 4),
    "view_as": lambda x: (x, x.reshape(6, 4)),
    "bitcast": lambda x: (x.reshape(3, 8), thunder.dtypes.float64),
    "view_as_complex": lambda x: (x,),
    "__getitem__": lambda x: (x, (1, slice(1, 3))),
    "contiguous": lambda x: (x,),
    "shallow_copy": lambda x: (x,),
    "update_aliases": lambda x: ((x, x + 1),),
    "copy_": lambda x: (x, x + 1),
    "torch_nll_loss_backward_impl": lambda x: (x.sum(), x[0], x[0].argmax(1), None, "mean", -100, x.sum()),
}
CONSTRUCTORS = {"arange", "empty", "full", "ones", "rand", "randint", "randn", "uniform", "zeros"}
"""These take no tensor, so there is no layout to vary."""


def example(name, device):
    op = torchex.diagonal if name == "diagonal" else torchex.ex.opmap[name]  # `linalg` has one of that name too.
    kwargs = {"grad_enabled": False} if name == "copy_" else {}
    return op, EXAMPLES[name](torch.randn(3, 4, 2, device=device)), kwargs


def test_each_of_torchs_contracts_has_an_example():
    named = {name for name, found in builtin_contracts("torch").items() if name and found}
    collectives = {
        f"torch_{name}_prim_impl" for name in ("all_gather", "all_reduce", "broadcast", "reduce_scatter", "wait")
    }
    assert named - collectives - CONSTRUCTORS == EXAMPLES.keys() - {"sin"}


@on_each_device
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_one_of_torchs_contracts_holds(name, device):
    op, args, kwargs = example(name, device)
    check_contract(op, *args, **kwargs)


@on_each_device
@pytest.mark.parametrize(
    ("name", "argument"), {"view": "a", "view_as": "a", "bitcast": "src", "view_as_complex": "a"}.items()
)
def test_it_fails_without_its_need(monkeypatch, name, argument, device):
    op, args, _ = example(name, device)
    assert_needed(monkeypatch, op, argument, *args)


@on_each_device
@pytest.mark.slow
def test_a_custom_operator_defined_here(monkeypatch, device):
    # On the CPU too, send it to a new interpreter as for a GPU.
    monkeypatch.setattr(sandbox, "_uses_cuda", lambda example: True)
    options = {"mutates_args": (), "schema": "(Tensor x) -> Tensor", "tags": (torch.Tag.needs_contiguous_strides,)}
    defined = torch.library.custom_op(f"checked::double_{device}", double, **options)
    defined.register_fake(lambda x: x.new_empty(x.shape))
    _register_custom_op(defined)
    op, x = custom_op_ex.opmap[f"checked_double_{device}"], torch.randn(3, 4, device=device)
    check_contract(op, x)
    assert_needed(monkeypatch, op, "args[0]", x)


def fusion_as_operator(kernels, function, executor, x):
    """Return an operator that calls the one fusion made of `function`, with what the built-in contract says of it.

    A fusion cannot be sent to another process, so the operator builds it again there.
    """

    def fusion(x):
        trace = built(thunder.jit(function, executors=[executor]), x)
        (bsym,) = (bsym for bsym in trace.bound_symbols if bsym.sym.is_fusion)
        return bsym

    made = []

    def kernel(x):
        torch._dynamo.config.recompile_limit = 100
        made[:] = made or [_thunder.implementation_of(fusion(x))]
        return tuple(made[0](x))

    call = Call(bsym := fusion(x), contract_of(bsym.sym))
    assert not_captured_because(call) is None
    shapes = [tuple(output.shape) for output in bsym.output]
    return kernels.add(
        kernel,
        meta=lambda x: tuple(TensorProxy(like=x, shape=shape) for shape in shapes),
        needs={demand.slot: demand.requirement for demand in call.demands},
        gives=[promise.given for promise in call.promises],
        writes=sorted(call.written),
        capture=capturable,
    ).symbol


@pytest.mark.gpu
@pytest.mark.parametrize("executor", [pytest.param("nvfuser", marks=pytest.mark.nvfuser), "torchcompile"])
@pytest.mark.parametrize("function", [lambda x: (x * 2).sin(), lambda x: x.relu_()], ids=["pure", "in place"])
def test_a_fusion_keeps_its_executors_contract(kernels, executor, function):
    x = torch.randn((4, 32) if executor == "nvfuser" else 32, device="cuda")
    check_contract(fusion_as_operator(kernels, function, executor, x), x)


@pytest.mark.gpu
@pytest.mark.nvfuser
def test_nvfusers_in_place_update_needs_a_dense_target(kernels, monkeypatch):
    x = torch.randn(4, 32, device="cuda")
    assert_needed(monkeypatch, fusion_as_operator(kernels, lambda x: x.relu_(), "nvfuser", x), "x", x)
