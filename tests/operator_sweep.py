"""Run the samples of torch's installed OpInfo database beside eager.

    python tests/operator_sweep.py [--entries jit backend] [--dtypes float32 ...] [--jobs 2] [NAME ...]

It compares values, gradients, shapes, dtypes, `requires_grad`, which results share memory, and what becomes of the
arguments. A sample that eager refuses is passed over. An entry with "any size" gets each sample at four sizes.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import random
import re
import sys
import time
import warnings
from collections import Counter
from contextlib import suppress
from functools import cache, lru_cache
from itertools import islice, repeat

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import thunder
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from thunder_contracts import ContractsBackend, ContractTransform, inductor_ex

ENTRIES = {
    "jit": lambda f, **options: thunder.jit(f, transforms=[ContractTransform()], **options),
    "backend": lambda f, **options: torch.compile(f, backend=ContractsBackend(**options)),
    "dynamo": lambda f, **options: torch.compile(f, backend="eager"),
    "jit, any size": lambda f, **options: ENTRIES["jit"](f, cache="symbolic values", **options),
    "backend, any size": lambda f, **options: torch.compile(f, backend=ContractsBackend(**options), dynamic=True),
    "dynamo, any size": lambda f, **options: torch.compile(f, backend="eager", dynamic=True),
}
DTYPES = ("float32", "bfloat16", "float16", "complex64", "int64", "bool")
SPECIAL = (float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 3.0, -3.0, 6.0, 100.0, -100.0)
"""With ties, since they repeat, and the bounds of piecewise functions."""
UNDEFINED = ("empty", "jiterator", "resize", "_attention_forward")
"""An operator with one of these in its name has no values to compare. Nor has `item` a tensor."""


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if op.name != "item" and not any(part in op.name for part in UNDEFINED)]


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def as_function(function, sample):
    """Return a function of the sample's tensors alone, and those tensors. Its other arguments are constants."""
    leaves, tree = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    names = [f"t{index}" if index in places else f"c{index}" for index in range(len(leaves))]
    args, kwargs = tree_unflatten([type("Name", (), {"__repr__": lambda _, n=name: n})() for name in names], tree)
    source = f"lambda {', '.join(names[index] for index in places)}: function(*{args!r}, **{kwargs!r})"
    constants = {f"c{index}": leaf for index, leaf in enumerate(leaves)}
    return eval(source, {"function": function, "torch": torch, **constants}), [leaves[index] for index in places]


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def with_special_values(tensors, generator, has_infinities):
    """A NaN or an infinity in a reduction would hide what it does at a zero or a tie."""

    def filled(tensor):
        pool = SPECIAL * (1 + tensor.numel() // len(SPECIAL)) if has_infinities else SPECIAL[3:] * (1 + tensor.numel())
        values = torch.tensor(generator.sample(pool, tensor.numel()), device=tensor.device)
        return values.view(tensor.shape).to(tensor.dtype).requires_grad_(tensor.requires_grad)

    return [filled(tensor) if is_inexact(tensor) and tensor.layout is torch.strided else tensor for tensor in tensors]


def observed(function, tensors, trains):
    torch.manual_seed(0)
    leaves = [tensor.detach().clone().requires_grad_(trains and tensor.requires_grad) for tensor in tensors]
    given = [leaf.clone() for leaf in leaves]
    results = tree_leaves(function(*given))
    dense = [each for each in (*given, *results) if isinstance(each, torch.Tensor) and each.layout is torch.strided]
    addresses = [tensor.untyped_storage().data_ptr() for tensor in dense if tensor.numel()]
    facts = {
        "values": [each.detach().clone() if isinstance(each, torch.Tensor) else each for each in results],
        "arguments": [tensor.detach().clone() for tensor in given],
        "requires_grad": [tensor.requires_grad for tensor in dense],
        "memory": [addresses.index(address) for address in addresses],
    }
    if ends := [each for each in results if getattr(each, "requires_grad", False)]:
        weights = [torch.arange(end.numel(), device=end.device).cos().view(end.shape).to(end.dtype) for end in ends]
        torch.autograd.backward(ends, weights)
    return facts | {"gradients": [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]}


def are_close(found, expected, precise, is_half):
    """With eager's result in float64 as `precise`, allow a few times the error that eager's own rounding makes."""
    if not isinstance(expected, torch.Tensor) or not isinstance(found, torch.Tensor):
        return found == expected or (found != found and expected != expected)
    if (found.shape, found.dtype, found.device) != (expected.shape, expected.dtype, expected.device):
        return False
    found, expected = found.to_dense(), expected.to_dense()
    if not is_inexact(expected) or not expected.numel():
        return torch.equal(found, expected)
    found, expected = (t.to(torch.complex128 if t.is_complex() else torch.float64) for t in (found, expected))
    scale = expected.abs().nan_to_num(0, 0).max().item()
    relative = 3e-2 if is_half else 2e-4
    absolute = relative * min(max(scale, 0.1), 10)
    if precise is not None:
        absolute += 4 * (expected - precise.to_dense()).abs().nan_to_num(0, 0).max().item()
    return bool(torch.isclose(found, expected, relative, absolute, equal_nan=True).all())


def difference(found, expected, precise, is_half, draws):
    for kind, values in expected.items():
        if len(found[kind]) != len(values):
            return kind
        is_repeatable = kind in ("requires_grad", "memory") or not draws
        triples = zip(found[kind], values, precise.get(kind) or repeat(None))
        if is_repeatable and not all(are_close(*triple, is_half) for triple in triples):
            return kind
    return None


def in_float64(function, tensors, trains):
    try:
        return observed(function, [t.double() if t.is_floating_point() else t for t in tensors], trains)
    except Exception:
        return {}


def by_other_kernels(function, tensors, trains):
    """Eager's own kernels for attention, convolutions and `rms_norm` disagree on which elements an infinity reaches."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        found = [observed(function, tensors, trains)]
    with suppress(Exception):
        on_the_cpu = observed(function, [tensor.cpu() for tensor in tensors], trains)
        found.append(tree_map_only(torch.Tensor, lambda tensor: tensor.to(tensors[0].device), on_the_cpu))
    return found


def generators():
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


@lru_cache(maxsize=1)
def compiler_for(function):
    """A sample's variants share their compilations, and no two samples do."""
    torch.compiler.reset()
    return cache(lambda entry, *listed: ENTRIES[entry](function, **{"executors": list(listed)} if listed else {}))


def outcome(function, tensors, trains, entry, **options):
    """Return "skipped", "equal", "raises ..." or "differs in ..."."""
    try:
        expected = observed(function, tensors, trains)
    except Exception:
        return "skipped"
    after = generators()
    torch.manual_seed(0)
    draws = not all(map(torch.equal, after, generators()))
    is_half = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors)
    try:
        found = observed(compiler_for(function)(entry, *options.get("executors", ())), tensors, trains)
    except Exception as error:
        verdict = f"raises {type(error).__name__}: {' '.join(str(error).split())[:160]}"
    else:
        if kind := difference(found, expected, {}, is_half, draws):
            kind = difference(found, expected, in_float64(function, tensors, trains), is_half, draws)
        if kind and not all(tensor.isfinite().all() for tensor in tensors if tensor.layout is torch.strided):
            others = by_other_kernels(function, tensors, trains)
            kind = kind if all(difference(found, other, {}, is_half, draws) for other in others) else None
        verdict = f"differs in {kind}" if kind else "equal"
    peer = entry.replace("backend", "dynamo")
    is_dynamos = peer != entry and verdict != "equal" and outcome(function, tensors, trains, peer) != "equal"
    return "skipped" if is_dynamos else verdict


