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
    kernel._init_handles()
    run, handles = partial(kernel.run, programs, 1, 1), (kernel.function, kernel.packed_metadata, None, None, None)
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
    key = kernel, device, *(_specialised(arg, any_size, _pointer) for arg in args), *options.items()
    if key not in _compiled:
        shown = (_specialised(arg, any_size, lambda tensor: tensor) for arg in args)
        if (compiled := kernel.warmup(*shown, grid=(1,), **options)) is None:  # Triton's interpreter compiles nothing.
            return lambda programs, *given: kernel[programs,](*given, **options)
        compiled._init_handles()
        constants = [options[name] for name in kernel.arg_names[len(args) :]]
        run, handles = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
        _compiled[key] = lambda programs, *given: run(
            programs, 1, 1, current_stream(device), *handles, *given, *constants
        )
    return _compiled[key]


_compiled: dict[object, Callable[..., None]] = {}


def launch(kernel: Any, programs: int, *args: Any, any_size: bool, **options: Any) -> None:
    """Launch `kernel` on the device of its first argument."""
    with device_guard(args[0].get_device()):
        compiled_for(kernel, args, options, any_size)(programs, *args)


def _specialised(arg: Any, any_size: bool, for_tensor: Callable[[torch.Tensor], Any]) -> Any:
    """Return one value for all arguments that Triton compiles alike."""
    if type(arg) is int:
        return arg if arg == 1 else (3 if any_size or arg % 16 else 16) + (abs(arg) >= 2**31) * 2**32
    if isinstance(arg, tuple):
        return tuple([_specialised(each, any_size, for_tensor) for each in arg])
    return for_tensor(arg) if isinstance(arg, torch.Tensor) else arg if arg is None else 0.5


def _pointer(tensor: torch.Tensor) -> object:
    return tensor.dtype, not tensor.data_ptr() % 16
