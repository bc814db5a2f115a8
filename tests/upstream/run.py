"""Run Thunder's installed tests with the transform, and fail if one that fails so passes without it.

Arguments are names of Thunder's test files, such as test_core, and then options for pytest.
"""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

import torch

ON_ANY_MACHINE = ["test_core", "test_update_aliases", "test_inplace_copy", "test_shape_ops", "test_autocast"]
ON_A_GPU = ["test_cudnn_executor", "test_sdpaex_executor", "test_nvfuser", "test_nvfuser_remat"]


def failures(folder: str, *arguments: str) -> set[str]:
    here = Path(__file__).resolve().parent
    path = os.pathsep.join(filter(None, (str(here), str(here.parent.parent), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-c", os.devnull, "-o", f"cache_dir={folder}/cache"]
    status = subprocess.run([*command, *arguments], cwd=folder, env={**os.environ, "PYTHONPATH": path}).returncode
    if status > 1:
        raise SystemExit(f"pytest stopped with status {status}.")
    return set(json.loads(Path(folder, "cache/v/cache/lastfailed").read_text())) if status else set()


def main(arguments: list[str]) -> None:
    names = list(takewhile(lambda argument: argument.startswith("test_"), arguments))
    tests = Path(find_spec("thunder").origin).resolve().parent / "tests"
    files = [str(tests / f"{name}.py") for name in names or ON_ANY_MACHINE + ON_A_GPU * torch.cuda.is_available()]
    options = [f"--rootdir={tests}", *files, *arguments[len(names) :]]
    with tempfile.TemporaryDirectory() as folder:
        failed = failures(folder, "-p", "with_contracts", *options)
        if uncollected := sorted(name for name in failed if "::" not in name):
            raise SystemExit(f"These could not be collected: {', '.join(uncollected)}")
        anyway = failures(folder, "--last-failed", *options) if failed else set()
    print(f"{len(failed)} failed with the transform, and {len(anyway)} of those fail without it too.")
    if failed - anyway:
        raise SystemExit("Broken by the transform:\n" + "\n".join(sorted(failed - anyway)))


if __name__ == "__main__":
    main(sys.argv[1:])
