"""Generate with pretrained GPT-2 and fine-tune it, in eager PyTorch and in Thunder with contracts, and compare.

The model runs in float32: with a GPU on Thunder's default executors, and without one on the example executor.
It needs `transformers`. Run: python -m thunder_contracts.examples.finetune_gpt2
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from thunder.dynamo import thunderfx
from transformers import AutoModelForCausalLM, AutoTokenizer

from thunder_contracts import ContractTransform, explain
from thunder_contracts.examples.cpu_attention import cpu_attention_ex

TEXT = (
    "A tensor is a block of memory, a shape and a list of strides. Two tensors can hold the same values and lie quite "
    "differently, and a kernel that assumes one layout will read the other one wrongly, without any warning."
)
PROMPT_TOKENS = 12


def greedy(runner: Callable[..., Any], tokens: torch.Tensor, count: int) -> list[int]:
    """Continue the start of `tokens`. The model is causal, so the rest is mere padding, and the shape stays fixed."""
    tokens, end = tokens.clone(), min(PROMPT_TOKENS + count, tokens.shape[1])
    with torch.no_grad():
        for position in range(PROMPT_TOKENS, end):
            tokens[0, position] = runner(tokens).logits[0, position - 1].argmax()
    return tokens[0, :end].tolist()


def fine_tune(runner: Callable[..., Any], model: torch.nn.Module, tokens: torch.Tensor, steps: int) -> list[float]:
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for _ in range(steps):
        loss = runner(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the model hub, or a folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=16, help="to generate")
    parser.add_argument("--steps", type=int, default=3, help="of fine-tuning")
    options = parser.parse_args(argv)
    if options.tokens < 1 or options.steps < 1:
        parser.error("--tokens and --steps must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")

    on_gpu = options.device == "cuda"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids.to(options.device)
    # The model comes in evaluation mode, and stays so: a fused kernel's dropout draws other masks than eager's.
    model = AutoModelForCausalLM.from_pretrained(options.model, use_cache=False).to(options.device)
    twin = copy.deepcopy(model)
    compiled = thunderfx(twin, executors=None if on_gpu else [cpu_attention_ex], transforms=[ContractTransform()])

    generated, losses = [], []
    for name, runner, trained in (("eager", model, model), ("contracts", compiled, twin)):
        generated.append(greedy(runner, tokens, options.tokens))
        losses.append(fine_tune(runner, trained, tokens, options.steps))
        print(f"{name}: {tokenizer.decode(generated[-1])!r}\n  losses: {' '.join(f'{x:.4f}' for x in losses[-1])}")
    print(explain(compiled))
    if generated[0] != generated[1] or not torch.tensor(losses[1]).allclose(torch.tensor(losses[0]), rtol=1e-3):
        raise SystemExit("The results differ from eager's.")
    print("The tokens and the losses are eager's.")


if __name__ == "__main__":
    main()
