"""A pytest plugin that adds the transform to every call of `thunder.jit`."""

import functools
import os

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import thunder

from thunder_contracts import ContractTransform

NAME_THUNDERS_BINDING = ("::test_cudnn_sdpa ", "::test_cudnn_sdpa_NumberProxy_dropout ")
"""These assert that the trace has Thunder's own cuDNN operator, which is the very thing that `rebind` replaces."""

_jit = thunder.jit


@functools.wraps(_jit)
def jit(function, /, *, transforms=None, **options):
    transforms = list(transforms or ())
    if not any(isinstance(transform, ContractTransform) for transform in transforms):  # `add_transform` jits anew.
        test = os.environ.get("PYTEST_CURRENT_TEST", "")
        transforms.insert(0, ContractTransform(rebind=not any(name in test for name in NAME_THUNDERS_BINDING)))
    return _jit(function, transforms=transforms, **options)


thunder.jit = jit
