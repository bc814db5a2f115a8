"""Turn the `Size` constants of bound symbols into variables, once no meta function will run on them again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from thunder.core.proxies import IntegerProxy, NumberProxy
from thunder.core.pytree import tree_iter, tree_map
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import tracectx

from thunder_contracts._compat import execution as _execution
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.sizes import Symbols, is_size, varies
from thunder_contracts.ir.symbols import executor


class Variables:
    """Gives each size a proxy in the current trace, unless one of `given` is that. The proxy's `value` is the size."""

    def __init__(self, symbols: Symbols, given: Iterable[NumberProxy]) -> None:
        self._symbols = symbols
        self._given = {proxy.value.expression: proxy for proxy in given}
        self._derived: dict[Any, IntegerProxy] = {}

    def swapped(self, bsym: BoundSymbol, at_any_depth: bool = False) -> BoundSymbol:
        """Return `bsym` with proxies for the sizes among its arguments."""
        return _with_leaves(bsym, is_size, self._proxy, at_any_depth)

    def definition(self) -> list[BoundSymbol]:
        """Return the call that computes the proxies so far from the symbols, if one is needed."""
        proxies = list(self._derived.values())
        function = self._symbols.function_of([proxy.value for proxy in proxies])
        symbol = _thunder.operator(executor, "contract_sizes", function)
        return [symbol.bind(*self._symbols.used.values(), output=proxies)] if proxies else []

    def _proxy(self, size: Any) -> Any:
        if not size.expression.free_symbols:
            return size.first
        if size.expression in self._given:
            return self._given[size.expression]
        if size.expression not in self._derived:
            self._derived[size.expression] = IntegerProxy(value=size)
        return self._derived[size.expression]


def stands_for_a_size(leaf: Any) -> bool:
    return isinstance(leaf, NumberProxy) and is_size(leaf.value)


def with_symbolic_shape(proxy: Any) -> Any:
    """Return an argument of a fusion with a proxy for each size that varies, as Thunder's own fusers expect."""
    if not varies(proxy):
        return proxy
    sizes = _thunder.shape_of(proxy)
    return _thunder.with_shape(proxy, [IntegerProxy(value=size) if is_size(size) else size for size in sizes])


def with_constants(bsym: BoundSymbol) -> BoundSymbol:
    """Undo `Variables.swapped`."""
    return _with_leaves(bsym, stands_for_a_size, lambda proxy: proxy.value, True)


def unfused(fusion: BoundSymbol) -> Callable[..., Any]:
    """Return a function that runs a fusion's subsymbols in torch. This needs no compilation to be under way."""
    trace = _execution.claimed_by_torch(fusion, list(map(with_constants, fusion.subsymbols)))
    *bsyms, ending = trace.bound_symbols
    if given := list(filter(stands_for_a_size, fusion.args)):
        variables = Variables(given[0].value.symbols, given)
        with tracectx(trace):
            bsyms = list(map(variables.swapped, bsyms))
        bsyms[:0] = variables.definition()
    function, _ = _execution.compile_bsyms(f"unfused_{fusion.sym.name}", bsyms, fusion.args, ending.args[0])
    return lambda *args: function([args])


def _with_leaves(
    bsym: BoundSymbol, is_chosen: Callable[[Any], bool], replace: Callable[[Any], Any], at_any_depth: bool
) -> BoundSymbol:
    changes: dict[str, Any] = {}
    if any(map(is_chosen, tree_iter((bsym.args, bsym.kwargs)))):
        args, kwargs = tree_map(lambda leaf: replace(leaf) if is_chosen(leaf) else leaf, (bsym.args, bsym.kwargs))
        changes.update(args=args, kwargs=kwargs)
    if at_any_depth:
        subsymbols = [_with_leaves(sub, is_chosen, replace, True) for sub in bsym.subsymbols]
        if any(new is not old for new, old in zip(subsymbols, bsym.subsymbols)):
            changes.update(subsymbols=subsymbols)
    return _thunder.rebound(bsym, **changes) if changes else bsym
