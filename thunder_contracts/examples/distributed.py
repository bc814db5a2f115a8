"""Train a small GPT on several ranks with Thunder's DDP or FSDP, and compare each step's loss with one eager process.

It uses NCCL and one GPU a rank, or with no GPU, Gloo and the example executor. Run:
torchrun --standalone --nproc-per-node 2 -m thunder_contracts.examples.distributed --parallel zero3
"""

from __future__ import annotations

import argparse
import copy
import os

import thunder
import torch
import torch.distributed as dist
from thunder.distributed import FSDPType
from thunder.plugins import DDP, FSDP

from thunder_contracts import ContractTransform, explain
from thunder_contracts.examples.cpu_attention import cpu_attention_ex
from thunder_contracts.examples.gpt import GPT

PARALLEL = ("ddp", "zero2", "zero3")
VOCABULARY, LENGTH, BATCH, STEPS = 64, 64, 2, 4


def plugin_for(parallel: str, device: torch.device) -> DDP | FSDP:
    if parallel == "ddp":
        return DDP(process_group=dist.group.WORLD)
    return FSDP(device, sharding_strategy=FSDPType[parallel.upper()], process_group=dist.group.WORLD)


def train(parallel: str, device: torch.device) -> None:
    torch.manual_seed(0)
    on_gpu = device.type == "cuda"
    model = GPT(vocabulary=VOCABULARY, length=LENGTH, width=128, heads=2, layers=1, interleaved=not on_gpu)
    reference = copy.deepcopy(model.to(device, torch.bfloat16 if on_gpu else torch.float32))
    transforms = [*plugin_for(parallel, device).setup_transforms(), ContractTransform()]
    compiled = thunder.jit(model, executors=None if on_gpu else [cpu_attention_ex], transforms=transforms)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.3) for m in (compiled, reference)]
    for step in range(1, STEPS + 1):
        # Each sequence counts upwards from a random token. Eager gets all ranks' sequences.
        starts = torch.randint(VOCABULARY, (dist.get_world_size() * BATCH, 1))
        batch = (starts + torch.arange(LENGTH + 1)).to(device) % VOCABULARY
        own = batch.chunk(dist.get_world_size())[dist.get_rank()]
        losses = compiled(own[:, :-1], own[:, 1:]), reference(batch[:, :-1], batch[:, 1:])
        for loss, optimizer in zip(losses, optimizers):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        mean = losses[0].detach().float() / dist.get_world_size()
        dist.all_reduce(mean)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {mean.item():.4f}, in eager {losses[1].item():.4f}")
    if dist.get_rank() == 0:
        print(explain(compiled))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parallel", choices=PARALLEL, default="ddp")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as --help shows")
    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    train(options.parallel, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
