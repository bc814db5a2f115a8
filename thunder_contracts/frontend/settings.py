"""torch's global state that a graph may change, and that decides what its calls do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from thunder_contracts._compat import torch as _torch

SETTERS = frozenset(
    """
    _set_grad_enabled _enter_inference_mode _exit_inference_mode _enter_autocast _exit_autocast set_autocast_enabled
    set_autocast_dtype set_autocast_cache_enabled autocast_increment_nesting autocast_decrement_nesting
    clear_autocast_cache _sdpa_kernel _set_deterministic_algorithms _exchange_device _maybe_exchange_device
    """.split()  # noqa: SIM905
)
"""The names of the calls by which Dynamo records such a change. They run while the graph is traced, and only then."""

_ACCESS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
    "attention": (_torch.attention_backends, _torch.set_attention_backends),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "gpu": (lambda: torch.cuda.current_device() if torch.cuda.is_initialized() else -1, torch.cuda.set_device),
}
for _device in ("cpu", "cuda"):
    _ACCESS[f"{_device} autocast"] = (
        partial(torch.is_autocast_enabled, _device),
        partial(torch.set_autocast_enabled, _device),
    )
    _ACCESS[f"{_device} dtype"] = partial(torch.get_autocast_dtype, _device), partial(torch.set_autocast_dtype, _device)

Settings = dict[str, Any]


def current() -> Settings:
    return {name: read() for name, (read, _) in _ACCESS.items()}


def changed_since(earlier: Settings) -> Settings:
    return {name: value for name, value in current().items() if value != earlier[name]}


def for_a_call(at_start: Settings) -> Settings:
    """Return what a call that is traced now must set. A trace runs with autocast off, and else as it was called."""
    changes = changed_since(at_start).items()
    return {name: value for name, value in changes if name in ("attention", "deterministic", "gpu")} | autocast()


def autocast() -> Settings:
    """Return what turns autocast on as it is now."""
    wanted: Settings = {}
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        wanted |= {f"{device} autocast": True, f"{device} dtype": torch.get_autocast_dtype(device)}
    return wanted


NO_AUTOCAST = {"cpu autocast": False, "cuda autocast": False}


def apply(settings: Settings) -> None:
    for name, value in settings.items():
        read, write = _ACCESS[name]
        if read() != value:
            write(value)


@contextmanager
def applied(settings: Settings) -> Iterator[None]:
    """Set `settings`, and afterwards put back what they were. Autocast keeps no cast for later."""
    before, had_cache = {name: _ACCESS[name][0]() for name in settings}, torch.is_autocast_cache_enabled()
    try:
        apply(settings)
        torch.set_autocast_cache_enabled(False)
        yield
    finally:
        apply(before)
        torch.set_autocast_cache_enabled(had_cache)
