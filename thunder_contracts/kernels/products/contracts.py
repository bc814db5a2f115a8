"""The contracts of the padded products, and of the padding of their gradients."""

from thunder_contracts.contracts.builtin import own, register
from thunder_contracts.contracts.builtin.vectors import ROW_MAJOR
from thunder_contracts.contracts.requirements import fresh, same_tensor

register(
    own("padded", gives=fresh & ROW_MAJOR),
    own("uncut", gives=fresh),
    own("padded_result", gives=same_tensor(0)),
    own("pad_gradient", gives=fresh),
    own("padded_rows", gives=fresh & ROW_MAJOR),
)