def outcome_at_each_size(function, tensors, trains, entry, **options):
    """Return the first outcome that is not "equal" as the tensors grow and shrink. Eager refuses some sizes."""
    outcomes = (outcome(function, resized(tensors, change), trains, entry, **options) for change in (0, 3, -1, 8))
    first, *others = outcomes if "any size" in entry else [next(outcomes)]
    return next((each for each in others if each not in ("equal", "skipped")), first) if first == "equal" else first


def resized(tensors, change):
    """Return `tensors` with each axis of three or more longer by `change`. Their values repeat, so indices may hold."""

    def resize(tensor):
        new = tensor.detach()
        for axis, size in enumerate(tensor.shape):
            new = new.index_select(axis, torch.arange(size + change, device=new.device) % size) if size > 2 else new
        return new.requires_grad_(tensor.requires_grad)

    return [resize(tensor) if change and tensor.layout is torch.strided else tensor for tensor in tensors]


def cases(op, dtype, device, count, seed=0):
    """Yield a description, a function, its tensors and whether to differentiate it."""
    generator = random.Random(f"{seed}{name_of(op)}{dtype}")
    can_train = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    torch.manual_seed(seed)
    samples = list(islice(op.sample_inputs(device, dtype, requires_grad=can_train), 200))
    function = op.op
    if "wrapper_set_seed" in getattr(function, "__code__", type("", (), {"co_names": ()})).co_names:
        name = op.name.rpartition(".")[2]
        spellings = (torch.nn.functional, name), (torch, name), (torch.Tensor, f"{name}_")
        function = next((getattr(*spelling) for spelling in spellings if hasattr(*spelling)), function)
    calls = [(index, *as_function(function, sample)) for index, sample in enumerate(samples)]
    generator.shuffle(calls)
    # The first is one with room for every special value.
    large = next((call for call in calls if any(tensor.numel() >= len(SPECIAL) for tensor in call[2])), None)
    calls.sort(key=lambda call: call is not large)
    is_fragile = op.name.startswith("linalg") or op.name in FRAGILE
    for index, run, tensors in calls[:count]:
        yield from variants(f"{name_of(op)} {dtype} sample {index}", run, tensors, can_train, is_fragile)


