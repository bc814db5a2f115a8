"""`check_kernel` finds each planted fault, and passes kernels that are right."""

import re
import textwrap
import time
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from gallery import GALLERY
from support import raw
from thunder.core.proxies import TensorProxy
from thunder.core.transforms import get_grad, put_grad

from thunder_contracts import ContractError, contiguous, disjoint_from, fresh, progress, unsupported
from thunder_contracts.testing import check_contract, check_kernel, sandbox

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", GALLERY)
def test_the_fault_is_found_and_the_mended_twin_passes(name):
    with pytest.raises(ContractError, match=GALLERY[name].finding):
        GALLERY[name].check(broken=True)
    GALLERY[name].check(broken=False)


def by_hand_gelu(x):
    return (0.5 * x.float() * (1 + torch.erf(x.float() / 2**0.5))).to(x.dtype)


def by_hand_layer_norm(x):
    centred = x.float() - x.float().mean(-1, True)
    return (centred * (centred.square().mean(-1, True) + 1e-5).rsqrt()).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (by_hand_gelu, F.gelu),
        (by_hand_layer_norm, lambda x: F.layer_norm(x, x.shape[-1:])),
        (lambda x: x.float().flip(-1).cumsum(-1)[:, -1].to(x.dtype), lambda x: x.sum(-1)),
        (lambda x: (x[:, None].float() * x[None, :2].float()).sum(-1).to(x.dtype), lambda x: x @ x[:2].t()),
        (lambda x: x * (torch.rand(x.shape) < 0.5) * 2, lambda x: F.dropout(x, 0.5)),
        (lambda x: torch.mul(x, 2, out=torch.empty_like(x)), lambda x: x * 2),
    ],
)
def test_another_order_of_rounding_or_other_random_numbers_are_no_fault(kernel, reference, dtype):
    check_kernel(kernel, [(torch.randn(8, 48).mul(3).to(dtype),)], reference=reference, vary={"x": "_ n"})


@pytest.mark.parametrize("factor", [2, 3])
def test_a_symbols_gradient_rule_is_checked_on_every_example(kernels, factor):
    op = kernels.doubler().symbol

    def rule(x):
        put_grad(x, get_grad(out := op(x)) * (factor if x.ndim == 1 else 2))
        return out

    kernels.executor.register_implementation(op, op, grad_transform=rule)
    check = lambda: check_kernel(op, [(torch.randn(3, 4),), (torch.randn(5),)], reference=lambda x: x * 2)  # noqa: E731
    if factor == 2:
        check()
    else:
        with pytest.raises(ContractError, match=r"on example 1.*gradient of `x`"):
            check()


def test_check_contract_gains_what_makes_a_contract_untrue_and_no_more(kernels):
    def copy(out, x):
        out.zero_().add_(x)

    tensors, meta = torch.randn(2, 3, 4), lambda out, x: None
    check_contract(kernels.add(copy, meta, writes="out", needs={"x": disjoint_from("out")}).symbol, *tensors)
    check_contract(kernels.add(lambda x: x.new_empty(x.shape), gives=fresh).symbol, tensors[0])
    for op, args, message in [
        (kernels.add(copy, meta, writes="out"), tensors, "are one tensor"),
        (kernels.add(lambda x: x.mul_(1 + x.requires_grad) * 1, gives=fresh), tensors[:1], "require gradients"),
        (
            kernels.add(lambda x: torch.where(x < 1, raw(x).nan_to_num(0).clamp(0, 1e-3), x), gives=fresh),
            [torch.tensor([[1e4, 1e-4], [2e-4, 3e-4]])],
            "differ",
        ),
    ]:
        with pytest.raises(ContractError, match=message):
            check_contract(op.symbol, *args)


