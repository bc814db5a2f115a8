"""The words in which a contract is written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import and_
from typing import Any

import torch

from thunder_contracts.contracts.need import Need, UnmeetableError
from thunder_contracts.errors import ContractError, suggest

ShapeOf = Callable[..., Sequence[int]]


@dataclass(frozen=True)
class Term:
    """One word of a requirement, such as `unit_stride(-1)`."""

    word: str
    args: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        if self.word == "either":
            return " | ".join(map(repr, self.args))
        if not self.args and self.word not in map(_show, _FUNCTIONS):
            return self.word
        if self.word == "aligned":
            return f"aligned({self.args[0]}{'' if self.args[1] else ', strides=False'})"
        return f"{self.word}({', '.join(map(_show, self.args))})"


@dataclass(frozen=True)
class Requirement:
    """What must hold, or is promised, of a tensor. `a & b` is both, and `a | b` is either."""

    terms: tuple[Term, ...] = ()

    def __and__(self, other: Requirement) -> Requirement:
        return Requirement(tuple(dict.fromkeys(self.terms + as_requirement(other, "The right side of `&`").terms)))

    def __rand__(self, other: Requirement) -> Requirement:
        return as_requirement(other, "The left side of `&`") & self

    def __or__(self, other: Requirement) -> Requirement:
        sides = self, as_requirement(other, "The right side of `|`")
        for word in {term.word for side in sides for term in side.terms} & {*_WORDS_WITHOUT_RULE, *PARTNER_WORDS}:
            if word not in DEVICE_WORDS:
                raise ContractError(
                    f"`|` chooses between layouts and devices of one tensor, so it cannot hold `{word}`. Join that "
                    "with `&`, or make `needs` a function that chooses."
                )
        options = dict.fromkeys(option for side in sides for option in side.options())
        return (
            NOTHING if NOTHING in options else next(iter(options)) if len(options) == 1 else _word("either", *options)
        )

    def __ror__(self, other: Requirement) -> Requirement:
        return as_requirement(other, "The left side of `|`") | self

    def __bool__(self) -> bool:
        # `a and b` would quietly drop `a`.
        raise ContractError("Requirements have no truth value. Join them with `&` or `|`, not `and` or `or`.")

    def __repr__(self) -> str:
        bracket = len(self.terms) > 1
        return " & ".join(f"({t!r})" if bracket and t.word == "either" else repr(t) for t in self.terms) or "nothing"

    def options(self) -> list[Requirement]:
        """Return requirements without `|`, of which any one will do."""
        choices = (term.args if term.word == "either" else [Requirement((term,))] for term in self.terms)
        return [reduce(and_, choice, NOTHING) for choice in product(*choices)]

    def args_of(self, word: str) -> list[Any]:
        """Return the arguments of every term with that word."""
        return [arg for term in self.terms if term.word == word for arg in term.args]

    def has(self, word: str) -> bool:
        return any(term.word == word for term in self.terms)

    def resolve(self, ndim: int, evaluate: Callable[[ShapeOf], Sequence[int]]) -> Need:
        """Return the need for a tensor of that rank. What depends on other tensors is left to the caller.

        Raises:
            UnmeetableError: If an axis does not exist.
        """
        shapes = frozenset(tuple(evaluate(shape_of)) for shape_of in self.args_of("expanded_to"))
        ndim = max(map(len, shapes), default=ndim)
        views = frozenset(tuple(evaluate(shape_of)) for shape_of in self.args_of("viewable_as"))
        need = Need(shapes=shapes, views=views)
        for term in self.terms:
            if term.word == "either":
                need &= Need(choices=frozenset({tuple(option.resolve(ndim, evaluate) for option in term.args)}))
            elif term.word not in _WORDS_WITHOUT_RULE:
                need &= _LAYOUT_RULES[term.word](ndim, *term.args)
        return need


def _word(word: str, *args: Any) -> Requirement:
    return Requirement((Term(word, args),))


NOTHING = Requirement()

contiguous = _word("contiguous")
"""Row-major and dense."""

dense = _word("dense")
"""No gaps and no overlap, in any axis order."""

non_overlapping = _word("non_overlapping")
"""No two indices share an address."""

pinned = _word("pinned")
"""In page-locked host memory."""

fresh = _word("fresh")
"""Of an output: it is new memory, shared with no argument."""


def dense_in(*order: int) -> Requirement:
    """Dense, with every axis named in `order`, outermost first."""
    _check_axes("dense_in", order)
    if len(set(order)) < len(order):
        raise ContractError(f"dense_in{order} names an axis twice. Name each axis once, outermost first.")
    return _word("dense_in", *order)


def dense_like(other: str | int) -> Requirement:
    """Dense, with the axes in the order that the argument `other` has when the kernel gets it."""
    return _word("dense_like", _check_reference("dense_like", other))


def same_strides(other: str | int) -> Requirement:
    """With the strides that the argument `other` has when the kernel gets it."""
    return _word("same_strides", _check_reference("same_strides", other))


def disjoint_from(other: str | int) -> Requirement:
    """Sharing no element with the argument `other`."""
    return _word("disjoint_from", _check_reference("disjoint_from", other))


def flattenable(start: int = 0, end: int = -1) -> Requirement:
    """The axes from `start` to `end`, which is included, can be viewed as one."""
    _check_axes("flattenable", (start, end))
    return _word("flattenable", start, end)


def indexable_with(dtype: torch.dtype) -> Requirement:
    """Every element's offset from the first fits the integer type `dtype`."""
    if not isinstance(dtype, torch.dtype) or dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        raise ContractError(f"indexable_with takes an integer type such as torch.int32, not {dtype!r}.")
    return _word("indexable_with", dtype)


