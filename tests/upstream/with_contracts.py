"""A pytest plugin that adds the transform to every call of `thunder.jit`."""

import functools

import thunder

from thunder_contracts import ContractTransform

_jit = thunder.jit


@functools.wraps(_jit)
def jit(function, /, *, transforms=None, **options):
    transforms = list(transforms or ())
    if not any(isinstance(transform, ContractTransform) for transform in transforms):  # `add_transform` jits anew.
        transforms.insert(0, ContractTransform())
    return _jit(function, transforms=transforms, **options)


thunder.jit = jit
