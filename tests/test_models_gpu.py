import copy
import os
import subprocess
import sys

import pytest
import thunder
import torch
from gpu_support import TOLERANCE, jit, randn
from support import embed, relative_error
from thunder.recipes.base import BaseRecipe
from torch.nn import functional as F

from benchmarks.models import MODELS, train
from thunder_contracts import ContractsPlugin, explain
from thunder_contracts.examples.gpt import Attention

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("way", ["contracts", "graphs"])
@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_within_three_times_eagers_error(name, way):
    found, eager = train(name, way), train(name, "eager")
    print(f"Model {name}, {way}: {found}; eager {eager}")
    assert found["error"] < 3 * eager["error"]
    assert found["replayed"] or way != "graphs"


def test_the_gpt2_example(tmp_path, capsys):
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    from thunder_contracts.examples import finetune_gpt2

    ByT5Tokenizer().save_pretrained(tmp_path)
    GPT2LMHeadModel(GPT2Config(vocab_size=384, n_embd=64, n_layer=1, n_head=1)).save_pretrained(tmp_path)
    finetune_gpt2.main([f"--model={tmp_path}", "--device=cuda"])
    assert "The tokens and the losses are eager's." in capsys.readouterr().out


def test_the_torchrun_example():
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command, env = [*launch, "-m", "thunder_contracts.examples.distributed"], os.environ | {"NCCL_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output(command, text=True, timeout=600, env=env)
    last = [line for line in output.splitlines() if "in eager" in line][-1].replace(",", "").split()
    assert float(last[3]) == pytest.approx(float(last[6]), rel=TOLERANCE)


class Recipe(BaseRecipe):
    def setup_executors(self):
        return thunder.get_default_executors()


@pytest.mark.parametrize(
    "plugins",
    [["contracts"], ["reduce-overhead", "contracts"], [ContractsPlugin(cuda_graphs=True)]],
    ids=["alone", "after", "graphs"],
)
def test_the_plugin_under_autocast(plugins):
    model = Attention(128, 2).cuda()
    compiled = thunder.compile(twin := copy.deepcopy(model), recipe=Recipe(), plugins=plugins)
    for _ in range(4):
        x, grad = randn(2, 128, 128).float(), randn(2, 128, 128)
        with torch.autocast("cuda", torch.bfloat16):
            out = compiled(x)
        actual = torch.autograd.grad(out, list(twin.parameters()), grad)
        expected = torch.autograd.grad(model(x), list(model.parameters()), grad.float())
        assert max(map(relative_error, actual, expected)) < TOLERANCE
    assert explain(compiled).rebinds


@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}], ids=["plain", "graphs"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x, (64,)),
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: F.interpolate(x, scale_factor=2.0),
    ],
    ids=["layer norm", "attention", "interpolate"],
)
def test_eager_strides(function, options):
    compiled = jit(function, eager_strides=True, **options)
    for order in [None, (0, 2, 1, 3), (0, 2, 3, 1), (0, 1, 3, 2)] * 3:
        x = embed(randn(2, 4, 128, 64), order).requires_grad_()
        actual, expected = compiled(x), function(x)
        assert actual.stride() == expected.stride(), order
        assert relative_error(actual, expected) < TOLERANCE
        actual.sum().backward()
