"""The rules by which graphs share a pool of memory. These need no GPU.

A capture may use any memory of its pool but for the results that are in use at that time, which it spares. Results are
handed out without a copy. So a graph may replay only while every result in use is one that it spared.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from itertools import count

import torch

from thunder_contracts._compat import torch as _torch

_SLACK = 32 << 20
"""Less waste than this is not worth capturing again."""

_captures = count()


class GraphOutputs:
    """The memory in which one graph leaves its results.

    Args:
        storages: What the results are made on. They own no memory, and their present users are the graph's own.
        owners: By address, what keeps the allocator from giving that memory to a later capture.
    """

    def __init__(self, storages: Iterable[torch.UntypedStorage], owners: dict[int, torch.UntypedStorage]) -> None:
        self.storages = list(storages)
        self.number = next(_captures)
        self.is_replaced = False
        self.owners: dict[int, torch.UntypedStorage] | None = owners
        self._count = _torch.user_counter(self.storages)
        self._own_users = self._count()

    def users(self) -> int:
        """Return how many tensors outside the graph lie in this memory."""
        return self._count() - self._own_users


class Usage:
    """Which results in one pool are in use."""

    def __init__(self) -> None:
        self._handed_out: set[GraphOutputs] = set()
        self._owning: set[GraphOutputs] = set()

    def add(self, outputs: GraphOutputs) -> None:
        self._owning.add(outputs)

    def hand_out(self, outputs: GraphOutputs) -> None:
        self._handed_out.add(outputs)

    def in_use(self) -> frozenset[GraphOutputs]:
        self._handed_out = {outputs for outputs in self._handed_out if outputs.users()}
        return frozenset(self._handed_out)

    def can_spare(self) -> bool:
        """Return whether a capture now would stay clear of all that is in use."""
        return all(outputs.owners is not None for outputs in self.in_use())

    def free_unused(self) -> frozenset[GraphOutputs]:
        """Let the next capture have the memory of every result that is not in use, and return the others."""
        in_use = self.in_use()
        for outputs in self._owning - in_use:
            outputs.owners = None
        self._owning &= in_use
        return in_use

    def outdates(self, own: GraphOutputs, spared: Set[GraphOutputs]) -> bool:
        """Return whether a graph is held up only by graphs that were captured after it, and so could not be spared.

        That happens when the functions of one step go over to graphs one after another.
        """
        in_the_way = self.in_use() - spared
        return bool(in_the_way) and all(outputs.number > own.number for outputs in in_the_way)

    def allows(self, spared: Set[GraphOutputs], given_up: Mapping[GraphOutputs, int]) -> bool:
        """Return whether a graph may replay. `given_up` counts the tensors that no one will read after it."""
        for outputs in self._handed_out - spared:
            if not (users := outputs.users()):
                self._handed_out.remove(outputs)
            elif users != given_up.get(outputs):
                return False
        return True


class Growth:
    """Whether a pool has grown well past what any one step needs.

    The allocator never joins two segments, so each new largest shape reserves its memory afresh. A step is the
    captures from one time at which nothing is in use to the next.
    """

    def __init__(self) -> None:
        self._size = self._before_step = self._largest_step = 0

    def note(self, size: int, begins_step: bool) -> None:
        """Take the pool's bytes after a capture."""
        self._before_step = self._size if begins_step else self._before_step
        self._size, self._largest_step = size, max(self._largest_step, size - self._before_step)

    @property
    def is_wasteful(self) -> bool:
        return self._size > 1.5 * self._largest_step + _SLACK

    @property
    def enough(self) -> int:
        """The bytes of one segment that should serve every step, and somewhat larger ones."""
        return int(1.25 * self._largest_step)
