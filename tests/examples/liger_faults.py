"""What `check_kernel` finds in Liger's kernels. docs/checking.md lists the faults.

Without a GPU: TRITON_INTERPRET=1 python tests/examples/liger_faults.py [NAME ...]
"""

import sys
import warnings
from functools import partial, wraps
from importlib import import_module

import torch
import torch.nn.functional as F
import triton.language as tl
from liger_checks import DEVICE, complete_the_interpreter, randn

from thunder_contracts import ContractError
from thunder_contracts.testing import check_kernel

ROWS = {"x": "rows n"}
AFFINE = {"x": "rows n", "weight bias": "n"}


def liger(module, name):
    return getattr(import_module(f"liger_kernel.ops.{module}"), name).apply


class Owned(torch.autograd.Function):
    """Hands on a dense copy, in both passes. Liger computes in place by design, and says so."""

    forward = staticmethod(lambda ctx, x: x.clone(memory_format=torch.contiguous_format))
    backward = staticmethod(lambda ctx, gradient: gradient.clone(memory_format=torch.contiguous_format))


class Anew(torch.autograd.Function):
    """Runs forward again for each backward, so that a kernel which spoils what it saved is tried further."""

    @staticmethod
    def forward(ctx, kernel, *tensors):
        ctx.kernel, ctx.tensors = kernel, tensors
        return kernel(*tensors)

    @staticmethod
    def backward(ctx, gradient):
        given = [tensor.detach().requires_grad_(flag) for tensor, flag in zip(ctx.tensors, ctx.needs_input_grad[1:])]
        with torch.enable_grad():
            ctx.kernel(*given).backward(gradient)
        return None, *(tensor.grad for tensor in given)


def owned(module, name, *args):
    result = liger(module, name)(*(Owned.apply(arg) if torch.is_tensor(arg) else arg for arg in args))
    return Owned.apply(result[0] if isinstance(result, tuple) else result)


def group_norm(x, weight, bias):
    return owned("group_norm", "LigerGroupNormFunction", x, weight, bias, 4, 2, 1e-5)


def layer_norm(x, weight, bias):
    return owned("layer_norm", "LigerLayerNormFunction", x, weight, bias, 1e-5)


def rms_norm(x, weight):
    return owned("rms_norm", "LigerRMSNormFunction", x, weight, 1e-6)


def add_and_rms_norm(x, y, weight):
    return owned("fused_add_rms_norm", "LigerFusedAddRMSNormFunction", x, y, weight, 1e-6)


def softmax(x):
    return owned("softmax", "LigerSoftmaxFunction", x)


def sparsemax(x):
    return owned("sparsemax", "LigerSparsemaxFunction", x, -1)


def relu_squared(x):
    return owned("relu_squared", "LigerReLUSquaredFunction", x)


def swiglu(x, y):
    return owned("swiglu", "LigerSiLUMulFunction", x, y)


def geglu(x, y):
    return owned("geglu", "LigerGELUMulFunction", x, y)


def cross_entropy(x, labels):
    return owned("cross_entropy", "LigerCrossEntropyFunction", x, labels, None)


def kl_divergence(x, y):
    return owned("kl_div", "LigerKLDivLossFunction", x, y.detach())


def total_variation(x, y):
    return owned("tvd", "LigerTVDLossFunction", x, y.detach())


def eager_sparsemax(x):
    x = x - x.amax(-1, True)
    ranks = torch.arange(1, x.shape[-1] + 1, device=x.device)
    return (x - ((x.sort(descending=True).values.cumsum(-1) - 1) / ranks).amax(-1, True)).relu()


def cases():
    x, y, weight, bias, pair = randn(4, 24), randn(4, 24), randn(24), randn(24), {"x y": "rows n"}
    labels = torch.tensor([1, -100, 0, 2], device=DEVICE)
    return {
        group_norm: (
            (randn(2, 4, 6), randn(4), randn(4)),
            lambda x, w, b: F.group_norm(x, 2, w, b),
            {"x": "batch _ n"},
        ),
        layer_norm: ((x, weight, bias), lambda x, w, b: F.layer_norm(x, w.shape, w, b), AFFINE),
        rms_norm: ((x, weight), lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), {**ROWS, "weight": "n"}),
        add_and_rms_norm: (
            (x, y, weight),
            lambda x, y, w: F.rms_norm(x + y, w.shape, w, 1e-6),
            {**pair, "weight": "n"},
        ),
        softmax: ((x,), partial(F.softmax, dim=-1), ROWS),
        sparsemax: ((x,), eager_sparsemax, ROWS),
        relu_squared: ((x,), lambda x: x.relu().square(), ROWS),
        swiglu: ((x, y), lambda x, y: F.silu(x) * y, pair),
        geglu: ((x, y), lambda x, y: F.gelu(x, approximate="tanh") * y, pair),
        cross_entropy: ((x, labels), F.cross_entropy, {**ROWS, "labels": "rows"}),
        kl_divergence: (
            (x.log_softmax(1), y.softmax(1)),
            lambda x, y: F.kl_div(x, y.detach(), reduction="batchmean"),
            pair,
        ),
        total_variation: ((x.softmax(1), y.softmax(1)), lambda x, y: (x - y.detach()).abs().sum() / 2 / len(x), pair),
    }


def findings(kernel):
    """Yield each finding. After one on a kind of value or on a second backward, check again without that."""
    example, reference, vary = cases()[kernel]
    exclude = {}
    while True:
        try:
            check_kernel(kernel, [example], reference=reference, vary=vary, exclude=exclude)
            return
        except ContractError as error:
            finding, _, way_out = str(error).partition("To reproduce")[0].partition(" If that is outside")
        yield finding
        if way_out:
            name, kind = way_out.split('"')[1:4:2]
            exclude[name] = f"{exclude.get(name, '')} {kind}"
        elif "a second time" in finding:
            kernel = anew(kernel)
        else:
            return


def anew(kernel):
    return wraps(kernel)(lambda *tensors: Anew.apply(kernel, *tensors))


def prepare():
    """Triton's interpreter has no `libdevice`."""
    warnings.simplefilter("ignore")
    if DEVICE == "cpu":
        complete_the_interpreter()
        for module in ("group_norm", "layer_norm", "fused_add_rms_norm", "geglu"):
            vars(import_module(f"liger_kernel.ops.{module}")).update(rsqrt=lambda x: tl.rsqrt(x), tanh=interpreted_tanh)


def interpreted_tanh(x):
    result = x + 0.0
    result.handle.data = torch.from_numpy(x.handle.data).tanh().numpy()
    return result


if __name__ == "__main__":
    prepare()
    for kernel in cases():
        if kernel.__name__ in (sys.argv[1:] or [kernel.__name__]):
            torch.manual_seed(0)
            print(*list(findings(kernel)) or [f"{kernel.__name__} passes."], sep="\n", flush=True)
