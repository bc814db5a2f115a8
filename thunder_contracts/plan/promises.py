"""What a contract's `gives` says of each output of one call."""

from __future__ import annotations

from dataclasses import dataclass

from thunder.core.proxies import TensorProxy

from thunder_contracts.contracts.need import Need, UnmeetableError
from thunder_contracts.contracts.parsing import Gives
from thunder_contracts.contracts.requirements import NOTHING, Requirement
from thunder_contracts.errors import ContractError
from thunder_contracts.ir.primitives import viewed_arguments
from thunder_contracts.ir.proxies import static_shape, tensors_in
from thunder_contracts.ir.sources import located
from thunder_contracts.plan.arguments import Arguments


@dataclass(frozen=True)
class Promise:
    """What is known of one output."""

    output: TensorProxy
    given: Requirement
    need: Need
    aliases: tuple[int, ...]
    """The slots whose memory it may share."""
    fresh: bool = False
    surely_aliases: bool = False
    same_tensor: bool = False
    as_on_meta: bool = False
    strides_of: tuple[int, ...] = ()
    """The slot whose strides it has, if any."""


def promises_of(arguments: Arguments, gives: Gives) -> list[Promise]:
    """Return a promise for each tensor that the call returns."""
    output = arguments.bsym.output
    outputs = output if isinstance(output, (tuple, list)) else (output,)
    if not isinstance(gives, tuple):
        gives = (gives,) * len(outputs)
    if len(gives) != len(outputs):
        raise ContractError(
            f"`gives` has {len(gives)} entries, but {located(arguments.bsym)} has {len(outputs)} outputs."
        )
    return [_promise(arguments, tensor, given) for item, given in zip(outputs, gives) for tensor in tensors_in(item)]


def promises_by_primitives(arguments: Arguments) -> list[Promise]:
    """Return what the primitives of a call say of its outputs, while no executor has claimed it."""
    viewed = viewed_arguments(arguments.bsym)

    def slots(output: TensorProxy) -> tuple[int, ...]:
        return tuple(slot for slot, tensor in enumerate(arguments.tensors) if tensor.name in viewed[output.name])

    return [Promise(t, NOTHING, Need(), slots(t)) for t in tensors_in([arguments.bsym.output]) if t.name in viewed]


def _promise(arguments: Arguments, output: TensorProxy, given: Requirement) -> Promise:
    try:
        need = given.resolve(output.ndim, arguments.evaluate) if given.terms else Need()
    except UnmeetableError as reason:
        raise ContractError(
            f"{located(arguments.bsym)} gives `{given}` for an output of shape {static_shape(output)}. {reason}"
        ) from None
    if same := given.args_of("same_tensor"):
        return Promise(output, given, need, tuple(same), surely_aliases=True, same_tensor=True)
    named = tuple(slot for key in given.args_of("alias_of") for slot in arguments.slots(key))
    apart = {slot for key in given.args_of("disjoint_from") for slot in arguments.slots(key)}
    aliases = named or (() if given.has("fresh") else tuple(sorted(set(range(len(arguments.tensors))) - apart)))
    like = tuple(slot for key in given.args_of("same_strides") for slot in arguments.slots(key)[:1])
    flags = {"as_on_meta": given.has("as_on_meta"), "strides_of": like}
    return Promise(output, given, need, aliases, given.has("fresh"), len(named) == 1, **flags)  # type: ignore[arg-type]