def test_values_that_the_contract_refuses_are_not_tried(kernels):
    def unique(x):
        assert len(x.unique()) == x.numel()
        return x * 2

    repeats = unsupported("values repeat", if_values=lambda x: len(x.unique()) < x.numel())
    op = kernels.add(unique, gives=fresh, refuses=repeats).symbol
    check_kernel(op, [(torch.randn(3, 4),)], vary={"x": "rows _"})
    with pytest.raises(ContractError, match="values repeat"):
        check_contract(op, torch.ones(3, 4))


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


def test_named_tuples_go_in_and_out_and_a_traceback_is_kept(kernels):
    def swap(pair):
        return Pair(pair.second + 1, pair.first.view(-1).view(3, 4) + 1)

    example, meta = (Pair(*torch.randn(2, 3, 4)),), lambda pair: tuple(TensorProxy(like=t) for t in pair)
    check_kernel(kernels.add(swap, meta, needs={"pair": contiguous}).symbol, [example])
    with pytest.raises(ContractError, match=r'(?s)`pair\[0\]` has.*test_check_kernel.py", line \d+, in swap'):
        check_kernel(swap, [example])


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        ([torch.ones(2)], {}, "each a tuple"),
        ([], {}, "list of examples"),
        ([(torch.ones(2, 3),)], {"vary": {"x": "n"}}, "names 1 axes"),
        ([(torch.ones(2, 3),)], {"vary": {"x": "n n"}}, "both 2 and 3"),
        ([(torch.ones(2),)], {"keep": "labels"}, "not an argument"),
        ([(torch.ones(2),)], {"exclude": "nans"}, "Did you mean `nan`"),
        ([(torch.ones(2),)], {"exclude": {"y": "nan"}}, "not an argument"),
        ([(torch.ones(2),)], {"reference": lambda x: 1 / 0}, "reference raised"),
    ],
)
def test_misuse_gets_a_clear_error(examples, options, message):
    with pytest.raises(ContractError, match=message):
        check_kernel(lambda x: x * 2, examples, **options)


class Halves(torch.autograd.Function):
    """Its backward takes a result that is not used for one whose gradient is ones."""

    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return 2 * (1 if first is None else first) + 3 * (1 if second is None else second)


def halves(x):
    return Halves.apply(x)


def one_pass_variance(x):
    x = x.contiguous()
    return x.square().mean(-1) - x.mean(-1).square()


def drops_nan(x):
    return x.nan_to_num(0, torch.inf, -torch.inf).detach() * 2


def row_major_only(x):
    return raw(x).detach() * 2


def in_a_dict(x):
    return {"mean": x.mean(-1).detach(), "variance": one_pass_variance(x).detach()}


def indices_first(x):
    return torch.arange(len(x)), x.detach() * 2 + (x - x.detach())


TABLES = {}


def keeps_its_first_table(x):
    return x.detach() + TABLES.setdefault(x.dtype, x.shape[1])


RERUN = [
    (in_a_dict, lambda x: {"mean": x.mean(-1), "variance": x.var(-1, correction=0)}, "large mean"),
    (indices_first, lambda x: (torch.arange(len(x)), x * 2), "gradient of `x`"),
    (halves, lambda x: (x * 2, x * 3), "starts only from output 0"),
    (one_pass_variance, lambda x: x.var(-1, correction=0), "large mean"),
    (drops_nan, lambda x: torch.mul(x, 2), "NaN"),
    (row_major_only, lambda x: torch.mul(x, 2), "results differ"),
]


@pytest.mark.parametrize(("kernel", "reference", "problem"), RERUN)
def test_a_finding_is_shrunk_to_a_test_that_fails_until_the_kernel_is_mended(kernel, reference, problem):
    with pytest.raises(ContractError, match=problem) as raised:
        check_kernel(kernel, [(torch.randn(40, 300),)], reference=reference, vary={"x": "rows n"})
    source, names = textwrap.dedent(str(raised.value).partition("To reproduce:")[2]), {}
    assert len(source) < 700
    exec(source, names)
    test = names[f"test_{kernel.__name__}"]
    with pytest.raises((AssertionError, ContractError)):
        test()
    names[kernel.__name__] = reference
    test()


