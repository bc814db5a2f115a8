"""A compilation says what it is doing."""

import io
import logging
import sys
import time

import pytest
import thunder
import torch
from thunder.core.transform_common import Transform

from thunder_contracts import ContractsBackend, ContractTransform, progress

STAGES = ["tracing", "choosing who runs each call", "differentiating and fusing", "planning fix-ups"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Slow(Transform):
    def __init__(self, error=None):
        self.error = error

    def transform_traces_pre_prologue(self, *traces, **keywords):
        if self.error:
            raise self.error
        time.sleep(0.5)
        return traces


@pytest.mark.parametrize("entry", ["jit", "backend"])
def test_the_logger_gives_each_stages_time(caplog, entry):
    jitted = thunder.jit(lambda x: x + 1, transforms=[ContractTransform()])
    compiled = jitted if entry == "jit" else torch.compile(lambda x: x + 1, backend=ContractsBackend())
    with caplog.at_level(logging.INFO, "thunder_contracts"):
        compiled(torch.ones(2))
        compiled(torch.ones(2))
    assert [message.partition(" s for ")[2] for message in caplog.messages][-4:] == STAGES


@pytest.mark.parametrize(("stream", "patience", "shows"), [(Terminal, 0, 1), (Terminal, 600, 0), (io.StringIO, 0, 0)])
def test_a_long_one_shows_its_stage_on_a_terminal_and_clears_it(monkeypatch, stream, patience, shows):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "PATIENCE", patience)
    thunder.jit(lambda x: x + 1, transforms=[ContractTransform(), Slow()])(torch.ones(2))
    shown = sys.stderr.getvalue()
    assert ("differentiating and fusing" in shown and shown.endswith("\x1b[K")) if shows else not shown


def test_nothing_is_shown_after_an_error(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "PATIENCE", 0)
    with pytest.raises(KeyError):
        thunder.jit(lambda x: x + 1, transforms=[ContractTransform(), Slow(KeyError())])(torch.ones(2))
    shown = sys.stderr.getvalue()
    time.sleep(0.3)
    assert "compiled for" not in sys.stderr.getvalue().removeprefix(shown)
