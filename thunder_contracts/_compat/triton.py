"""The private parts of Triton."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from thunder_contracts._compat.torch import current_stream, device_guard


def launcher(kernel: Any, programs: int, numbers: Sequence[Any]) -> Callable[..., None]:
    """Load a compiled kernel on the current device. Return a function of a stream and the addresses before `numbers`.

    Like Inductor's launchers, it skips Triton's dispatch and hooks, which take longer than the launch.
    """
    handles, run = _handles(kernel), partial(kernel.run, programs, 1, 1)
    return lambda stream, *addresses: run(stream, *handles, *addresses, *numbers)


def compiled_for(kernel: Any, args: Sequence[Any], options: Mapping[str, Any], any_size: bool) -> Callable[..., None]:
    """Return what launches `kernel` on the current device, given the number of programs and arguments like `args`.

    Triton compiles again for each integer that comes to be a multiple of 16, and within a tuple it cannot be told not
    to. With `any_size`, it is shown integers that are none.

    Args:
        kernel: A function from `triton.jit`.
        args: Its first arguments.
        options: The others, which are constants, and Triton's own options.
        any_size: Whether the integers among `args` vary from call to call.
    """
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    key = kernel.fn, device, _specialised(args, any_size, _pointer), *options.items()
    if (found := _compiled.get(key)) is None:
        shown = _specialised(args, any_size, lambda tensor: tensor)
        if (compiled := kernel.warmup(*shown, grid=(1,), **options)) is None:  # Triton's interpreter compiles nothing.
            return lambda programs, *given: kernel[programs,](*given, **options)
        handles, run = _handles(compiled), compiled.run
        constants = [options[name] for name in kernel.arg_names[len(args) :]]
        found = _compiled[key] = lambda programs, *given: run(
            programs, 1, 1, current_stream(device), *handles, *given, *constants
        )
    return found


_compiled: dict[object, Callable[..., None]] = {}


def launch(kernel: Any, programs: int, *args: Any, any_size: bool, **options: Any) -> None:
    """Launch `kernel` on the device of its first argument."""
    with device_guard(args[0].get_device()):
        compiled_for(kernel, args, options, any_size)(programs, *args)


def _handles(compiled: Any) -> tuple[Any, ...]:
    compiled._init_handles()
    return compiled.function, compiled.packed_metadata, None, None, None


def _specialised(args: Sequence[Any], any_size: bool, for_tensor: Callable[[torch.Tensor], Any]) -> tuple[Any, ...]:
    """Return one value in place of all arguments that Triton compiles alike."""
    shown = []
    for arg in args:
        if type(arg) is int:
            if arg != 1:
                small = 3 if any_size or arg % 16 else 16
                arg = small if -(2**31) < arg < 2**31 else small + 2**32
        elif isinstance(arg, tuple):
            arg = _specialised(arg, any_size, for_tensor)
        elif arg is not None:
            arg = 0.5 if type(arg) is float else for_tensor(arg)
        shown.append(arg)
    return tuple(shown)


def _pointer(tensor: torch.Tensor) -> object:
    return tensor.dtype, not tensor.data_ptr() % 16
