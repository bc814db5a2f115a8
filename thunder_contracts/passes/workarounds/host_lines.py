"""Thunder's `CUDAGraphTransform` checks no device, and leaves on the host only a symbol whose id is `PrimIDs.ITEM`.

It reads no tag, so a fix-up that must stay outside its graphs takes that id.
"""

from __future__ import annotations

from thunder.core import prims
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.symbols import kind_of, with_lines
from thunder_contracts.passes.state import TraceState


def keep_host_lines_uncaptured(trace: TraceCtx, state: TraceState) -> TraceCtx:
    lines = (_thunder.with_symbol_id(b, prims.PrimIDs.ITEM) if _runs_on_host(b) else b for b in trace.bound_symbols)
    return with_lines(trace, lines)


def _runs_on_host(bsym: BoundSymbol) -> bool:
    devices = {tensor.device for tensor in tensors_in((bsym.args, bsym.output)) if tensor.device.type != "meta"}
    kind = kind_of(bsym)
    return kind in ("restore_device", "eager", "announce") or (kind is not None and len(devices) > 1)
