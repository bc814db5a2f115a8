"""A mistake in a declaration is never silent, and its message reads as a sentence."""

import warnings

import pytest
import torch
from support import double, increment

from thunder_contracts import ContractError, ContractTransform, expanded_to, not_capturable, unsupported


def test_a_needs_function_that_returns_none_warns(kernels):
    op = kernels.add(double, needs=lambda x: None)
    with pytest.warns(UserWarning, match=r"`needs` function of double_0 .* returned None"):
        kernels.jit(lambda x: op(x))(torch.randn(3))


def test_an_empty_mapping_says_no_needs(kernels):
    op = kernels.add(double, needs=lambda x: {})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernels.jit(lambda x: op(x))(torch.randn(3))
    assert not [warning for warning in caught if "needs" in str(warning.message)]


def test_a_misspelt_package_warns_and_an_unmet_version_does_not(kernels):
    with pytest.warns(UserWarning, match="no package named `troch`"):
        kernels.doubler(versions="troch>=2")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        kernels.doubler(versions="torch<1")


def faulty(x):
    return x.shape[9]


@pytest.mark.parametrize(
    "terms",
    [
        {"needs": faulty},
        {"gives": faulty},
        {"writes": faulty},
        {"needs": {"x": expanded_to(faulty)}},
        {"capture": not_capturable("never", when=faulty)},
        {"refuses": unsupported("never", when=faulty)},
        {"refuses": unsupported("never", if_values=faulty)},
    ],
)
def test_an_error_in_an_authors_function_names_the_operator(kernels, terms):
    op = kernels.add(double, **terms)
    with pytest.raises(ContractError, match=r"contract of double_0 .* raised IndexError") as raised:
        kernels.jit(lambda x: op(x), transforms=[ContractTransform(cuda_graphs=True)])(torch.randn(3))
    assert isinstance(raised.value.__cause__, IndexError)


def test_a_write_with_no_other_need_is_called_a_write(kernels):
    op = kernels.add(increment, meta=lambda x: None, writes="x")
    with pytest.raises(ContractError, match=r"increment_0 .* writes to `x`, and it has shape"):
        kernels.jit(lambda x: op(x))(torch.randn(4).expand(3, 4))
