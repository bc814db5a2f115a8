"""Find torch's operators that wait for the GPU although their contract lets a graph capture them.

    python tests/host_reads.py [PART PARTS]

Each of torch's OpInfo samples runs in eager under `torch.cuda.set_sync_debug_mode`. One that waits is then jitted with
graphs, and called until it would be captured. Samples that Thunder cannot trace are counted and passed over. An
operator that is kept out of graphs by its name gets one sample, which shows that the name is matched.
"""

import sys
import warnings
from collections import Counter
from itertools import islice

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import thunder
import torch
from operator_sweep import as_function
from thunder.core.symbol import BoundSymbol, Symbol
from torch.utils._pytree import tree_flatten

from thunder_contracts import ContractTransform, explain
from thunder_contracts.ir.torch_kinds import HOST_USES

SAMPLES = 40
JITTED = 3


def is_never_captured(name):
    """Return whether the contract keeps an operator out of graphs by its name alone."""
    symbol = Symbol(name.rpartition(".")[2])
    call = BoundSymbol(symbol, args=(None, ()), kwargs={}, output=None)
    return any(test(call) for tests in HOST_USES.values() for test in tests)


def waits(function, tensors):
    function(*tensors)  # A first call may set a library up.
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(*tensors)
    except RuntimeError as error:
        return "synchronizing" in str(error)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def with_backward(function):
    def both(*tensors):
        outputs = [t for t in tree_flatten(function(*tensors))[0] if isinstance(t, torch.Tensor) and t.requires_grad]
        if outputs:
            leaves = [tensor for tensor in tensors if tensor.requires_grad]
            torch.autograd.grad(outputs, leaves, [torch.ones_like(t) for t in outputs], allow_unused=True)

    return both


def failures_of(function, tensors):
    compiled = thunder.jit(function, executors=[], transforms=[ContractTransform(cuda_graphs=True)])
    for _ in range(2):
        with_backward(compiled)(*tensors)
    return [graph.failure for graph in explain(compiled).graphs if graph.failure]


def survey(part=0, parts=1):
    """Return the failed captures by operator, and counts of what was tried."""
    from torch.testing._internal import common_methods_invocations as samples

    # Thunder's interpreter never gets through `torch.manual_seed`.
    samples.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    assert waits(torch.Tensor.item, [torch.ones((), device="cuda")]), "A wait would go unseen."
    found, tally = {}, Counter()
    for info in samples.op_db[part::parts]:
        dtype = next(
            (d for d in (torch.float32, torch.int64, torch.cfloat) if d in info.supported_dtypes("cuda")), None
        )
        if dtype is None or info.name.startswith(("jiterator", "sparse")):
            continue
        tally["operators"] += 1
        print(info.full_name, file=sys.stderr)  # If the process dies, this says where.
        trains, kinds = info.supports_autograd and dtype is not torch.int64, Counter()
        count = 1 if is_never_captured(info.name) else SAMPLES
        for sample in islice(info.sample_inputs("cuda", dtype, requires_grad=trains), count):
            function, tensors = as_function(info.op, sample)
            kind = len(sample.args), *sample.kwargs, *(tensor.ndim == 0 for tensor in tensors)
            tally["samples"] += 1
            try:
                if kinds[kind] < JITTED and all(t.numel() for t in tensors) and waits(with_backward(function), tensors):
                    kinds[kind] += 1
                    failures = failures_of(function, tensors)
                    tally["that wait and were jitted"] += 1
                    found.update((info.full_name, failure) for failure in failures)
            except Exception:
                kinds[kind] = JITTED
                tally["that raised"] += 1
    return found, tally


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    found, tally = survey(*map(int, sys.argv[1:]))
    print(dict(tally), *(f"{name}: {failure}" for name, failure in found.items()), sep="\n")
    sys.exit(bool(found))
