import re
from pathlib import Path

import pytest
import thunder
import torch
from support import layouts
from torch.nn.functional import scaled_dot_product_attention as attention

from thunder_contracts import ContractTransform, explain
from thunder_contracts.examples import train_gpt
from thunder_contracts.examples.cpu_attention import cpu_attention_ex

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("varied", ["query", "key", "value", "grad"])
def test_cpu_attention_matches_eager_on_every_layout(varied):
    def function(q, k, v):
        return attention(q, k, v, is_causal=True)

    def run(f, query, key, value, grad):
        inputs = [t.detach().requires_grad_() for t in (query, key, value)]
        out = f(*inputs)
        return out, torch.autograd.grad(out, inputs, grad)

    compiled = thunder.jit(function, executors=[cpu_attention_ex], transforms=[ContractTransform()])
    tensors = {name: torch.randn(2, 3, 16, 8) for name in ("query", "key", "value", "grad")}
    for name, tensor in layouts(tensors[varied]):
        given = {**tensors, varied: tensor}
        expected = run(function, **{key: t.contiguous() for key, t in given.items()})
        torch.testing.assert_close(run(compiled, **given), expected, msg=lambda m, name=name: f"{name}: {m}")
        overlaps = varied == "query" and name.startswith(("broadcast", "sliding"))
        legal = varied == "grad" or (tensor.stride(-1) == 1 and not overlaps)
        assert (explain(compiled).bytes_copied == 0) == legal, name
    assert thunder.cache_misses(compiled) == 1


def test_the_main_job_is_right_with_contracts_and_wrong_without():
    history, compiled = train_gpt.train("cpu", steps=2)
    errors = {name: [error for _, error in steps] for name, steps in history.items()}
    assert max(errors[train_gpt.OURS]) < 3 * max(errors[train_gpt.EAGER])
    assert min(errors[train_gpt.STOCK]) > 0.01
    assert {fixup.argument for fixup in explain(compiled).fixups} == {"key", "value"}


def test_the_main_job_prints_errors_and_fixups(capsys):
    train_gpt.main(["--device", "cpu", "--steps", "1"])
    printed = capsys.readouterr().out
    assert "Thunder with contracts" in printed
    assert "unit_stride(-1)" in printed
    assert "come from an example executor" in printed
    assert printed.splitlines()[-1].startswith("This run was repaired")


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/cuda-graphs.md"])
def test_the_code_in_the_manual_runs(page):
    torch.compiler.reset()
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    names = {"model": model, "x": x, "thunder": thunder, "ContractTransform": ContractTransform}
    for block in re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / page).read_text()):
        exec(block, names)
    compiled = names.get("compiled", names["model"])
    torch.testing.assert_close(compiled(x), model(x))
    assert explain(compiled).bytes_copied == 0
