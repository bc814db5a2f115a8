"""With gradients, Thunder draws dropout's mask by `uniform`. Without, torch's own dropout runs, and draws another.

A reentrant checkpoint runs a function both ways from one seed, and so differentiates a mask that it never applied.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import thunder.torch as ltorch
from thunder.core.symbol import BoundSymbol
from thunder.core.trace import TraceCtx

from thunder_contracts._compat import autodiff as _autodiff
from thunder_contracts._compat import compilation as _compilation
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.primitives import at_any_depth, draws, primitives
from thunder_contracts.ir.symbols import with_lines
from thunder_contracts.passes.state import TraceState


def draw_masks_as_with_gradients(trace: TraceCtx, state: TraceState) -> TraceCtx:
    """Take apart each call that draws a mask and is not differentiated. Another call's inputs may need a gradient."""
    differentiates = _compilation.differentiates()

    def parts(bsyms: Sequence[BoundSymbol]) -> Iterator[BoundSymbol]:
        for bsym in bsyms:
            drops = any(part.sym == ltorch.dropout for part in at_any_depth([bsym])) and any(
                map(draws, primitives(bsym))
            )
            if (
                drops
                and (not differentiates or _autodiff.is_constant(bsym))
                and _thunder.is_composite(bsym)
                and not _autodiff.has_grad_rule(bsym)
            ):
                yield from parts(bsym.subsymbols)
            else:
                yield bsym

    return with_lines(trace, parts(trace.bound_symbols))
