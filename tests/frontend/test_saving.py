"""A compiled model can be saved and copied, as with Inductor."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from thunder_contracts import ContractError, ContractsBackend, ContractTransform, explain, inductor_ex
from thunder_contracts.examples.cpu_attention import cpu_attention_ex

pytestmark = pytest.mark.versions


def saved(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


SETTINGS = {
    "by name": lambda: {"backend": "thunder_contracts", "mode": "reduce-overhead"},
    "with keywords": lambda: {"backend": ContractsBackend(executors=["sdpa"], transforms=[ContractTransform()])},
    "with an executor": lambda: {"backend": ContractsBackend(executors=[inductor_ex], mode="strict")},
}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("duplicate", [saved, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_weights_of_its_own_and_a_report(settings, duplicate):
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(4, 8)
    compiled = torch.compile(model, **SETTINGS[settings]())
    compiled(x).sum().backward()
    other, expected = duplicate(compiled), model(x)
    nn.init.zeros_(model[0].weight)
    torch.testing.assert_close(other(x), expected)
    torch.testing.assert_close(compiled(x), model(x))
    assert explain(other).compilations[0].count == 1


def test_an_executor_that_is_not_registered_is_copied_but_not_saved():
    compiled = torch.compile(nn.Linear(2, 2), backend=ContractsBackend(executors=[cpu_attention_ex]))
    torch.testing.assert_close(copy.deepcopy(compiled)(torch.ones(2)), compiled(torch.ones(2)))
    with pytest.raises(ContractError, match="register_executor"):
        saved(compiled)