def unit_stride(dim: int) -> Requirement:
    """Axis `dim` has stride 1."""
    _check_axes("unit_stride", (dim,))
    return _word("unit_stride", dim)


def aligned(n: int, *, strides: bool = True) -> Requirement:
    """The pointer is a multiple of `n` bytes, and so, unless `strides` is False, is every stride but a unit one."""
    if type(n) is not int or n < 1 or n & (n - 1):
        raise ContractError(f"aligned takes a number of bytes that is a power of two, not {n!r}.")
    return _word("aligned", n, strides)


def no_broadcast(*dims: int) -> Requirement:
    """None of the axes `dims` has stride 0; with none named, no axis at all."""
    _check_axes("no_broadcast", dims)
    return _word("no_broadcast", *dims)


def expanded_to(shape_of: ShapeOf) -> Requirement:
    """The shape is `shape_of(...)`, not one that merely broadcasts to it. `shape_of` takes arguments by name."""
    if not callable(shape_of):
        raise ContractError(f"expanded_to takes a function such as `lambda query: query.shape`, not {shape_of!r}.")
    return _word("expanded_to", shape_of)


def alias_of(other: str | int) -> Requirement:
    """Of an output: it is the argument `other`, or a view of it."""
    return _word("alias_of", _check_reference("alias_of", other))


def same_device(other: str | int) -> Requirement:
    """On the device on which the kernel gets the argument `other`."""
    return _word("same_device", _check_reference("same_device", other))


def same_dtype(other: str | int) -> Requirement:
    """Of the dtype in which the kernel gets the argument `other`."""
    return _word("same_dtype", _check_reference("same_dtype", other))


def on_device(device: str | torch.device) -> Requirement:
    """On `device`. With no index, any device of that type will do."""
    try:
        return _word("on_device", str(torch.device(device)))
    except (RuntimeError, TypeError) as error:
        raise ContractError(f'on_device takes a device such as "cpu" or "cuda:0", not {device!r}.') from error


def viewable_as(shape_of: ShapeOf) -> Requirement:
    """`Tensor.view` accepts the shape `shape_of(...)`."""
    return _word("viewable_as", shape_of)


def padded_to(multiple: int) -> Requirement:
    """Preferred of a matrix product: the innermost size of each operand, and of the result, is such a multiple."""
    return _word("padded_to", multiple)


def same_tensor(position: int) -> Requirement:
    """Of an output: it is the very tensor at `position` among the call's tensor arguments."""
    return _word("same_tensor", position)


sole_unit_stride = _word("sole_unit_stride")
"""At most one axis has stride 1, which a sliding window breaks."""

as_in_eager = _word("as_in_eager")
"""The strides that eager PyTorch would give the tensor. The planner leaves this to `eager_strides`."""

fixed_strides = _word("fixed_strides")
"""The strides and the alignment that the kernel was compiled for. It guards these itself, all at once."""

resolved = _word("resolved")
"""Not a lazily conjugated or negated view. Every kernel needs this without saying so."""

expendable = _word("expendable")
"""Nothing else will read its memory. What an operator `destroys` needs this."""

as_on_meta = _word("as_on_meta")
"""Of an output: where the operator returns a view of a meta tensor, it returns that view of a real one."""

