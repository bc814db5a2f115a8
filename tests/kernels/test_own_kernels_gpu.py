"""`check_kernel` on this package's own kernels, each through the transform that puts it in place."""

import pytest
from own_kernels import CHECKS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CHECKS)
def test_the_checker_finds_no_fault(name):
    CHECKS[name]("cuda")
