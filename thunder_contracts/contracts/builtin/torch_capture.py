"""When torch's operators, alone or in a fusion, stay out of CUDA graphs."""

from collections.abc import Callable

from thunder.core.symbol import BoundSymbol

from thunder_contracts.contracts.contract import Capture, not_capturable, structural
from thunder_contracts.ir.torch_kinds import HOST_USES


def _capture(subsymbols_of: Callable[[BoundSymbol], list[BoundSymbol]]) -> tuple[Capture, ...]:
    def any_of(tests: list[Callable[[BoundSymbol], bool]]) -> Callable[[BoundSymbol], bool]:
        return structural(lambda bsym: any(test(sub) for sub in subsymbols_of(bsym) for test in tests))

    return tuple(not_capturable(reason, when=any_of(tests)) for reason, tests in HOST_USES.items())


CAPTURE = _capture(lambda bsym: [bsym])
CAPTURE_OF_SUBSYMBOLS = _capture(lambda bsym: list(bsym.subsymbols))
"""For a fusion of torch's operators."""


@structural
def only_allocates(bsym: BoundSymbol) -> bool:
    return bsym.sym.name.removeprefix("torch_").startswith(("empty", "new_empty"))
