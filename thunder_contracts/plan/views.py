"""Which tensors of a trace may be views of which, by what each call's contract gives."""

from __future__ import annotations

from collections.abc import Iterable

from thunder_contracts.plan.call import Call


class Views:
    """The may-alias graph of some calls, before executors have claimed them or after.

    Attributes:
        sources: For each result of a call, in order, the arguments whose memory it may share. All are names.
    """

    def __init__(self, calls: Iterable[Call]) -> None:
        self.sources = {
            promise.output.name: {call.tensors[slot].name for slot in promise.aliases}
            for call in calls
            for promise in call.promises
        }

    def with_bases(self, names: Iterable[str]) -> set[str]:
        """Return `names`, and every tensor that one of them may be a view of."""
        found = set(names)
        for name in reversed(self.sources):
            if name in found:
                found |= self.sources[name]
        return found

    def with_views(self, names: Iterable[str]) -> set[str]:
        """Return `names`, and every tensor that may be a view of one of them."""
        found = set(names)
        for name, sources in self.sources.items():
            if not found.isdisjoint(sources):
                found.add(name)
        return found
