"""The contracts of the fix-ups themselves, which the passes after them read."""

from thunder_contracts.contracts.builtin import own, register
from thunder_contracts.contracts.contract import always, capturable, declare, not_capturable
from thunder_contracts.contracts.requirements import fresh

_MOVES = not_capturable("it moves data between devices, or reads it on the host")
_TELLS_THE_HOST = not_capturable("it tells autograd of a write, or compares strides with eager's")

register(
    declare("contracts", None, capture=capturable, is_idle=always, note="A fix-up returns its argument or a copy."),
    # These two count as writes, so that the operator that they protect cannot run first.
    own("check", writes="*", capture=_MOVES, is_idle=always),
    own("await", writes="*", is_idle=always),
    own("write_back", writes=0, is_idle=always),
    own("restore_device", capture=_MOVES),
    own("announce", capture=_TELLS_THE_HOST),
    own("eager", capture=_TELLS_THE_HOST),
    own("sizes", capture=not_capturable("it is arithmetic on the host")),
    own("conversion", gives=fresh),
)
