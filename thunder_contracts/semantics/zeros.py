"""Which tensors of a backward pass are zero because some incoming gradients are missing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from thunder.core.prims import PrimIDs
from thunder.core.proxies import Proxy
from thunder.core.symbol import BoundSymbol, Symbol

from thunder_contracts.contracts.contract import Contract
from thunder_contracts.ir.primitives import at_any_depth
from thunder_contracts.ir.proxies import tensors_in

_TERMS = {
    "BROADCAST_IN_DIM CLONE CONVERT_ELEMENT_TYPE DEVICE_PUT FLIP NEG RESHAPE SHALLOW_COPY SLICE SQUEEZE": (0,),
    "DIV EMBEDDING_BACKWARD GATHER STRIDE_ORDER SUM TAKE TAKE_ALONG_AXIS TRANSPOSE CAT": (0,),
    "ADD SUB PAD": (0, 1),
    "WHERE": (1, 2),
    "INDEX_ADD INDEX_PUT SCATTER_ADD": (0, 2),
}
TERMS = {PrimIDs[name]: positions for names, positions in _TERMS.items() for name in names.split()}
"""These give zeros if all the arguments at these positions are zero."""
PRODUCTS = (PrimIDs.CONVOLUTION, PrimIDs.LINEAR, PrimIDs.MATMUL, PrimIDs.MUL)
"""These do if one of their first two is, and they have no bias."""
_IN_TORCH = {
    "torch_nll_loss_backward_impl": PrimIDs.GATHER,
    "torch_pad_prim_impl": PrimIDs.PAD,
    "torch_prims_reshape_impl": PrimIDs.RESHAPE,
    "torch_slice_prim_impl": PrimIDs.SLICE,
    "torch_stride_order_prim_impl": PrimIDs.STRIDE_ORDER,
}
"""The operators of torch's executor that have no subsymbols, each with a primitive that has the same terms."""


class Zeros:
    """Follows the missing gradients through the calls that it is shown, in order. It knows only linear operators."""

    def __init__(self, missing: Iterable[str], contract_of: Callable[[Symbol], Contract | None]) -> None:
        self._missing = set(missing)
        self._constant: set[str] = set()
        """The zeros that the trace makes in any case."""
        self._contract_of = contract_of

    def is_missing(self, value: Any) -> bool:
        return isinstance(value, Proxy) and value.name in self._missing

    def gives_only_zeros(self, bsym: BoundSymbol) -> bool:
        """Return whether each result of `bsym` is missing too. If only some are, all count as present."""
        if bsym.sym.id in (PrimIDs.UNPACK_SEQUENCE, PrimIDs.UNPACK_TRIVIAL):
            return False
        given = {arg.name for arg in bsym.flat_proxy_args}
        self._follow(bsym)
        outputs = bsym.flat_proxy_outs
        is_missing = bool(outputs) and all(map(self.is_missing, outputs))
        if not is_missing:
            self._missing -= {output.name for sub in at_any_depth([bsym]) for output in sub.flat_proxy_outs} - given
        return is_missing

    def _follow(self, bsym: BoundSymbol) -> None:
        names = [output.name for output in tensors_in(bsym.output)]
        if bsym.sym.id is PrimIDs.FULL and self._is_zero(bsym.args[1]):
            self._constant.update(names)
        elif self._is_linear(bsym):
            self._missing.update(names)
        else:
            for sub in bsym.subsymbols:
                self._follow(sub)

    def _is_linear(self, bsym: BoundSymbol) -> bool:
        if bsym.sym.id in PRODUCTS:
            return any(map(self.is_missing, bsym.args[:2])) and not any(True for _ in tensors_in(bsym.args[2:]))
        if positions := TERMS.get(_IN_TORCH.get(bsym.sym.id, bsym.sym.id)):
            given = (bsym.args[position] for position in positions)
            terms = [term for arg in given for term in (arg if isinstance(arg, (tuple, list)) else [arg])]
            return any(map(self.is_missing, terms)) and all(map(self._is_zero, terms))
        contract = self._contract_of(bsym.sym)
        return bool(contract and contract.is_backward and self.is_missing(bsym.args[0]))

    def _is_zero(self, value: Any) -> bool:
        return value.name in self._missing or value.name in self._constant if isinstance(value, Proxy) else value == 0
