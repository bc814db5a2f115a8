"""Measure the workloads, the price of each fix-up and the compile time. Without a GPU, only the host's parts run."""

import argparse
import json
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch
from rich.console import Console
from rich.markdown import Markdown
from rich.progress import Progress

from benchmarks import planning, prices, render
from benchmarks.contenders import CONTENDERS, contenders_for
from benchmarks.race import race
from benchmarks.workloads import LAUNCH_BOUND, WORKLOADS

PARTS = ("workloads", "prices", "planning")
DOCS = Path(__file__).parent.parent / "docs"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def measure_workloads(options: argparse.Namespace, progress: Progress) -> dict:
    fields = [(name, options.contenders or contenders_for(name in LAUNCH_BOUND)) for name in options.workloads]
    task = progress.add_task("Workloads", total=sum(len(field) for _, field in fields) * (options.rounds + 2))
    found = {}
    for start in range(0, len(fields), options.together):
        found |= race(dict(fields[start : start + options.together]), options.rounds, lambda: progress.advance(task))
    return {name: {"title": WORKLOADS[name][0], "contenders": results} for name, results in found.items()}


def measure(options: argparse.Namespace) -> dict:
    gpu = torch.cuda.is_available()
    machine = {"GPU": torch.cuda.get_device_name(), "cuDNN": torch.backends.cudnn.version()} if gpu else {}
    machine |= {
        "torch": torch.__version__,
        "Thunder": version("lightning-thunder"),
        "Python": platform.python_version(),
    }
    results = {"machine": machine}
    with Progress() as progress:
        if gpu and "workloads" in options.parts:
            results["workloads"] = measure_workloads(options, progress)
        if "prices" in options.parts:
            measures = {"host_prices": prices.host_prices} | (
                {"gpu_prices": prices.gpu_prices, "device_prices": prices.device_prices} if gpu else {}
            )
            results |= {name: measures[name]() for name in progress.track(measures, description="Prices")}
        if "planning" in options.parts:
            sizes = progress.track(options.symbols, description="Planning")
            first_call = planning.first_call(options.layers)
            results["planning"] = {
                "first_call": first_call,
                "seconds": {n: planning.planning_seconds(n) for n in sizes},
            }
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
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="folder for JSON, tables and chart")
    parser.add_argument("--publish", type=Path, metavar="JSON", help="measure nothing; put these results into docs/")
    options = parser.parse_args(argv)

    if options.publish:
        results, page = json.loads(options.publish.read_text()), DOCS / "performance.md"
        marked = r"(?s)(?<=<!-- results -->\n).*(?=<!-- end of results -->)"
        page.write_text(re.sub(marked, lambda _: render.tables(results), page.read_text()))
        write(results, DOCS)
        return
    options.out.mkdir(parents=True, exist_ok=True)
    results = measure(options)
    write(results, options.out)
    (options.out / "benchmarks.md").write_text(render.tables(results))
    Console().print(Markdown(render.tables(results)), f"Written to {options.out}")


if __name__ == "__main__":
    main()
