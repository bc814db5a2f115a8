"""Importing the package changes nothing that a program can see."""

import subprocess
import sys

import pytest

PROGRAM = """
import random
import torch, torch._dynamo
if torch.__version__ < "2.13":
    import thunder.dynamo
from torch.autograd.function import BackwardCFunction

def state():
    owners = torch.Tensor, torch.autograd.Function, BackwardCFunction, *BackwardCFunction.__subclasses__()
    return {owner: dict(vars(owner)) for owner in owners}, random.getstate(), torch.get_rng_state().tolist()

classes, *generators = state()
import thunder_contracts
classes_after, *generators_after = state()
assert [owner for owner in classes if classes[owner] != classes_after[owner]] == []
assert generators == generators_after
"""


@pytest.mark.slow
@pytest.mark.versions
def test_importing_patches_no_class_and_draws_no_random_number():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
