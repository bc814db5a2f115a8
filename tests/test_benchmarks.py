"""The harness, not the speed."""

import json
import os

import pytest
import torch

from benchmarks import hugging_face, render
from benchmarks.__main__ import joined, main
from benchmarks.race import race

pytestmark = pytest.mark.slow


class Scripted:
    """Stands in for a contender, to show what the harness does when one goes wrong."""

    def __init__(self, workload, contender):
        self.contender = contender

    def compile(self):
        return os._exit(1) if self.contender == "dies" else {"first_call_s": 1}

    def check(self):
        if self.contender == "raises":
            raise RuntimeError("illegal memory access")
        return {
            "error": 1.4,
            "wrong": True,
            "peak_mib": 1,
            "reserved_mib": 1,
            "bytes_copied": 0,
        }

    def profile(self):
        return {"kernels": 1, "kernel_ms": 1, "host_ms": 1}

    def time(self):
        return {"ms": 2.0}


def test_a_race_survives_faults_and_marks_wrong_results(tmp_path):
    found = race({"w": ["dies", "raises", "errs"]}, 2, lambda: None, Scripted)["w"]
    assert found["errs"]["rounds_ms"] == [2.0, 2.0]
    assert "illegal memory access" in found["raises"]["fault"]
    results = {"machine": {"GPU": "none"}, "workloads": {"w": {"title": "W", "contenders": found}}}
    for marked in ("dies (**fault**)", "raises (**fault**)", "errs (**wrong**)"):
        assert marked in render.tables(results)
    render.chart(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", hugging_face.WORKLOADS)
def test_a_hugging_face_workload_repeats_itself_on_every_call(name):
    sizes = {"hidden_size": 32, "num_attention_heads": 8, "num_hidden_layers": 1, "intermediate_size": 32}
    workload = hugging_face.WORKLOADS[name][1](length=64, device="cpu", vocab_size=128, **sizes)
    first, second = (workload.gradients(workload.model) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_host_times_of_joined_runs_stand_under_their_own_headings():
    def workload(title, split):
        return {"title": title, "contenders": {"contracts": {"fault": "later", "host_split_ms": split}}}

    workloads = {"a": workload("A", {"x": 1, "z": 2}), "b": workload("B", {"x": 3, "y": 4, "z": 5})}
    lines = render.tables({"machine": {}, "workloads": workloads}).splitlines()
    assert {"| Workload | x | z | y |", "| A | 1.00 | 2.00 | - |", "| B | 3.00 | 5.00 | 4.00 |"} <= set(lines)


def test_the_headline_compares_the_fastest_right_contender_of_each_side():
    def result(ms, wrong=False):
        scripted = Scripted("w", "errs")
        return scripted.compile() | scripted.check() | scripted.profile() | {"ms": ms, "spread_ms": 0, "wrong": wrong}

    found = {
        "eager": result(9),
        "stock thunderfx": {"fault": "died"},
        "torch.compile": result(5),
        "torch.compile, flex attention": result(4),
        "contracts, backend": result(3),
        "contracts, backend, cuda_graphs": result(1, wrong=True),
    }
    text = render.tables({"machine": {}, "workloads": {"w": {"title": "W", "contenders": found}}})
    assert "| W | 9.00 | **fault** | 4.00, flex attention | 3.00 | 0.75 |" in text


def test_the_hosts_parts_write_json_and_tables(tmp_path):
    main(["--parts", "planning", "--layers", "1", "--symbols", "100", "--out", str(tmp_path)])
    assert list(json.loads((tmp_path / "benchmarks.json").read_text())["planning"]["seconds"]) == ["100"]
    assert "Compile time" in (tmp_path / "benchmarks.md").read_text()


def test_an_interrupted_run_keeps_its_finished_parts(tmp_path, monkeypatch):
    def interrupt(layers):
        raise KeyboardInterrupt

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("benchmarks.planning.first_call", interrupt)
    with pytest.raises(KeyboardInterrupt):
        main(["--parts", "prices", "planning", "--out", str(tmp_path)])
    assert list(json.loads((tmp_path / "benchmarks.json").read_text())) == ["machine", "host_prices"]


def test_only_runs_from_one_machine_are_joined():
    first, second = (
        {"machine": "a", "workloads": {"x": 1, "y": 1}},
        {"machine": "a", "workloads": {"y": 2}, "planning": 3},
    )
    assert joined([first, second]) == {"machine": "a", "workloads": {"x": 1, "y": 2}, "planning": 3}
    with pytest.raises(SystemExit, match="cannot share a page"):
        joined([first, {"machine": "b"}])
