"""Where the host's time goes in a step."""

import cProfile
import pstats
from collections.abc import Callable
from pathlib import Path

import torch


def busiest_functions(step: Callable[[], object], steps: int, count: int = 40) -> list[dict]:
    """Return the functions with the most time of their own, with their calls and milliseconds in one step.

    The profiler slows Python code and not native code, so the figures are for ranking.
    """
    profiler = cProfile.Profile()
    with torch.autograd.set_multithreading_enabled(False):  # So backward runs on the profiled thread.
        step()
        for _ in range(steps):
            torch.cuda.synchronize()  # On an idle GPU, the host never waits.
            profiler.runcall(step)
    rows = [
        {
            "function": f"{'/'.join(Path(file).parts[-2:])}:{line} {name}" if line else name,
            "calls": round(calls / steps, 2),
            "own_ms": round(own / steps * 1000, 4),
            "total_ms": round(total / steps * 1000, 4),
        }
        for (file, line, name), (_, calls, own, total, _) in pstats.Stats(profiler).stats.items()
    ]
    return sorted(rows, key=lambda row: -row["own_ms"])[:count]
