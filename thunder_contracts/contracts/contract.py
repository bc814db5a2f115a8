"""A contract: what one operator, or every operator of an executor, needs, gives and writes."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.metadata import distributions
from typing import Any, Literal, TypeVar

from packaging.requirements import InvalidRequirement
from packaging.requirements import Requirement as PackageRequirement
from thunder.core.proxies import TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts.contracts.parsing import Gives, Key, Needs, Writes, parse_gives, parse_needs, parse_writes
from thunder_contracts.contracts.requirements import NOTHING, PARTNER_WORDS, SHAPE_WORDS, Requirement, as_requirement
from thunder_contracts.errors import ContractError, suggest
from thunder_contracts.ir.strides import Order

Clause = Callable[..., Any]
ClauseT = TypeVar("ClauseT", bound=Clause)

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Capture:
    """Whether an operator may be recorded in a CUDA graph: always, unless there is a `reason` and `when` agrees."""

    reason: str | None = None
    when: Clause | None = None


capturable = Capture()
"""The operator only queues work on the current CUDA stream, the same for the same layouts and numbers."""


def not_capturable(reason: str, *, when: Clause | None = None) -> Capture:
    """The operator must run outside CUDA graphs; with `when`, only on calls for which that function returns true."""
    _check_condition("not_capturable", reason, when)
    return Capture(reason, when)


@dataclass(frozen=True)
class Refusal:
    """Calls that an operator must not run: all, or those for which `when` and `if_values` are true."""

    reason: str
    when: Clause | None = None
    if_values: Clause | None = None
    evidence: str = ""


def unsupported(reason: str, *, when: Clause | None = None, if_values: Clause | None = None) -> Refusal:
    """The operator must not run; with `when`, only on calls for which that function returns true.

    `if_values` narrows that further by the data. It gets real tensors by name before each call, and waits for the GPU.
    """
    _check_condition("unsupported", reason, when, if_values)
    return Refusal(reason, when, if_values)


def _check_condition(word: str, reason: object, *conditions: object) -> None:
    if not isinstance(reason, str) or not reason:
        raise ContractError(f"{word} takes the reason as a string, not {reason!r}.")
    for condition in conditions:
        if condition is not None and not callable(condition):
            raise ContractError(
                f"A condition must be a function such as `lambda dropout_p: dropout_p > 0`, not {condition!r}."
            )


@dataclass(frozen=True)
class Correction:
    """The cure for a fault in the function that an executor runs.

    Attributes:
        reason: What is wrong without it.
        run: Takes that function and its arguments, and runs in its place.
        is_reported: Takes the bound symbols after a call, and says whether the fault would change their results.
    """

    reason: str
    run: Callable[..., Any]
    is_reported: Callable[[Sequence[BoundSymbol]], bool] = lambda later: False


@dataclass(frozen=True)
class Contract:
    """A declared contract. `operator` is None if it covers a whole executor."""

    executor: str
    operator: str | None
    needs: Needs | Clause = ()
    gives: Gives | Clause = NOTHING
    writes: Writes | Clause = ()
    note: str = ""
    capture: tuple[Capture, ...] = ()
    """Empty if the contract is silent. Otherwise the first entry that gives a reason decides."""
    refuses: tuple[Refusal, ...] = ()
    versions: str | None = None
    declines: tuple[Refusal, ...] = ()
    destroys: Writes | Clause = ()
    never_copy: Writes = ()
    prefers: Needs | Clause = ()
    source: tuple[str, str] | None = field(default=None, compare=False)
    """Of a draft: the lines that import or define the operator, and the expression for it."""
    builtin: bool = field(default=False, compare=False)
    """Whether this package declares it. Thunder itself keeps the writes of such operators in order."""
    rebind: bool = False
    """Whether the operator stands in for another executor's, and so is listed among a report's `rebinds`."""
    order_hint: str | None = None
    """What the report advises where a need of an axis order takes a copy, in place of its general advice."""
    considers: Clause | None = None
    """The calls that the contract speaks of; for one of Thunder's symbols, those that the executor would look at."""
    takes_only_considered: bool = False
    """Whether every other call is kept from the executor and its checker. That changes no result, and is no reroute."""
    reads_lazy_bits: bool = False
    """Whether the operator goes through torch's dispatcher, which resolves a conjugate or negative view itself."""
    checks_sizes: Literal["that vary", "as traced", "if fixed"] = "that vary"
    """What an executor's checker gets of a call whose sizes vary: those, their first values, or nothing at all."""
    computes_sizes: bool = False
    """Whether a fusion works out its sizes that vary from their symbols. Any other gets each as an argument."""
    holds_tensors: Clause | None = None
    """The calls that may keep their arguments and results for later, unseen by the trace."""
    may_miscompile: bool = False
    """Of a fusion: whether to run its subsymbols in torch, if it raises without effect or first differs from them."""
    correction: Correction | None = None
    is_idle: Clause | None = None
    """The calls that may queue no kernel though they return no view, and so are not worth a CUDA graph."""
    takes_gaps: Literal["in forward", "in both passes"] | None = None
    """Where it reads a tensor with gaps between its rows as fast as a dense one."""
    may_destroy: Key | None = None
    """An argument whose memory it can reuse. It gets `owns=True` if nothing else will read that."""
    converts_to: Requirement | None = None
    """What its first result is a copy of its first argument for. The report lists that as a cast."""
    with_padding: Callable[[BoundSymbol, TensorProxy], BoundSymbol] | None = None
    """Takes a call and a wider result, and returns a call that writes that, with zeros after each row."""
    with_outputs: Callable[[BoundSymbol, Mapping[str, Order], Collection[str]], BoundSymbol] | None = None
    """Takes a call, the axis orders that are wanted and the names that are read, and returns a call that suits them."""

    def __str__(self) -> str:
        """Return the call that declares this, where a function does not stand in the way. A draft's has its imports."""
        needs = self.needs if callable(self.needs) else dict(self.grouped_needs())
        gives = tuple(g if g.terms else None for g in self.gives) if isinstance(self.gives, tuple) else self.gives
        capture = ["capturable" if c == capturable else f"not_capturable({c.reason!r})" for c in self.capture]
        prefers = self.prefers if callable(self.prefers) else dict(self.prefers)
        keywords = {"needs": needs, "prefers": prefers, "gives": gives}
        keywords |= {name: getattr(self, name) for name in ("writes", "destroys", "never_copy", "versions", "note")}
        lines = [f"{name}={value!r}" for name, value in keywords.items() if value not in ({}, (), "", None, NOTHING)]
        setup, name = self.source or (None, self.operator or self.executor)
        call = (
            "contract(\n"
            + "".join(f"    {line},\n" for line in (name, *lines, *(f"capture={c}" for c in capture[:1])))
            + ")"
        )
        words = {term.word for each in self._requirements() for option in each.options() for term in option.terms}
        names = ", ".join(sorted({"contract", *words, *(entry.partition("(")[0] for entry in capture[:1])}))
        imports = "import torch\n" * ("torch." in call + (setup or "")) + f"from thunder_contracts import {names}\n"
        return call if setup is None else f"{imports}{setup}\n{call}"

    def grouped_needs(self) -> list[tuple[Key, Requirement]]:
        """Return needs that are not a function, with the names that share a requirement joined by spaces."""
        assert not callable(self.needs)
        names: dict[Requirement, list[str]] = {}
        for key, need in self.needs:
            if isinstance(key, str):
                names.setdefault(need, []).append(key)
        positions = [(key, need) for key, need in self.needs if isinstance(key, int)]
        return [*((" ".join(keys), need) for need, keys in names.items()), *positions]

    @property
    def applies(self) -> bool:
        """Whether the installed release of the library is among `versions`. It warns if there is none."""
        if self.versions is None:
            return True
        wanted = PackageRequirement(self.versions)
        installed = [found.version for found in distributions(name=wanted.name)]
        if not installed:
            warnings.warn(
                f"The {self.title} is for `{self.versions}`, but no package named `{wanted.name}` is installed. The "
                "contract is not registered, so it checks nothing. Correct `versions` if that name is misspelt.",
                stacklevel=3,
            )
        return any(wanted.specifier.contains(version, prereleases=True) for version in installed)

    @property
    def title(self) -> str:
        return f"contract of {self.operator}" if self.operator else f'contract of executor "{self.executor}"'

    def clauses(self) -> Iterator[Clause]:
        """Yield the functions that make this contract depend on the call."""
        parts = self.needs, self.prefers, self.gives, self.writes, self.destroys
        yield from (part for part in parts if callable(part))
        yield from (capture.when for capture in self.capture if capture.when)
        for refusal in (*self.refuses, *self.declines):
            yield from filter(None, (refusal.when, refusal.if_values))
        for requirement in self._requirements():
            yield from (shape_of for word in SHAPE_WORDS for shape_of in requirement.args_of(word))

    def check_arguments(self, signatures: Sequence[inspect.Signature]) -> None:
        """Raise unless each argument that the contract mentions is in one of `signatures`."""
        parameters = [parameter for signature in signatures for parameter in signature.parameters.values()]
        kinds = {parameter.kind for parameter in parameters}
        names = list(dict.fromkeys(parameter.name for parameter in parameters))
        positions = max((sum(p.kind in _POSITIONAL for p in s.parameters.values()) for s in signatures), default=0)
        for key in self._keys():
            if isinstance(key, int):
                if key < 0 or (key >= positions and inspect.Parameter.VAR_POSITIONAL not in kinds):
                    raise ContractError(
                        f"The {self.title} names position {key}, but there are {positions} positional arguments, "
                        f"counted from 0: {', '.join(names[:positions])}."
                    )
            elif key not in ("*", *names):
                hint = suggest(key, names) or ' Use a position, or "*" for every tensor.'
                raise ContractError(f"The {self.title} names `{key}`, which is not an argument.{hint}")

    def _requirements(self) -> Iterator[Requirement]:
        for needs in (self.needs, self.prefers):
            yield from () if callable(needs) else (requirement for _, requirement in needs)
        if not callable(self.gives):
            yield from self.gives if isinstance(self.gives, tuple) else (self.gives,)

    def _keys(self) -> Iterator[Key]:
        for needs in (self.needs, self.prefers):
            yield from () if callable(needs) else (key for key, _ in needs)
        for keys in (self.writes, self.destroys, self.never_copy):
            yield from () if callable(keys) else keys
        for requirement in self._requirements():
            for option in requirement.options():
                yield from (key for word in (*PARTNER_WORDS, "same_device") for key in option.args_of(word))
        for clause in self.clauses():
            for parameter in parameters_of(clause):
                if parameter.kind in _NAMED and parameter.default is parameter.empty and parameter.name != "bsym":
                    yield parameter.name


