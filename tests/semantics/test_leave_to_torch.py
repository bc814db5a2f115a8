"""Thunder's formula is used only where a case shows that it is right. torch runs the other calls."""

from itertools import islice

import operator_sweep as sweep
import pytest
import thunder
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from thunder_contracts import ContractError, ContractTransform
from thunder_contracts.semantics import trust

IN_THE_DATABASE = {
    "_softmax": "softmax",
    "_softmin": "nn.functional.softmin",
    "all_tensor": "all",
    "any_tensor": "any",
    "getitem": "__getitem__",
    "torch_max": "max",
}
OWN_CASES = {
    "einsum": lambda x: torch.einsum("ij,kj->ik", x, x),
    "flip": lambda x: x.flip(0),
    "index_add": lambda x: x.index_add(0, torch.tensor([1, 1, 0, 3]), x * 2),
    "to": lambda x: x.to(torch.float64),
}
"""Thunder cannot trace the database's spelling of these."""


def cases_for(row, dtypes):
    if row in OWN_CASES:
        yield from sweep.variants(row, OWN_CASES[row], [torch.randn(4, 4, requires_grad=True)], True)
    names = IN_THE_DATABASE.get(row), row, f"nn.functional.{row}"
    for op in (op for op in sweep.operators() if op.name in names):
        dtype = next(dtype for dtype in dtypes if dtype in op.supported_dtypes("cpu"))
        yield from sweep.cases(op, dtype, "cpu", count=12)


ROWS = [
    *((row, (torch.complex64, torch.float32)) for row in sorted(trust.ANY_DTYPE)),
    *((row, (torch.float32, torch.int64)) for row in sorted(trust.REAL | trust.ONLY_WITHOUT_GRADIENT)),
]
"""Each with the dtypes to try. The first that the operator takes is used."""


@pytest.mark.parametrize(("row", "dtypes"), ROWS, ids=[row for row, _ in ROWS])
@pytest.mark.slow
def test_each_trusted_row_has_cases_that_equal_eagers(row, dtypes, monkeypatch):
    trusted, is_trusted, proven = set(), trust.is_trusted, 0

    def noting(bsym, has_gradient):
        trusted.update([bsym.sym.name] * (verdict := is_trusted(bsym, has_gradient)))
        return verdict

    monkeypatch.setattr(trust, "is_trusted", noting)
    for title, *case in cases_for(row, dtypes):
        if title.endswith("untrained") and proven:
            break
        trusted.clear()
        found = sweep.outcome(*case, "jit")
        assert not found.startswith("differs"), (title, found)
        proven += found == "equal" and row in trusted
    assert proven


@pytest.mark.parametrize(("row", "dtypes"), ROWS[::4], ids=[row for row, _ in ROWS[::4]])
@pytest.mark.slow
def test_trusted_rows_equal_eagers_as_their_sizes_vary(row, dtypes):
    cases = [case for title, *case in islice(cases_for(row, dtypes), 2)]
    assert sweep.outcome_at_each_size(*cases[-1], "backend, any size") in ("equal", "skipped")


def rotated(x, angles):
    pairs = torch.view_as_complex(x.view(4, 2, 2))
    return torch.view_as_real(pairs[:, :2] * torch.polar(torch.ones_like(angles[:, :2]), angles[:, :2]))


CALLS = {
    "a complex rotation": rotated,
    "a complex product": lambda x, y: ((x + 1j * y) @ (y - 1j * x)).sum(0).imag,
    "a complex choice": lambda x, y: torch.where(x > 0, x * 1j, y * (1 + 1j)).exp().real,
    "a complex write": lambda x, y: (x * 1j).mul_(y + 2j).abs(),
    "relu of NaN": lambda x, y: F.relu(x.log()) + y,
    "relu of NaN in place": lambda x, y: F.relu(x.log(), inplace=True) + y.log().relu_(),
    "a gate that overflows": lambda x, y: F.glu(x * 200) + y[:, :2],
    "a gradient that Thunder lacks": lambda x, y: torch.remainder(x, y) + x.round() * y,
    "repeat": lambda x, y: (x.repeat(1, 1), y[:1].repeat(3, 1)),
    "repeat_interleave": lambda x, y: (x.repeat_interleave(1, 0), y[:1].repeat_interleave(3, 0)),
}


@pytest.mark.versions
@pytest.mark.parametrize("entry", ["jit", "backend"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CALLS)
def test_values_gradients_and_memory_are_eagers(name, device, entry):
    torch.manual_seed(0)
    tensors = [torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2)]
    assert sweep.outcome(CALLS[name], tensors, True, entry) == "equal"


@pytest.mark.parametrize("name", CALLS)
def test_thunder_alone_differs_or_raises(name, monkeypatch):
    monkeypatch.setitem(sweep.ENTRIES, "stock", thunder.jit)
    torch.manual_seed(0)
    tensors = [torch.randn(4, 4, requires_grad=True) for _ in range(2)]
    assert sweep.outcome(CALLS[name], tensors, True, "stock").startswith(("differs", "raises"))


ONLY_A_GPU_SHOWS = {
    "a weight of NaN": (lambda x: F.nll_loss(x, x.argmax(1), x[0].detach().log()), True),
    "a diagonal": (lambda x: x.diagonal(), False),
    "a cache's first step": (lambda x: torch.cat([x.new_empty(0, 4), x]), False),
}
"""Each with whether it is differentiated."""


@pytest.mark.parametrize("entry", ["jit", "backend"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ONLY_A_GPU_SHOWS)
def test_what_a_gpus_kernels_or_fusers_would_change_is_eagers(name, device, entry):
    function, trains = ONLY_A_GPU_SHOWS[name]
    torch.manual_seed(0)
    assert sweep.outcome(function, [torch.randn(4, 4, device=device, requires_grad=True)], trains, entry) == "equal"


@pytest.mark.parametrize("function", [lambda x, n: x.clamp(min=n), lambda x, n: x**n, lambda x, n: F.elu(x * 50, n)])
def test_special_values_hold_for_symbolic_numbers_and_sizes(function):
    compiled = thunder.jit(function, transforms=[ContractTransform()], cache="symbolic values")
    for number in (2, 3, 0):
        x = torch.arange(number + 4.0, requires_grad=True)
        assert_close(*(torch.autograd.grad(f(x, number).sum(), x) for f in (compiled, function)))
    assert thunder.cache_misses(compiled) <= 2  # torch's own `pow` asks whether the exponent is 0.


@pytest.mark.parametrize("entry", ["jit", "backend"])
def test_a_tensor_that_only_gives_a_dtype_gets_no_gradient(entry):
    x, pattern = (torch.randn(3, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.complex64))
    sweep.ENTRIES[entry](lambda x, pattern: x.to(pattern))(x, pattern).abs().sum().backward()
    assert_close(x.grad, x.sign())
    assert pattern.grad is None


def test_a_call_that_thunder_traces_with_other_results_than_torchs_is_refused():
    with pytest.raises(ContractError, match=r"this call of var_mean.*backend"):
        thunder.jit(lambda x: torch.var_mean(x, True), transforms=[ContractTransform()])(torch.randn(3, 4))
