"""Run kernels that are compiled for one layout of their arguments, on whatever layout comes."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property, reduce
from operator import is_, or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thunder_contracts._compat import torch as _torch
from thunder_contracts.contracts.requirements import Requirement, fixed_strides, resolved
from thunder_contracts.errors import not_compiled
from thunder_contracts.fixups.copy import is_ordinary, layout_of
from thunder_contracts.report.record import Site

LAYOUTS = 4
"""How many layouts get kernels of their own. Any other is copied to row-major."""
KERNELS = 16
"""How many get kernels in all, since sizes that vary may also need others. Any further call runs unfused."""

Run = Callable[[list[Any]], Sequence[Any]]


class Kernel(NamedTuple):
    run: Run
    """Takes its arguments out of a list."""
    fits: Callable[[Sequence[Any]], bool]
    """Whether it serves the sizes and strides of these arguments."""


class Kernels:
    """What has been compiled for one function.

    Args:
        compile: Returns a kernel for some real arguments.
        unfused: Builds the same function from torch's operators.
        alignment: The bytes up to which a kernel depends on its arguments' addresses.
    """

    def __init__(
        self, compile: Callable[[Sequence[Any]], Kernel], unfused: Callable[[], Callable[..., Any]], alignment: int
    ) -> None:
        self.alignment = alignment
        self.failure: str | None = None
        self._compile, self._build = compile, unfused
        self._compiled: list[tuple[object, Kernel]] = []
        self._lock = threading.RLock()

    @cached_property
    def unfused(self) -> Run:
        function = self._build()

        def run(args: list[Any]) -> Sequence[Any]:
            given, args[:] = tuple(args), []
            return function(*given)

        return run

    def is_row_major(self, tensor: Tensor) -> bool:
        return tensor.is_contiguous() and not tensor.data_ptr() % self.alignment

    def find(self, args: Sequence[Any], name: str) -> Kernel | None:
        """Return the kernel for `args`, compiled now if need be, or None if there is to be none."""
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        kinds = [(t.dtype, t.device, t.ndim, not t.data_ptr() % self.alignment) for t in tensors]
        key = kinds, torch.are_deterministic_algorithms_enabled()
        with self._lock:
            for known, kernel in self._compiled:
                if known == key and kernel.fits(args):
                    return kernel
            has_room = len(self._compiled) < (KERNELS if all(map(self.is_row_major, tensors)) else LAYOUTS)
            if self.failure or not has_room:
                return None
            try:
                kernel = self._compile(args)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.failure = not_compiled(error)
                warnings.warn(f"{name} runs unfused, in torch, because {self.failure}.", stacklevel=1)
                return None
            self._compiled.append((key, kernel))
            return kernel


class Specialized:
    """The function of one call. It guards all its arguments in one comparison, with those of the call before."""

    def __init__(self, kernels: Kernels, name: str) -> None:
        self._kernels, self._name = kernels, name
        self._latest: Kernel | None = None
        self._sites: Mapping[int, Site] = {}
        self._copying: list[Site] = []
        self._on_unfused: Callable[[str], None] = lambda reason: None

    def reporting(
        self, sites: Mapping[int, Site], copying: list[Site], on_unfused: Callable[[str], None]
    ) -> Specialized:
        """Return a twin that reports to `sites`, by argument position. A site that copies joins `copying`."""
        twin = copy(self)
        twin._sites, twin._copying, twin._on_unfused = sites, copying, on_unfused
        return twin

    def __call__(self, *args: Any) -> Any:
        return self.boxed(list(args))

    def boxed(self, args: list[Any]) -> Any:
        """Take the arguments out of a list, and free each after its last use."""
        if (latest := self._latest) and latest.fits(args):
            return latest.run(args)
        return self._prepared(args)(args)

    def _prepared(self, args: list[Any]) -> Run:
        """Return what runs on `args`, in which any tensor that needs a copy is replaced by that."""
        self._latest, kernels = None, self._kernels
        if not all(is_ordinary(arg) or type(arg) is int for arg in args):
            return kernels.unfused  # A subclass has operators of its own.
        for position, site in self._sites.items():
            site.latest, site.seen = None, (args[position].shape, args[position].stride())
        plain = self._copied(args, lambda tensor: tensor.is_neg(), resolved)
        if (kernel := kernels.find(plain, self._name)) is None and not kernels.failure:
            plain = self._copied(plain, lambda tensor: not kernels.is_row_major(tensor), fixed_strides)
            kernel = kernels.find(plain, self._name)
        if kernel is None:
            self._on_unfused(kernels.failure or f"it has been compiled {KERNELS} times")
            kernel = Kernel(kernels.unfused, lambda args: True)
        is_aligned = not any(arg.data_ptr() % kernels.alignment for arg in args if isinstance(arg, Tensor))
        if is_aligned and all(map(is_, plain, args)):
            self._latest = Kernel(kernel.run, _quick_check(args, kernel, kernels.alignment))
        args[:] = plain
        return kernel.run

    def _copied(self, args: Sequence[Any], is_due: Callable[[Tensor], bool], why: Requirement) -> list[Any]:
        copies = list(args)
        for position, arg in enumerate(args):
            if isinstance(arg, Tensor) and is_due(arg):
                if site := self._sites.get(position):
                    site.note(site.fixup(why, "copy", arg.nbytes, layout_of(arg)))
                    self._copying += [site] * (site not in self._copying)
                copies[position] = arg.clone(memory_format=torch.contiguous_format)
        return copies


def _quick_check(example: Sequence[Any], kernel: Kernel, alignment: int) -> Callable[[Sequence[Any]], bool]:
    """Return a test that arguments are like `example`: its tensors, and after them any integers that vary."""
    count = sum(isinstance(arg, Tensor) for arg in example)
    varies, was_deterministic = count < len(example), _torch.is_deterministic()
    are_alike = _torch.layout_checker(example[:count], any_size=varies)

    def fits(args: Sequence[Any]) -> bool:
        tensors = args[:count]
        return (
            are_alike(*tensors)
            and (not varies or kernel.fits(args))
            and not reduce(or_, map(Tensor.data_ptr, tensors), 0) % alignment
            and _torch.is_deterministic() is was_deterministic
        )

    return fits
