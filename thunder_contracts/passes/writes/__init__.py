"""Keep operators that declare `writes` in place, though Thunder's passes take them for pure functions.

Thunder drops a pure operator whose result is unused, merges equal ones, and moves to the backward pass whatever the
forward's results do not depend on. `protect` therefore restates each write as data flow before those passes. After
them, `unshare` parts what was merged, and `check_order` checks that nothing slipped past a write.
"""
