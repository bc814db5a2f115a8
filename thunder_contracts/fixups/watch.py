"""Stand around a contracted kernel: say what it was given if it raises, and with `verify`, check what it did."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from thunder.core.proxies import TensorProxy
from thunder.core.pytree import tree_iter

from thunder_contracts.errors import ContractError
from thunder_contracts.fixups.copy import layout_of, overlap
from thunder_contracts.fixups.cross_check import is_capturing
from thunder_contracts.fixups.observation import bits_of, observe
from thunder_contracts.fixups.verification import broken_promise
from thunder_contracts.fixups.wrapper import Wrapper
from thunder_contracts.plan.call import Call


class Watch(Wrapper):
    """Runs in place of the kernel of one call."""

    def __init__(self, kernel: Callable[..., Any], call: Call, verify: bool) -> None:
        super().__init__(kernel)
        self._call, self._verify = call, verify

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if self._verify and not is_capturing():
                return self._verified(self._call, args, kwargs)
            return self._kernel(*args, **kwargs)
        except ContractError:
            raise
        except Exception as error:
            call = self._call
            given = zip(call.labels, _tensors(call, args, kwargs))
            lines = [f"  {label}: {_describe(tensor)}" for label, tensor in given if isinstance(tensor, torch.Tensor)]
            error.add_note("\n".join([f"Raised by {call}, given:", *lines]))
            raise

    def _verified(self, call: Call, args: Any, kwargs: Any) -> Any:
        tensors = list(_tensors(call, args, kwargs))
        present = {
            slot: tensor for slot, tensor in enumerate(tensors) if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        }
        try:
            _synchronise(tensors)
        except RuntimeError as error:
            raise ContractError(f"CUDA faulted before {call}, in an operator that is not verified.") from error
        targets = [present[slot] for slot in call.changed if slot in present]
        before = {slot: bits_of(t) for slot, t in present.items() if not any(overlap(t, target) for target in targets)}
        result = self._kernel(*args, **kwargs)
        result = tuple(result) if inspect.isgenerator(result) else result
        _synchronise([*tensors, *tree_iter(result)])
        changed = [slot for slot, bits in before.items() if not torch.equal(bits_of(present[slot]), bits)]
        if lie := broken_promise(call, [observe(leaf, tensors) for leaf in tree_iter(result)], changed):
            raise ContractError(f"The contract of {call} is untrue: {lie}. Correct the contract or the kernel.")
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
