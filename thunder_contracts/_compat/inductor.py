"""The private parts of Inductor: compiling a function of tensors, or a graph, without Dynamo."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import preserve_rng_state
from torch._inductor import config, inductor_prims
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from thunder_contracts._compat import shapes as _shapes
from thunder_contracts._compat.dynamo import compiling

ALIGNMENT = 16
"""Inductor's kernels count on this many bytes, for each argument that had them when they were compiled."""

_EXACT_DIVISION = "eager_numerics.division_rounding" if torch.__version__ >= "2.11" else "emulate_divison_rounding"
_SETTINGS = {
    # Otherwise a kernel skips a rounding, and backward compares a value that it computed again with a rounded one.
    "emulate_precision_casts": True,
    _EXACT_DIVISION: True,
    "comprehensive_padding": False,
    "fallback_random": False,
    "triton.cudagraphs": False,
    # A kernel that two regions have is then the same to Triton, and is compiled once.
    "triton.unique_kernel_names": False,
    "graph_partition": False,
}
_OF_OTHER_STAGES = """
    aot_inductor cpp_wrapper fx_wrapper freezing triton.cudagraph graph_partition pre_grad joint_ shape_padding
    force_shape_pad permute_fusion split_cat_fx efficient_conv_bn batch_fusion group_fusion fallback_by_default
    """
"""How the names begin of options for stages that a region skips: those before autodiff, the wrapper, and its graphs."""


def compile_in_this_thread() -> None:
    config.compile_threads = 1


def option_names() -> Collection[str]:
    return set(torch._inductor.list_options())


def applies_to_regions(name: str, value: Any) -> bool:
    return _SETTINGS.get(name, value) == value and not name.startswith(tuple(_OF_OTHER_STAGES.split()))


def compile_function(
    function: Callable[..., Sequence[Any]],
    args: Sequence[Any],
    shapes: Callable[..., Sequence[Sequence[Any]]],
    are_sizes: Sequence[bool],
    any_layout: Collection[int],
    settings: Mapping[str, Any],
) -> tuple[Callable[[list[Any]], Sequence[Any]], Callable[[Sequence[Any]], bool]]:
    """Return kernels for `function`, which take a list and empty it, and a test of the sizes and strides they serve.

    Args:
        function: Calls torch's operators, and writes to no argument.
        args: Real tensors, and then integers, which may vary.
        shapes: Gives the shape of each tensor from the integers.
        are_sizes: For each integer, whether it is the size of an axis.
        any_layout: The results whose strides Inductor may choose. The others get those that `function` gives them.
        settings: The user's options for Inductor.
    """
    from torch._inductor import compile_fx, decomposition  # These take seconds to import.
    from torch._inductor.virtualized import V

    mode = FakeTensorMode(shape_env=(env := _shapes.new_env()))
    with config.patch(dict(settings)), _compiling(mode):
        tensors = args[: len(args) - len(are_sizes)]
        integers = [_shapes.new_symbol(env, *pair) for pair in zip(args[len(tensors) :], are_sizes)]
        fakes = [_fake(mode, *pair, bool(integers)) for pair in zip(tensors, shapes(*integers))] + integers
        # Inductor's cache can guard only on symbols that are arguments themselves.
        read = partial(_strides_and_integers, len(tensors)) if integers else _sizes_and_strides
        numbers, given = read(fakes), set(map(str, integers))
        free = {
            str(n): index for index, n in enumerate(numbers) if isinstance(n, torch.SymInt) and n.node.expr.is_Symbol
        }
        lifted = [index for name, index in free.items() if name not in given]
        inputs = [*fakes, *(numbers[index] for index in lifted)]
        with mode, enable_python_dispatcher():
            table = decomposition.select_decomp_table()
            module = make_fx(lambda *given: tuple(function(*given[: len(args)])), table)(*inputs)
            if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in module.graph.nodes):
                module = make_fx(torch.func.functionalize(module), table)(*inputs)
        module.graph.eliminate_dead_code()
        module.recompile()
        output: Any = module.graph.output_node()
        output.meta["user_visible_output_idxs"] = [i for i in range(len(output.args[0])) if i not in any_layout]
        # Inductor checks no address of a static input, and copies none.
        aligned = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor) and not arg.data_ptr() % ALIGNMENT]
        with V.set_fake_mode(mode):
            compiled: Any = compile_fx.compile_fx_inner(module, inputs, static_input_idxs=aligned)
        run = getattr(compiled, "current_callable", compiled)
        _launch_directly(getattr(run, "__globals__", {}))
        holds = _shapes.guard_on(env, numbers)
        return partial(_with_symbols, run, read, lifted) if lifted else run, lambda args: holds(*read(args))


