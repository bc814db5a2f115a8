"""The executor: it claims bound symbols, groups them, and gives each region a function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy, unvariableify
from thunder.core.symbol import BoundSymbol, BoundSymbolTag, Symbol
from thunder.core.trace import TraceCtx, TraceProvenance, from_trace
from thunder.extend import FusionExecutor, register_executor

from thunder_contracts._compat import execution as _execution
from thunder_contracts._compat import thunder as _thunder
from thunder_contracts.ir.in_torch import Kind
from thunder_contracts.ir.primitives import at_any_depth, free_proxies
from thunder_contracts.ir.proxies import ANY_LAYOUT, tensors_in
from thunder_contracts.kernels.fusion import claims, operators
from thunder_contracts.kernels.fusion.dataflow import Dataflow, forward_and_backward
from thunder_contracts.kernels.fusion.kernels import function_for
from thunder_contracts.kernels.fusion.regions import fused, runs_of
from thunder_contracts.kernels.fusion.saving import recomputed
from thunder_contracts.kernels.fusion.simplify import merged, without_transposed_products


class InductorExecutor(FusionExecutor):
    """Hands regions of pointwise operators, reductions and products on one of `devices` to Inductor."""

    def __init__(self, devices: Collection[str], settings: Mapping[str, Any]) -> None:
        super().__init__("inductor", version=torch.__version__)
        self.devices, self._settings = devices, settings
        for primitive in claims.TAKEN:
            self.register_supported(primitive)

    def can_execute(self, bsym: BoundSymbol) -> bool:
        is_known = bsym.sym.id in self.implmap or claims.kind_in_torch(bsym) in (Kind.POINTWISE, Kind.FUSIBLE)
        return is_known and claims.takes(bsym, self.devices)

    def can_fuse(self, bsym: BoundSymbol) -> bool:
        """Return whether `bsym` can be fused whole. It then means what it does in torch, whatever its subsymbols."""
        if bsym.sym.executor is not None or not bsym.subsymbols:
            return self.can_execute(bsym)
        subsymbols = [sub for sub in bsym.subsymbols if not _does_nothing(sub)]
        return (
            bool(subsymbols) and bsym.sym != ltorch.scaled_dot_product_attention and all(map(self.can_fuse, subsymbols))
        )

    def can_execute_or_fuse(self, bsym: BoundSymbol) -> bool:
        """Say no unless `bsym` has a gradient rule here: after a yes, autodiff skips the rules of later executors."""
        return self.get_grad_transform(bsym.sym) is not None and self.can_execute(bsym)

    def fusion_pass(self, trace: TraceCtx) -> TraceCtx:
        result = from_trace(trace)
        *bsyms, ending = trace.bound_symbols
        forward, backward = forward_and_backward(bsyms, ending)
        forward, backward = self._seeded(result, forward, "forward"), self._seeded(result, backward, "backward")
        backward = without_transposed_products(backward, ending, self.can_fuse, result)
        forward, backward = merged([forward, backward], Dataflow([*forward, *backward, ending], self.can_fuse))
        flow = Dataflow([*forward, *backward, ending], self.can_fuse)
        again = recomputed(forward, backward, ending.args[0]["fw_flat_out"], flow) if backward else {}
        numbers, wanted = count(), {proxy.name for proxy in ending.flat_proxy_args}

        def region(is_backward: bool, body: list[BoundSymbol], results: list[Proxy]) -> BoundSymbol:
            for output in tensors_in(results):
                if not flow.is_exposed(output):
                    output.tags.add(ANY_LAYOUT)
            fusion = _execution.fusion(self, "Inductor", free_proxies(body), results, body)
            fusion.tags.update([BoundSymbolTag.BACKWARD] * is_backward)
            return fusion

        backward = fused(runs_of(backward, flow, again), wanted, partial(region, True))
        forward = fused(runs_of(forward, flow, {}), wanted, partial(region, False))
        result.bound_symbols = [
            self._with_function(bsym, next(numbers))
            if bsym.sym.executor is self and bsym.sym.name == "Inductor"
            else bsym
            for bsym in (*forward, *backward, ending)
        ]
        result.set_provenance(TraceProvenance("Fusion for Inductor"))
        return result

    def fuse(self, region: Any, fusion_counter: int) -> BoundSymbol:
        inputs, outputs = ([unvariableify(each) for each in side] for side in (region.inputs, region.outputs))
        fusion = _execution.fusion(self, "Inductor", inputs, outputs, region.bound_symbols)
        return self._with_function(fusion, fusion_counter)

    def _with_function(self, fusion: BoundSymbol, number: int) -> BoundSymbol:
        named = _thunder.rebound(fusion, sym=Symbol(f"Inductor{number}", is_fusion=True, executor=self))
        return _thunder.with_implementation(named, function_for(named, self._settings))

    def _seeded(self, trace: TraceCtx, bsyms: Sequence[BoundSymbol], direction: str) -> list[BoundSymbol]:
        """Draw all seeds of a pass at once. A mask then does not depend on how the regions fall, or on gradients."""
        bsyms = [sub for bsym in bsyms for sub in self._down_to_draws(bsym)]
        draws = defaultdict(list)
        for bsym in bsyms:
            if bsym.sym.id is PrimIDs.UNIFORM and self.can_execute(bsym):
                draws[bsym.output.device.device_str()].append(bsym)
        seeded = {}
        with _thunder.recording(trace) as seeding:
            for device, its in draws.items():
                for seed, bsym in zip(operators.seeds(len(its), device, direction), its):
                    dtype = _thunder.to_torch(bsym.output.dtype)
                    seeded[id(bsym)] = bsym.from_bsym(sym=operators.uniform, args=(seed, *bsym.args, dtype), kwargs={})
        start = next((i for i, bsym in enumerate(bsyms) if bsym.sym.id not in _ARGUMENTS), 0)
        return [*bsyms[:start], *seeding, *(seeded.get(id(bsym), bsym) for bsym in bsyms[start:])]

    def _down_to_draws(self, bsym: BoundSymbol) -> Iterator[BoundSymbol]:
        draws = any(sub.sym.id is PrimIDs.UNIFORM for sub in at_any_depth(bsym.subsymbols))
        if draws and self.can_fuse(bsym):
            yield from (sub for each in bsym.subsymbols if not _does_nothing(each) for sub in self._down_to_draws(each))
        else:
            yield bsym


_ARGUMENTS = (PrimIDs.UNPACK_TRIVIAL, PrimIDs.GET_GRAD)


def _does_nothing(bsym: BoundSymbol) -> bool:
    given = {arg.name for arg in bsym.flat_proxy_args}
    return not bsym.sym.is_prim and not bsym.subsymbols and {out.name for out in bsym.flat_proxy_outs} <= given


inductor_ex = register_executor(InductorExecutor(("cpu", "cuda"), {}))
"""A fusion executor that needs nothing but torch. It is the default for CUDA tensors where nvFuser is missing."""