def variants(title, run, tensors, can_train, is_fragile=False):
    generator = random.Random(title)
    yield f"{title} untrained", run, tensors, False
    if can_train:
        yield title, run, tensors, True
    if any(map(is_inexact, tensors)) and not is_fragile:
        yield f"{title} at bounds", run, with_special_values(tensors, generator, False), can_train
        yield f"{title} not finite", run, with_special_values(tensors, generator, True), can_train


FRAGILE = (
    *("svd", "svd_lowrank", "pca_lowrank", "pinverse", "matrix_exp", "nn.functional.grid_sample", "multinomial"),
    *(f"nn.functional.max_unpool{axes}d" for axes in (1, 2, 3)),  # Its samples repeat indices, whose writes race.
    *("byte", "char", "short", "int", "long"),
)
"""On their special values, eager itself may hang or crash, or its result is undefined."""


def work(connection, given):
    """Run each operator and dtype that arrives, and send the verdicts, then None."""
    warnings.simplefilter("ignore")
    options = {"executors": [inductor_ex]} if given.inductor else {}
    while True:
        index, dtype = connection.recv()
        for title, *case in cases(operators()[index], dtype, given.device, given.samples, given.seed):
            for entry in given.entries:
                # Some of eager's kernels crash or hang on special values.
                connection.send((entry, title, "skipped", False))
                with suppress(Exception):
                    observed(*case)
                synchronize(given.device)
                connection.send((entry, title, "raises, or hangs, so that the process ends", False))
                found = outcome_at_each_size(*case, entry, **options)
                synchronize(given.device)
                connection.send((entry, title, found, True))
        connection.send(None)


def synchronize(device):
    getattr(torch, device).synchronize()


def verdicts(tasks, given):
    """Yield the entry, title and verdict of each case. A worker that ends or hangs is replaced."""
    running, context = {}, multiprocessing.get_context("fork" if given.device == "cpu" else "spawn")

    def assign(connection=None, process=None):
        if tasks and not process:
            connection, theirs = multiprocessing.Pipe()
            process = context.Process(target=work, args=(theirs, given), daemon=True)
            process.start()
            theirs.close()
        if tasks:
            connection.send(tasks.pop())
            running[connection] = process, time.monotonic(), None

    for _ in range(given.jobs):
        assign()
    while running:
        for process, since, if_it_ends in running.values():
            is_eagers = if_it_ends and if_it_ends[2] == "skipped"
            if time.monotonic() - since > PATIENCE / (10 if is_eagers else 1):
                process.kill()
        for connection in multiprocessing.connection.wait(running, 1):
            process, _, if_it_ends = running.pop(connection)
            try:
                message = connection.recv()
            except (EOFError, ConnectionError):
                yield from [if_it_ends] if if_it_ends else ()
                assign()
                continue
            if message is None:
                assign(connection, process)
            else:
                *verdict, is_final = message
                yield from [verdict] * is_final
                running[connection] = process, time.monotonic(), None if is_final else verdict


PATIENCE = 120
"""In seconds, for one case. Eager gets a tenth."""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, default=["jit", "backend"])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES, help="in the order in which they run")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--samples", type=int, default=2, help="for each operator and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--inductor", action="store_true", help="list inductor_ex, which a GPU has by default")
    given, counts = parser.parse_args(), Counter()
    known = {op.name for op in operators()}
    for name in set(given.names) - known:
        parser.error(
            f"OpInfo has no {name}. Near it: {', '.join(other for other in known if name in other) or 'none'}."
        )
    tasks = [
        (index, dtype)
        for dtype in (getattr(torch, name) for name in given.dtypes)
        for index, op in enumerate(operators())
        if (op.name in given.names or not given.names) and dtype in op.supported_dtypes(given.device)
    ][::-1]
    try:
        for entry, title, found in verdicts(tasks, given):
            counts[entry, re.match(r"\w+", found)[0]] += 1
            if found not in ("equal", "skipped"):
                print(f"{entry}: {title}: {found}", flush=True)
    finally:
        print(dict(sorted(counts.items())), f"with {len(tasks)} pairs of operator and dtype not begun")
    sys.exit(any(verdict == "differs" for _, verdict in counts))
