"""A contract applied to one bound symbol: which tensors it speaks of, and what it says of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from inspect import Parameter
from typing import Any

from thunder.core.proxies import NumberProxy, Proxy, TensorProxy
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import detached_trace

from thunder_contracts import _compat
from thunder_contracts.contracts import (
    Clause,
    Contract,
    Key,
    Refusal,
    parameters_of,
    parse_gives,
    parse_needs,
    parse_writes,
)
from thunder_contracts.devices import device_for
from thunder_contracts.errors import ContractError
from thunder_contracts.need import Need, UnmeetableError
from thunder_contracts.registry import declares_writes, signatures_of
from thunder_contracts.requirements import DEVICE_WORDS, NOTHING, SHAPE_WORDS, Requirement, ShapeOf
from thunder_contracts.sources import line_of
from thunder_contracts.symbols import executor as own_executor

REMEMBERED_LAYOUTS = 32
"""How many layouts, or sets of sizes, one check knows by heart."""


@dataclass(frozen=True)
class Demand:
    """What a call asks of one tensor. A slot is a position among the call's tensors, lists flattened."""

    slot: int
    requirement: Requirement
    need: Need
    written: bool
    like: tuple[int, ...] = ()
    """The slots whose axis order it must follow."""

    @property
    def may_copy(self) -> bool:
        return replace(self.need, shapes=frozenset()) != Need()


@dataclass(frozen=True)
class Promise:
    """What is known of one output."""

    output: TensorProxy
    given: Requirement
    need: Need
    aliases: tuple[int, ...]
    """The slots whose memory it may share."""
    fresh: bool = False
    surely_aliases: bool = False
    same_tensor: bool = False
    as_on_meta: bool = False


