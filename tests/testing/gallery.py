"""Small kernels, each with one planted fault of its own kind, which `broken=False` mends.

To count what `check_kernel` and `torch.library.opcheck` find: python tests/testing/gallery.py
"""

import itertools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F

from thunder_contracts import ContractError
from thunder_contracts.testing import check_kernel

GALLERY = {}
KEPT = {}
"""What the kernels with state keep between calls."""
ROWS = {"x": "rows n"}
_numbers = itertools.count()


def matrix():
    return (torch.randn(4, 24),)


def twice(x):
    return x * 2


@dataclass
class Entry:
    kernel: Callable
    finding: str
    reference: Callable = twice
    example: Callable = matrix
    options: dict = field(default_factory=dict)
    fake: Callable = lambda broken, x, *rest: x.new_empty(x.shape)
    backward: Callable | None = None

    def operator(self, broken):
        """Return the kernel as a `torch.library` operator, which both checkers take."""
        names = ["x", "y"][: len(self.example())]
        schema, kernel = f"({', '.join(f'Tensor {name}' for name in names)}) -> Tensor", self.kernel
        op = torch.library.custom_op(
            f"gallery::op{next(_numbers)}", lambda *args: kernel(broken, *args), mutates_args=(), schema=schema
        )
        op.register_fake(partial(self.fake, broken))
        if self.backward:
            op.register_autograd(
                partial(self.backward, broken), setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
            )
        return op

    def check(self, broken):
        torch.manual_seed(0)
        KEPT.clear()
        check_kernel(self.operator(broken), [self.example()], reference=self.reference, **self.options)


def planted(finding, **terms):
    return lambda kernel: GALLERY.update({kernel.__name__: Entry(kernel, finding, **terms)})


def dense(x):
    return x.contiguous()


@planted("differs from the reference")
def wrong_constant(broken, x):
    return dense(x * (2.01 if broken else 2))


@planted("differs from the reference", reference=lambda x: x.softmax(-1), example=lambda: (torch.randn(4, 24) * 60,))
def softmax_overflows(broken, x):
    weights = (x if broken else x - x.amax(-1, True)).exp()
    return dense(weights / weights.sum(-1, True))


@planted("differs from the reference", example=lambda: (torch.randn(4, 24) * torch.tensor([[1e4], [1], [1], [1e-3]]),))
def small_values_flushed(broken, x):
    return dense(torch.where(x.abs() < 5e-3 * broken, 0, x * 2))


@planted("differs from the reference", reference=lambda x: x.cumsum(-1))
def accumulates_in_half(broken, x):
    return dense((x.bfloat16() if broken else x).cumsum(-1).to(x.dtype))


@planted("uninitialised memory in 96 of 96")
def output_unwritten(broken, x):
    out = x.new_empty(x.shape)
    (x.new_empty(x.shape) if broken else out).copy_(x * 2)
    return out


@planted("uninitialised memory in 48 of 96")
def output_half_written(broken, x):
    out, rows = x.new_empty(x.shape), len(x) // (1 + broken)
    out[:rows] = x[:rows] * 2
    return out


@planted("is NaN", reference=None, example=lambda: (torch.randn(4, 24) * torch.arange(4)[:, None],))
def zero_row_divided_by_its_norm(broken, x):
    return dense(x / (x.norm(dim=-1, keepdim=True) + 1e-6 * (not broken)))


@planted("past the end")
def write_past_the_output(broken, x):
    out = x.new_empty(x.shape)
    if broken and out.untyped_storage().nbytes() > out.nbytes:  # A real kernel would not ask.
        out.as_strided((out.numel() + 1,), (1,)).zero_()
    return out.copy_(x * 2)


@planted("outside its tensors")
def write_before_the_input(broken, x):
    if broken and x.storage_offset():
        x.data.as_strided((1,), (1,), x.storage_offset() - 1).zero_()
    return dense(x * 2)


@planted("meta function says", fake=lambda broken, x: x.new_empty(x.shape[::-1] if broken else x.shape))
def meta_lies_about_the_shape(broken, x):
    return dense(x * 2)


@planted("meta function says", fake=lambda broken, x: x.new_empty(x.shape, dtype=torch.half if broken else None))
def meta_lies_about_the_dtype(broken, x):
    return dense(x * 2)


@planted("shares memory", reference=torch.clone)
def returns_its_input(broken, x):
    return x if broken else x.clone(memory_format=torch.contiguous_format)


@planted("changed `x`")
def scribbles_on_its_input(broken, x):
    out = dense(x * 2)
    x.data[0, :broken] = 0
    return out


@planted("require gradients, it changed `x`")
def writes_only_under_requires_grad(broken, x):
    out = dense(x * 2)
    x.data[0, : broken and x.requires_grad] = 0
    return out


@planted("are one tensor", reference=torch.sub, example=lambda: (*matrix(), *matrix()))
def borrows_one_argument_while_it_reads_the_other(broken, x, y):
    borrows = broken and x.is_contiguous()
    scratch = x.data.neg_() if borrows else -x
    out = -(scratch + y)
    scratch.neg_()
    return dense(out)


