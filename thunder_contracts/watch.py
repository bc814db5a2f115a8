"""Stand around a contracted kernel: say what it was given if it raises, and with `verify`, check what it did."""

from __future__ import annotations

import inspect
import linecache
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter
from thunder.core.symbol import BoundSymbol
from thunder.extend import get_always_executors

from thunder_contracts import _compat
from thunder_contracts.call import Call
from thunder_contracts.errors import ContractError
from thunder_contracts.fixups.copy import layout_of, overlap
from thunder_contracts.observation import bits_of, observe
from thunder_contracts.plan import Treatment
from thunder_contracts.promises import broken_promise


def watched(
    bsyms: Sequence[BoundSymbol], consumers: Sequence[tuple[Treatment, BoundSymbol]], verify: bool
) -> list[BoundSymbol]:
    """Return `bsyms` with a `Watch` around the contracted kernels among `consumers`.

    torch's operators name their own errors, and a fusion is left as Thunder's tools expect it, unless verified.
    """
    calls: dict[str, list[tuple[Call, BoundSymbol]]] = defaultdict(list)
    for treatment, bsym in consumers:
        call = treatment.call
        own = call.is_fixup or bsym.sym.executor in get_always_executors()
        if call.contract and not own and _compat.has_function(bsym) and (verify or not bsym.sym.is_fusion):
            calls[bsym.sym.name].append((call, bsym))
    watches = {
        id(bsym): _compat.with_implementation(bsym, Watch(_compat.implementation_of(bsym), pairs, verify))
        for pairs in calls.values()
        for _, bsym in pairs
    }
    return [watches.get(id(bsym), bsym) for bsym in bsyms]


class Watch:
    """A trace has one function for each name, so one of these serves all `calls` of an operator."""

    def __init__(self, kernel: Callable[..., Any], calls: Sequence[tuple[Call, BoundSymbol]], verify: bool) -> None:
        self._kernel, self._calls, self._verify = kernel, calls, verify

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_kernel"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if self._verify and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
                return self._verified(self._call_at(inspect.currentframe()), args, kwargs)
            return self._kernel(*args, **kwargs)
        except ContractError:
            raise
        except Exception as error:
            call = self._call_at(inspect.currentframe())
            given = zip(call.labels, _tensors(call, args, kwargs))
            lines = [f"  {label}: {_describe(tensor)}" for label, tensor in given if isinstance(tensor, torch.Tensor)]
            error.add_note("\n".join([f"Raised by {call}{call.where}, given:", *lines]))
            raise

    def _call_at(self, frame: FrameType | None) -> Call:
        """Return the call whose tensors the calling line of the trace names."""
        assert frame and frame.f_back
        line = linecache.getline(frame.f_back.f_code.co_filename, frame.f_back.f_lineno)
        words = set(re.findall(r"\w+", line.partition("#")[0]))

        def mentions(pair: tuple[Call, BoundSymbol]) -> tuple[int, ...]:
            return tuple(
                sum(p.name in words for p in side) for side in (pair[1].flat_proxy_outs, pair[1].flat_proxy_args)
            )

        return max(self._calls, key=mentions)[0]

    def _verified(self, call: Call, args: Any, kwargs: Any) -> Any:
        tensors = list(_tensors(call, args, kwargs))
        present = {
            slot: tensor for slot, tensor in enumerate(tensors) if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        }
        try:
            _synchronise(tensors)
        except RuntimeError as error:
            raise ContractError(
                f"CUDA faulted before {call}{call.where}, in an operator that is not verified."
            ) from error
        targets = [present[slot] for slot in call.written if slot in present]
        before = {slot: bits_of(t) for slot, t in present.items() if not any(overlap(t, target) for target in targets)}
        result = self._kernel(*args, **kwargs)
        result = tuple(result) if inspect.isgenerator(result) else result
        _synchronise([*tensors, *tree_iter(result)])
        changed = [slot for slot, bits in before.items() if not torch.equal(bits_of(present[slot]), bits)]
        if lie := broken_promise(call, [observe(leaf, tensors) for leaf in tree_iter(result)], changed):
            raise ContractError(
                f"The contract of {call} is untrue{call.where}: {lie}. Correct the contract or the kernel."
            )
        return result


def _tensors(call: Call, args: Any, kwargs: Any) -> Iterator[Any]:
    """Yield what the kernel got for each slot."""
    for proxy, value in zip(tree_iter((call.bsym.args, call.bsym.kwargs)), tree_iter((args, kwargs))):
        if isinstance(proxy, TensorProxy):
            yield value


def _synchronise(values: Sequence[Any]) -> None:
    for device in {value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda}:
        torch.cuda.synchronize(device)


def _describe(tensor: torch.Tensor) -> str:
    layout = layout_of(tensor, 256)
    return f"{tensor.dtype} on {tensor.device}, {layout}, aligned to {layout.alignment} bytes"
