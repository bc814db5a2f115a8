"""The blunt cure, to compare with."""

from functools import partial

import torch
from thunder.core.trace import from_trace
from thunder.core.transform_common import Transform

from thunder_contracts._compat import thunder as _thunder


class CopyEveryInput(Transform):
    """Calls `.contiguous()` on every tensor that goes into cuDNN."""

    def __init__(self):
        self.copied = 0

    def transform_trace_post_optimization(self, trace, **kwargs):
        wrapped = from_trace(trace)
        for bsym in trace.bound_symbols:
            if bsym.sym.name.startswith("cudnn_sdpa"):
                bsym = _thunder.with_implementation(bsym, partial(self._call, _thunder.implementation_of(bsym)))
            wrapped.bound_symbols.append(bsym)
        return wrapped

    def _call(self, kernel, *args, **kwargs):
        dense = [arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args]
        self.copied += sum(new.nbytes for new, old in zip(dense, args) if new is not old)
        return kernel(*dense, **kwargs)
