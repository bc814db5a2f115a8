"""Measure the workloads, the price of each fix-up and the compile time. Without a GPU, only the host's parts run."""

import argparse
import json
import platform
import re
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path

import torch
from rich.console import Console
from rich.markdown import Markdown
from rich.progress import Progress

from benchmarks import graph_memory, memory, models, planning, prices, render
from benchmarks.contenders import CONTENDERS, contenders_for
from benchmarks.race import WORKLOADS, race

PARTS = ("workloads", "models", "memory", "graphs", "prices", "planning")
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


def measure_workloads(options: argparse.Namespace, progress: Progress) -> Iterator[dict]:
    fields = [(name, options.contenders or contenders_for(name)) for name in options.workloads]
    task = progress.add_task("Workloads", total=sum(len(field) for _, field in fields) * (options.rounds + 3))
    for start in range(0, len(fields), options.together):
        found = race(dict(fields[start : start + options.together]), options.rounds, lambda: progress.advance(task))
        yield {name: {"title": WORKLOADS[name][0], "contenders": results} for name, results in found.items()}


def joined(runs: Iterable[dict]) -> dict:
    """Return the parts of several runs as one. Of a part or workload that two runs have, the later stands."""
    results = {"workloads": {}}
    for run in runs:
        if run["machine"] != results.get("machine", run["machine"]):
            raise SystemExit(f"Results from {results['machine']} and {run['machine']} cannot share a page.")
        results |= run | {"workloads": results["workloads"] | run.get("workloads", {})}
    return results


def write(results: dict, folder: Path) -> None:
    (folder / "benchmarks.json").write_text(json.dumps(results, indent=1) + "\n")
    if results.get("workloads"):
        render.chart(results, folder / "benchmarks.png")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="by default, those that suit each workload")
    parser.add_argument("--rounds", type=positive, default=7, help="turns that each contender gets")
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
        return
    options.out.mkdir(parents=True, exist_ok=True)
    with Progress() as progress:
        for results in measure(options, progress):
            write(results, options.out)
            (options.out / "benchmarks.md").write_text(render.tables(results))
    Console().print(Markdown(render.tables(results)), f"Written to {options.out}")


if __name__ == "__main__":
    main()
