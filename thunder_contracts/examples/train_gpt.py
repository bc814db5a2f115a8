"""Train a small GPT in eager PyTorch, in Thunder, and in Thunder with contracts, and compare the gradients.

With a GPU the model runs in bfloat16 on Thunder's default executors, which give attention to cuDNN. Without one it
runs in float32 on the example executor, with k and v interleaved. Run: python -m thunder_contracts.examples.train_gpt
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Sequence
from importlib.metadata import version

import thunder
import torch
from rich.console import Console
from rich.table import Table
from torch.nn.utils import parameters_to_vector

from thunder_contracts import ContractTransform, explain
from thunder_contracts._compat.versions import frontend_problem
from thunder_contracts.examples.cpu_attention import cpu_attention_ex
from thunder_contracts.examples.gpt import GPT

VOCABULARY, LENGTH, BATCH = 64, 128, 4
EAGER, STOCK, OURS = "eager", "Thunder", "Thunder with contracts"


def gradient(model: torch.nn.Module) -> torch.Tensor:
    return parameters_to_vector(p.grad.double() for p in model.parameters() if p.grad is not None)


def train(device: str, steps: int) -> tuple[dict[str, list[tuple[float, float]]], torch.nn.Module]:
    """Return each way's loss and gradient error at each step, and the model compiled with contracts.

    An error is relative to the gradient that float64 eager gives for the same weights and batch.
    """
    torch.manual_seed(0)
    on_gpu = device == "cuda"
    model = GPT(vocabulary=VOCABULARY, length=LENGTH, width=128, heads=2, layers=2, interleaved=not on_gpu)
    model.to(device, torch.bfloat16 if on_gpu else torch.float32)
    reference = copy.deepcopy(model).double()
    executors = None if on_gpu else [cpu_attention_ex]
    models = {name: copy.deepcopy(model) for name in (EAGER, STOCK, OURS)}
    runners = {
        EAGER: models[EAGER],
        STOCK: thunder.jit(models[STOCK], executors=executors),
        OURS: thunder.jit(models[OURS], executors=executors, transforms=[ContractTransform()]),
    }
    # Each sequence counts upwards from a random token.
    batches = (torch.randint(VOCABULARY, (steps, BATCH, 1)) + torch.arange(LENGTH + 1)).to(device) % VOCABULARY

    history: dict[str, list[tuple[float, float]]] = {name: [] for name in models}
    for name, trained in models.items():
        optimizer = torch.optim.AdamW(trained.parameters(), lr=1e-3)
        for batch in batches:
            reference.load_state_dict(trained.state_dict())
            reference.zero_grad()
            reference(batch[:, :-1], batch[:, 1:]).backward()
            optimizer.zero_grad()
            loss = runners[name](batch[:, :-1], batch[:, 1:])
            loss.backward()
            error = (gradient(trained) - gradient(reference)).norm() / gradient(reference).norm()
            history[name].append((loss.item(), error.item()))
            optimizer.step()
    return history, runners[OURS]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if options.device == "cuda" and thunder.get_executor("cudnn") is None:
        print("Thunder finds no cuDNN frontend, so ATen runs attention. To see cuDNN: make demo EXTRAS=dev,gpu")
    elif options.device == "cuda" and (problem := frontend_problem(version("nvidia-cudnn-frontend"), rebinds=False)):
        parser.error(problem)

    print(f"Training on {torch.cuda.get_device_name() if options.device == 'cuda' else 'the CPU'}...")
    if options.device == "cpu":
        print(
            "Thunder's own executors are right on the CPU. The wrong gradients below come from an example executor,\n"
            "whose kernel ignores a stride, as cuDNN's attention does under Thunder on a GPU."
        )
    elif thunder.get_executor("cudnn"):
        print("The wrong gradients below come from cuDNN's attention, which Thunder tells the wrong strides.")
    history, compiled = train(options.device, options.steps)
    table = Table("step", *history, title="Loss, and relative gradient error against float64 eager")
    for step, results in enumerate(zip(*history.values()), 1):
        table.add_row(str(step), *(f"{loss:.4f}  {error:.1e}" for loss, error in results))
    Console().print(table)
    verdict, _, details = str(explain(compiled)).partition("\n")
    print(details, verdict, sep="\n\n")


if __name__ == "__main__":
    main()
