"""Writes, which Thunder's passes do not keep in order.

`in_place` functionalizes torch's in-place operators, or rewrites them as stores. Thunder takes a store, like any
operator that declares `writes`, for a pure function: it drops one whose result is unused, merges equal ones, and moves
to backward whatever forward's results do not depend on. `protect` therefore rewrites each as data flow before those
passes. After them, `unshare` separates what was merged, and `check_order` checks that no read crossed a write.
"""