@lru_cache(maxsize=1024)
def parameters_of(clause: Clause) -> tuple[inspect.Parameter, ...]:
    return tuple(inspect.signature(clause).parameters.values())


def declare(
    executor: str,
    operator: str | None,
    *,
    needs: Any = None,
    prefers: Any = None,
    gives: Any = None,
    writes: Any = None,
    capture: Any = None,
    refuses: Any = None,
    declines: Any = None,
    destroys: Any = None,
    never_copy: Any = None,
    versions: str | None = None,
    note: str = "",
    **builtin_fields: Any,
) -> Contract:
    """Return a contract in its normal form, without registering it or looking at the operator.

    `builtin_fields` holds the fields of `Contract` that only built-in contracts set.
    """
    subject = Contract(executor, operator).title
    if not isinstance(note, str):
        raise ContractError(f"In the {subject}, `note` must be a string, not {note!r}.")
    captures = () if capture is None else capture if isinstance(capture, tuple) else (capture,)
    if not all(isinstance(entry, Capture) for entry in captures):
        raise ContractError(
            f"In the {subject}, `capture` must be `capturable` or `not_capturable(reason)`, not {capture!r}."
        )
    declined = _parse_refusals(declines, "declines", subject)
    if any(refusal.if_values for refusal in declined):
        raise ContractError(
            f"In the {subject}, `declines` has `if_values`, but who runs a call is decided when compiling, before "
            "there are values. Decline by shapes and numbers with `when`, or move this entry to `refuses`."
        )
    if versions is not None:
        try:
            PackageRequirement(versions)
        except (InvalidRequirement, TypeError) as error:
            raise ContractError(
                f'In the {subject}, `versions` must read like "triton>=3", not {versions!r}.'
            ) from error
    if getattr(gives, "__module__", None) == Requirement.__module__:
        gives = as_requirement(gives, f"In the {subject}, `gives`")
    return Contract(
        executor,
        operator,
        needs if callable(needs) else parse_needs(needs, subject),
        gives if callable(gives) else parse_gives(gives, subject),
        writes if callable(writes) else parse_writes(writes, subject),
        note,
        captures,
        _parse_refusals(refuses, "refuses", subject),
        versions,
        declined,
        destroys if callable(destroys) else parse_writes(destroys, subject),
        parse_writes(never_copy, subject),
        prefers if callable(prefers) else parse_needs(prefers, subject, "prefers"),
        **builtin_fields,
    )


def _parse_refusals(given: object, keyword: str, subject: str) -> tuple[Refusal, ...]:
    refusals = () if given is None else tuple(given) if isinstance(given, (list, tuple)) else (given,)
    if not all(isinstance(refusal, Refusal) for refusal in refusals):
        raise ContractError(
            f"In the {subject}, `{keyword}` must be `unsupported(reason)`, or a list of them, not {given!r}."
        )
    return refusals


def structural(clause: ClauseT) -> ClauseT:
    """Mark a clause that reads no size or number, so that one answer serves every call of a symbolic trace."""
    clause.is_structural = True  # type: ignore[attr-defined]
    return clause


@structural
def always() -> bool:
    """The clause that holds for every call."""
    return True
