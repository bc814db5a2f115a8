"""What CUDA graphs reserve, and a soak beside other code. Each needs a GPU, and runs in a process of its own."""

import gc
import multiprocessing
import queue
import random
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import psutil
import thunder
import torch
from torch import nn

from benchmarks.processes import hide_nvfuser
from thunder_contracts import ContractTransform, explain
from thunder_contracts.examples.gpt import GPT


def _jit(model: Callable, graphs: bool = True) -> Callable:
    return thunder.jit(model, transforms=[ContractTransform(cuda_graphs=graphs)])


def _reserved_mib() -> float:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 2**20


def _mlp() -> nn.Module:
    return nn.Sequential(*(m for _ in range(2) for m in (nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.GELU()))).cuda()


def training_step(graphs: bool) -> float:
    """Return the peak MiB reserved in a warm step of a float32 MLP on 16,384 rows, inputs included."""
    model, (x, gradient) = _mlp(), torch.randn(2, 16384, 1024, device="cuda")
    compiled = _jit(model, graphs)
    for _ in range(6):
        model.zero_grad()
        _reserved_mib()
        torch.cuda.reset_peak_memory_stats()
        compiled(x.clone()).backward(gradient)
    return torch.cuda.max_memory_reserved() / 2**20


def shapes(rows: list[int]) -> float:
    """Return the most MiB that stay reserved after any of these shapes has been trained on."""
    w = (torch.randn(512, 2048, device="cuda") / 20).requires_grad_()
    compiled = thunder.jit(
        lambda x, w: ((x @ w).tanh() @ w.t()).sum(), executors=[], transforms=[ContractTransform(cuda_graphs=True)]
    )
    found = []
    for count in rows:
        for _ in range(4):
            torch.autograd.grad(compiled(torch.randn(count, 512, device="cuda"), w), w)
        found.append(_reserved_mib())
    return max(found)


def deleted_models() -> list[float]:
    """Return the MiB reserved after each of six models has been trained and deleted."""

    def life() -> None:
        compiled = thunder.jit(_mlp(), executors=[], transforms=[ContractTransform(cuda_graphs=True)])
        for _ in range(4):
            compiled(torch.randn(8192, 1024, device="cuda")).sum().backward()

    return [life() or _reserved_mib() for _ in range(6)]


def _load(batches: queue.Queue, steps: int, pause: threading.Lock) -> None:
    rng, generator, streams = (
        random.Random(0),
        torch.Generator().manual_seed(0),
        [torch.cuda.Stream() for _ in range(32)],
    )
    for step in range(steps):
        starts = torch.randint(256, (16, 1), generator=generator)
        tokens = (
            starts + torch.randint(1, 4, (16, rng.choice([64, 128, 192]) + 1), generator=generator).cumsum(1)
        ) % 256
        with pause, torch.cuda.stream(streams[step % 32]):
            batch = tokens.pin_memory().cuda(non_blocking=True) + 0, torch.cuda.current_stream().record_event()
        batches.put(batch)


def soak(steps: int) -> dict:
    """Train and evaluate a GPT on three lengths, beside a loader thread and a reduce-overhead model.

    At every step, the loss and gradients are compared with float32 eager's on the same weights. So are eager's own
    under autocast.
    """
    torch.manual_seed(0)
    model = GPT(vocabulary=256, length=192, width=256, heads=4, layers=1).cuda()
    compiled, optimizer = _jit(model), torch.optim.AdamW(model.parameters(), lr=3e-5)
    other, batches = torch.compile(lambda x: (x @ x.mT).tanh(), mode="reduce-overhead", dynamic=False), queue.Queue(4)
    found = {"steps": steps, "errors": {}, "host_mib": [], "device_mib": []}
    pause = threading.Lock()
    threading.Thread(target=_load, args=(batches, steps, pause), daemon=True).start()

    def results(runner: Callable, tokens: torch.Tensor, trains: bool, autocast: bool = True) -> dict[str, torch.Tensor]:
        with torch.set_grad_enabled(trains), torch.autocast("cuda", torch.bfloat16, autocast):
            loss = runner(tokens[:, :-1], tokens[:, 1:])
        if not trains:
            return {"loss": loss}
        model.zero_grad()
        loss.backward()
        return {"loss": loss.detach(), "gradients": torch.cat([p.grad.flatten() for p in model.parameters()])}

    for step in range(1, steps + 1):
        (tokens, ready), trains = batches.get(), step % 5 != 0
        ready.synchronize()
        exact = results(model, tokens, trains, autocast=False)
        for side, runner in (("eager's", model), ("our", compiled)):
            for name, value in results(runner, tokens, trains).items():
                error = ((value - exact[name]).norm() / exact[name].norm()).nan_to_num(1e9).item()
                found["errors"][f"{side} {name}"] = max(error, found["errors"].get(f"{side} {name}", 0))
        if trains:
            optimizer.step()
        if step % 20 == 0:
            x = torch.randn(64 + 32 * (step > steps // 10), 64, device="cuda")
            with pause:  # Inductor's own capture stream may be one of the loader's.
                torch.testing.assert_close(other(x), (x @ x.mT).tanh(), atol=1e-3, rtol=1e-3)
        if step % max(steps // 5, 1) == 0:
            found["device_mib"].append(_reserved_mib())
            found["host_mib"].append(psutil.Process().memory_info().rss / 2**20)
    return found | {"failures": [graph.failure for graph in explain(compiled).graphs if graph.failure]}


def measure(steps: int) -> dict:
    rows = list(range(5248, 8193, 128))
    jobs = {
        "step_without_graphs_mib": (training_step, False),
        "step_mib": (training_step, True),
        "largest_shape_mib": (shapes, rows[-1:]),
        "rising_shapes_mib": (shapes, rows),
        "falling_shapes_mib": (shapes, rows[::-1]),
        "deleted_models_mib": (deleted_models,),
        "soak": (soak, steps),
    }
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn"), hide_nvfuser) as processes:
        futures = {name: processes.submit(*job) for name, job in jobs.items()}
        return {name: future.result() for name, future in futures.items()}
