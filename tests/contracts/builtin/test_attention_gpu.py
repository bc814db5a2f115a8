import pytest
import thunder
import torch
from gpu_support import SETUPS, TOLERANCE, B, D, H, S, assert_matches, errors, jit, masked, operators, qkv, randn
from support import embed, layouts, relative_error
from torch.nn.functional import linear
from torch.nn.functional import scaled_dot_product_attention as attention

from thunder_contracts import explain

pytestmark = pytest.mark.gpu


@pytest.fixture(params=SETUPS)
def compile_(request):
    def compile_(function):
        return jit(function, request.param)

    compile_.kernel = {"sdpa": "efficient_attention", "cudnn": "strided_cudnn", "default": "strided_cudnn"}.get(
        request.param, " cudnn_sdpa_bwd"
    )
    return compile_


def causal(q, k, v):
    return attention(q, k, v, is_causal=True)


def block(x, packed, projection):
    q, k, v = (t.view(B, S, H, D).transpose(1, 2) for t in linear(x, packed).split(H * D, dim=2))
    return linear(causal(q, k, v).transpose(1, 2).contiguous().view(B, S, H * D), projection)


def block_inputs():
    return randn(B, S, H * D), randn(3 * H * D, H * D) / (H * D) ** 0.5, randn(H * D, H * D) / (H * D) ** 0.5


def test_gpt_block(compile_):
    compiled = compile_(block)
    assert_matches(compiled, block, block_inputs())
    assert_matches(compiled, block, block_inputs(), grad=randn(1, 1, H * D).expand(B, S, H * D))
    assert compile_.kernel in operators(compiled, backward=True)


def test_stock_thunder_gets_the_gpt_block_wrong():
    assert max(errors(thunder.jit(block), block, block_inputs())) > 0.5


def test_attention_then_mean(compile_):
    def function(q, k, v):
        return causal(q, k, v).mean(2)

    assert_matches(compile_(function), function, qkv())


def test_falcon_multi_query_attention(compile_):
    heads, length, size = 64, 2048, 128

    def rotate(x, cos, sin):
        return x * cos + torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1) * sin

    def function(packed, cos, sin):
        q, k, v = packed.view(1, length, heads + 2, size).transpose(1, 2).split([heads, 1, 1], dim=1)
        k, v = (t.expand(1, heads, length, size) for t in (k, v))
        return causal(rotate(q, cos, sin), rotate(k, cos, sin), v).transpose(1, 2).reshape(1, length, heads * size)

    angles = randn(length, size)
    inputs = randn(1, length, (heads + 2) * size), angles.cos(), angles.sin()
    assert_matches(compile_(function), function, inputs, frozen=(1, 2))


def test_falcon_key_with_stride_zero_heads_is_not_copied(compile_):
    q, k, v = randn(1, 64, 2048, 128), *(randn(1, 1, 2048, 128).expand(1, 64, 2048, 128) for _ in range(2))
    assert k.stride() == (262144, 0, 128, 1)
    compiled = compile_(causal)
    assert_matches(compiled, causal, (q, k, v))
    assert explain(compiled).bytes_copied == 0


def keep(*shape):
    mask = torch.rand(shape, device="cuda") < 0.7
    mask[..., 0] = mask[..., 0, :] = True
    return mask


