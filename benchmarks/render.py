"""Turn results into Markdown tables and a chart."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from pathlib import Path

from matplotlib.figure import Figure


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _race_row(name: str, r: dict) -> list[str]:
    if "fault" in r:
        return [f"{name} (**fault**)", *["-"] * 11]
    return [
        f"{name} (**wrong**)" if r["wrong"] else name,
        f"{r['ms']:.2f} ± {r['spread_ms'] / 2:.2f}",
        f"{r['kernel_ms']:.2f}",
        f"{r['host_ms']:.2f}",
        str(r["kernels"]),
        f"{r['peak_mib']:,.0f}",
        f"{r['reserved_mib']:,.0f}",
        f"{r['bytes_copied'] / 2**20:,.0f}" if "bytes_copied" in r else "-",
        str(r.get("graphs", "-")),
        f"{r['error']:.2g}",
        f"{r['eager_error']:.2g}",
        f"{r['first_call_s']:.0f}",
    ]


def _is_right(r: dict) -> bool:
    return "fault" not in r and not r["wrong"]


def _headline(workloads: Iterable[dict]) -> list[str]:
    """Compare our default with the fastest right set-up of torch.compile."""

    def ms(r: dict) -> str:
        return "**fault**" if "fault" in r else f"{r['ms']:.2f}{', **wrong**' * r['wrong']}"

    def beside(pair: Iterable[dict], key: str, unit: int, digits: int) -> str:
        return " / ".join(f"{r[key] / unit:.{digits}f}" if key in r else "-" for r in pair)

    rows, ratios = [], []
    for workload in workloads:
        found = workload["contenders"]
        if not workload["headline"] or not {"eager", "torch.compile", "contracts"} <= found.keys():
            continue
        peers = [name for name, r in found.items() if name.startswith("torch.compile") and _is_right(r)]
        best = min(peers, key=lambda name: found[name]["ms"], default="torch.compile")
        plain, peer, ours = found["torch.compile"], found[best], found["contracts"]
        if is_compared := _is_right(peer) and _is_right(ours):
            ratios.append(ours["ms"] / peer["ms"])
        rows.append(
            [
                workload["title"],
                ms(found["eager"]),
                ms(plain),
                ms(peer) + best.removeprefix("torch.compile"),
                ms(ours),
                f"{ratios[-1]:.2f}" if is_compared else "-",
                beside((peer, ours), "reserved_mib", 1024, 1),
                beside((plain, ours), "first_call_s", 1, 0),
                f"{ours['second_process_s']:.0f}" if ours.get("second_process_s") else "-",
            ]
        )
    if not rows:
        return []
    header = "Model and batch", "Eager", "torch.compile", "Best torch.compile", "Contracts", "Ratio to the best"
    more = "Reserved GiB, the best / contracts", "First call in s, torch.compile / contracts", "In a second process"
    parts = ["### Whole models, in ms", _table([*header, *more], rows)]
    if ratios:
        short = f", over only {len(ratios)} of the {len(rows)} rows" * (len(ratios) < len(rows))
        parts.append(f"The geometric mean of the ratios is {statistics.geometric_mean(ratios):.2f}{short}.")
    return parts


def _varying(rows: dict) -> list[str]:
    def cells(title: str, peer: dict, ours: dict) -> list[str]:
        def beside(read: Callable[[dict], float], digits: int) -> str:
            return " / ".join(f"{read(r):.{digits}f}" for r in (peer, ours))

        def seconds(r: dict) -> float:
            return statistics.median(r["rounds_ms"]) / 1000

        if not (_is_right(peer) and _is_right(ours)):
            return [f"{title} (**wrong or fault**)", *["-"] * 7]
        return [
            title,
            beside(itemgetter("compilations"), 0),
            beside(seconds, 2),
            f"{seconds(ours) / seconds(peer):.2f}",
            beside(itemgetter("with_compiling_s"), 0),
            f"{ours['with_compiling_s'] / peer['with_compiling_s']:.2f}",
            beside(itemgetter("new_length_median"), 1),
            beside(itemgetter("new_length_worst"), 1) if "new_length_worst" in ours else "-",
        ]

    header = "Model and batch", "Compilations", "Once compiled, s", "Ratio", "With compiling, s", "Ratio"
    more = "A new length against a repeated one, median", "Worst"
    table = _table([*header, *more], (cells(row["title"], *row["contenders"].values()) for row in rows.values()))
    parts = ["### Lengths that vary, torch.compile / contracts", table]
    for row in rows.values():
        if soak := row["contenders"]["contracts"].get("soak"):
            parts += [f"Memory at random lengths ({row['title']}):", _over_time(soak["steps"], "steps", soak)]
    return parts


def _model_row(name: str, found: dict) -> list[str]:
    def error(way: str) -> str:
        if way not in found:
            return "-"
        value = found[way].get("error")
        return "**fault**" if value is None else "NaN" if value >= 1e9 else f"{value:.2g}"

    counts = found["contracts"].get("bytes_copied"), found["graphs"].get("graphs")
    return [
        name,
        *map(error, ("eager", "stock", "contracts", "graphs")),
        *("-" if count is None else f"{count:,}" for count in counts),
    ]


def _over_time(count: int, unit: str, found: dict) -> str:
    step = max(count // 5, 1)
    header = f"After {unit}", *(f"{step * n:,}" for n in range(1, len(found["host_mib"]) + 1))
    rows = ([f"{side.title()} MiB", *(f"{mib:,.1f}" for mib in found[f"{side}_mib"])] for side in ("host", "device"))
    return _table(header, rows)


def _graph_memory(found: dict) -> list[str]:
    comparisons = [
        ("A training step, against one without graphs", "step_mib", "step_without_graphs_mib"),
        ("24 rising shapes, against the largest alone", "rising_shapes_mib", "largest_shape_mib"),
        ("24 falling shapes, against the largest alone", "falling_shapes_mib", "largest_shape_mib"),
    ]
    rows = (
        [title, f"{found[a]:,.0f}", f"{found[b]:,.0f}", f"{found[a] / found[b]:.2f}"] for title, a, b in comparisons
    )
    deleted, soak = ", ".join(f"{mib:,.0f}" for mib in found["deleted_models_mib"]), found["soak"]
    errors = ", ".join(f"{name} {error:.2g}" for name, error in soak["errors"].items())
    return [
        "### Memory with CUDA graphs",
        _table(["", "Reserved MiB", "Against", "Ratio"], rows),
        f"MiB reserved after each of six models has been trained and deleted: {deleted}.",
        "### A soak of CUDA graphs",
        f"Over {soak['steps']:,} steps, the largest relative errors against float32 are: {errors}. "
        f"Failed captures: {len(soak['failures'])}.",
        _over_time(soak["steps"], "steps", soak),
    ]


def _machine(machine: dict) -> str:
    return ", ".join(f"{name} {value}" for name, value in machine.items())


def tables(results: dict) -> str:
    parts, elsewhere = [f"Measured on {_machine(results['machine'])}."], {}
    for part, machine in results.get("measured_elsewhere", {}).items():
        elsewhere.setdefault(_machine(machine), []).append(f"`{part}`")
    parts += [f"Measured on {machine} instead: {', '.join(names)}." for machine, names in elsewhere.items()]
    parts += _headline(results.get("workloads", {}).values())
    parts += _varying(results["varying"]) if "varying" in results else []
    for workload in results.get("workloads", {}).values():
        header = (
            "Contender",
            "ms",
            "ms in kernels",
            "ms on the host",
            "Kernels",
            "Peak MiB",
            "Reserved MiB",
            "MiB copied",
            "Graphs",
            "Error",
            "Eager's own error",
            "First call, s",
        )
        parts += [f"### {workload['title']}", _table(header, (_race_row(*r) for r in workload["contenders"].items()))]
        timed = {name: r for name, r in workload["contenders"].items() if "fault" not in r and r.get("tokens")}
        if rates := [f"{name} {r['tokens'] / r['ms'] * 1000:,.0f}" for name, r in timed.items()]:
            parts.append(f"Tokens a second: {'; '.join(rates)}.")
    if models := results.get("models"):
        header = "Model", "Eager", "Stock Thunder", "Contracts", "With CUDA graphs", "Bytes copied", "Graphs"
        parts += ["### Gradient errors of real models", _table(header, (_model_row(*m) for m in models.items()))]
    if memory := results.get("memory"):
        parts += ["### Memory with a new layout on every call", _over_time(memory["calls"], "calls", memory)]
    if graphs := results.get("graphs"):
        parts += _graph_memory(graphs)
    if prices := results.get("gpu_prices"):
        rows = (
            [
                p["layout"],
                str(p["mib"]),
                f"{p['ms']:.3f}",
                f"{p['torch_ms']:.3f}" if p["torch_ms"] else "-",
                f"{p['dense_ms']:.3f}",
                "-" if p["layout"].startswith("Broadcast") else f"{p['dense_ms'] / p['ms']:.0%}",
            ]
            for p in prices
        )
        header = "Repair", "MiB", "ms", "torch's copy, ms", "Dense copy, ms", "Of dense speed"
        parts += ["### Repairs on the GPU", _table(header, rows)]
    if prices := results.get("device_prices"):
        rows = ([str(p["mib"]), *(f"{p[way]:.3f}" for way in ("build_ms", "transfer_ms"))] for p in prices)
        parts += [
            "### A mask for the GPU",
            _table(["MiB", "Built there, ms", "Built on the CPU and transferred, ms"], rows),
        ]
    if prices := results.get("host_prices"):
        parts += ["### Host time", _table(["", "µs"], ([name, f"{us:.2f}"] for name, us in prices.items()))]
    if planning := results.get("planning"):
        total, added = planning["first_call"]["total_s"], planning["first_call"]["transform_s"]
        rows = ([f"{int(n):,}", f"{s:.2f}", f"{s / int(n) * 1e6:.0f}"] for n, s in planning["seconds"].items())
        parts += [
            "### Compile time",
            f"The first forward and backward of a {planning['first_call']['layers']}-layer GPT on the CPU take "
            f"{total:.1f} s, of which the transform takes {added:.2f} s: it adds {added / (total - added):.1%}.",
            _table(["Symbols in the trace", "Seconds in the transform", "µs a symbol"], rows),
        ]
    return "\n\n".join(parts) + "\n"


def chart(results: dict, path: Path) -> None:
    workloads = list(results["workloads"].values())
    figure = Figure(figsize=(11, 2.2 * -(-len(workloads) // 2)), layout="constrained")
    for index, workload in enumerate(workloads, 1):
        axes = figure.add_subplot(-(-len(workloads) // 2), 2, index)
        for name, r in workload["contenders"].items():
            bad = not _is_right(r)
            colour = "#d9a0a0" if bad else "#1f6fb2" if name.startswith("contracts") else "#a9b1b8"
            bars = axes.barh(name, r.get("ms", 0), color=colour)
            axes.bar_label(bars, ["fault" if "fault" in r else f"{r['ms']:.2f}{' (wrong)' * bad}"], padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.4)
        axes.set_title(workload["title"], fontsize=9, loc="right")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Milliseconds a call on an {results['machine']['GPU']}; shorter is better")
    figure.savefig(path, dpi=110)
