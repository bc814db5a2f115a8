"""`python -m thunder_contracts`, which is the command `thunder-contracts`."""

import sys

from thunder_contracts.cli import main

sys.exit(main())