MASKS = {
    "expanded": (lambda: randn(B, 1, 1, S), lambda m: m.expand(B, 1, S, S)),
    "corner": (lambda: randn(B, 1, S + 67, S + 67), lambda m: m[:, :, :S, :S]),
    "learned and permuted": (lambda: randn(S, S, H), lambda m: m.permute(2, 0, 1).unsqueeze(0)),
    "transposed bool": (lambda: keep(B, 1, S, S), lambda m: m.transpose(2, 3)),
    "batch 1": (lambda: randn(1, 1, S, S), lambda m: m * 2),
    "batch 1 bool": (lambda: keep(1, 1, S, S), lambda m: m),
    "one row": (lambda: randn(B, 1, 1, S), lambda m: m * 2),
    "one column": (lambda: randn(B, 1, S, 1), lambda m: m * 2),
    "two axes": (lambda: randn(S, S), lambda m: m.t()),
    "three axes": (lambda: randn(S, H, S), lambda m: m.transpose(0, 1)),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(compile_, name):
    make, shape = MASKS[name]

    def function(q, k, v, mask):
        return masked(q, k, v, shape(mask))

    inputs = *qkv(), make()
    assert_matches(compile_(function), function, inputs)
    assert_matches(compile_(masked), masked, (*inputs[:3], shape(inputs[3])), frozen=(3,))


def test_a_bias_that_slides_over_one_vector(compile_):
    q, k, v = qkv()
    bias = randn(2 * S).as_strided((1, 1, S // 2, S), (0, 0, 1, 1))
    assert_matches(compile_(masked), masked, (q[:, :, : S // 2], k, v, bias), frozen=(3,))


@pytest.mark.parametrize("function", [causal, masked])
@pytest.mark.parametrize("varied", ["query", "key", "value", "grad"])
def test_every_layout_of_every_operand(compile_, function, varied):
    compiled = compile_(function)
    tensors = {name: randn(B, H, S, D) for name in ("query", "key", "value", "grad")}
    mask = [randn(B, 1, S, S)] if function is masked else []
    for name, tensor in layouts(tensors[varied]):
        *inputs, grad = {**tensors, varied: tensor}.values()
        assert_matches(compiled, function, [*inputs, *mask], grad, case=name)
    assert thunder.cache_misses(compiled) == 1
    assert compile_.kernel in operators(compiled, backward=True)


@pytest.mark.parametrize(
    ("make", "length"),
    [(randn, S), (randn, D), (randn, 253), (keep, S)],
    ids=["additive", "as long as a head", "odd length", "bool"],
)
@pytest.mark.parametrize("heads", [1, H])
def test_every_layout_of_the_mask(compile_, make, length, heads):
    compiled, inputs = compile_(masked), qkv(length)
    for name, mask in layouts(make(B, heads, length, length)):
        assert_matches(compiled, masked, [*inputs, mask], case=name)
    assert thunder.cache_misses(compiled) == 1


@pytest.mark.parametrize("shape", [(1, 1, S, D), (B, H, 1, D), (B, H, S, 20)], ids=str)
def test_every_layout_at_awkward_sizes(compile_, shape):
    def function(q, k, v):
        return attention(q, k, v)

    compiled, keys = compile_(function), (*shape[:2], S, shape[3])
    queries, others = list(layouts(randn(*shape))), list(layouts(randn(*keys)))
    for index, (name, q) in enumerate(queries):
        (k_name, k), (v_name, v) = others[index - 5], others[index - 10]
        assert_matches(compiled, function, (q, k, v), case=(name, k_name, v_name))


@pytest.mark.parametrize("function", [causal, masked])
def test_every_layout_of_the_saved_tensors(compile_, function):
    """Hooks such as those that offload activations may hand backward any layout."""
    compiled, inputs = compile_(function), [*qkv(), randn(B, 1, S, S)][: 3 + (function is masked)]
    for options in ({}, {"offset": 1}, {"gap": 4}, {"step": 2}):

        def unpack(t, options=options):
            return embed(t, **options) if t.dtype == torch.bfloat16 or t.ndim > 2 else t

        def hooked(*args, unpack=unpack):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t, unpack):
                return compiled(*args)

        assert_matches(hooked, function, inputs, case=options)


def test_row_stride_68_and_an_offset_query_are_copied_and_legal_layouts_are_not(compile_):
    compiled = compile_(causal)
    for inputs, copied in (
        ([embed(t, gap=4) for t in qkv()], {"query", "key", "value"}),
        ([embed(qkv()[0], offset=1), *qkv()[1:]], {"query"}),
        ([embed(t, (0, 2, 1, 3), gap=8, offset=8) for t in qkv()], set()),
    ):
        assert_matches(compiled, causal, inputs)
        assert {fixup.argument for fixup in explain(compiled).fixups if fixup.bytes} == copied


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
@pytest.mark.parametrize("with_mask", [False, True])
def test_a_view_of_the_output_that_eager_accepts(compile_, order, with_mask):
    inputs = [*(embed(t, order) for t in qkv()), randn(B, 1, S, S) if with_mask else None]
    views = [lambda y: y.transpose(1, 2).view(B, S, H * D), lambda y: y.view(B * H, S, D)]
    accepted = 0
    for view in views:

        def function(q, k, v, mask, view=view):
            return view(attention(q, k, v, mask))

        try:
            expected = function(*inputs)
        except RuntimeError:
            continue
        accepted += 1
        assert relative_error(compile_(function)(*inputs), expected) < TOLERANCE
    assert accepted
