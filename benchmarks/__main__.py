"""Measure the workloads, the price of each fix-up and the compile time. Without a GPU, only the host's parts run.

nvFuser is hidden from all but stock Thunder and the contenders that name it, which are left out where it is missing.
"""

import argparse
import json
import platform
import re
import time
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

import torch
from rich.console import Console
from rich.markdown import Markdown
from rich.progress import Progress

from benchmarks import headline, render, varying
from benchmarks.contenders import CONTENDERS, contenders_for, needs_nvfuser
from benchmarks.processes import has_nvfuser, hide_nvfuser
from benchmarks.race import WORKLOADS, race

PARTS = ("workloads", "varying", "models", "memory", "graphs", "prices", "planning")
DOCS = Path(__file__).parent.parent / "docs"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def measure(options: argparse.Namespace, progress: Progress) -> Iterator[dict]:
    """Yield the results so far after each piece of work, so that a run that is cut short keeps them."""
    gpu = torch.cuda.is_available()
    machine = {"GPU": torch.cuda.get_device_name(), "cuDNN": torch.backends.cudnn.version()} if gpu else {}
    machine |= {
        "torch": torch.__version__,
        "Thunder": version("lightning-thunder"),
        "Python": platform.python_version(),
    }
    results = {"machine": machine}
    yield results
    if gpu and "workloads" in options.parts:
        for found in measure_workloads(options, progress):
            results["workloads"] = results.get("workloads", {}) | found
            yield results
    if gpu and "varying" in options.parts:
        for name, found in progress.track(varying.table(varying.ROWS, options.rounds), total=len(varying.ROWS)):
            results["varying"] = results.get("varying", {}) | {name: found}
            yield results
    if set(options.parts) <= {"workloads", "varying"}:
        return
    from benchmarks import graph_memory, memory, models, planning, prices  # These import Thunder.

    if gpu and "models" in options.parts:
        for name, found in progress.track(models.table(), total=len(models.MODELS), description="Models"):
            results["models"] = results.get("models", {}) | {name: found}
            yield results
    if "memory" in options.parts:
        found = memory.growth("cuda" if gpu else "cpu", options.calls, cuda_graphs=True, eager_strides=True)
        results["memory"] = {"calls": options.calls, **found}
        yield results
    if gpu and "graphs" in options.parts:
        results["graphs"] = graph_memory.measure(options.steps)
        yield results
    if "prices" in options.parts:
        measures = [prices.host_prices, *([prices.gpu_prices, prices.device_prices] if gpu else [])]
        for price in progress.track(measures, description="Prices"):
            results[price.__name__] = price()
            yield results
    if "planning" in options.parts:
        sizes = progress.track(options.symbols, description="Planning")
        first_call = planning.first_call(options.layers)
        results["planning"] = {"first_call": first_call, "seconds": {n: planning.planning_seconds(n) for n in sizes}}
        yield results


def field_of(workload: str, options: argparse.Namespace) -> list[str]:
    names = dict.fromkeys([*(options.contenders or contenders_for(workload)), *options.also])
    return [name for name in names if has_nvfuser() or not needs_nvfuser(name)]


def measure_workloads(options: argparse.Namespace, progress: Progress) -> Iterator[dict]:
    names = dict.fromkeys(
        n for name in options.workloads for n in (headline.WORKLOADS if name == "headline" else [name])
    )
    fields = [(name, field_of(name, options)) for name in names]
    task, began = progress.add_task("Workloads", total=len(fields)), time.perf_counter()
    for start in range(0, len(fields), options.together):
        for name, found in race(dict(fields[start : start + options.together]), options.rounds):
            times = "; ".join(f"{c} fault" if "fault" in r else f"{c} {r['ms']:.2f}" for c, r in found.items())
            progress.console.out(f"{name}, after {time.perf_counter() - began:.0f} s: {times}", highlight=False)
            progress.advance(task)
            yield {name: {"title": WORKLOADS[name][0], "headline": name in headline.WORKLOADS, "contenders": found}}


def joined(runs: Iterable[dict]) -> dict:
    """Return the parts of several runs as one. Of a part or workload that two runs have, the later stands.

    Workloads share a table, and so must share a machine. Another part may come from elsewhere, and is marked so.
    """
    results, machines = {"workloads": {}}, {}
    for run in runs:
        parts = {part: found for part, found in run.items() if found and part not in ("machine", "measured_elsewhere")}
        if "workloads" in parts and (earlier := machines.get("workloads", run["machine"])) != run["machine"]:
            raise SystemExit(f"Workloads from {earlier} and {run['machine']} cannot share a page.")
        machines |= dict.fromkeys(parts, run["machine"]) | run.get("measured_elsewhere", {})
        results |= parts | {"workloads": results["workloads"] | run.get("workloads", {})}
        results["machine"] = machines.get("workloads", run["machine"])
    elsewhere = {part: machine for part, machine in machines.items() if machine != results["machine"]}
    return results | ({"measured_elsewhere": elsewhere} if elsewhere else {})


def write(results: dict, folder: Path) -> None:
    (folder / "benchmarks.json").write_text(json.dumps(results, indent=1) + "\n")


def draw(results: dict, folder: Path) -> None:
    if results.get("workloads"):
        render.chart(results, folder / "benchmarks.png")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices=["headline", *WORKLOADS], default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="by default, those that suit each workload")
    parser.add_argument("--also", nargs="+", choices=CONTENDERS, default=[], help="contenders to add to those")
    parser.add_argument("--rounds", type=positive, default=5, help="turns that each contender gets")
    parser.add_argument("--together", type=positive, default=1, help="workloads to compile at once, if memory allows")
    parser.add_argument("--layers", type=positive, default=12, help="of the GPT whose first call is timed")
    parser.add_argument("--symbols", nargs="+", type=positive, default=[5_000, 15_000, 50_000], help="trace lengths")
    parser.add_argument("--calls", type=positive, default=10_000, help="with new layouts, while memory is watched")
    parser.add_argument("--steps", type=positive, default=2_000, help="of the soak of CUDA graphs")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="folder for JSON, tables and chart")
    parser.add_argument("--publish", nargs="+", type=Path, metavar="JSON", help="put these results into docs/")
    options = parser.parse_args(argv)

    if options.publish:
        results, page = joined(json.loads(path.read_text()) for path in options.publish), DOCS / "performance.md"
        marked = r"(?s)(?<=<!-- results -->\n).*(?=<!-- end of results -->)"
        page.write_text(re.sub(marked, lambda _: render.tables(results), page.read_text()))
        write(results, DOCS)
        draw(results, DOCS)
        return
    options.out.mkdir(parents=True, exist_ok=True)
    with Progress() as progress:
        for results in measure(options, progress):
            write(results, options.out)
            (options.out / "benchmarks.md").write_text(render.tables(results))
    draw(results, options.out)
    Console().print(Markdown(render.tables(results)), f"Written to {options.out}")


if __name__ == "__main__":
    hide_nvfuser()
    main()
