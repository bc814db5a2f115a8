"""Compare a function through the backend with eager: results, gradients, and what becomes of its arguments."""

import torch
from torch.utils._pytree import tree_leaves

from thunder_contracts import ContractsBackend, explain
from thunder_contracts.frontend import settings


def outcome(function, args):
    torch.manual_seed(0)
    leaves = [arg.detach().clone().requires_grad_(arg.requires_grad) for arg in args]
    given = [leaf.clone() for leaf in leaves]
    results = tree_leaves(function(*given))
    ends = [each for each in (*results, *given) if getattr(each, "requires_grad", False)]
    if ends:
        weights = (torch.arange(end.numel(), device=end.device).cos().view(end.shape).to(end.dtype) for end in ends)
        torch.autograd.backward(ends, list(weights))
    histories = [getattr(each, "requires_grad", None) for each in (*results, *given)]
    return results, given, [leaf.grad for leaf in leaves], histories


def assert_as_eager(function, *args, backend=None, outside=(), tolerance=None, **keywords):
    """Return the backend. No setting of torch's may change, and only `outside` may be missing from the traces."""
    torch.compiler.reset()
    backend, before = backend or ContractsBackend(), settings.current()
    compiled = torch.compile(function, backend=backend, **{"fullgraph": True, **keywords})
    for _ in range(2):
        found = outcome(compiled, args)
        assert settings.current() == before
        torch.testing.assert_close(found, outcome(function, args), atol=tolerance, rtol=tolerance)
    assert [entry.op for entry in explain(compiled).outside] == list(outside)
    return backend


def trained(*shape, **options):
    return torch.randn(*shape, **options).requires_grad_()
