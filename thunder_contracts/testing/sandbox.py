"""A process in which a kernel may fault or hang. A new one takes its place when it does."""

from __future__ import annotations

import faulthandler
import io
import math
import multiprocessing
import subprocess
import sys
from importlib import import_module
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from thunder.core.symbol import Symbol
from thunder.extend import Executor

from thunder_contracts._compat import inductor as _inductor
from thunder_contracts._compat import torch as _torch
from thunder_contracts.errors import ContractError
from thunder_contracts.fixups import observation
from thunder_contracts.fixups.observation import Seen
from thunder_contracts.progress import Tally
from thunder_contracts.testing import calling, comparison, memory, sequences, trial, values, worker
from thunder_contracts.testing.comparison import Mismatch
from thunder_contracts.testing.trial import Example, Outcome

HANG_SECONDS = 60
"""The limit for a call of a new kind, in which a kernel may compile. It grows to 20 times the slowest call so far."""
_SHORTEST_PATIENCE = 10
_START_SECONDS = 300

_BOOTSTRAP = """
import multiprocessing.connection, pickle, sys
connection = multiprocessing.connection.Connection(int(sys.argv[1]))
sys.path[:] = connection.recv()
serve, *setup = pickle.loads(connection.recv_bytes())
serve(connection, *setup)
"""


class Sandbox:
    """Runs trials on some examples.

    Attributes:
        seconds: For each example that has run, the time of the kernel's quickest call.
    """

    def __init__(self, name: str, examples: list[Example]) -> None:
        self.name, self.examples, self.progress = name, examples, Tally(f"Checking {name}")
        self.seconds: dict[int, float] = {}
        self._on_gpu = any(map(_uses_cuda, examples))
        self._process: Any = None
        self._asked: set[tuple[int, str]] = set()
        self._slowest = 0.0

    def fork_now(self) -> None:
        """Make sure that trials find the kernel's state as it is now. On a GPU they always find it new."""
        if not self._on_gpu:
            self._start()

    def ask(self, index: int, method: str, *payload: Any) -> Outcome:
        """Run a method of `Trials` on one of the examples. A trial may take any time, as long as each call ends."""
        if self._process is None:
            self._start()
            self._asked.clear()
        least = min(HANG_SECONDS, _SHORTEST_PATIENCE) if (index, method) in self._asked else HANG_SECONDS
        self._asked.add((index, method))
        try:
            self._connection.send((index, method, _plain(payload)))
            while self._answers_within(patience := max(least, 20 * self._slowest)):
                if isinstance(answer := self._connection.recv(), tuple):
                    return self._outcome(*answer)
                if answer is not None:
                    self._slowest = max(self._slowest, answer)
                    self.seconds[index] = min(self.seconds.get(index, answer), answer)
            problem = f"it hung for {patience:.0f} seconds"
        except (EOFError, ConnectionError):
            problem = "it crashed its process"
        self.close()
        return Outcome(problem)

    def _answers_within(self, seconds: float) -> bool:
        for _ in range(math.ceil(seconds)):
            self.progress.show()
            if self._connection.poll(1):
                return True
        return False

    def _outcome(self, plain: tuple[Any, ...], usable: bool) -> Outcome:
        if not usable:
            self.close()
        problem, results, changed, traceback, mismatch = plain
        return Outcome(
            problem, [seen and Seen(*seen) for seen in results], changed, traceback, mismatch and Mismatch(*mismatch)
        )

    def close(self) -> None:
        self.progress.clear()
        if self._process is not None:
            self._process.kill()
            self._process.wait() if self._on_gpu else self._process.join()
            self._connection.close()
            self._process = None

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            if self._on_gpu:  # CUDA does not survive a fork, so the kernel is sent to a new interpreter.
                payload = self._pickled()
                command = [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno())]
                self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
            else:
                self._process = multiprocessing.get_context("fork").Process(
                    target=_forked, args=(theirs, self.examples)
                )
                self._process.start()
        try:
            if self._on_gpu:
                self._connection.send(sys.path)
                self._connection.send_bytes(payload)
            if self._connection.poll(_START_SECONDS) and self._connection.recv():
                return
        except (EOFError, ConnectionError):
            pass
        self.close()
        raise ContractError(f"The process that tests {self.name} did not start. Its error output says why.")

    def _pickled(self) -> bytes:
        stream = io.BytesIO()
        # By value, so that the process need not import Thunder.
        for module in (worker, sequences, trial, calling, comparison, memory, values, observation):
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(stream).dump((worker.serve, self.examples))
        except Exception as error:
            raise ContractError(f"{self.name} cannot be sent to the process that tests it: {error}") from error
        return stream.getvalue()


def _uses_cuda(example: Example) -> bool:
    return any(example.pinned) or any("cuda" in device for device in example.devices)


def _plain(value: Any) -> Any:
    """Return `value` with plain tuples for named ones. The other process has classes of its own for those."""
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def _forked(connection: Connection, examples: list[Example]) -> None:
    torch.set_num_threads(1)  # The parent's thread pools do not exist here.
    _inductor.compile_in_this_thread()
    faulthandler.disable()
    worker.serve(connection, examples)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (Symbol, Executor)):  # A kernel's closure may reach these, but a kernel never runs them.
            return type(None), ()
        if isinstance(value, ModuleType) and value.__name__ in sys.modules:  # Subclasses too, such as `torch.ops`.
            return import_module, (value.__name__,)
        if definition := _torch.definition_of(value):
            return calling.custom_operator, definition
        kind = type(value)
        if kind is torch.Tensor:  # A tensor's own pickle cannot be loaded for newer dtypes, such as uint64.
            torch.save(value, stream := io.BytesIO())
            return torch.load, (io.BytesIO(stream.getvalue()),)
        if kind.__module__.startswith("triton.") and kind.__name__ == "JITFunction":
            return calling.triton_kernel, (kind, value.fn, value.fn.__code__.co_filename, value.do_not_specialize)
        return super().reducer_override(value)
