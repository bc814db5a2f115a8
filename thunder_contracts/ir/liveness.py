"""What a trace still needs: free tensors as soon as it is done with them, and drop calls that nothing reads."""

from collections.abc import Sequence

from thunder.core import prims
from thunder.core.symbol import BoundSymbol


def free_after_last_use(bsyms: list[BoundSymbol], names: set[str]) -> list[BoundSymbol]:
    """Delete each of `names` right after its last use, and leave every other `del` where it is.

    Thunder's own pass would move the unpacking of a backward trace, which `CUDAGraphTransform` finds by position.
    """
    live: set[str] = set()
    result = []
    for bsym in reversed(bsyms):
        proxies = {proxy.name: proxy for proxy in (*bsym.flat_proxy_outs, *bsym.flat_proxy_args)}
        if bsym.sym.id is prims.PrimIDs.DEL:
            if kept := [proxy for name, proxy in proxies.items() if name not in names]:
                result.append(bsym if len(kept) == len(proxies) else prims.python_del.bind(*kept, output=None))
            continue
        dead = [proxy for name, proxy in proxies.items() if name in names and name not in live]
        live.update(proxies)
        if dead and bsym.sym.id is not prims.PrimIDs.RETURN:
            result.append(prims.python_del.bind(*dead, output=None))
        result.append(bsym)
    return result[::-1]


def needed_for(bsyms: Sequence[BoundSymbol], names: set[str]) -> list[BoundSymbol]:
    """Return those of some pure bound symbols on which the values with these names depend."""
    wanted, kept = set(names), []
    for bsym in reversed(bsyms):
        if any(output.name in wanted for output in bsym.flat_proxy_outs):
            wanted.update(arg.name for arg in bsym.flat_proxy_args)
            kept.append(bsym)
    return kept[::-1]
