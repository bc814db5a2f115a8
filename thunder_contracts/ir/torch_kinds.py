"""PyTorch's operators, classed by how they involve the host."""

from collections.abc import Callable, Iterator

from thunder.core import dtypes
from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import NumberProxy, TensorProxy
from thunder.core.symbol import BoundSymbol

from thunder_contracts.ir.primitives import draws, primitives


def _names(names: str) -> Callable[[BoundSymbol], bool]:
    listed = frozenset(names.split())
    return lambda bsym: bsym.sym.name.removesuffix("_vjp") in listed


_reads_values = _names("allclose equal is_nonzero item numpy tolist")
_checks_values = _names(
    """
    cholesky cholesky_inverse cholesky_solve cond corrcoef cov ctc_loss det eig eigh eigvals eigvalsh gaussian_nll_loss
    histc inv inverse isin istft mode lstsq lu lu_factor lu_solve matrix_exp matrix_norm matrix_power matrix_rank
    multinomial multinomial_helper nanquantile nuclear_norm pinv pinverse qr quantile slogdet solve svd svdvals
    geqrf ldl_factor ldl_factor_ex ldl_solve normal pca_lowrank svd_lowrank tensorinv tensorsolve
    """
)
_shape_depends_on_values = _names(
    "argwhere bincount combinations masked_scatter masked_select nonzero to_sparse unique unique_consecutive"
)
_copies_from_host = _names("as_tensor asarray new_tensor pin_memory tensor tensor_from_sequence unravel_index")
_seeds_on_host = _names("get_and_update_rng_state_impl ops.rngprims.philox_rand")
_runs_cached_plan = _names(
    "fft fft2 fftn hfft hfft2 hfftn ifft ifft2 ifftn ihfft ihfft2 ihfftn irfft irfft2 irfftn rfft rfft2 rfftn stft"
)
_is_norm = _names("norm")
_indexes = _names("__getitem__ getitem copy_with_setitem copy_with_setitem_impl index_put setitem")


def _indices(bsym: BoundSymbol) -> Iterator[object]:
    if _indexes(bsym) and not bsym.sym.name.endswith("_vjp"):
        yield from bsym.args[1] if isinstance(bsym.args[1], tuple) or bsym.sym.name == "index_put" else (bsym.args[1],)


def _has_mask(bsym: BoundSymbol) -> bool:
    return any(
        isinstance(index, TensorProxy) and index.dtype in (dtypes.bool8, dtypes.uint8) for index in _indices(bsym)
    )


def _has_python_index(bsym: BoundSymbol) -> bool:
    """Return whether the host first makes a tensor: of a list of indices, or of a number to store at tensor indices."""
    stores_number = len(bsym.args) > 2 and not isinstance(bsym.args[2], TensorProxy)
    return any(isinstance(i, (list, tuple)) or (stores_number and isinstance(i, TensorProxy)) for i in _indices(bsym))


def _reads_index(bsym: BoundSymbol) -> bool:
    """Return whether an index is a tensor with no axes, which torch turns into a Python integer."""
    return any(isinstance(index, TensorProxy) and index.ndim == 0 for index in _indices(bsym))


def _fills_from_tensor(bsym: BoundSymbol) -> bool:
    return bsym.sym.name in ("masked_fill", "index_fill") and isinstance(bsym.args[-1], TensorProxy)


def _checks_on_request(bsym: BoundSymbol) -> bool:
    """Return whether an `_ex` routine of `torch.linalg` must read its status, or `searchsorted` check a sorter."""
    return bool(bsym.kwargs.get("check_errors")) or bsym.kwargs.get("sorter") is not None


def _backward_reads_values(bsym: BoundSymbol) -> bool:
    return bsym.sym.name in ("cumprod_vjp", "index_fill_vjp", "norm_vjp", "trace_vjp", "vander_vjp")


def _is_spectral_norm(bsym: BoundSymbol) -> bool:
    """Return whether `bsym` is a matrix norm of an order that takes the singular values."""
    orders = (*bsym.args[1:2], *map(bsym.kwargs.get, ("p", "ord"))) if _is_norm(bsym) else ()
    spectral = ("nuc", 2, -2) if getattr(bsym.sym.module, "__name__", "") == "torch.linalg" else ("nuc",)
    return any(isinstance(order, (str, int, float)) and order in spectral for order in orders)


def _is_sparse_gradient(bsym: BoundSymbol) -> bool:
    return bsym.sym.name.endswith("embedding_backward") and bool(bsym.args[-1])


def _returns_unknown_number(bsym: BoundSymbol) -> bool:
    return any(isinstance(output, NumberProxy) and output.value is None for output in bsym.flat_proxy_outs)


HOST_USES: dict[str, list[Callable[[BoundSymbol], bool]]] = {
    "it reads the generator on the host": [_seeds_on_host],
    "it waits for the GPU, to read a value": [
        _reads_values,
        _checks_values,
        _checks_on_request,
        _backward_reads_values,
        _is_spectral_norm,
        _reads_index,
        _fills_from_tensor,
        _returns_unknown_number,
    ],
    "the shape of its result depends on values": [_shape_depends_on_values, _has_mask, _is_sparse_gradient],
    "its cuFFT plan may leave torch's cache before a replay": [_runs_cached_plan],
    "it copies Python values to the GPU": [_copies_from_host, _has_python_index],
}


_is_plain = _names("copy_ torch_pad_prim_impl torch_prims_reshape_impl torch_slice_prim_impl")
_EXACT = {
    getattr(PrimIDs, name)
    for name in """
    ABS ADD BITWISE_AND BITWISE_NOT BITWISE_OR BITWISE_XOR CAT CLONE CONVERT_ELEMENT_TYPE EQ FLIP FULL GE GT IOTA LE LT
    MAXIMUM MINIMUM MUL NE NEG PAD SUB WHERE
    """.split()  # noqa: SIM905
}


def _is_torchs(bsym: BoundSymbol) -> bool:
    return getattr(bsym.sym.executor, "name", None) == "torch"


def draws_nothing(bsym: BoundSymbol) -> bool:
    """Return whether `bsym` certainly takes no random number."""
    return _is_plain(bsym) or all(isinstance(prim.sym.id, PrimIDs) and not draws(prim) for prim in primitives(bsym))


def is_reproducible(bsym: BoundSymbol) -> bool:
    """Return whether `bsym` is one of torch's operators, and gives equal results for equal arguments."""
    return _is_torchs(bsym) and draws_nothing(bsym)


def is_portable(bsym: BoundSymbol) -> bool:
    """Return whether a reproducible operator gives the very same values on the device that it is told to use.

    Division and transcendental functions round differently on a GPU, and a later `floor` can make that a whole unit.
    """
    if any(test(bsym) for tests in HOST_USES.values() for test in tests) or "cpu" in map(str, bsym.args):
        return False
    if not any(isinstance(arg, TensorProxy) for arg in bsym.flat_proxy_args) and "device" not in bsym.kwargs:
        return False
    if bsym.sym.name == "arange":
        return all(isinstance(bsym.kwargs.get(name, 0), int) for name in ("start", "step"))
    exact = (prim.sym.id in _EXACT or OpTags.SHAPE_OP in (prim.sym.tags or ()) for prim in primitives(bsym))
    return _is_plain(bsym) or all(exact)


def transfer_target(bsym: BoundSymbol) -> str | None:
    """Return the device to which `bsym` moves its argument, if it is a call of `Tensor.to`."""
    return bsym.output.device.device_str() if _is_torchs(bsym) and bsym.sym.name == "to" else None
