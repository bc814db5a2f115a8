"""The bound symbols that this package puts into traces: its own, and others' with their tensors replaced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from inspect import Signature
from typing import Any

from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import NumberProxy, Proxy, ProxyTag, TensorProxy, variableify
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import TraceCtx, from_trace, tracectx
from thunder.extend import Executor, FusionExecutor, OperatorExecutor

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.sources import source_of, tag_origins

executor = OperatorExecutor("contracts")
"""Owns the package's symbols. It claims nothing, so it need not be in anyone's list of executors."""


def kind_of(bsym: BoundSymbol) -> str | None:
    """Return the kind that `bind` gave a bound symbol, or None if it is not one of this package's."""
    return without_number(bsym.sym).removeprefix("contract_") if bsym.sym.executor is executor else None


def without_number(symbol: Symbol) -> str:
    """Return the name of `symbol`, less the number that `bind` has put after it."""
    return symbol.name.rstrip("0123456789") if symbol.executor is executor else symbol.name


def bind(
    kind: str, number: int, function: Callable[..., Any], args: Sequence[Proxy], output: Any, why: str, at: BoundSymbol
) -> BoundSymbol:
    """Return an executable call of `function`, with `why` as its comment and the source line of `at`.

    It is named `contract_<kind><number>`, and `own` declares its contract. A trace looks functions up by name,
    so each function of one kind needs a number of its own. A call whose `output` is None is never dropped as unused.
    """
    tags = (OpTags.DONT_DCE,) if output is None else ()
    symbol = _thunder.operator(executor, f"contract_{kind}{number}", function, tags=tags)
    bsym = symbol.bind(*args, output=output)
    bsym.header, bsym.source_filename, bsym.source_positions = why, at.source_filename, at.source_positions
    return bsym


def renamed(tree: Any, tensors: dict[str, TensorProxy]) -> Any:
    return tree_map(lambda leaf: tensors.get(leaf.name, leaf) if isinstance(leaf, TensorProxy) else leaf, tree)


def with_tensors(
    bsym: BoundSymbol, old: Sequence[TensorProxy], new: Sequence[TensorProxy], outputs: dict[str, TensorProxy]
) -> BoundSymbol:
    """Return `bsym` with the tensors `new` in place of its tensor arguments `old`, and some outputs renamed."""
    by_slot = iter(new)
    args, kwargs = tree_map(lambda a: next(by_slot) if isinstance(a, TensorProxy) else a, (bsym.args, bsym.kwargs))
    output = renamed(bsym.output, outputs)
    swaps = {variableify(before): after for before, after in zip(old, new) if after is not before}
    swaps.update((variableify(o), outputs[o.name]) for o in bsym.flat_proxy_outs if o.name in outputs)
    subsymbols = [subsymbol.from_bsym_swap_proxies(swaps) for subsymbol in bsym.subsymbols]
    return _thunder.rebound(bsym, args=args, kwargs=kwargs, output=output, subsymbols=subsymbols)


def replaced(trace: TraceCtx, bsym: BoundSymbol, function: Callable[..., Any]) -> list[BoundSymbol]:
    """Return the bound symbols that `function` traces on the arguments of `bsym`, with its outputs, before claiming."""
    with _thunder.recording(trace) as calls:
        result = function(*bsym.args, **bsym.kwargs)
    inherit(calls, bsym)
    swaps = {variableify(new): old for old, new in zip(tensors_in(bsym.output), tensors_in(result))}
    return [call.from_bsym_swap_proxies(swaps) for call in calls]


def rewritten(trace: TraceCtx, replacement: Callable[[BoundSymbol], list[BoundSymbol] | None]) -> TraceCtx:
    """Return `trace` with each bound symbol replaced. Where `replacement` gives None, it is asked about subsymbols.

    A call with `inplace=True` is shown to it as the same call without, and a copy.
    """

    def rewrite(bsym: BoundSymbol) -> list[BoundSymbol]:
        pair = _pure_call_and_copy(bsym)
        if not pair and (new := replacement(bsym)) is not None:
            return new
        new = [call for sub in pair or bsym.subsymbols for call in rewrite(sub)]
        return [
            bsym if list(map(id, new)) == list(map(id, bsym.subsymbols)) else _thunder.rebound(bsym, subsymbols=new)
        ]

    return with_bsyms(trace, (call for bsym in trace.bound_symbols for call in rewrite(bsym)))


def _pure_call_and_copy(bsym: BoundSymbol) -> Sequence[BoundSymbol]:
    if not bsym.subsymbols or (copy := bsym.subsymbols[-1]).sym.id is not PrimIDs.COPY_:
        return ()
    if any(sub.sym is bsym.sym for sub in bsym.subsymbols):
        return bsym.subsymbols
    given = _thunder.signature_of(bsym.sym).bind(*bsym.args, **bsym.kwargs)
    if not given.arguments.get("inplace"):
        return ()
    given.arguments["inplace"] = False
    pure = bsym.from_bsym(args=given.args, kwargs=given.kwargs, output=copy.args[0], subsymbols=bsym.subsymbols[:-1])
    return [pure, copy]


def inherit(bsyms: Sequence[BoundSymbol], bsym: BoundSymbol) -> None:
    """Give new `bsyms` the source line of `bsym`, and what `no_grad` or checkpointing say of its outputs."""
    tag_origins(bsyms, source_of(bsym))
    tags = {tag for output in tensors_in(bsym.output) for tag in output.tags}
    tags &= {ProxyTag.DETACHED_AUTOGRAD_GRAPH, ProxyTag.RECOMPUTE_IN_BACKWARD}
    for new in bsyms:
        for output in tensors_in(new.output):
            output.tags.update(tags)


def with_bsyms(trace: TraceCtx, bsyms: Iterable[BoundSymbol]) -> TraceCtx:
    """Return a trace like `trace` with these bound symbols, or `trace` itself if they are the very ones it has."""
    changed = from_trace(trace)
    with tracectx(changed):  # A generator may make new proxies.
        changed.bound_symbols = list(bsyms)
    same = list(map(id, changed.bound_symbols)) == list(map(id, trace.bound_symbols))
    return trace if same else changed


def structure_of(fusion: BoundSymbol) -> str:
    """Return what is equal for two fusions only if they compute the same from the same arguments, names aside."""
    numbers: dict[str, int] = {}

    def described(leaf: Any) -> object:
        if not isinstance(leaf, Proxy):
            return leaf
        number = numbers.setdefault(leaf.name, len(numbers))
        if isinstance(leaf, NumberProxy) and leaf.value is not None:
            return Proxy, number, leaf.value
        if type(leaf) is not TensorProxy:
            return Proxy, leaf.name
        return Proxy, number, tuple(map(described, _thunder.shape_of(leaf))), leaf.dtype, leaf.device

    bsyms = (fusion, *fusion.subsymbols)
    return repr([(b is fusion or b.sym.id, tree_map(described, (b.args, b.kwargs, b.output))) for b in bsyms])


def signatures_of(owner: Executor) -> list[Signature]:
    """Return the signature of each operator that an executor has so far, and of its fusions."""
    fusions = [Symbol("fusion", is_fusion=True)] if isinstance(owner, FusionExecutor) else []
    return [_thunder.signature_of(symbol) for symbol in (*owner.opmap.values(), *fusions)]
