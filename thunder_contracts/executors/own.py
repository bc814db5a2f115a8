"""The markers that keep writers in place."""

from thunder_contracts.contracts import declare
from thunder_contracts.requirements import fresh, same_tensor

CONTRACTS = [
    declare("contracts", "contract_write_done", gives=fresh, note="It returns None."),
    declare("contracts", "contract_after_write", gives=same_tensor(0), note="It returns its argument."),
    declare("contracts", "contract_write_target", gives=same_tensor(0), note="It returns its argument."),
    declare("contracts", "contract_unshare", gives=fresh, note="It clones its argument."),
]
