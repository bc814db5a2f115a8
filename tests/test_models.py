"""Real models on the CPU, with the example executor."""

import pytest
import torch

from benchmarks.models import train
from thunder_contracts.examples.cpu_attention import cpu_attention_ex

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["nanoGPT", "Llama", "BERT with padding"])
def test_gradients_are_as_good_as_eagers(name):
    found = train(name, "contracts", "cpu", torch.float32, executors=[cpu_attention_ex])
    assert found["error"] < 3 * train(name, "eager", "cpu", torch.float32)["error"]
    assert {"cpu_attention", "cpu_attention_backward"} <= set(found["guarded"])


def test_pretrained_gpt2_gives_eagers_tokens_and_losses(capsys):
    from thunder_contracts.examples import finetune_gpt2

    torch.compiler.reset()
    finetune_gpt2.main(["--model=distilbert/distilgpt2", "--device=cpu", "--tokens=6", "--steps=2"])
    eager, losses, ours, _ = capsys.readouterr().out.splitlines()[:4]
    assert ours.removeprefix("contracts") == eager.removeprefix("eager")
    first, second = map(float, losses.split()[1:])
    assert second < first < 7  # Random weights give 11.
