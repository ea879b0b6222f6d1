"""Test the settings that modify a model before training: PiSSA and OLoRA, RoPE scaling and new tokens."""

import copy

import peft
import pytest
import torch
import transformers

from tests import ranks, tiny, vision
from tests.trainers import plain, runs
from tests.trainers.attempts import ADAM, attempt_training, complete_training
from tests.trainers.test_tuning import (
    DATASET_KWARGS,
    ROWS,
    STEP_SETTINGS,
    assert_same_losses,
    load_with_adapter,
    train_with_dscompat,
    train_with_plain_pytorch,
)

pytestmark = pytest.mark.ranks
INPUT_IDS = torch.tensor([[3, 7, 9, 1]])


@pytest.mark.parametrize(
    ("init_method", "options", "settings"),
    [
        ("pissa", {}, {}),
        ("olora", {"use_rslora": True, "lora_alpha": 1}, {"deepspeed": "zero2", "padding_free": False}),
        ("pissa_niter_200", {}, {"gradient_checkpointing": True}),
    ],
)
def test_weight_derived_lora_init_matches_peft(init_method, options, settings, models, tmp_path):
    config = runs.make_lora_config(init_lora_weights=init_method, target_modules=["v_proj", "down_proj"], **options)
    model = load_with_adapter(models(), copy.deepcopy(config))
    actual = train_with_dscompat(models(), tmp_path, {"peft_config": config}, **settings)
    assert_same_losses(train_with_plain_pytorch(model, models()), actual)
    loaded = peft.PeftModel.from_pretrained(plain.load_model(models()), tmp_path)
    assert loaded.active_peft_config.init_lora_weights is True
    torch.testing.assert_close(loaded(INPUT_IDS).logits, model(INPUT_IDS).logits, atol=1e-4, rtol=0)


def test_pissa_uses_base_model_as_reference_and_resumes(models, tmp_path):
    settings = {"adapter": {"init_lora_weights": "pissa"}, **ADAM, "lr_scheduler_type": "constant"}
    uninterrupted = complete_training("dpo", models(), tmp_path / "uninterrupted", **settings).result
    assert uninterrupted.get_column("rewards/margins")[0] == pytest.approx(0, abs=1e-5)
    checkpoint = tmp_path / "uninterrupted/checkpoint-1"
    resumed = complete_training(
        "dpo", models(), tmp_path / "resumed", **settings, resume_from_checkpoint=checkpoint
    ).result
    torch.testing.assert_close(resumed.weights, uninterrupted.weights, atol=0, rtol=0)


def test_second_half_of_pissa_adapter_is_frozen_in_bf16(models, tmp_path):
    settings = {"adapter": {"init_lora_weights": "pissa"}, "bf16": True, "optim": "adamw_torch", "max_steps": 2}
    actual = ranks.run(2, runs.train, "sft", models(), tmp_path, record_initial_weights=True, **settings)
    assert actual.weights
    for name, weight in actual.weights.items():
        first_half, second_half = (weight - actual.initial_weights[name]).chunk(2, 0 if "lora_A" in name else 1)
        assert first_half.any() and not second_half.any()


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


@pytest.mark.parametrize(
    ("rope_scaling", "expected_scaling"),
    [("yarn", YARN), ('{"type": "linear", "factor": 4}', {"rope_type": "linear", "factor": 4.0})],
)
def test_rope_scaling_is_trained_and_saved(rope_scaling, expected_scaling, models, tmp_path):
    model_directory = models(max_position_embeddings=8)
    rope = expected_scaling | {"rope_theta": 10000.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_directory, rope_parameters=rope, max_position_embeddings=32
    )
    assert not torch.allclose(model(INPUT_IDS).logits, plain.load_model(model_directory)(INPUT_IDS).logits, atol=1e-4)
    actual = train_with_dscompat(model_directory, tmp_path, rope_scaling=rope_scaling, max_length=31)
    assert_same_losses(train_with_plain_pytorch(model, model_directory), actual)
    torch.testing.assert_close(plain.load_model(tmp_path)(INPUT_IDS).logits, model(INPUT_IDS).logits, atol=1e-5, rtol=0)