@planted("results differ")
def assumes_row_major(broken, x):
    return (x.as_strided(x.shape, (x.size(1), 1)) if broken else dense(x)) * 2


@planted("offset of")
def assumes_an_aligned_pointer(broken, x):
    return dense((x.as_strided(x.shape, x.stride(), x.storage_offset() // 4 * 4) if broken else x) * 2)


@planted("crashed")
def crashes_on_a_broadcast(broken, x):
    return os.abort() if broken and 0 in x.stride() else dense(x * 2)


@planted("`rows` is 1\\.", options={"vary": ROWS})
def squeezes_a_single_row(broken, x):
    return dense((x.squeeze(0) if broken else x) * 2)


@planted("`n` is [13]\\.", options={"vary": ROWS})
def drops_an_odd_tail(broken, x):
    out, columns = x.new_zeros(x.shape), x.size(1) // 2 * 2 if broken else x.size(1)
    out[:, :columns] = x[:, :columns] * 2
    return out


@planted("`n` is 1025", reference=lambda x: x - x.mean(-1, True), options={"vary": ROWS})
def reduces_over_one_block(broken, x):
    return dense(x - x[:, : 1024 if broken else None].sum(-1, True) / x.size(1))


@planted("pass 32 bits", options={"vary": ROWS})
def offsets_wrap(broken, x):
    rows = torch.arange(len(x))
    return dense(x[torch.where((rows * x.stride(0)).int() < 0, 0, rows) if broken else rows] * 2)


@planted(
    "differs from the reference",
    reference=lambda x, y: F.cross_entropy(x, y, reduction="none"),
    example=lambda: (*matrix(), torch.tensor([3, -100, 23, 0])),
    options={"vary": {"x": "rows n", "y": "rows"}, "keep": "y"},
    fake=lambda broken, x, y: x.new_empty(len(x)),
)
def counts_ignored_labels(broken, x, y):
    losses = x.logsumexp(-1) - x.gather(1, y.clamp_min(0)[:, None])[:, 0]
    return losses if broken else losses.where(y >= 0, 0)


@planted(
    "gradient of `x`", reference=torch.sin, backward=lambda broken, ctx, g: g * (ctx.saved_tensors[0] + broken).cos()
)
def wrong_gradient(broken, x):
    return dense(x.sin())


@planted(
    "gradient is transposed", backward=lambda broken, ctx, g: (g.as_strided(g.shape, (24, 1)) if broken else g) * 2
)
def backward_assumes_row_major(broken, x):
    return dense(x * 2)


@planted("changed the incoming gradient", backward=lambda broken, ctx, g: g.mul_(2).clone() if broken else g * 2)
def backward_overwrites_its_gradient(broken, x):
    return dense(x * 2)


@planted(
    "throughout", reference=lambda x: F.rms_norm(x, (24,), eps=1e-6), example=lambda: (torch.randn(4, 24).bfloat16(),)
)
def divides_by_one_too_few(broken, x):
    return dense((x.float() * (x.float().square().sum(-1, True) / (24 - broken) + 1e-6).rsqrt()).to(x.dtype))


def spoiling_backward(broken, ctx, gradient):
    (x,) = ctx.saved_tensors
    return gradient * (x.data.cos_() if broken else x.cos())


@planted("a second time", reference=torch.sin, backward=spoiling_backward)
def backward_overwrites_what_was_saved(broken, x):
    return dense(x.sin())


def row_maximum(x):
    return x.amax(-1)


def one_for_each_row(broken, x, *rest):
    return x.new_empty(len(x))


@planted("`x` is all negative", reference=row_maximum, fake=one_for_each_row)
def masked_lanes_read_as_zero(broken, x):
    return F.pad(x, (0, 8), value=0 if broken else -torch.inf).amax(-1)


@planted("has a large mean", reference=lambda x: x.var(-1, correction=0), fake=one_for_each_row)
def variance_cancels(broken, x):
    centred = x if broken else x - x.mean(-1, True)
    return centred.square().mean(-1) - centred.mean(-1).square()


@planted("`x` is large,|large mean", reference=F.softplus)
def softplus_overflows(broken, x):
    return dense(x.exp().log1p() if broken else x.clamp_min(0) + (-x.abs()).exp().log1p())


@planted("`x` is (very )?small", reference=torch.expm1)
def loses_what_is_small_beside_one(broken, x):
    return dense(x.exp() - 1 if broken else x.expm1())


@planted("`x` has zeros", reference=lambda x: torch.sinc(x / torch.pi))
def divides_zero_by_zero(broken, x):
    return dense(x.sin() / x if broken else torch.where(x == 0, 1, x.sin() / x))


def shared_among_ties(broken, ctx, gradient):
    (x,) = ctx.saved_tensors
    chosen = x == x.amax(-1, True) if broken else F.one_hot(x.argmax(-1), x.size(1))
    return gradient[:, None] * chosen


@planted("gradient of `x`", reference=row_maximum, fake=one_for_each_row, backward=shared_among_ties)
def each_tie_gets_the_whole_gradient(broken, x):
    return x.amax(-1)


@planted(
    "`y` (has )?repeats",
    reference=lambda x, y: torch.zeros_like(x).index_add(0, y, x),
    example=lambda: (*matrix(), torch.tensor([2, 0, 3, 1])),
)
def a_repeated_index_is_stored_and_not_added(broken, x, y):
    out = x.new_zeros(x.shape)
    for row, index in zip(x, y):
        out[index] = row if broken else out[index] + row
    return out


@planted("has minus infinity", reference=lambda x: x.logsumexp(-1), fake=one_for_each_row)
def first_block_is_all_masked(broken, x):
    top, total = x.new_full((len(x),), -torch.inf), 0
    for block in x.split(8, -1):
        new = torch.maximum(top, block.amax(-1))
        shift = new if broken else new.nan_to_num(neginf=0)
        top, total = new, total * (top - shift).exp() + (block - shift[:, None]).exp().sum(-1)
    return top + total.log()


@planted("passes the NaN on", reference=F.relu)
def nan_vanishes(broken, x):
    return dense(torch.where(x > 0, x, 0) if broken else torch.where(x < 0, 0, x))


@planted("`y` has changed in place", reference=torch.mul, example=lambda: (*matrix(), torch.randn(24)))
def packed_weight_outlives_a_step(broken, x, y):
    if not broken or KEPT.get("weight") is not y:
        KEPT.update(weight=y, packed=y.clone())
    return dense(x * KEPT["packed"])


@planted("taken the address of `y`", reference=torch.mul, example=lambda: (*matrix(), torch.randn(24)))
def cache_is_keyed_by_address(broken, x, y):
    key = y.data_ptr(), y._version, y.stride()
    if key not in KEPT or y._version:  # While the cache holds a tensor, no other gets its address.
        KEPT[key] = y.clone(), None if broken else y
    return dense(x * KEPT[key][0])


@planted("called again after example 0, where `n`", reference=None, options={"vary": {"x": "_ n"}})
def table_is_left_from_a_longer_call(broken, x):
    KEPT["longest"] = max(KEPT.get("longest", 0) * broken, x.size(1))
    return dense(x + torch.arange(x.size(1)) / KEPT["longest"])


@planted("of an earlier call has changed")
def recycles_an_earlier_result(broken, x):
    if broken and KEPT.get("owner") is x:
        return KEPT["result"].data.copy_(x * 2)
    KEPT.update(owner=x, result=dense(x * 2))
    return KEPT["result"]


def asks_about_the_wrong_argument(broken, ctx, gradient):
    x, y = ctx.saved_tensors
    return gradient * y if ctx.needs_input_grad[broken] else None, (gradient * x).sum(0)


@planted(
    "only `x` needs a gradient",
    reference=torch.mul,
    example=lambda: (*matrix(), torch.randn(24)),
    backward=asks_about_the_wrong_argument,
)
def frozen_weight_stops_the_gradient(broken, x, y):
    return dense(x * y)


@planted("gradient is expanded", backward=lambda broken, ctx, g: g * (2 if any(g.stride()) or not broken else 0))
def backward_takes_a_stride_of_zero_for_no_gradient(broken, x):
    return dense(x * 2)


@planted("gradient is zero", backward=lambda broken, ctx, g: g / g.abs().max() * g.abs().max() * 2 if broken else g * 2)
def backward_scales_by_its_largest_gradient(broken, x):
    return dense(x * 2)


def reads_the_latest_call(broken, ctx, gradient):
    return gradient * (KEPT["latest"] if broken else ctx.saved_tensors[0]).cos()


@planted("another call comes between", reference=torch.sin, backward=reads_the_latest_call)
def saves_in_a_global(broken, x):
    KEPT["latest"] = x.clone()
    return dense(x.sin())


def opcheck_finds(entry, broken):
    """It gets the same example, once as it is and once with gradients where the operator has them."""
    for trains in {False, bool(entry.backward)}:
        args = tuple(t.requires_grad_(trains and t.is_floating_point()) for t in entry.example())
        if any(
            found != "SUCCESS"
            for found in torch.library.opcheck(entry.operator(broken), args, raise_exception=False).values()
        ):
            return True
    return False


if __name__ == "__main__":
    ours, theirs = (
        [],
        [name for name, entry in GALLERY.items() if opcheck_finds(entry, True) > opcheck_finds(entry, False)],
    )
    for name, entry in GALLERY.items():
        try:
            entry.check(True)
        except ContractError:
            ours.append(name)
    print(f"Of {len(GALLERY)}, check_kernel finds {len(ours)}, and opcheck {len(theirs)}: {', '.join(theirs)}")
    sys.exit(len(ours) < len(GALLERY))
