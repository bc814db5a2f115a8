"""Eager's strides, where they are wanted. `prediction` works them out from `original`, and `follow` places copies."""