class Call:
    """A bound symbol, read through its contract."""

    def __init__(self, bsym: BoundSymbol, contract: Contract | None, *, symbolic: bool = False) -> None:
        self.bsym = bsym
        self.contract = contract
        self.symbolic = symbolic
        """Whether the sizes and numbers in the trace may differ from call to call."""
        self.tensors: list[TensorProxy] = list(tensors_in((bsym.args, bsym.kwargs)))

    def __str__(self) -> str:
        return f'{self.bsym.sym.name} (executor "{getattr(self.bsym.sym.executor, "name", None)}")'

    @cached_property
    def decided_late(self) -> bool:
        """Whether the needs or writes depend on values that are known only at run time."""
        if self.contract is None or not self._varies:
            return False
        if any(refusal.when and self._reads_varying(refusal.when) for refusal in self.contract.refuses):
            return True
        if self._writes_vary or (callable(self.contract.needs) and self._reads_varying(self.contract.needs)):
            return True
        shapes = (shape_of for _, need in self._needs for word in SHAPE_WORDS for shape_of in need.args_of(word))
        return any(map(self._reads_varying, shapes))

    @cached_property
    def written(self) -> frozenset[int]:
        """The slots that the call may change. With no contract, that is all of them."""
        if self.contract is None or self._writes_vary:
            return frozenset(range(len(self.tensors)))
        writes = self.contract.writes
        if callable(writes):
            writes = parse_writes(self._evaluate(writes), self.contract.title)
            self._check(writes=writes)
        return frozenset(slot for key in writes for slot in self._slots(key))

    @cached_property
    def demands(self) -> list[Demand]:
        """What is asked of each tensor, each after those whose order it follows."""
        if self.contract is None:
            return []
        asked = dict.fromkeys(sorted(self.written), NOTHING)
        for key, requirement in self._needs:
            for slot in self._slots(key) if requirement.terms else ():
                asked[slot] = asked.get(slot, NOTHING) & requirement
        waiting = [self._demand(slot, asked) for slot in sorted(asked)]
        ordered = []
        while waiting:
            unsettled = {demand.slot for demand in waiting}
            ordered.append(next((d for d in waiting if unsettled.isdisjoint(d.like)), waiting[0]))
            waiting.remove(ordered[-1])
        return ordered

    @cached_property
    def pointer_alignment(self) -> int:
        """The widest that is asked of any tensor."""
        return max((demand.need.pointer_alignment for demand in self.demands), default=1)

    @cached_property
    def promises(self) -> list[Promise]:
        gives = NOTHING if self.contract is None else self.contract.gives
        if self.contract and callable(gives):
            gives = parse_gives(None if self._reads_varying(gives) else self._evaluate(gives), self.contract.title)
            self._check(gives=gives)
        assert not callable(gives)
        output = self.bsym.output
        outputs = output if isinstance(output, (tuple, list)) else (output,)
        if not isinstance(gives, tuple):
            gives = (gives,) * len(outputs)
        if len(gives) != len(outputs):
            raise ContractError(f"`gives` has {len(gives)} entries, but {self} has {len(outputs)} outputs{self.where}.")
        return [self._promise(tensor, given) for item, given in zip(outputs, gives) for tensor in tensors_in(item)]

    @cached_property
    def not_captured_because(self) -> str | None:
        """Why the contract keeps this call out of CUDA graphs, or None if it does not."""
        if self.contract is None or not self.contract.capture:
            return "it has no contract that says `capturable`"
        for capture in self.contract.capture:
            # One trace serves many values of a varying number, so the safe answer stands for all.
            if capture.reason and (
                not capture.when or self._reads_varying(capture.when) or self._evaluate(capture.when)
            ):
                return capture.reason
        return None

    @cached_property
    def refusals(self) -> list[Refusal]:
        """The contract's refusals whose `when` holds of this call. Some may still depend on the data."""
        return [r for r in (self.contract.refuses if self.contract else ()) if not r.when or self._evaluate(r.when)]

    def refusing(self, refusal: Refusal) -> ContractError:
        return ContractError(f"{self}{self.where} cannot run this call, and no fix-up helps: {refusal.reason}.")

    def raise_if_refused(self) -> None:
        for refusal in self.refusals:
            if not refusal.if_values:
                raise self.refusing(refusal)

    def asks_of_values(self, clause: Clause, values: Sequence[Any]) -> Any:
        """Return what `clause` says when it is given real `values`, one for each of `variables`."""
        real = {proxy.name: value for proxy, value in zip(self.variables, values)}
        asked = {name: value for name, value in self._asked_by(clause).items() if name != "bsym"}
        return clause(**tree_map(lambda leaf: real[leaf.name] if isinstance(leaf, Proxy) else leaf, asked))

    @property
    def declares_own_writes(self) -> bool:
        """Whether the call writes by a user's contract, of which Thunder's passes know nothing."""
        symbol = self.bsym.sym
        return bool(self.contract and self.written) and not symbol.is_fusion and declares_writes(symbol.executor)

    @property
    def is_fixup(self) -> bool:
        return self.bsym.sym.executor is own_executor

    @property
    def only_renames(self) -> bool:
        """Whether the call returns arguments as they are, and reads none of their data."""
        return bool(self.promises) and not self.written and all(promise.same_tensor for promise in self.promises)

    @cached_property
    def labels(self) -> list[str]:
        """The name of each slot in messages, such as `query` or `tensors[2]`."""
        labels = {}
        for name in self._arguments:
            slots = self._slots(name)
            listed = not isinstance(self._arguments[name], TensorProxy)
            labels.update({slot: f"{name}[{index}]" if listed else name for index, slot in enumerate(slots)})
        return [labels[slot] for slot in range(len(self.tensors))]

    @cached_property
    def source(self) -> str | None:
        return line_of(self.bsym)

    @property
    def where(self) -> str:
        return f" at {self.source}" if self.source else ""

    def refusal(self, slot: int, requirement: Requirement, fact: str, reason: object) -> ContractError:
        """Return the error for a tensor that cannot be repaired: who needs what, what it has, why not, and where."""
        return ContractError(f"{self}{self.where} {self.asks(slot, requirement)}, and it has {fact}. {reason}")

    def asks(self, slot: int, requirement: Requirement) -> str:
        label = self.labels[slot]
        return f"needs `{label}` to be {requirement}" if requirement.terms else f"writes to `{label}`"

    def describe(self, slot: int) -> str:
        """Return what the trace alone says of a tensor's layout."""
        tensor = self.tensors[slot]
        return f"shape {static_shape(tensor)} on {tensor.device.device_str()}, with strides that are set at run time"

    def has_fixed_shape(self, tensor: TensorProxy) -> bool:
        return not self._is_varying(tensor)

    def at_run_time(self, values: Sequence[Any]) -> Call:
        """Return this call as it stands when `variables` have these real values."""
        if not self.decided_late:
            return self
        pairs = zip(self.variables, values)
        return self._specialised(
            tuple(getattr(v, "shape", None) if isinstance(p, TensorProxy) else v for p, v in pairs)
        )

    @cached_property
    def _specialised(self) -> Callable[[tuple[Any, ...]], Call]:
        return lru_cache(maxsize=REMEMBERED_LAYOUTS)(self._specialise)

    def _specialise(self, values: Sequence[Any]) -> Call:
        given = iter(values)

        def fix(leaf: Any) -> Any:
            if isinstance(leaf, TensorProxy):
                shape = next(given)
                return TensorProxy(like=leaf, shape=static_shape(leaf) if shape is None else shape)
            return next(given) if isinstance(leaf, NumberProxy) else leaf

        with detached_trace():
            args, kwargs = tree_map(fix, (self.bsym.args, self.bsym.kwargs))
        return Call(_compat.rebound(self.bsym, args=args, kwargs=kwargs), self.contract)

    @cached_property
    def variables(self) -> list[Proxy]:
        """The tensors and numbers that the call gets at run time."""
        leaves = tree_iter((self.bsym.args, self.bsym.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, (TensorProxy, NumberProxy))]

    def _demand(self, slot: int, asked: dict[int, Requirement]) -> Demand:
        requirement = asked[slot]
        like = tuple(s for key in requirement.args_of("dense_like") for s in self._slots(key)[:1] if s != slot)
        try:
            need = requirement.resolve(self.tensors[slot].ndim, self._shape)
            if any(map(requirement.has, DEVICE_WORDS)):
                devices = [tensor.device.device_str() for tensor in self.tensors]
                target = device_for(slot, asked, devices, self._slots)
                need = replace(need, devices=frozenset({target} - {devices[slot]}))
        except UnmeetableError as reason:
            raise self.refusal(slot, requirement, self.describe(slot), reason) from None
        return Demand(slot, requirement, need, slot in self.written, like)

    def _promise(self, output: TensorProxy, given: Requirement) -> Promise:
        try:
            need = given.resolve(output.ndim, self._shape) if given.terms else Need()
        except UnmeetableError as reason:
            raise ContractError(
                f"{self}{self.where} gives `{given}` for an output of shape {static_shape(output)}. {reason}"
            ) from None
        if same := given.args_of("same_tensor"):
            return Promise(output, given, need, tuple(same), surely_aliases=True, same_tensor=True)
        named = tuple(slot for key in given.args_of("alias_of") for slot in self._slots(key))
        aliases = named or (() if given.has("fresh") else tuple(range(len(self.tensors))))
        return Promise(
            output, given, need, aliases, given.has("fresh"), len(named) == 1, as_on_meta=given.has("as_on_meta")
        )

    @cached_property
    def _needs(self) -> Sequence[tuple[Key, Requirement]]:
        assert self.contract is not None
        needs = self.contract.needs
        if callable(needs):
            needs = parse_needs(self._evaluate(needs), self.contract.title)
            self._check(needs=needs)
        return needs

    def _check(self, **parts: Any) -> None:
        """Check the arguments named by what a clause returned, as `contract` does for a declaration."""
        assert self.contract is not None
        if any(part != () for part in parts.values()):
            returned = replace(Contract(self.contract.executor, self.contract.operator), **parts)
            try:
                returned.check_arguments([_compat.signature_of(self.bsym.sym)])
            except ContractError:
                if self.contract.operator is not None:
                    raise
                returned.check_arguments(signatures_of(self.bsym.sym.executor))

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        bound = _compat.signature_of(self.bsym.sym).bind(*self.bsym.args, **self.bsym.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    @cached_property
    def _slots_by_key(self) -> dict[Key, tuple[int, ...]]:
        slots = iter(range(len(self.tensors)))

        def numbered(value: Any) -> tuple[int, ...]:
            return tuple(next(slots) for _ in tensors_in(value))

        args = [numbered(arg) for arg in self.bsym.args]
        kwargs = {name: numbered(self.bsym.kwargs[name]) for name in sorted(self.bsym.kwargs)}  # A pytree's order.
        signature = _compat.signature_of(self.bsym.sym)
        table: dict[Key, tuple[int, ...]] = dict(enumerate(args))
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            table[name] = tuple(tree_iter(value))
        for position, parameter in enumerate(signature.parameters.values()):
            if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD:
                table.setdefault(position, table.get(parameter.name, ()))
        return table

    def _slots(self, key: Key) -> tuple[int, ...]:
        return tuple(range(len(self.tensors))) if key == "*" else self._slots_by_key.get(key, ())

    def _asked_by(self, clause: Clause) -> dict[str, Any]:
        asked = {}
        for parameter in parameters_of(clause):
            if parameter.name == "bsym":
                asked["bsym"] = self.bsym
            elif parameter.kind is Parameter.VAR_KEYWORD:
                asked.update(self._arguments)
            elif parameter.name in self._arguments or parameter.default is parameter.empty:
                # An executor's contract may ask for an argument that only some of its operators have.
                asked[parameter.name] = self._arguments.get(parameter.name)
        return asked

    def _evaluate(self, clause: Clause) -> Any:
        asked = self._asked_by(clause)
        return clause(**{name: value if name == "bsym" else tree_map(_plain, value) for name, value in asked.items()})

    def _shape(self, shape_of: ShapeOf) -> Sequence[int]:
        shape = self._evaluate(shape_of)
        if not isinstance(shape, Sequence) or not all(isinstance(_plain(n), int) and _plain(n) >= 0 for n in shape):
            raise UnmeetableError(f"The function for its shape returned {shape!r}, not sizes. Correct the contract.")
        return tuple(map(_plain, shape))

    @cached_property
    def _varies(self) -> bool:
        return any(map(self._is_varying, self.bsym.flat_proxy_args))

    @property
    def _writes_vary(self) -> bool:
        return self.contract is not None and callable(writes := self.contract.writes) and self._reads_varying(writes)

    def _reads_varying(self, clause: Clause) -> bool:
        if getattr(clause, "is_structural", False) or not self._varies:
            return False
        asked = self._asked_by(clause)
        return "bsym" in asked or any(map(self._is_varying, tree_iter(asked)))

    def _is_varying(self, value: object) -> bool:
        if isinstance(value, TensorProxy):
            return self.symbolic and not all(type(size) is int for size in _compat.shape_of(value))
        return isinstance(value, NumberProxy) and (self.symbolic or value.value is None)


def tensors_in(tree: Any) -> Iterator[TensorProxy]:
    return (leaf for leaf in tree_iter(tree) if isinstance(leaf, TensorProxy))


def static_shape(proxy: TensorProxy) -> tuple[int, ...]:
    """Return the sizes that a tensor had when it was traced."""
    return tuple(map(_plain, _compat.shape_of(proxy)))


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, NumberProxy) else value
