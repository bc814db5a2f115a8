"""Put a `Watch` around each call of a contracted kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from thunder.core.symbol import BoundSymbol
from thunder.extend import get_always_executors

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.analysis.call import Call
from thunder_contracts.ir.symbols import kind_of
from thunder_contracts.runtime.watch import Watch


def watched(
    bsyms: Sequence[BoundSymbol], consumers: Sequence[tuple[Call, BoundSymbol]], verify: bool
) -> list[BoundSymbol]:
    """Return `bsyms` with the contracted kernels among `consumers` watched. Each is a planned call and its line now.

    torch's operators name their own errors, and a fusion is left as Thunder's tools expect it, unless verified.
    """
    by_name: dict[str, list[tuple[Call, BoundSymbol]]] = defaultdict(list)
    for call, bsym in consumers:
        own = kind_of(bsym) or bsym.sym.executor in get_always_executors()
        if call.contract and not own and _thunder.has_function(bsym) and (verify or not bsym.sym.is_fusion):
            by_name[bsym.sym.name].append((call, bsym))
    replacements: dict[int, BoundSymbol] = {}
    for pairs in by_name.values():
        kernel = _thunder.implementation_of(pairs[-1][1])  # As in Thunder, where the last function of a name wins.
        lines = _thunder.with_own_functions([(bsym, Watch(kernel, call, verify)) for call, bsym in pairs])
        replacements.update(zip((id(bsym) for _, bsym in pairs), lines))
    return [replacements.get(id(bsym), bsym) for bsym in bsyms]
