"""The harness, not the speed."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks import accuracy, headline, host, render
from benchmarks.__main__ import field_of, joined, main
from benchmarks.race import race
from benchmarks.workloads import Workload

pytestmark = pytest.mark.slow

FIGURES = dict.fromkeys(("first_call_s", "peak_mib", "kernels", "kernel_ms", "host_ms", "error", "eager_error"), 1) | {
    "reserved_mib": 1024,
    "wrong": False,
}


class Scripted:
    """Stands in for a contender, to show what its process is like and what the harness does when one goes wrong."""

    def __init__(self, workload, contender):
        if contender == "cannot start":
            raise MemoryError("no room")
        self.contender = contender

    def __getattr__(self, command):
        return dict

    def compile(self):
        return os._exit(1) if self.contender == "dies" else FIGURES

    def check(self):
        if self.contender == "raises":
            raise RuntimeError("illegal memory access")
        return {
            "wrong": self.contender == "errs",
            "nvfuser_hidden": sys.modules.get("nvfuser_direct", "absent") is None,
            "has_thunder": "thunder" in sys.modules,
            "threads": torch.get_num_threads(),
            "caches": [os.environ[f"{name}_CACHE_DIR"] for name in ("TORCHINDUCTOR", "TRITON")],
        }

    def time(self):
        return {"ms": 2.0}


def test_a_race_survives_faults_and_marks_wrong_results(tmp_path):
    found = dict(race({"w": ["cannot start", "dies", "raises", "errs"]}, 2, Scripted))["w"]
    assert found["errs"]["rounds_ms"] == [2.0, 2.0]
    assert "no room" in found["cannot start"]["fault"]
    assert "in check" in found["raises"]["fault"] and "illegal memory access" in found["raises"]["fault"]
    results = {"machine": {"GPU": "none"}, "workloads": {"w": {"title": "W", "headline": True, "contenders": found}}}
    for marked in ("dies (**fault**)", "raises (**fault**)", "errs (**wrong**)"):
        assert marked in render.tables(results)
    assert "Traceback" not in render.tables(results)
    render.chart(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_each_contender_has_its_own_caches_and_sees_nvfuser_only_if_it_should():
    fields = {"a": ["contracts", "contracts, nvFuser"], "b": ["stock Thunder", "torch.compile"]}
    found = [result for _, results in race(fields, 1, Scripted) for result in results.values()]
    assert [result["nvfuser_hidden"] for result in found] == [True, False, False, True]
    assert {(result["has_thunder"], result["threads"]) for result in found} == {(False, 1)}
    assert len({cache for result in found for cache in result["caches"]}) == 8


def test_the_command_can_hide_nvfuser_before_thunder_is_imported():
    subprocess.run([sys.executable, "-m", "benchmarks", "--help"], cwd=Path(__file__).parent.parent, check=True)


@pytest.mark.parametrize("installed", [False, True])
def test_further_contenders_join_the_defaults_if_they_can_run(installed, monkeypatch):
    monkeypatch.setattr("benchmarks.__main__.has_nvfuser", lambda: installed)
    also = ["contracts", "contracts, no graphs", "contracts, nvFuser", "stock Thunder"]
    peers = ["eager", "torch.compile", "torch.compile, reduce-overhead"]
    assert field_of("hf-bert", Namespace(contenders=None, also=also)) == peers + also[: 4 if installed else 2]


def tiny(name):
    sizes = {"hidden_size": 32, "num_attention_heads": 8, "num_hidden_layers": 1, "intermediate_size": 32}
    sizes |= {"num_key_value_heads": 2, "image_size": 64}
    if name == "hf-t5":
        sizes = {"d_model": 32, "d_kv": 4, "d_ff": 32, "num_layers": 1}
    if name == "hf-whisper":
        sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 16}
        sizes |= {"pad_token_id": 0, "decoder_start_token_id": 1}
    if name == "nanogpt":
        sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1}
    return headline.WORKLOADS[name][1](length=64, device="cpu", vocab_size=128, **sizes)


@pytest.mark.parametrize("name", headline.WORKLOADS)
def test_a_headline_workload_repeats_itself_but_for_its_dropout(name):
    torch.manual_seed(0)
    title, workload = headline.WORKLOADS[name][0], tiny(name)
    found = accuracy.against_eager(workload, workload.model)
    assert not found["wrong"]
    assert (found["error"] > 1e-5) == ("dropout" in title)
    dtype = torch.float32 if "autocast" in title else torch.bfloat16
    assert {p.dtype for p in workload.model.parameters()} == {dtype}
    frozen = [key for key, parameter in workload.model.named_parameters() if not parameter.requires_grad]
    assert frozen == ["model.encoder.embed_positions.weight"] * (name == "hf-whisper")
    assert workload.forward(workload.model)[0].requires_grad == (name != "hf-decoding")


def test_wrong_results_show_through_dropout():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.1))
    workload = Workload(model, (torch.randn(64, 64),), (torch.randn(64, 64),))

    def with_one_mask(x):
        with torch.random.fork_rng(devices=[]):
            return model(x)

    runners = model, with_one_mask, lambda x: model(x) * 1.3
    assert [accuracy.against_eager(workload, runner)["wrong"] for runner in runners] == [False, True, True]


def test_the_hosts_profile_counts_for_one_step(monkeypatch):
    def step():
        sorted(range(10**5))

    monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
    (busiest,) = host.busiest_functions(step, steps=3, count=1)
    assert "sorted" in busiest["function"] and busiest["calls"] == 1


def test_the_headline_compares_our_default_with_the_fastest_right_peer():
    def result(ms, **more):
        return FIGURES | {"ms": ms, "spread_ms": 0} | more

    found = {
        "eager": result(9),
        "torch.compile": result(5, first_call_s=20),
        "torch.compile, reduce-overhead": result(1, wrong=True),
        "torch.compile, flex attention": result(4, reserved_mib=2048),
        "contracts": result(3),
        "contracts, no graphs": result(2),
    }
    workloads = {
        "w": {"title": "W", "headline": True, "contenders": found},
        "x": {"title": "X", "headline": True, "contenders": found | {"contracts": {"fault": "died"}}},
        "y": {"title": "Y", "headline": False, "contenders": found},
    }
    text = render.tables({"machine": {}, "workloads": workloads})
    assert "| W | 9.00 | 5.00 | 4.00, flex attention | 3.00 | 0.75 | 2.0 / 1.0 | 20 / 1 |" in text
    assert "| X | 9.00 | 5.00 | 4.00, flex attention | **fault** | - |" in text
    assert "is 0.75, over only 1 of the 2 rows." in text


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


def test_only_workloads_from_one_machine_are_joined():
    first, second = (
        {"machine": "a", "workloads": {"x": 1, "y": 1}},
        {"machine": "a", "workloads": {"y": 2}, "planning": 3},
    )
    assert joined([first, second]) == {"machine": "a", "workloads": {"x": 1, "y": 2}, "planning": 3}
    with pytest.raises(SystemExit, match="cannot share a page"):
        joined([first, second | {"machine": "b"}])


def test_publishing_says_which_parts_come_from_another_machine(tmp_path, monkeypatch):
    base = {"machine": {"GPU": "old"}, "host_prices": {"A guard": 1}}
    workload = {"title": "W", "headline": False, "contenders": {"eager": FIGURES | {"ms": 1, "spread_ms": 0}}}
    (tmp_path / "base.json").write_text(json.dumps(base))
    (tmp_path / "run.json").write_text(json.dumps({"machine": {"GPU": "new"}, "workloads": {"w": workload}}))
    (page := tmp_path / "performance.md").write_text("<!-- results -->\n<!-- end of results -->")
    monkeypatch.setattr("benchmarks.__main__.DOCS", tmp_path)
    for files in (["base.json", "run.json"], ["benchmarks.json"]):
        main(["--publish", *(str(tmp_path / file) for file in files)])
        assert "Measured on GPU new.\n\nMeasured on GPU old instead: `host_prices`." in page.read_text()
        assert "### W" in page.read_text() and "| A guard | 1.00 |" in page.read_text()
