"""The device on which a call must get each of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from thunder_contracts.contracts.need import UnmeetableError
from thunder_contracts.contracts.parsing import Key
from thunder_contracts.contracts.requirements import NOTHING, Requirement


def device_for(
    slot: int, asked: Mapping[int, Requirement], devices: Sequence[str], slots_of: Callable[[Key], Sequence[int]]
) -> str:
    """Return the device for one tensor of a call.

    Args:
        slot: The tensor.
        asked: The requirement on each tensor that has one.
        devices: Where each tensor is.
        slots_of: The tensors that an argument holds.

    Raises:
        UnmeetableError: If the requirements name different devices.
    """
    # Follow `same_device` to the arguments that follow no other.
    linked, wanted = [slot], []
    for current in linked:
        requirement = asked.get(current, NOTHING)
        others = [
            other for key in requirement.args_of("same_device") for other in slots_of(key)[:1] if other != current
        ]
        linked += [other for other in others if other not in linked]
        wanted += [*requirement.args_of("on_device"), *["cpu"] * requirement.has("pinned")] or (
            [] if others else [devices[current]]
        )
    # Arguments that only follow each other meet away from the CPU.
    wanted = wanted or [min((devices[other] for other in sorted(linked)), key=lambda device: device == "cpu")]
    nearby = [devices[other] for other in reversed(linked)]
    for candidate in (*nearby, *devices, *sorted(wanted, reverse=True)):
        if all(device in (candidate, candidate.partition(":")[0]) for device in wanted):
            return "cuda:0" if candidate == "cuda" else candidate
    raise UnmeetableError(
        f"It cannot be on each of {sorted(set(wanted))}. Move the arguments, or correct the contract."
    )
