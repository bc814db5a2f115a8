"""What an operator does, read off the primitives that it stands for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import Proxy, TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts.ir import in_torch

_MAY_RETURN_A_VIEW = {
    PrimIDs.BITCAST,
    PrimIDs.DEVICE_PUT,
    PrimIDs.IMAG,
    PrimIDs.PAD,
    PrimIDs.REAL,
    PrimIDs.UPDATE_ALIASES,
}
LIBRARY_CALLS = frozenset({PrimIDs.CONVOLUTION, PrimIDs.LINEAR, PrimIDs.MATMUL})
"""Primitives for which a fusion calls cuBLAS or cuDNN, and so could change the result's layout only by a copy."""


def viewed_arguments(bsym: BoundSymbol) -> dict[str, set[str]]:
    """Map each tensor that `bsym` returns to the arguments whose memory it may share."""
    if bsym.sym.id is PrimIDs.UPDATE_ALIASES:
        return {new.name: {old.name} for old, new in zip(bsym.args[0], bsym.output)}
    arguments = {arg.name for arg in bsym.flat_proxy_args}
    return {name: roots & arguments for name, roots in _roots_of_outputs(bsym).items()}


def solitary_outputs(bsym: BoundSymbol) -> set[str]:
    """Return the outputs that a fusion's own kernels write, and that share memory with no other output."""
    outputs, makers = _roots_of_outputs(bsym), last_primitives(bsym)
    users = Counter(root for roots in outputs.values() for root in roots)
    called = {name for name, maker in makers.items() if maker.sym.id in LIBRARY_CALLS}
    return {name for name, roots in outputs.items() if all(users[root] == 1 for root in roots) and not roots & called}


def last_primitives(bsym: BoundSymbol) -> dict[str, BoundSymbol]:
    """Return, by name, the primitive that makes each value inside `bsym`."""
    return {output.name: prim for prim in primitives(bsym) for output in prim.flat_proxy_outs}


def free_proxies(bsyms: Sequence[BoundSymbol]) -> list[Proxy]:
    """Return the proxies that `bsyms` read and do not make, in the order of first use."""
    found: dict[str, Proxy] = {}
    made: set[str] = set()
    for bsym in bsyms:
        found.update((proxy.name, proxy) for proxy in bsym.flat_proxy_args if proxy.name not in made)
        made.update(proxy.name for proxy in bsym.flat_proxy_outs)
    return list(found.values())


def _roots_of_outputs(bsym: BoundSymbol) -> dict[str, set[str]]:
    roots = memory_roots(bsym)
    return {o.name: roots[o.name] for o in bsym.flat_proxy_outs if isinstance(o, TensorProxy) and o.name in roots}


def draws(primitive: BoundSymbol) -> bool:
    """Return whether one of Thunder's primitives, or a call that torch runs, may make random numbers."""
    if call := in_torch.call_of(primitive):
        return call.draws
    untagged = (PrimIDs.RANDN, PrimIDs.RANDINT, PrimIDs.UNIFORM_PHILOX)
    return primitive.sym.id in untagged or OpTags.RANDOM_OP in (primitive.sym.tags or ())


def permutation_of(bsym: BoundSymbol) -> tuple[int, ...] | None:
    """Return the permutation that `bsym` applies to its argument's axes, if it does nothing else."""
    first, *others = islice(primitives(bsym), 2)
    return tuple(first.args[1]) if first.sym.id is PrimIDs.TRANSPOSE and not others else None


def primitives(bsym: BoundSymbol) -> Iterator[BoundSymbol]:
    if not bsym.subsymbols:
        yield bsym
    for prim in bsym.subsymbols:
        yield from primitives(prim)


def memory_roots(bsym: BoundSymbol) -> dict[str, set[str]]:
    """Map each tensor inside `bsym` to the arguments, or computed tensors, whose memory it may share."""
    roots = {arg.name: {arg.name} for arg in bsym.flat_proxy_args if isinstance(arg, TensorProxy)}
    everything = set(roots)
    for prim in primitives(bsym):
        sources = [arg for arg in prim.flat_proxy_args if isinstance(arg, TensorProxy)]
        if prim.sym.id is PrimIDs.COPY_:
            sources = sources[1:]
        elif _computes(prim, sources) and not is_fused_clone(bsym, prim):
            sources = []
        shared = set().union(*(roots.get(source.name, everything) for source in sources))
        roots.update((output.name, shared or {output.name}) for output in prim.flat_proxy_outs)
    return roots


def is_fused_clone(bsym: BoundSymbol, prim: BoundSymbol) -> bool:
    """Return whether `prim` is a clone that a fusion may answer with the tensor itself, as nvFuser does."""
    return bool(bsym.sym.is_fusion) and prim.sym.id is PrimIDs.CLONE


def may_view(primitive: BoundSymbol) -> bool:
    return not _computes(primitive, [arg for arg in primitive.flat_proxy_args if isinstance(arg, TensorProxy)])


def _computes(prim: BoundSymbol, sources: list[TensorProxy]) -> bool:
    primitive = prim.sym.id
    if primitive is PrimIDs.CAT:
        return len(sources) > 1
    if not isinstance(primitive, PrimIDs) or primitive in _MAY_RETURN_A_VIEW:
        return False
    return OpTags.SHAPE_OP not in (prim.sym.tags or ())


def at_any_depth(bsyms: Iterable[BoundSymbol]) -> Iterator[BoundSymbol]:
    for bsym in bsyms:
        yield bsym
        yield from at_any_depth(bsym.subsymbols)


def is_elementwise(primitive: BoundSymbol) -> bool:
    """Return whether `primitive` is elementwise. Thunder has no tag for this, but lists such primitives in a row."""
    name = primitive.sym.id
    is_listed = isinstance(name, PrimIDs) and PrimIDs.ABS.value <= name.value <= PrimIDs.WHERE.value
    return is_listed and isinstance(primitive.output, TensorProxy)
