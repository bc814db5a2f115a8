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
from thunder_contracts.runtime import observation
from thunder_contracts.runtime.observation import Seen
from thunder_contracts.testing import trial
from thunder_contracts.testing.trial import Case, Outcome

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
    def __init__(self, name: str, setup: tuple[Any, ...], on_gpu: bool) -> None:
        self._name, self._setup, self._on_gpu = name, setup, on_gpu
        self._process: Any = None
        self._patience: float = HANG_SECONDS

    def run(self, case: Case | None) -> Outcome:
        """Run one case, or with None, the check of a CUDA graph."""
        fresh = self._process is None
        if fresh:
            self._start()
        patience, start = HANG_SECONDS if fresh else self._patience, time.monotonic()
        try:
            self._connection.send(case and tuple(map(tuple, case)))
            if not self._connection.poll(patience):
                self.close()
                return Outcome(f"it hung for {patience:.0f} seconds")
            problem, results, changed, usable = self._connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            return Outcome("it crashed its process")
        if fresh:
            self._patience = min(HANG_SECONDS, max(_SHORTEST_PATIENCE, 20 * (time.monotonic() - start)))
        if not usable:
            self.close()
        return Outcome(problem, [seen and Seen(*seen) for seen in results], changed)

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
                self._process = multiprocessing.get_context("fork").Process(target=_forked, args=(theirs, self._setup))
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
        for module in (trial, observation):  # By value, so that the process need not import Thunder.
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(stream).dump((trial.serve, *self._setup))
        except Exception as error:
            raise ContractError(f"{self._name} cannot be sent to the process that tests it: {error}") from error
        return stream.getvalue()


def _forked(connection: Connection, setup: tuple[Any, ...]) -> None:
    torch.set_num_threads(1)  # The parent's thread pool does not exist here.
    faulthandler.disable()
    trial.serve(connection, *setup)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (Symbol, Executor)):  # A kernel's closure may reach these, but a kernel never runs them.
            return type(None), ()
        if isinstance(value, ModuleType) and value.__name__ in sys.modules:  # Subclasses too, such as `torch.ops`.
            return import_module, (value.__name__,)
        if definition := _torch.definition_of(value):
            return trial.custom_operator, definition
        kind = type(value)
        if kind is torch.Tensor:  # A tensor's own pickle cannot be loaded for newer dtypes, such as uint64.
            torch.save(value, stream := io.BytesIO())
            return torch.load, (io.BytesIO(stream.getvalue()),)
        if kind.__module__.startswith("triton.") and kind.__name__ == "JITFunction":
            return trial.triton_kernel, (kind, value.fn, value.fn.__code__.co_filename, value.do_not_specialize)
        return super().reducer_override(value)
