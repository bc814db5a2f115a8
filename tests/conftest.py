import importlib.util

import pytest
import torch
from support import Kernels


def pytest_collection_modifyitems(items):
    missing = [name for name in ("cudnn", "nvfuser_direct") if importlib.util.find_spec(name) is None]
    reason = "needs a CUDA device" if not torch.cuda.is_available() else missing and f"needs the modules {missing}"
    for item in items:
        if reason and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def kernels():
    return Kernels()
