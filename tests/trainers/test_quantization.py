"""Compare QLoRA with bitsandbytes and PEFT without DeepSpeed."""

import gc
import json

import peft
import pytest
import torch
import transformers

from dscompat.models.weight_sync import PolicyWeightReader
from tests import ranks, tiny
from tests.export import exporting
from tests.tiers import mark_slow
from tests.trainers import attempts, plain, runs
from tests.trainers.test_invariance import NO_REUSE

pytestmark = pytest.mark.ranks
bitsandbytes = pytest.importorskip("bitsandbytes")

SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
QUANTIZATION_CONFIGS = {
    "nf4": NF4,
    "nested, stored as bf16": NF4 | {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
    "8 bits": {"load_in_8bit": True},
}
OLD_RELEASE = "0.14.5"


def load_quantized_model(model_directory, options):
    """Load the model in training mode, because only then is its CPU forward differentiable."""
    config = transformers.BitsAndBytesConfig(**options)
    return transformers.AutoModelForCausalLM.from_pretrained(model_directory, quantization_config=config).train()


def save_initial_adapter_and_train(model, output_directory, options, **settings):
    trainer_kwargs = {"train_dataset": tiny.make_rows("sft", 6), "eval_dataset": None}
    trainer_kwargs["quantization_config"] = transformers.BitsAndBytesConfig(**options)
    trainer = runs.build_trainer("sft", model, output_directory, adapter={}, trainer_kwargs=trainer_kwargs, **settings)
    trainer.save_model(output_directory / "start")
    trainer.train()
    return runs.collect_result(trainer)


DEFAULT_CASES = [
    ("nf4", 3, None),
    ("nested, stored as bf16", 2, None),
    ("8 bits", 3, None),
    ("nested, stored as bf16", 3, OLD_RELEASE),
]
ALL_CASES = [
    (quantization, stage, cell)
    for quantization in QUANTIZATION_CONFIGS
    for stage in (2, 3)
    for cell in (None, OLD_RELEASE, "0.16.9", "0.18.9")
]


@pytest.mark.parametrize(
    ("quantization", "stage", "cell"),
    [*DEFAULT_CASES, *mark_slow(case for case in ALL_CASES if case not in DEFAULT_CASES)],
)
def test_qlora_matches_plain_pytorch(quantization, stage, cell, models, tmp_path):
    model_directory = models(**SIZES)
    settings = {"deepspeed": runs.make_zero_config(stage, **NO_REUSE), "gradient_checkpointing": stage == 3}
    settings |= {"lr_scheduler_type": "constant", "max_steps": 2}
    actual = ranks.run(
        2,
        save_initial_adapter_and_train,
        model_directory,
        tmp_path,
        QUANTIZATION_CONFIGS[quantization],
        cell=cell,
        **settings,
    )

    model = peft.PeftModel.from_pretrained(
        load_quantized_model(model_directory, QUANTIZATION_CONFIGS[quantization]), tmp_path / "start", is_trainable=True
    )
    training = plain.TrainingLoop({"model": model}, 0.05, max_grad_norm=1.0)
    for _ in range(2):
        training.update(
            plain.compute_sft_loss(model.train(), plain.encode_episodes(model_directory, tiny.make_rows("sft", 6)))
        )
        training.end_step()
    expected = training.get_result()
    expected.weights = {name: expected.weights[name] for name in actual.weights}
    runs.assert_equals_oracle(expected, actual)
    unquantized_loss = plain.compute_sft_loss(
        plain.load_model(model_directory), plain.encode_episodes(model_directory, tiny.make_rows("sft", 6))
    ).item()
    assert actual.get_column("loss")[0] != pytest.approx(unquantized_loss, abs=1e-4)


@pytest.mark.parametrize(("method", "quantization", "cell"), [("grpo", "nf4", None), ("dpo", "8 bits", OLD_RELEASE)])
@pytest.mark.slow
def test_qlora_resumes_and_exports_in_bf16(method, quantization, cell, models, tmp_path):
    model_directory = models(**SIZES)
    common = {
        "adapter": {},
        "bf16": True,
        "model_init_kwargs": {"quantization_config": QUANTIZATION_CONFIGS[quantization]},
        "cell": cell,
    }
    common |= {"deepspeed": runs.make_zero_config(3), "learning_rate": 0.5}
    uninterrupted = attempts.complete_training(method, model_directory, tmp_path / "run", **common)
    checkpoint = str(tmp_path / "run/checkpoint-1")
    resumed = attempts.complete_training(
        method, model_directory, tmp_path / "resumed", resume_from_checkpoint=checkpoint, **common
    )
    torch.testing.assert_close(resumed.result.weights, uninterrupted.result.weights, atol=0, rtol=0)
    common.pop("model_init_kwargs")
    unquantized = attempts.attempt_training(
        method, model_directory, tmp_path / "unquantized", resume_from_checkpoint=checkpoint, **common
    )
    assert "another model" in unquantized.error

    log_text = exporting.run_export(tmp_path / "run/checkpoint-3", tmp_path / "merged", "--merge", "--dtype", "float32")
    assert "merged into the unquantized weights" in log_text
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    expected_model = peft.PeftModel.from_pretrained(
        plain.load_model(model_directory), tmp_path / "run"
    ).merge_and_unload()
    torch.testing.assert_close(
        plain.load_model(tmp_path / "merged").state_dict(), expected_model.state_dict(), atol=2e-3, rtol=0
    )
    assert not torch.allclose(
        expected_model(exporting.TOKENS).logits, plain.load_model(model_directory)(exporting.TOKENS).logits, atol=1e-2
    )


def test_prequantized_model_trains_and_merges_only_into_unquantized_base(models, tmp_path):
    stored = tmp_path / "stored"
    load_quantized_model(models(**SIZES), NF4).save_pretrained(stored)
    tiny.save_tokenizer(stored)
    common = {"adapter": {}, "max_steps": 1, "deepspeed": runs.make_zero_config(3)}
    outcome = attempts.complete_training("rm", str(stored), tmp_path / "stored-run", **common)
    options = {"model_init_kwargs": {"quantization_config": NF4}}
    runs.assert_same_result(
        attempts.complete_training("rm", models(**SIZES), tmp_path / "run", **common, **options).result, outcome.result
    )
    checkpoint = tmp_path / "stored-run/checkpoint-1"
    assert "Pass the unquantized model as --model" in exporting.get_export_error(
        checkpoint, tmp_path / "out", "--merge"
    )
    exporting.run_export(checkpoint, tmp_path / "out", "--merge", "--model", models(**SIZES))


def get_bit_widths_by_role(*args, **settings):
    components = runs.get_components(runs.build_trainer(*args, **settings))
    runners = {"policy": components.policy, "reference": components.reference, "teacher": components.teacher}
    if components.rewards:
        runners["reward"] = components.rewards._models["reward model 1"]._runner
    bits = {torch.uint8: 4, torch.int8: 8, torch.float32: 32}
    wrappers = {role: runner.wrapper for role, runner in runners.items() if hasattr(runner, "wrapper")}
    return {role: bits[wrapper.layers[0].mlp.up_proj.weight.dtype] for role, wrapper in wrappers.items()}


def test_init_kwargs_quantize_each_model_separately(models, tmp_path):
    four_bit, eight_bit = (
        {"quantization_config": QUANTIZATION_CONFIGS[quantization]} for quantization in ("nf4", "8 bits")
    )
    common = {"adapter": {}, "model_init_kwargs": four_bit}
    trainer_kwargs = {"reward_funcs": models(classifier=True, **SIZES)}
    role_settings = {"ref_model_init_kwargs": {"quantization_config": None}, "reward_model_init_kwargs": eight_bit}
    actual = ranks.run(
        2,
        get_bit_widths_by_role,
        "grpo",
        models(**SIZES),
        tmp_path,
        trainer_kwargs=trainer_kwargs,
        **common,
        **role_settings,
    )
    assert actual == {"policy": 4, "reference": 32, "reward": 8}
    trainer_kwargs = {"teacher_model": models(seed=1, **SIZES)}
    for role_settings, bits in ({}, 32), ({"teacher_model_init_kwargs": eight_bit}, 8):
        actual = ranks.run(
            2,
            get_bit_widths_by_role,
            "gkd",
            models(**SIZES),
            tmp_path,
            trainer_kwargs=trainer_kwargs,
            **common,
            **role_settings,
        )
        assert actual == {"policy": 4, "teacher": bits}


def count_gathered_weights_after_forward(model, output_directory, options):
    """Count the live 8-bit tensors that have the size of an unsharded quantized weight."""
    settings = {
        "model_init_kwargs": {"quantization_config": options},
        "deepspeed": runs.make_zero_config(3, **NO_REUSE),
    }
    trainer = runs.build_trainer("sft", model, output_directory, adapter={}, **settings)
    output = runs.get_components(trainer).policy.forward([runs.get_train_dataset(trainer)[0]])
    gc.collect()
    full_numel = 64 * 128 // (1 if options.get("load_in_8bit") else 2)
    tensors = [
        value for value in gc.get_objects() if type(value) is torch.Tensor or isinstance(value, torch.nn.Parameter)
    ]
    gathered_count = sum(value.dtype in (torch.uint8, torch.int8) and value.numel() == full_numel for value in tensors)
    runs.get_engine(trainer).backward(output.logps.sum())
    return gathered_count


@pytest.mark.parametrize("quantization", ["nf4", "8 bits"])
def test_zero3_releases_quantized_weights_after_forward(quantization, models, tmp_path):
    assert (
        ranks.run(
            2, count_gathered_weights_after_forward, models(**SIZES), tmp_path, QUANTIZATION_CONFIGS[quantization]
        )
        == 0
    )


def read_weights_for_vllm(model, output_directory):
    settings = {"model_init_kwargs": {"quantization_config": NF4}, "adapter": {"init_lora_weights": False}}
    trainer = runs.build_trainer("sft", model, output_directory, **settings)
    trainer.save_model()
    buckets = PolicyWeightReader(runs.get_components(trainer).policy).iter_buckets(only_trained=False)
    return {name: tensor for bucket in buckets for name, tensor in bucket.items()}


def test_weights_sent_to_vllm_match_quantized_policy(models, tmp_path):
    actual_model = plain.load_model(models(**SIZES))
    actual_model.load_state_dict(ranks.run(2, read_weights_for_vllm, models(**SIZES), tmp_path))
    expected_model = peft.PeftModel.from_pretrained(load_quantized_model(models(**SIZES), NF4), tmp_path).train()
    torch.testing.assert_close(
        actual_model(exporting.TOKENS).logits, expected_model(exporting.TOKENS).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("options", "adapter", "message"),
    [
        (NF4, None, "is quantized, so only an adapter can be trained"),
        (NF4 | {"bnb_4bit_type": "nf4"}, {}, "'quantization_config' has 'bnb_4bit_type'"),
        ({"bnb_4bit_quant_type": "nf4"}, {}, "needs load_in_4bit or load_in_8bit"),
    ],
)
def test_invalid_quantization_settings_are_rejected(options, adapter, message, models, tmp_path):
    settings = {"adapter": adapter, "model_init_kwargs": {"quantization_config": options}}
    assert message in ranks.run(2, runs.get_training_error, "sft", models(**SIZES), tmp_path, **settings)
