import importlib.util

import pytest
import torch
from support import Kernels

from thunder_contracts.kernels.loss import rebind


def pytest_collection_modifyitems(items):
    lacks = {
        "gpu": "a CUDA device" if not torch.cuda.is_available() else not importlib.util.find_spec("cudnn") and "cuDNN",
        "nvfuser": not importlib.util.find_spec("nvfuser_direct") and "nvFuser",
    }
    for item in items:
        for lacking in [what for marker, what in lacks.items() if what and item.get_closest_marker(marker)][:1]:
            item.add_marker(pytest.mark.skip(reason=f"needs {lacking}"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def kernels():
    return Kernels()


@pytest.fixture
def any_loss_is_large(monkeypatch):
    monkeypatch.setattr(rebind, "MANY_LOGITS", 1)
    monkeypatch.setattr(rebind, "MANY_CLASSES", 1)
