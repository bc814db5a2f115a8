"""The command `thunder-contracts`."""

import subprocess
import sys

import pytest
import thunder
import torch
from support import Kernels

from thunder_contracts import ContractsBackend, dense
from thunder_contracts.cli import main
from thunder_contracts.examples.cpu_attention import cpu_attention_ex
from thunder_contracts.examples.gpt import Attention

pytestmark = pytest.mark.slow


def attention():
    return thunder.jit(Attention(16, 2, interleaved=True), executors=[cpu_attention_ex]), (torch.randn(2, 8, 16),)


def through_dynamo():
    torch._dynamo.reset()
    return torch.compile(Attention(16, 2), backend=ContractsBackend(executors=[cpu_attention_ex])), (
        torch.randn(2, 8, 16),
    )


def untrue():
    kernels = Kernels()
    good, bad = kernels.doubler(), kernels.doubler(needs={"x": dense})
    return kernels.jit(lambda x: bad(good(x))), (torch.randn(3, 4),)


def nothing_of_its_own():
    return thunder.jit(lambda x: x * 2), (torch.ones(2),)


@pytest.mark.parametrize("example", ["attention", "through_dynamo"])
def test_check_passes_the_operators_of_both_passes(example, capsys):
    assert main(["check", f"{__name__}:{example}"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.strip()][1:]
    assert [(row[0], row[-1]) for row in rows] == [("cpu_attention", "ok"), ("cpu_attention_backward", "ok")]


def test_check_fails_on_a_finding_and_names_it(capsys):
    assert main(["check", f"{__name__}:untrue"]) == 1
    printed = capsys.readouterr().out
    assert [line.split()[-1] for line in printed.splitlines()[1:3]] == ["ok", "FAULT"]
    assert "double_1 is at fault" in printed


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ("no_such_module:f", "can be imported"),
        ("os:getcwd", "returns a jitted"),
        (f"{__name__}:nothing_of_its_own", "ran no"),
    ],
)
def test_a_bad_example_gets_a_clear_error(example, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", example])
    assert message in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine without a GPU")
def test_doctor_on_the_cpu():
    done = subprocess.run(
        [sys.executable, "-m", "thunder_contracts", "doctor"], capture_output=True, text=True, check=True
    )
    assert all(words in done.stdout for words in (torch.__version__, "These versions go together", "is not affected"))


def test_doctor_says_what_to_install(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "nvfuser_cu118_torch210-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: nvfuser-cu118-torch210\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["doctor"]) == 1
    assert "pip uninstall nvfuser-cu118-torch210" in capsys.readouterr().out


@pytest.mark.gpu
def test_doctor_finds_cudnns_wrong_gradient(capsys):
    assert main(["doctor"]) == 0
    assert "This machine is affected" in capsys.readouterr().out