OUTPUT_WORDS = ("fresh", "alias_of", "same_tensor", "as_on_meta")
SHAPE_WORDS = ("expanded_to", "viewable_as")
DEVICE_WORDS = ("same_device", "on_device")
PARTNER_WORDS = ("dense_like", "same_strides", "disjoint_from", "alias_of", "same_dtype")
"""With `same_device`, the words that name another argument."""
_WORDS_WITHOUT_RULE = (
    *OUTPUT_WORDS,
    *SHAPE_WORDS,
    *DEVICE_WORDS,
    "same_dtype",
    "same_strides",
    "disjoint_from",
    "as_in_eager",
    "fixed_strides",
    "padded_to",
)

# What the package exports, for messages to offer.
_CONSTANTS = ("contiguous", "dense", "non_overlapping", "pinned", "fresh")
_FUNCTIONS = (
    dense_in,
    dense_like,
    same_strides,
    disjoint_from,
    flattenable,
    indexable_with,
    unit_stride,
    aligned,
    no_broadcast,
    expanded_to,
    alias_of,
    same_device,
    same_dtype,
    on_device,
)


def as_requirement(value: object, place: str) -> Requirement:
    """Return `value` if it is a requirement. Otherwise raise an error that starts with `place`."""
    if isinstance(value, Requirement):
        return value
    if any(value is function for function in _FUNCTIONS):
        name = _show(value)
        raise ContractError(f"{place} is the function `{name}`, not a requirement. Did you mean `{name}(...)`?")
    words = [*_CONSTANTS, *map(_show, _FUNCTIONS)]
    if isinstance(value, str):
        hint = " Import it from thunder_contracts." + suggest(value, words)
    else:
        hint = f" Use these, joined with `&`: {', '.join(words)}."
    raise ContractError(f"{place} is {value!r}, which is not a requirement.{hint}")


def _show(value: object) -> str:
    return getattr(value, "__name__", "...").replace("<lambda>", "...") if callable(value) else repr(value)


def _check_axes(word: str, axes: Sequence[object]) -> None:
    for axis in axes:
        if type(axis) is not int:
            raise ContractError(f"{word} takes each axis as an integer, not {axis!r}.")


def _check_reference(word: str, other: object) -> object:
    if type(other) not in (str, int) or other == "*":
        raise ContractError(f"{word} takes the name or position of one argument, not {other!r}.")
    return other


def _axes(ndim: int, axes: Sequence[int]) -> tuple[int, ...]:
    for axis in axes:
        if not -ndim <= axis < ndim:
            raise UnmeetableError(f"Axis {axis} is out of range for a tensor with {ndim} axes. Correct the contract.")
    return tuple(axis % ndim for axis in axes)


def _order(ndim: int, axes: Sequence[int]) -> tuple[int, ...]:
    order = _axes(ndim, axes)
    if sorted(order) != list(range(ndim)):
        raise UnmeetableError(f"The order {tuple(axes)} must name each of its {ndim} axes once. Correct the contract.")
    return order


def _run(ndim: int, start: int, end: int) -> frozenset[tuple[int, int]]:
    """Return the first and last of some axes, as `Need.runs`. There may be none: `flattenable(0, -2)` of a vector."""
    first, last = (axis + ndim if axis < 0 else axis for axis in (start, end))
    if first > last and (start < 0) == (end < 0):
        raise UnmeetableError(f"Axis {start} comes after axis {end}. Correct the contract.")
    if first >= last >= first - 1 and (first <= ndim and last >= -1):
        return frozenset()
    _axes(ndim, (start, end))
    return frozenset({(first, last)})


_LAYOUT_RULES: dict[str, Callable[..., Need]] = {
    "contiguous": lambda ndim: Need(orders=frozenset({tuple(range(ndim))})),
    "dense": lambda ndim: Need(dense=True),
    "dense_in": lambda ndim, *order: Need(orders=frozenset({_order(ndim, order)})),
    "dense_like": lambda ndim, other: Need(dense=True),
    "unit_stride": lambda ndim, dim: Need(unit_axes=frozenset(_axes(ndim, (dim,)))),
    "sole_unit_stride": lambda ndim: Need(sole_unit_stride=True),
    "aligned": lambda ndim, n, strides: Need(pointer_alignment=n, stride_alignment=n if strides else 1),
    "no_broadcast": lambda ndim, *dims: Need(distinct_axes=frozenset(_axes(ndim, dims) or range(ndim))),
    "flattenable": lambda ndim, start, end: Need(runs=_run(ndim, start, end)),
    "indexable_with": lambda ndim, dtype: Need(offset_limits=frozenset({torch.iinfo(dtype).max})),
    "pinned": lambda ndim: Need(pinned=True),
    "expendable": lambda ndim: Need(non_overlapping=True),
    "non_overlapping": lambda ndim: Need(non_overlapping=True),
}
