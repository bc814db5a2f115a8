"""The pass that gives a trace its CUDA graphs, in the way that the options ask for."""

from __future__ import annotations

from thunder.core import prims
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.graphs.automatic import capture_where_it_pays
from thunder_contracts.graphs.capture import with_graphs
from thunder_contracts.ir.proxies import tensors_in
from thunder_contracts.ir.symbols import kind_of, with_bsyms
from thunder_contracts.state import TraceState


def capture_graphs(trace: TraceCtx, state: TraceState) -> TraceCtx:
    if state.precedes_thunders_graphs:
        return with_bsyms(trace, map(_for_thunders_graphs, trace.bound_symbols))
    if state.options.cuda_graphs is True:
        return with_graphs(trace, state, lambda copied: True)[0]
    return capture_where_it_pays(trace, state) if state.has_automatic_graphs else trace


def _for_thunders_graphs(bsym: BoundSymbol) -> BoundSymbol:
    """Return `bsym`, with the id `PrimIDs.ITEM` if it must stay on the host.

    `CUDAGraphTransform` checks no device, and leaves out only a symbol with that id.
    """
    devices = {tensor.device for tensor in tensors_in((bsym.args, bsym.output)) if tensor.device.type != "meta"}
    kind = kind_of(bsym)
    runs_on_host = kind in ("restore_device", "eager", "announce") or (kind is not None and len(devices) > 1)
    return _thunder.with_symbol_id(bsym, prims.PrimIDs.ITEM) if runs_on_host else bsym
