"""The private parts of Triton."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any


def launcher(kernel: Any, programs: int, numbers: Sequence[Any]) -> Callable[..., None]:
    """Load a compiled kernel on the current device. Return a function of a stream and the addresses before `numbers`.

    Like Inductor's launchers, it skips Triton's dispatch and hooks, which take longer than the launch.
    """
    kernel._init_handles()
    run, handles = partial(kernel.run, programs, 1, 1), (kernel.function, kernel.packed_metadata, None, None, None)
    return lambda stream, *addresses: run(stream, *handles, *addresses, *numbers)
