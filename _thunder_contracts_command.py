"""The command `thunder-contracts`. It lies outside the package, to say what to install where that does not import."""

import sys


def main() -> None:
    try:
        from thunder_contracts.cli import main as run
    except ImportError as error:
        sys.exit(f"thunder-contracts does not start: {error}")
    sys.exit(run())
