"""The executor: it claims lines, groups them, and gives each region a function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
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

    def __init__(self, devices: Collection[str]) -> None:
        super().__init__("inductor", version=torch.__version__)
        self._devices = devices
        for primitive in claims.TAKEN:
            self.register_supported(primitive)

    def can_execute(self, bsym: BoundSymbol) -> bool:
        is_known = bsym.sym.id in self.implmap or claims.kind_in_torch(bsym) in (Kind.POINTWISE, Kind.FUSIBLE)
        return is_known and claims.takes(bsym, self._devices)

    def can_fuse(self, bsym: BoundSymbol) -> bool:
        """An operator is taken whole, and then means what it does in torch, whatever its parts in Thunder say."""
        if bsym.sym.executor is not None or not bsym.subsymbols:
            return self.can_execute(bsym)
        parts = [part for part in bsym.subsymbols if not claims.counts(part) and not _does_nothing(part)]
        return bool(parts) and bsym.sym != ltorch.scaled_dot_product_attention and all(map(self.can_fuse, parts))

    def can_execute_or_fuse(self, bsym: BoundSymbol) -> bool:
        """Autodiff asks this, and after a yes would skip the gradient rules of the executors that come later."""
        return self.get_grad_transform(bsym.sym) is not None and self.can_execute(bsym)

    def fusion_pass(self, trace: TraceCtx) -> TraceCtx:
        result = from_trace(trace)
        *lines, ending = trace.bound_symbols
        forward, backward = forward_and_backward(lines, ending)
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
            self._with_function(line, next(numbers))
            if line.sym.executor is self and line.sym.name == "Inductor"
            else line
            for line in (*forward, *backward, ending)
        ]
        result.set_provenance(TraceProvenance("Fusion for Inductor"))
        return result

    def fuse(self, region: Any, fusion_counter: int) -> BoundSymbol:
        inputs, outputs = ([unvariableify(each) for each in side] for side in (region.inputs, region.outputs))
        fusion = _execution.fusion(self, "Inductor", inputs, outputs, region.bound_symbols)
        return self._with_function(fusion, fusion_counter)

    def _with_function(self, fusion: BoundSymbol, number: int) -> BoundSymbol:
        named = _thunder.rebound(fusion, sym=Symbol(f"Inductor{number}", is_fusion=True, executor=self))
        return _thunder.with_implementation(named, function_for(named))

    def _seeded(self, trace: TraceCtx, lines: Sequence[BoundSymbol], direction: str) -> list[BoundSymbol]:
        """Draw all seeds of a pass at once. A mask then does not depend on how the regions fall, or on gradients."""
        lines = [part for line in lines for part in self._down_to_draws(line)]
        draws = defaultdict(list)
        for line in lines:
            if line.sym.id is PrimIDs.UNIFORM and self.can_execute(line):
                draws[line.output.device.device_str()].append(line)
        seeded = {}
        with _thunder.recording(trace) as seeding:
            for device, its in draws.items():
                for seed, line in zip(operators.seeds(len(its), device, direction), its):
                    dtype = _thunder.to_torch(line.output.dtype)
                    seeded[id(line)] = line.from_bsym(sym=operators.uniform, args=(seed, *line.args, dtype), kwargs={})
        start = next((i for i, line in enumerate(lines) if line.sym.id not in _ARGUMENTS), 0)
        return [*lines[:start], *seeding, *(seeded.get(id(line), line) for line in lines[start:])]

    def _down_to_draws(self, line: BoundSymbol) -> Iterator[BoundSymbol]:
        draws = any(part.sym.id is PrimIDs.UNIFORM for part in at_any_depth(line.subsymbols))
        if draws and self.can_fuse(line):
            yield from (
                part for each in line.subsymbols if not _does_nothing(each) for part in self._down_to_draws(each)
            )
        else:
            yield line


_ARGUMENTS = (PrimIDs.UNPACK_TRIVIAL, PrimIDs.GET_GRAD)


def _does_nothing(part: BoundSymbol) -> bool:
    given = {arg.name for arg in part.flat_proxy_args}
    return not part.sym.is_prim and not part.subsymbols and {out.name for out in part.flat_proxy_outs} <= given


inductor_ex = register_executor(InductorExecutor(("cpu", "cuda")))
"""A fusion executor that needs nothing but torch. It is the default for CUDA tensors where nvFuser is missing."""
