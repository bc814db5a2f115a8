"""Hugging Face and timm models through the backend, used as their users use them."""

import contextlib
import copy

import pytest
import torch
import transformers
from support import relative_error
from torch.nn.attention import SDPBackend, sdpa_kernel

from thunder_contracts import ContractsBackend, explain
from thunder_contracts.examples.cpu_attention import cpu_attention_ex

pytestmark = pytest.mark.slow

ON_GPU = [
    pytest.param(("cuda", graphs), marks=pytest.mark.gpu, id=f"cuda, graphs={graphs}") for graphs in (False, True)
]
everywhere = pytest.mark.parametrize("setup", [pytest.param(("cpu", False), id="cpu"), *ON_GPU])
on_gpu = pytest.mark.parametrize("setup", ON_GPU)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def without_cudnn():
    """Eager's own cuDNN attention gives NaN gradients on these left-padded batches."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def backend_for(setup):
    device, graphs = setup
    return ContractsBackend(cuda_graphs=graphs, executors=[cpu_attention_ex] if device == "cpu" else None)


def language_model(kind="llama", **changes):
    sizes = {
        "vocab_size": 256,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        kind, **{**sizes, **tokens, "initializer_range": 0.05, "use_cache": False, **changes}
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").train()


def left_padded(device, length=64):
    ids = torch.randint(3, 256, (3, length), device=device)
    mask = (torch.arange(length, device=device) >= torch.tensor([[0], [3], [length // 2]], device=device)).long()
    return {
        "input_ids": ids * mask,
        "attention_mask": mask,
        "labels": ids.masked_fill(mask.roll(1, 1) * mask == 0, -100),
    }


def assert_trains(model, batches, setup, autocast=None, pick=lambda output: output.loss, dynamic=None):
    """Accumulate gradients over `batches`. Each is within 3 times eager's error in the same precision."""
    device, dtype = setup[0], torch.float32 if autocast else torch.bfloat16
    exact = model.to(device, dtype).float()
    eager, ours = (copy.deepcopy(exact).to(dtype) for _ in range(2))
    compiled = torch.compile(ours, backend=backend_for(setup), dynamic=dynamic)

    def gradients(model, runner, dtype, autocast):
        scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=autocast is torch.float16)
        for batch in batches:
            batch = {name: t.to(dtype) if t.is_floating_point() else t for name, t in batch.items()}
            with torch.autocast(device, autocast) if autocast else contextlib.nullcontext():
                out = pick(runner(**batch))
            weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(device)
            scaler.scale((out * weights).sum()).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters()))
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    expected = gradients(exact, exact, torch.float32, None)
    with without_cudnn():
        theirs = gradients(eager, eager, dtype, autocast)
    actual = gradients(ours, compiled, dtype, autocast)
    assert actual.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        if gradient.norm() > 1e-5 * largest:  # A key's bias has none in exact arithmetic.
            assert relative_error(actual[name], gradient) <= 3 * relative_error(theirs[name], gradient), name
    return checked(compiled, setup)


def checked(compiled, setup):
    report = explain(compiled)
    assert not [graph.failure for graph in report.graphs if graph.failure]
    assert not setup[1] or any(graph.replays for graph in report.graphs)
    return report


def checks_attention(report):
    return any("sdpa" in edge.op or "attention" in edge.op for edge in report.edges if edge.argument == "query")


@everywhere
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_llama_with_lora_checkpointing_and_accumulation_under_autocast(setup, dtype):
    import peft

    model = language_model()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    assert checks_attention(assert_trains(model, [left_padded(setup[0]) for _ in range(3)], setup, dtype))


@everywhere
def test_llama_with_dynamic_shapes(setup):
    batches = [left_padded(setup[0], length) for length in (64, 37, 64, 64)]
    assert checks_attention(assert_trains(language_model(), batches, setup, torch.bfloat16, dynamic=True))


