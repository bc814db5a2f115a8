"""Eager's strides, where they are wanted. `prediction` works them out, `rewrite` places `restride`, which copies."""
