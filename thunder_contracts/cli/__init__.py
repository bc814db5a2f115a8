"""The command `thunder-contracts`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from thunder_contracts.cli.check import check
from thunder_contracts.cli.doctor import doctor
from thunder_contracts.errors import ContractError


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 if all is well, and 1 on a finding. Bad input exits with 2."""
    parser = argparse.ArgumentParser(prog="thunder-contracts")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say whether this machine's versions go together, and whether it is affected")
    checking = commands.add_parser("check", help="check an executor's operators on the calls that an example makes")
    checking.add_argument("example", help="module:function, which returns a jitted function and a tuple of arguments")
    options = parser.parse_args(argv)
    try:
        return doctor() if options.command == "doctor" else check(options.example)
    except ContractError as error:
        parser.exit(2, f"thunder-contracts: {error}\n")
