"""A process in which a kernel may fault or hang. A new one takes its place when it does."""

from __future__ import annotations

import faulthandler
import io
import multiprocessing
import subprocess
import sys
import time
from importlib import import_module
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from thunder.core.symbol import Symbol
from thunder.extend import Executor

from thunder_contracts._compat import torch as _torch
from thunder_contracts.errors import ContractError
from thunder_contracts.fixups import observation
from thunder_contracts.fixups.observation import Seen
from thunder_contracts.testing import calling, comparison, memory, trial
from thunder_contracts.testing.trial import Example, Outcome

HANG_SECONDS = 60
"""The limit for a kernel's first run, in which it may compile. Later runs get 20 times what that one took."""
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
    def __init__(self, name: str, examples: list[Example]) -> None:
        self._name, self._examples = name, examples
        self._on_gpu = any(map(_uses_cuda, examples))
        self._process: Any = None
        self._patience: dict[tuple[int, str], float] = {}

    def ask(self, index: int, method: str, *payload: Any) -> Outcome:
        """Run a method of `Trials` on one of the examples."""
        if self._process is None:
            self._start()
            self._patience.clear()
        patience, start = self._patience.get((index, method), HANG_SECONDS), time.monotonic()
        try:
            self._connection.send((index, method, _plain(payload)))
            if not self._connection.poll(patience):
                self.close()
                return Outcome(f"it hung for {patience:.0f} seconds")
            (problem, results, *rest), usable = self._connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            return Outcome("it crashed its process")
        taken = time.monotonic() - start
        self._patience.setdefault((index, method), min(HANG_SECONDS, max(_SHORTEST_PATIENCE, 20 * taken)))
        if not usable:
            self.close()
        return Outcome(problem, [seen and Seen(*seen) for seen in results], *rest)

    def close(self) -> None:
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
                    target=_forked, args=(theirs, self._examples)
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
        raise ContractError(f"The process that tests {self._name} did not start. Its error output says why.")

    def _pickled(self) -> bytes:
        stream = io.BytesIO()
        for module in (
            trial,
            calling,
            comparison,
            memory,
            observation,
        ):  # By value, so that the process need not import Thunder.
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(stream).dump((trial.serve, self._examples))
        except Exception as error:
            raise ContractError(f"{self._name} cannot be sent to the process that tests it: {error}") from error
        return stream.getvalue()


def _uses_cuda(example: Example) -> bool:
    return any(example.pinned) or any("cuda" in device for device in example.devices)


def _plain(value: Any) -> Any:
    """Return `value` with plain tuples for named ones. The other process has classes of its own for those."""
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def _forked(connection: Connection, examples: list[Example]) -> None:
    torch.set_num_threads(1)  # The parent's thread pool does not exist here.
    faulthandler.disable()
    trial.serve(connection, examples)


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
