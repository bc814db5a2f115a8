"""The arguments of one bound symbol, as a contract names them and as its functions get them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from typing import Any

from thunder.core.proxies import NumberProxy, Proxy, TensorProxy
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import detached_trace

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.contracts.contract import Clause, parameters_of
from thunder_contracts.contracts.parsing import Key
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.proxies import at_first_sizes, static_shape, static_value, tensors_in
from thunder_contracts.ir.sizes import if_undecided, is_size, may_guard, varies
from thunder_contracts.ir.sources import located
from thunder_contracts.ir.variables import stands_for_a_size
from thunder_contracts.plan.dtype_clauses import as_in_torch, speaks_of_torch_dtypes


class Arguments:
    """A call's arguments, by name and by slot. A slot is a position among its tensors, with lists flattened.

    Args:
        bsym: The call.
        symbolic: Whether the sizes and numbers in the trace may differ from call to call.
    """

    def __init__(self, bsym: BoundSymbol, symbolic: bool) -> None:
        self.bsym, self._symbolic = bsym, symbolic
        self._decided: dict[Clause, bool] = {}
        self.tensors: list[TensorProxy] = list(tensors_in((bsym.args, bsym.kwargs)))

    @cached_property
    def variables(self) -> list[Proxy]:
        """The tensors and numbers that the call gets at run time."""
        leaves = tree_iter((self.bsym.args, self.bsym.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, (TensorProxy, NumberProxy))]

    @cached_property
    def labels(self) -> list[str]:
        """The name of each slot in messages, such as `query` or `tensors[2]`."""
        labels = {}
        for name, value in self._by_name.items():
            for index, slot in enumerate(self.slots(name)):
                labels[slot] = name if isinstance(value, TensorProxy) else f"{name}[{index}]"
        return [labels[slot] for slot in range(len(self.tensors))]

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def slots(self, key: Key) -> tuple[int, ...]:
        return tuple(range(len(self.tensors))) if key == "*" else self._slots_by_key.get(key, ())

    def partner(self, slot: int, key: Key) -> tuple[int, ...]:
        """Return the one other slot that `key` means to `slot`, if any. Lists of equal length go element by element."""
        others = self.slots(key)
        own = next(slots for slots in map(self.slots, self._by_name) if slot in slots)
        chosen = (others[own.index(slot)],) if len(own) == len(others) and own != others else others[:1]
        return tuple(other for other in chosen if other != slot)

    def evaluate(self, clause: Clause) -> Any:
        """Return what one of a contract's functions says of this call, given tensors as proxies.

        If that depends on sizes that vary, it is the answer for the first.
        """
        asked = self._asked_by(clause)
        if getattr(clause, "is_structural", False) or not self._has_sizes or self._is_decided(clause):
            return self._run(clause, self._shown(clause, asked))
        if "bsym" in asked:
            args, kwargs = at_first_sizes((self.bsym.args, self.bsym.kwargs))
            asked["bsym"] = _thunder.rebound(self.bsym, args=args, kwargs=kwargs)
        return self._run(
            clause, self._shown(clause, {n: v if n == "bsym" else at_first_sizes(v) for n, v in asked.items()})
        )

    def _shown(self, clause: Clause, asked: dict[str, Any]) -> dict[str, Any]:
        def shown(leaf: Any) -> Any:
            if is_size(leaf) or stands_for_a_size(leaf):
                return leaf if is_size(leaf) else leaf.value
            return as_in_torch(leaf) if in_torchs_terms else static_value(leaf)

        in_torchs_terms = speaks_of_torch_dtypes(clause)
        return {name: value if name == "bsym" else tree_map(shown, value) for name, value in asked.items()}

    @cached_property
    def _has_sizes(self) -> bool:
        return varies((self.bsym.args, self.bsym.kwargs)) or any(map(stands_for_a_size, self.bsym.flat_proxy_args))

    def _is_decided(self, clause: Clause) -> bool:
        """Return whether `clause` has one answer, which may hold a `Size`, for every value of the sizes."""
        if clause not in self._decided:
            asked, self._decided[clause] = self._asked_by(clause), False
            if "bsym" not in asked and not any(map(self._is_opaque, tree_iter(asked))):
                shown = self._shown(clause, asked)
                with (
                    suppress(Exception),
                    if_undecided("guard" if may_guard() else "raise"),
                ):  # A library may have its own error for a `Size`.
                    if is_size(answer := clause(**shown)):
                        bool(answer)  # It stands for a condition.
                    self._decided[clause] = True
        return self._decided[clause]

    def _is_opaque(self, value: object) -> bool:
        """Return whether `value` varies in a way that no `Size` describes."""
        if isinstance(value, TensorProxy):
            return any(map(self._is_opaque, _thunder.shape_of(value)))
        return isinstance(value, NumberProxy) and self.is_varying(value) and not stands_for_a_size(value)

    def evaluate_on(self, clause: Clause, values: Sequence[Any]) -> Any:
        """Return what `clause` says when it is given real `values`, one for each of `variables`."""
        real = {proxy.name: value for proxy, value in zip(self.variables, values)}
        asked = {name: value for name, value in self._asked_by(clause).items() if name != "bsym"}
        return self._run(clause, tree_map(lambda leaf: real[leaf.name] if isinstance(leaf, Proxy) else leaf, asked))

    def asked_with(self, clause: Clause, tensors: Sequence[Any]) -> dict[str, Any]:
        """Return the arguments that `clause` asks for, with one of `tensors` in each slot."""
        given = {proxy.name: tensor for proxy, tensor in zip(self.tensors, tensors)}
        asked = {name: value for name, value in self._asked_by(clause).items() if name != "bsym"}
        return tree_map(lambda leaf: given[leaf.name] if isinstance(leaf, TensorProxy) else leaf, asked)

    @cached_property
    def vary(self) -> bool:
        """Whether some size or number is known only at run time."""
        return any(map(self.is_varying, self.bsym.flat_args))

    def is_varying(self, value: object) -> bool:
        if isinstance(value, TensorProxy):
            return self._symbolic and not all(type(size) is int for size in _thunder.shape_of(value))
        if isinstance(value, NumberProxy):
            return self._symbolic or value.value is None
        return self._symbolic and is_size(value)

    def reads_varying(self, part: object) -> bool:
        """Return whether a part of a contract is a function whose answer is known only at run time."""
        if not callable(part) or getattr(part, "is_structural", False) or not self.vary:
            return False
        asked = self._asked_by(part)
        return ("bsym" in asked or any(map(self.is_varying, tree_iter(asked)))) and not self._is_decided(part)

    def specialised(self, values: Sequence[Any]) -> BoundSymbol:
        """Return the call with a shape for each tensor among `variables`, and a value for each number."""
        given = iter(values)

        def fix(leaf: Any) -> Any:
            if isinstance(leaf, TensorProxy):
                shape = next(given)
                return TensorProxy(like=leaf, shape=static_shape(leaf) if shape is None else shape)
            return next(given) if isinstance(leaf, NumberProxy) else leaf

        with detached_trace():
            args, kwargs = tree_map(fix, (self.bsym.args, self.bsym.kwargs))
        return _thunder.rebound(self.bsym, args=args, kwargs=kwargs)

    def _run(self, clause: Clause, asked: dict[str, Any]) -> Any:
        try:
            return clause(**asked)
        except Exception as error:
            raise ContractError(
                f"A function in the contract of {located(self.bsym)} raised {type(error).__name__}: {error}"
            ) from error

    @cached_property
    def _by_name(self) -> dict[str, Any]:
        bound = _thunder.signature_of(self.bsym.sym).bind(*self.bsym.args, **self.bsym.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    @cached_property
    def _slots_by_key(self) -> dict[Key, tuple[int, ...]]:
        slots = iter(range(len(self.tensors)))

        def numbered(value: Any) -> tuple[int, ...]:
            return tuple(next(slots) for _ in tensors_in(value))

        args = [numbered(arg) for arg in self.bsym.args]
        kwargs = {name: numbered(self.bsym.kwargs[name]) for name in sorted(self.bsym.kwargs)}  # A pytree's order.
        signature = _thunder.signature_of(self.bsym.sym)
        table: dict[Key, tuple[int, ...]] = dict(enumerate(args))
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            table[name] = tuple(tree_iter(value))
        for position, parameter in enumerate(signature.parameters.values()):
            if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD:
                table.setdefault(position, table.get(parameter.name, ()))
        return table

    def _asked_by(self, clause: Clause) -> dict[str, Any]:
        asked = {}
        for parameter in parameters_of(clause):
            if parameter.name == "bsym":
                asked["bsym"] = self.bsym
            elif parameter.kind is Parameter.VAR_KEYWORD:
                asked.update(self._by_name)
            elif parameter.name in self._by_name or parameter.default is parameter.empty:
                # An executor's contract may ask for an argument that only some of its operators have.
                asked[parameter.name] = self._by_name.get(parameter.name)
        return asked