@everywhere
def test_llama_in_the_trainer_on_batches_that_are_each_padded_to_their_longest(setup, tmp_path):
    base, rows = language_model(), [torch.randint(3, 256, (30 + 5 * (row % 4),)) for row in range(18)]

    def collate(rows):
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
        labels = tokens.masked_fill(tokens.roll(1, 1) * tokens == 0, -100)
        return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}

    def update(backend=None, bf16=True):
        model = copy.deepcopy(base)
        if backend:
            model.compile(backend=backend)
        settings = {
            "per_device_train_batch_size": 3,
            "max_steps": 12,
            "optim": "sgd",
            "learning_rate": 0.1,
            "bf16": bf16,
        }
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": setup[0] == "cpu"}
        transformers.Trainer(
            model, transformers.TrainingArguments(tmp_path, **settings, **quiet), collate, rows
        ).train()
        return model, torch.cat(
            [(new.cpu() - old).flatten() for new, old in zip(model.parameters(), base.parameters())]
        )

    with without_cudnn():
        (_, eagers), (_, expected) = update(), update(bf16=False)
    model, actual = update(backend := backend_for(setup))
    assert 1 < len(backend.subgraph_infos) <= 3
    assert relative_error(actual, expected) <= 3 * relative_error(eagers, expected)
    assert checks_attention(checked(model, setup))


@everywhere
@pytest.mark.parametrize(("cache", "count"), [("static", 6), ("dynamic", 8)])
def test_generate(setup, cache, count):
    ours = language_model(use_cache=True).to(setup[0], torch.bfloat16).eval()
    eager, exact, backend, counts = copy.deepcopy(ours), copy.deepcopy(ours).float(), backend_for(setup), []
    ours.forward = torch.compile(ours.forward, backend=backend)
    settings = {"max_new_tokens": count, "eos_token_id": None, "cache_implementation": cache, "disable_compile": True}
    for length in (13, 13, 13, 21, 9, 30, 16):
        prompt = left_padded(setup[0], length)
        result = ours.generate(
            prompt["input_ids"],
            attention_mask=prompt["attention_mask"],
            **settings,
            output_logits=True,
            return_dict_in_generate=True,
        )
        mask = torch.nn.functional.pad(prompt["attention_mask"], (0, count - 1), value=1)
        with torch.no_grad():
            theirs, expected = (
                model(result.sequences[:, :-1], mask, (mask.cumsum(1) - 1).clamp_min(0)).logits[:, -count:]
                for model in (eager, exact)
            )
        assert relative_error(torch.stack(result.logits, 1), expected) <= 3 * relative_error(theirs, expected)
        counts.append(len(backend.subgraph_infos))
    assert counts[0] <= 3
    assert counts[-3] == counts[-1]
    assert checks_attention(checked(ours.forward, setup))


@everywhere
def test_deepseek_v3(setup):
    sizes = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    model = language_model("deepseek_v3", num_key_value_heads=2, first_k_dense_replace=1, **sizes)
    assert_trains(model, [left_padded(setup[0]) for _ in range(3)], setup)


@everywhere
def test_whisper_in_training_mode(setup):
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 128))
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=256, d_model=128, max_source_positions=60, init_std=0.08, use_cache=False, **sizes, **tokens
    )
    batch = {
        "input_features": torch.randn(2, 80, 120, device=setup[0]),
        "decoder_input_ids": left_padded(setup[0], 21)["input_ids"][:2],
    }
    assert_trains(
        transformers.WhisperForConditionalGeneration(config).train(),
        [batch] * 3,
        setup,
        pick=lambda output: output.logits,
    )


@on_gpu
def test_convnext_in_channels_last(setup):
    import timm

    model = timm.create_model(
        "convnext_atto", num_classes=16, depths=(1, 1, 1, 1), dims=(32, 32, 64, 64), ls_init_value=1.0
    )
    batch = {"x": torch.randn(4, 3, 64, 64, device="cuda").contiguous(memory_format=torch.channels_last)}
    assert_trains(model.to(memory_format=torch.channels_last).train(), [batch] * 3, setup, torch.bfloat16, lambda y: y)


@on_gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_beit_and_its_bias_table(setup, autocast):
    import timm

    model = timm.models.Beit(
        img_size=224, embed_dim=128, depth=1, num_heads=2, num_classes=16, use_rel_pos_bias=True, init_values=1.0
    )
    torch.nn.init.normal_(model.blocks[0].attn.relative_position_bias_table)
    batches = [{"x": torch.randn(32, 3, 224, 224, device="cuda")}] * 3
    assert checks_attention(assert_trains(model.train(), batches, setup, autocast, lambda y: y))
