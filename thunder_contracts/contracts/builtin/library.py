"""The operators by which this package differentiates a `torch.library` operator."""

from thunder_contracts.contracts.contract import declare, not_capturable
from thunder_contracts.contracts.schemas import IN_AUTOGRAD

CONTRACTS = [
    declare("torch_library", name, capture=not_capturable(IN_AUTOGRAD), reads_lazy_bits=True, note=note)
    for name, note in (
        ("library_history", "It holds one call's autograd graph."),
        ("library_filled", "It returns its arguments."),
        ("library_backward", "It runs that graph, and meets the contracts of the operators that this calls."),
    )
]
