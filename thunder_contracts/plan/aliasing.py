"""Which tensors of a trace may share memory, and when that memory is written or seen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from thunder.core.proxies import Proxy, TensorProxy

from thunder_contracts.plan.call import Call
from thunder_contracts.plan.views import Views


@dataclass(eq=False)
class _Memory:
    """A set of tensors that may share memory; a node of a union-find forest."""

    last_use: int
    saved: list[TensorProxy] = field(default_factory=list)
    last_write: int = -1
    is_saved_input: bool = False
    merged_into: _Memory | None = None

    def find(self) -> _Memory:
        node = self
        while node.merged_into is not None:
            node.merged_into = node.merged_into.merged_into or node.merged_into
            node = node.merged_into
        return node

    def absorb(self, other: _Memory) -> None:
        root, other = self.find(), other.find()
        if other is not root:
            root.last_use = max(root.last_use, other.last_use)
            root.last_write = max(root.last_write, other.last_write)
            root.saved += other.saved
            root.is_saved_input |= other.is_saved_input
            other.merged_into = root


@dataclass(frozen=True)
class Use:
    """The state of one tensor argument as its call begins."""

    value: tuple[str, int]
    """Equal for two uses only if they see the same tensor with the same contents."""
    memory: object
    """Different for two arguments of a call only if they share no memory."""
    seen_later: bool
    """Whether its memory can be read after the call, other than through the call's outputs."""
    is_saved_input: bool = False
    """Whether forward saved that memory, so that another backward would read it too."""


class Aliasing(Views):
    """May-alias analysis of a trace's calls. Inputs may all share memory, and the caller sees them afterwards.

    Args:
        calls: The trace's operations, in order.
        returned: The tensors that the trace returns as its results.
        saved: Those that it saves for backward.
        to_user: Whether the user's code gets the results, and may write to them.
        private: For the analysis of scratch memory: the inputs that nobody else holds. Equal keys may share memory.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        returned: Sequence[TensorProxy],
        saved: Sequence[TensorProxy],
        *,
        to_user: bool,
        private: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(calls)
        self._identity: dict[str, TensorProxy] = {}
        self._base: dict[str, str] = {}
        self._outside = _Memory(last_use=len(calls))
        self._memory: dict[str, _Memory] = {}
        last_use = self._number_values(calls)
        last_use.update((self._same(tensor), len(calls)) for tensor in returned)
        self._saved: dict[str, list[TensorProxy]] = {}
        for tensor in saved:
            self._saved.setdefault(self._same(tensor), []).append(tensor)
        self._reuses_scratch = private is not None
        groups: dict[object, _Memory] = defaultdict(lambda: _Memory(last_use=-1))
        for name, key in (private or {}).items():
            self._memory[name] = _Memory(last_use.get(name, -1), is_saved_input=True)
            groups[key].absorb(self._memory[name])
        self.uses = [self._visit(index, call, last_use) for index, call in enumerate(calls)]
        self._outside.find().saved += (tensor for tensors in self._saved.values() for tensor in tensors)
        self._escapes = {tensor.name for tensor in returned if to_user}
        self._may_escape = self.with_bases(self._escapes)
        for promise in (promise for call in reversed(calls) for promise in call.promises):
            if promise.surely_aliases and promise.output.name in self._escapes:
                self._escapes |= self.sources[promise.output.name]

    def base(self, tensor: TensorProxy) -> str:
        """Return the name of the tensor that `tensor` is certainly a view of, or its own."""
        return self._base.get(tensor.name, tensor.name)

    def is_view_of_input(self, tensor: TensorProxy) -> bool:
        return self.base(tensor) not in self._memory

    def may_be_written_after(self, index: int, tensor: TensorProxy) -> bool:
        return self.memory(tensor).last_write > index

    def only_saved_after(self, index: int, tensor: TensorProxy) -> list[TensorProxy]:
        """Return the saved tensors that may share memory with `tensor`, if they alone keep it alive after a call."""
        memory = self.memory(tensor)
        return memory.saved if memory.last_use <= index and memory.last_write < 0 else []

    def is_private(self, tensor: TensorProxy) -> bool:
        """Return whether the trace made a tensor's memory, and the caller gets none of it."""
        return self.memory(tensor).last_use < len(self.uses)

    def may_escape(self, tensor: TensorProxy) -> bool:
        """Return whether the user may get `tensor` or a view of it."""
        return tensor.name in self._may_escape

    def escapes(self, tensor: TensorProxy) -> bool:
        return tensor.name in self._escapes

    def _same(self, tensor: TensorProxy) -> str:
        return self.canonical(tensor).name

    def canonical(self, proxy: Proxy) -> Proxy:
        """Return the first proxy that stands for the very same tensor."""
        return self._identity.get(proxy.name, proxy)

    def memory(self, tensor: TensorProxy) -> _Memory:
        """Return what is different for two tensors only if they share no memory."""
        return self._memory.get(tensor.name, self._outside).find()

    def _number_values(self, calls: Sequence[Call]) -> dict[str, int]:
        """Link each name to the tensor behind it, and return the index of each tensor's last use."""
        last_use: dict[str, int] = {}
        for index, call in enumerate(calls):
            for promise in call.promises:
                if promise.same_tensor:
                    self._identity[promise.output.name] = self.canonical(call.tensors[promise.aliases[0]])
                if promise.surely_aliases:
                    self._base[promise.output.name] = self.base(call.tensors[promise.aliases[0]])
            if not call.only_renames:
                last_use.update((self._same(tensor), index) for tensor in call.tensors)
        return last_use

    def _visit(self, index: int, call: Call, last_use: dict[str, int]) -> list[Use]:
        memories = [self.memory(tensor) for tensor in call.tensors]
        uses = [
            Use(
                (self._same(tensor), memory.last_write),
                memory,
                memory.last_use > index or bool(memory.saved),
                memory.is_saved_input,
            )
            for tensor, memory in zip(call.tensors, memories)
        ]
        for slot in call.written:
            memories[slot].last_write = index
        # New outputs of one call may be views of each other. One that comes from nowhere may be anything.
        new = _Memory(last_use=-1)
        for promise in call.promises:
            name = self._same(promise.output)
            memory = _Memory(last_use.get(name, -1), self._saved.pop(name, []))
            # What a call destroys is its own by then, so a result that lies there is as good as new.
            sources = [new if self._reuses_scratch and s in call.destroyed else memories[s] for s in promise.aliases]
            for shared in sources or [new if promise.fresh else self._outside]:
                shared.absorb(memory)
            self._memory[promise.output.name] = memory
        return uses