def compile_graph(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    settings: Mapping[str, Any],
    around: Callable[[set[Any], bool], Any] | None = None,
) -> Callable[..., Any]:
    """Return what torch.compile's own backend makes of a graph.

    `around` gets the operators of each pass and whether that is backward. It may return what makes a context for it.
    """
    from torch._inductor import compile_fx

    def compile_pass(graph: torch.fx.GraphModule, examples: Any, **options: Any) -> Any:
        operators = {node.target for node in graph.graph.nodes}
        compiled: Any = compile_fx.compile_fx_inner(graph, examples, **options)
        if around and (context := around(operators, options.get("is_backward", False))):
            compiled.current_callable = partial(_within, context, compiled.current_callable)
        return compiled

    # A hit in AOTAutograd's cache would skip `compile_pass`, and a donated buffer forbids a second backward.
    changes = {"donated_buffer": False, **({"enable_autograd_cache": False} if around else {})}
    context = torch._guards.TracingContext.try_get() or torch._guards.TracingContext(
        FakeTensorMode(shape_env=ShapeEnv())
    )
    with compiling(), torch._guards.tracing(context), torch._functorch.config.patch(changes):
        inner = compile_pass if around else compile_fx.compile_fx_inner
        return compile_fx.compile_fx(module, inputs, inner, dict(settings))  # type: ignore[return-value]


def _launch_directly(generated: dict[str, Any]) -> None:
    """Put a `_Launcher` in place of each kernel in the namespace of generated code, unless torch has such a path."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    for name, kernel in generated.items():
        if type(kernel) is CachingAutotuner and not hasattr(kernel, "_cached_launcher"):
            generated[name] = _Launcher(kernel)


class _Launcher:
    """Leaves the first launch to Inductor, which tunes the kernel, and skips its checks for each later one.

    torch's profiler then has the kernel's time on the GPU, and no operator for it on the host.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self.run: Callable[..., None] = self._first

    def _first(self, *args: Any, **kwargs: Any) -> None:
        self._kernel.run(*args, **kwargs)
        # Any other launcher may ask Triton for scratch memory, which Inductor provides.
        static = (launcher for launcher in self._kernel.launchers if getattr(launcher, "_is_static", False))
        self.run = next(static, self._kernel.run)


def _within(context: Callable[[], Any], run: Callable[[list[Any]], Any], args: list[Any]) -> Any:
    with context():
        return run(args)


def _with_symbols(run: Callable[..., Any], read: Callable[..., Any], lifted: Sequence[int], args: list[Any]) -> Any:
    numbers = read(args)
    args += [numbers[index] for index in lifted]
    return run(args)


@contextmanager
def _compiling(mode: FakeTensorMode) -> Iterator[None]:
    """Set Inductor up to compile in `mode`. Leave the caller's modes, which may be those of a backward pass."""
    from torch._inductor.scheduler import MixOrderReduction

    can_fuse = MixOrderReduction.can_fuse

    def by_the_first_sizes(*nodes: Any) -> bool:
        """This asks only which way is faster. Its guards would compile again at three thresholds."""
        with mode.shape_env.suppress_guards():  # type: ignore[union-attr]
            return can_fuse(*nodes)

    with (
        compiling(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        preserve_rng_state(),
        config.patch(_SETTINGS),
        # Whatever the settings, this makes a CPU kernel skip a rounding to half precision.
        mock.patch("torch._inductor.codegen.cpp.CppKernel.cache_dtype_convert"),
        mock.patch.object(MixOrderReduction, "can_fuse", staticmethod(by_the_first_sizes)),
        torch._guards.tracing(torch._guards.TracingContext(mode)),
    ):
        yield


def _fake(mode: FakeTensorMode, arg: torch.Tensor, shape: Sequence[Any], may_vary: bool) -> torch.Tensor:
    """Return a tensor with a symbolic `shape`. A stride steps over another axis, or else is a symbol of its own."""
    assert mode.shape_env is not None
    strides: list[Any] = list(arg.stride())
    spans: dict[int, Any] = {0: 0, 1: 1}
    for axis in sorted(range(arg.ndim), key=lambda axis: (arg.shape[axis] == 1, arg.stride(axis))) if may_vary else ():
        stride = arg.stride(axis)
        strides[axis] = spans[stride] if stride in spans else _shapes.new_symbol(mode.shape_env, stride, True)
        spans.setdefault(stride * arg.shape[axis], strides[axis] * shape[axis])
        spans.setdefault(stride, strides[axis])
    with mode:
        fake = torch.empty_strided(shape if may_vary else arg.shape, strides, dtype=arg.dtype, device=arg.device)
        # Inductor reads from the offset whether an address is aligned.
        return fake if not arg.data_ptr() % ALIGNMENT else _off_by_one(fake)


def _off_by_one(fake: torch.Tensor) -> torch.Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(fake.shape, fake.stride()))
    return fake.new_empty(span + 1).as_strided(fake.shape, fake.stride(), 1)


def _sizes_and_strides(tensors: Sequence[torch.Tensor]) -> list[Any]:
    return [number for tensor in tensors for number in (*tensor.shape, *tensor.stride())]


def _strides_and_integers(count: int, args: Sequence[Any]) -> list[Any]:
    """Return the strides of the first `count` arguments, and the others. The sizes follow from those integers."""
    return [*chain.from_iterable(map(torch.Tensor.stride, args[:count])), *args[count:]]


def random(shape: Sequence[int], seed: torch.Tensor) -> torch.Tensor:
    """Return float32 values in [0, 1) that a kernel computes from `seed[0]`. Outside one, torch's generator draws."""
    return inductor_prims.random(shape, inductor_prims.lookup_seed(seed, 0), "rand")
