"""Writes, which Thunder's passes do not keep in order.

`in_place` restates torch's in-place operators as pure ones, or as stores. Thunder takes a store, like any operator
that declares `writes`, for a pure function: it drops one whose result is unused, merges equal ones, and moves to the
backward pass whatever the forward's results do not depend on. `protect` therefore restates each as data flow before
those passes. After them, `unshare` separates what was merged, and `check_order` checks that no read crossed a write.
"""
