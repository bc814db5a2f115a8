"""A pytest plugin that adds the transform to every call of `thunder.jit`."""

import functools
import os

import thunder

from thunder_contracts import ContractTransform

NAMES_THUNDERS_BINDING = "::test_cudnn_sdpa "
"""This test asserts that the trace has Thunder's own cuDNN operator, which is the very thing that `rebind` replaces."""

_jit = thunder.jit


@functools.wraps(_jit)
def jit(function, /, *, transforms=None, **options):
    transforms = list(transforms or ())
    if not any(isinstance(transform, ContractTransform) for transform in transforms):  # `add_transform` jits anew.
        transforms.insert(
            0, ContractTransform(rebind=NAMES_THUNDERS_BINDING not in os.environ.get("PYTEST_CURRENT_TEST", ""))
        )
    return _jit(function, transforms=transforms, **options)


thunder.jit = jit