def test_rope_scaling_applies_to_multimodal_policy_and_reference(tmp_path):
    model = vision.save_model(tmp_path / "model", "llava", 0)
    settings = {"rope_scaling": YARN, "max_steps": 1, "trainer_kwargs": {"ref_model": model}}
    actual = complete_training("dpo", model, tmp_path / "out", **settings).result
    assert actual.get_column("rewards/margins") == pytest.approx([0], abs=1e-6)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").text_config.rope_parameters.items() >= YARN.items()


NEW_TOKENS = ["<new>", "<Newer>"]
ROWS_WITH_NEW_TOKENS = [
    row | {"completion": tiny.make_messages("assistant", f"a<new>{'<Newer>' * index}")}
    for index, row in enumerate(ROWS)
]


@pytest.mark.parametrize("config_overrides", [{}, {"tie_word_embeddings": True}, {"vocab_size": 64}], ids=str)
def test_new_tokens_are_trained_and_saved(config_overrides, models, tmp_path):
    directory = models(**config_overrides)
    actual = train_with_dscompat(
        directory, tmp_path, {"train_dataset": ROWS_WITH_NEW_TOKENS}, new_special_tokens=NEW_TOKENS
    )
    assert plain.load_encoder(tmp_path)("".join(NEW_TOKENS)) == [tiny.VOCABULARY_SIZE, tiny.VOCABULARY_SIZE + 1]

    model = plain.load_model(directory)
    if "vocab_size" not in config_overrides:
        model.resize_token_embeddings(tiny.VOCABULARY_SIZE + 2, mean_resizing=False)
        for weight in (model.model.embed_tokens.weight.data, model.lm_head.weight.data):
            weight[-2:] = weight[:-2].mean(0)
    training = plain.TrainingLoop({"model": model}, 0.01)
    for _ in range(3):
        training.update(plain.compute_sft_loss(model, plain.encode_episodes(tmp_path, ROWS_WITH_NEW_TOKENS)))
        training.end_step()
    assert_same_losses(training.get_result(), actual)
    torch.testing.assert_close(plain.load_model(tmp_path).state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def test_resized_model_resizes_reference_resumes_and_loads_from_checkpoint(models, tmp_path):
    rows = [row | {"chosen": tiny.make_messages("assistant", "<new>")} for row in tiny.make_rows("dpo")]
    settings = {"new_special_tokens": NEW_TOKENS, "trainer_kwargs": {"train_dataset": rows}, **ADAM}
    uninterrupted = complete_training("dpo", models(), tmp_path / "uninterrupted", **settings).result
    assert uninterrupted.get_column("rewards/margins")[0] == pytest.approx(0, abs=1e-6)
    checkpoint = tmp_path / "uninterrupted/checkpoint-1"
    resumed = complete_training(
        "dpo", models(), tmp_path / "resumed", **settings, resume_from_checkpoint=checkpoint
    ).result
    torch.testing.assert_close(resumed.weights, uninterrupted.weights, atol=0, rtol=0)
    assert (
        "are resized, so"
        not in complete_training("dpo", str(checkpoint), tmp_path / "next", **settings, max_steps=1).log_text
    )


@pytest.mark.parametrize(
    ("model_kwargs", "settings", "message"),
    [
        ({}, {"new_special_tokens": NEW_TOKENS, "adapter": {}}, "an adapter would not load on it again"),
        ({"vocab_size": 64}, {"new_special_tokens": NEW_TOKENS, "freeze_trainable_layers": 1}, "embeddings are frozen"),
        ({}, {"rope_scaling": "yarn", "max_length": 64}, "'rope_scaling' has no effect"),
        ({"model_type": "gpt2"}, {"rope_scaling": YARN}, "does not use a single type of rotary"),
        ({}, {"adapter": {"init_lora_weights": "pissa", "target_modules": ["embed_tokens"]}}, "requires unquantized"),
        ({}, {"adapter": {"init_lora_weights": "olora", "use_dora": True}}, "requires plain LoRA"),
    ],
)
def test_unsupported_settings_raise_or_warn(model_kwargs, settings, message, models, tmp_path):
    outcome = attempt_training(
        "sft",
        models(**model_kwargs),
        tmp_path,
        trainer_kwargs=DATASET_KWARGS,
        **STEP_SETTINGS | {"max_steps": 1},
        **settings,
    )
    assert message in f"{outcome.error} {outcome.log_text}"
