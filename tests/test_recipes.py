"""Each recipe of the manual runs, and follows eager."""

import copy
import re
from pathlib import Path

import pytest
import torch
from support import relative_error
from test_everyday import language_model
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from thunder_contracts import explain

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])]

TRAINER, LIGHTNING, GENERATE, AUDIT, STRICT = re.findall(
    r"(?s)```python\n(.*?)```", (Path(__file__).parents[1] / "docs" / "recipes.md").read_text()
)


def batches_on(device):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 256, (3, 2, 128), device=device)]


def run_beside_eager(recipe, model, **names):
    """Return the names after the recipe, and after the same lines without those that compile."""
    torch._dynamo.reset()
    runs = [{"model": copy.deepcopy(model), **names} for _ in range(2)]
    for source, scope in zip((recipe, re.sub(r"(?m)^.*\.compile\(.*$", "", recipe)), runs):
        exec(source, scope)
    return runs


def assert_trained_alike(model, runs):
    batch = batches_on("cpu")[0]
    ours, eagers = (run["model"].cpu() for run in runs)
    updates = (
        torch.cat([(new - old).flatten() for new, old in zip(m.parameters(), model.parameters())])
        for m in (ours, eagers)
    )
    assert relative_error(*updates) < 0.03
    assert ours.forward(**batch).loss.item() == pytest.approx(eagers(**batch).loss.item(), abs=0.01)
    assert not explain(ours).uncontracted


def test_trainer(device, tmp_path):
    def collator(rows):
        ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.where(ids != 0, -100)}

    model, dataset = language_model(), [{"input_ids": torch.randint(3, 256, (n,))} for n in (70, 128, 91, 77, 83, 65)]
    settings = {"per_device_train_batch_size": 2, "max_steps": 3, "optim": "sgd", "learning_rate": 0.1}
    settings |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": device == "cpu"}
    runs = run_beside_eager(TRAINER, model, output_dir=tmp_path, settings=settings, dataset=dataset, collator=collator)
    assert explain(runs[0]["model"]).compilations[0].count == 2
    assert_trained_alike(model, runs)


def test_lightning(device):
    model, settings = language_model(), {"accelerator": device, "devices": 1, "max_epochs": 1, "barebones": True}
    assert_trained_alike(
        model,
        run_beside_eager(LIGHTNING, model, settings=settings, batches=DataLoader(batches_on("cpu"), batch_size=None)),
    )


def test_generate(device):
    model, prompt = language_model(use_cache=True).to(device).eval(), torch.randint(3, 256, (2, 9), device=device)
    ours, eagers = run_beside_eager(GENERATE, model, prompt=prompt)
    assert torch.equal(ours["tokens"], eagers["tokens"])
    assert explain(ours["model"]).compilations[0].count <= 5


def test_audit(device):
    torch._dynamo.reset()
    model, batches = language_model(num_key_value_heads=2).to(device, torch.bfloat16), batches_on(device)
    exec(AUDIT, names := {"model": model, "batches": batches})
    assert names["compiled"](**batches[0]).loss.item() == pytest.approx(model(**batches[0]).loss.item(), abs=0.02)
    assert (explain(names["compiled"]).verdict == "affected") == (device == "cuda")


def test_strict_mode(device):
    torch._dynamo.reset()
    model, batches = language_model().to(device, torch.bfloat16), batches_on(device)
    exec(STRICT if device == "cuda" else STRICT.rpartition("assert")[0], names := {"model": model, "batches": batches})
    assert names["compiled"](**batches[0]).loss.item() == pytest.approx(model(**batches[0]).loss.item(), abs=0.02)
