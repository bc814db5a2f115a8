"""Eager's strides for those who rely on them. `prediction` works them out, and `rewrite` has tensors follow them."""