def test_a_fault_that_takes_earlier_calls_is_not_shown_as_one_of_a_single_call():
    with pytest.raises(ContractError, match=r"(?s)other calls have come before.*check_kernel\(keeps_its_first_table"):
        check_kernel(
            keeps_its_first_table, [(torch.randn(2, 5),)], reference=lambda x: x + x.shape[1], vary={"x": "_ n"}
        )


def test_the_test_names_an_autograd_function():
    with pytest.raises(ContractError, match=r"results = Halves.apply\("):
        check_kernel(Halves.apply, [(torch.randn(2, 3),)], reference=lambda x: (x * 2, x * 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gradient_that_is_zero_but_for_rounding_is_no_fault(dtype):
    def fused(q, k, v):
        return F.scaled_dot_product_attention(*(t.clone(memory_format=torch.contiguous_format) for t in (q, k, v)))

    def reference(q, k, v):
        q, k, wide = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in (q, k, v))
        return ((q @ k.mT / 4).softmax(-1) @ wide).to(v.dtype)

    example = tuple(torch.randn(3, 1, 2, 8, 16).to(dtype))
    check_kernel(fused, [example], reference=reference, vary={"k v": "_ _ n _"}, exclude="nan infinite")


def test_a_finding_says_how_to_put_its_values_outside_the_domain():
    def check(**options):
        check_kernel(lambda x: x.detach().square().sqrt(), [(torch.rand(3, 4) + 1,)], reference=lambda x: x, **options)

    with pytest.raises(ContractError, match=re.escape('exclude={"x": "negative"}')):
        check()
    check(exclude={"x": "negative large_mean"})
    check(exclude="negative large_mean")


def test_a_cache_that_leaves_out_a_float_is_found():
    def kernel(x, scale):
        return x.detach() * scales.setdefault(x.dtype, scale)

    scales, example = {}, (torch.randn(3, 4), 0.5)
    with pytest.raises(ContractError, match=r"(?s)where `scale` is 0.375.*check_kernel\(kernel, \[\(x, 0.5\)\]"):
        check_kernel(kernel, [example], reference=torch.mul)
    check_kernel(kernel, [example], reference=torch.mul, keep="scale")


def test_a_slow_kernel_gets_smaller_sizes_and_is_not_called_hung(monkeypatch, caplog, capsys):
    def slow(x):
        assert len(x) < 100
        time.sleep(len(x) / 500)
        return x.detach() * 2

    monkeypatch.setattr(sandbox, "HANG_SECONDS", 1)
    monkeypatch.setattr(progress, "_BETWEEN_LINES", 0.5)
    check_kernel(slow, [(torch.randn(2, 2),)], vary={"x": "rows _"})
    assert "too slow here to be tried where `rows` is 129, or `rows` is 257" in caplog.text
    assert "Checking slow on example 0, where `rows` is 65" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_launch_on_the_default_stream_is_found():
    def kernel(x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return x * 2

    with pytest.raises(ContractError, match="on another stream"):
        check_kernel(kernel, [(torch.randn(4, 8, device="cuda"),)])


@pytest.mark.gpu
def test_the_triton_example_is_right_past_32_bit_offsets():
    from thunder_contracts.examples.triton_scale import scale_op

    example = torch.randn(4, 1024, device="cuda").half(), torch.randn(1024, device="cuda").half()
    check_kernel(scale_op, [example], reference=torch.mul, vary={"x": "rows n", "weight": "n"})


@pytest.mark.gpu
def test_a_fault_past_two_billion_elements_is_found():
    def kernel(x):
        out = x.clone(memory_format=torch.contiguous_format)
        out.view(-1)[2**31 :] = 0
        return out

    with pytest.raises(ContractError, match=r"over 2\*\*31 elements"):
        check_kernel(kernel, [(torch.ones(4, 1024, device="cuda", dtype=torch.int8),)], vary={"x": "rows _"})
