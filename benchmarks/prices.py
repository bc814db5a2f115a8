"""What each kind of fix-up costs, by size."""

import statistics
from collections.abc import Callable, Iterator

import thunder_contracts  # noqa: F401  From torch 2.13, Thunder imports only after it.

# isort: split
import thunder
import torch
from thunder.core.proxies import TensorProxy
from thunder.extend import OperatorExecutor

from benchmarks.timing import gpu_milliseconds, host_microseconds
from thunder_contracts import (
    ContractTransform,
    alias_of,
    aligned,
    contiguous,
    contract,
    expanded_to,
    no_broadcast,
    same_device,
    unit_stride,
)

SIZES_MIB = (4, 64, 256)
ROW_MAJOR = contiguous & aligned(16, strides=False)


def fixup_for(requirement, example: torch.Tensor) -> Callable:
    """Return the very function that the transform puts before an operator with that need."""
    executor = OperatorExecutor("prices")
    op = executor.register_operator("consume", meta=lambda x: TensorProxy(shape=(), like=x), fn=lambda x: None)
    contract(op, needs={"x": requirement}, gives=None)
    compiled = thunder.jit(lambda x: op(x), executors=[executor], transforms=[ContractTransform()])
    compiled(example)
    names = thunder.last_traces(compiled)[-1].python_ctx()
    return names.get("contract_guard0") or names["contract_repair0"]


def host_prices() -> dict[str, float]:
    """Return microseconds of host time. None of these depends on the tensor's size."""
    x, row, tiny = torch.randn(2, 8, 16, 64), torch.randn(1, 64), torch.ones(2)
    guard = fixup_for(unit_stride(-1) & aligned(16), x)
    expand = fixup_for(expanded_to(lambda: (64, 64)), row)
    return {
        "A guard that passes": host_microseconds(lambda: guard(x)),
        "A stride-0 expansion": host_microseconds(lambda: expand(row)),
        "`torch.add` on two tiny CPU tensors": host_microseconds(lambda: torch.add(tiny, tiny)),
    }


def _layouts(mib: int) -> Iterator[tuple[str, torch.Tensor]]:
    def randn(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    elements, side = mib << 19, int((mib << 14) ** 0.5)
    yield "BSHD to BHSD", randn(mib, 256, 16, 128).transpose(1, 2)
    yield "Last two axes swapped", randn(mib, 16, 128, 256).transpose(2, 3)
    yield "Row stride 132", randn(elements // 128, 132)[:, :128]
    yield "Odd pointer", randn(elements + 1)[1:]
    yield "(S,S,H) to (H,S,S)", randn(side, side, 32).permute(2, 0, 1)


def _median_ms(function: Callable, *args) -> float:
    return statistics.median(gpu_milliseconds(lambda: function(*args), 20) for _ in range(5))


def gpu_prices() -> list[dict]:
    """Return the milliseconds that each repair takes in bfloat16, beside torch's copy and a dense one."""
    rows = []
    for mib in SIZES_MIB:
        row = torch.randn(1, 4096, device="cuda", dtype=torch.bfloat16)
        shape = (mib << 7, 4096)
        cases = [(name, ROW_MAJOR, x) for name, x in _layouts(mib)]
        cases += [("Broadcast materialised", no_broadcast(), row.expand(shape))]
        cases += [("Broadcast kept at stride 0", expanded_to(lambda shape=shape: shape), row)]
        dense = _median_ms(torch.clone, row.expand(shape).contiguous())
        for name, requirement, x in cases:
            torchs = _median_ms(lambda x: x.clone(memory_format=torch.contiguous_format), x) if x is not row else None
            ours = _median_ms(fixup_for(requirement, x), x)
            rows.append({"layout": name, "mib": mib, "ms": ours, "torch_ms": torchs, "dense_ms": dense})
    return rows


def device_prices() -> list[dict]:
    """Return the milliseconds to get a causal mask to an operator on the GPU, by either fix-up."""
    executor = OperatorExecutor("device prices")
    op = executor.register_operator("consume", meta=lambda x, mask: TensorProxy(like=x), fn=lambda x, mask: x)
    contract(op, needs={"mask": same_device("x")}, gives=alias_of("x"))

    def mask_of(side: int) -> torch.Tensor:
        return torch.full((side, side), -1e4, dtype=torch.bfloat16).triu(1)

    x, rows = torch.ones(1, device="cuda"), []
    built = thunder.jit(lambda x, side: op(x, mask_of(side)), executors=[executor], transforms=[ContractTransform()])
    given = thunder.jit(lambda x, mask: op(x, mask), executors=[executor], transforms=[ContractTransform()])
    for side in (512, 1024, 4096):
        transfer = _median_ms(lambda side: given(x, mask_of(side)), side)
        rows.append({"mib": side * side / 2**19, "build_ms": _median_ms(built, x, side), "transfer_ms": transfer})
    return rows
