"""Count the layers that share one compiled function, as equal blocks do under Dynamo. Each gets graphs of its own."""

from __future__ import annotations

from collections import defaultdict
from weakref import WeakValueDictionary

import torch

MOST_LAYERS = 128


class Layers:
    """`count` is the most sets of parameters that were alive at once for any region of a function."""

    def __init__(self) -> None:
        self.count = 1
        self._seen: dict[object, WeakValueDictionary[int, torch.UntypedStorage]] = defaultdict(WeakValueDictionary)

    def is_new(self, region: str, parameter: torch.Tensor) -> bool:
        """Note the first parameter of a region's call. Return whether that shows one more layer than it has had."""
        seen = self._seen[region]
        before, seen[parameter.data_ptr()] = len(seen), parameter.untyped_storage()
        self.count = max(self.count, min(len(seen), MOST_LAYERS))
        return 0 < before < len(seen) <= MOST_LAYERS
