"""Test that a saved, merged or reused model computes the same logits as the trained model."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dscompat
from dscompat import ConfigError
from tests import families, ranks, tiny
from tests.export import exporting
from tests.trainers import plain, runs
from tests.trainers.attempts import attempt_training, complete_training
from tests.trainers.test_tuning import (
    ROWS,
    assert_same_losses,
    load_with_adapter,
    train_with_dscompat,
    train_with_plain_pytorch,
)

pytestmark = pytest.mark.ranks
# No parameter stays gathered, as for a model with more than 1e9 parameters.
SHARDED = runs.make_zero_config(3, stage3_max_live_parameters=100, stage3_max_reuse_distance=100)
ONE_STEP = {"deepspeed": SHARDED, "max_steps": 1, "micro_batch_size": 3, "trainer_kwargs": {"eval_dataset": None}}


def compute_logits(trainer):
    with dscompat.unwrap_for_generation(runs.get_engine(trainer)):
        return exporting.compute_logits(trainer.model)


def train_and_compute_logits(*args, **settings):
    trainer = runs.build_trainer(*args, **ONE_STEP | settings)
    trainer.train()
    trainer.save_model()
    return compute_logits(trainer)


def assert_saved_logits(directory, expected):
    is_adapter = (directory / "adapter_config.json").exists()
    auto_class = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    actual = exporting.compute_logits(auto_class.from_pretrained(directory).eval())
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def save_without_trainer(model, directory, adapter):
    trainer = runs.build_trainer("sft", model, directory / "run", adapter=adapter, **ONE_STEP)
    trainer.train()
    calls = [lambda: trainer.model.save_pretrained(directory / "empty"), trainer.model.state_dict]
    for call in calls + ([trainer.model.merge_and_unload] if adapter is not None else []):
        with pytest.raises(dscompat.ModelError, match=r"save_model\(\)"):
            call()
    with dscompat.gather_params([param for param in trainer.model.parameters() if param.requires_grad]):
        if trainer.is_world_process_zero():
            trainer.model.save_pretrained(directory / "gathered")
    return compute_logits(trainer)


@pytest.mark.parametrize("adapter", [None, {}], ids=["all weights", "LoRA"])
def test_direct_save_of_sharded_model_requires_gathering(adapter, models, tmp_path):
    assert_saved_logits(tmp_path / "gathered", ranks.run(2, save_without_trainer, models(), tmp_path, adapter))
    assert not list(tmp_path.glob("empty/*.safetensors"))


def pass_model_to_second_trainer(model, directory, zero_config, adapter):
    settings = ONE_STEP | {"deepspeed": zero_config, "gradient_checkpointing": True}
    first = runs.build_trainer("sft", model, directory / "first", adapter=adapter, **settings)
    first.train()
    first.save_model()
    results = []
    for name, policy in (("by name", str(directory / "first")), ("in memory", first.model)):
        second = runs.build_trainer("dpo", policy, directory / name, **settings | {"max_steps": 2})
        second.train()
        results.append(runs.collect_result(second))
    for call in (first.train, first.evaluate, first.save_model):
        with pytest.raises(ConfigError, match="passed to another trainer"):
            call()
    assert second.model is first.model
    return results


@pytest.mark.parametrize(("zero_config", "adapter"), [(SHARDED, None), (SHARDED, {}), (runs.make_zero_config(2), None)])
def test_trained_model_in_memory_trains_like_saved_model(zero_config, adapter, models, tmp_path):
    runs.assert_same_result(*ranks.run(2, pass_model_to_second_trainer, models(), tmp_path, zero_config, adapter))


def pass_as_reference(model, directory):
    first = runs.build_trainer("sft", model, directory / "first", **ONE_STEP)
    first.train()
    first.save_model()
    initial_loss = first.evaluate(ROWS)["eval_loss"]
    results = [
        runs.train("dpo", model, directory / str(index), **ONE_STEP | {"trainer_kwargs": {"ref_model": reference}})
        for index, reference in enumerate((str(directory / "first"), first.model))
    ]
    assert first.evaluate(ROWS)["eval_loss"] == initial_loss
    return results


def test_trainer_stays_usable_after_model_is_used_as_reference(models, tmp_path):
    runs.assert_same_result(*ranks.run(2, pass_as_reference, models(), tmp_path))


def adapt_modified_model(model, directory):
    loaded = plain.load_model(model)
    unchanged = runs.build_trainer("sft", plain.load_model(model), directory / "unchanged", adapter={}, **ONE_STEP)
    assert unchanged.model.active_peft_config.base_model_name_or_path == model
    with torch.no_grad():
        loaded.model.norm.weight.mul_(2)
    return train_and_compute_logits("sft", loaded, directory / "run", adapter={})


def test_adapter_on_modified_model_loads_modified_base(models, tmp_path):
    assert_saved_logits(tmp_path / "run", ranks.run(2, adapt_modified_model, models(), tmp_path))
    assert not list(tmp_path.glob("unchanged/base-*"))


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": {"rope_type": "yarn", "factor": 4}},
        {"model_init_kwargs": {"rope_parameters": {"rope_type": "default", "rope_theta": 3.0}}},
    ],
)
def test_adapter_preserves_config_overrides(settings, models, tmp_path):
    expected = ranks.run(2, train_and_compute_logits, "sft", models(), tmp_path / "run", adapter={}, **settings)
    assert_saved_logits(tmp_path / "run", expected)
    exporting.run_export(tmp_path / "run", tmp_path / "merged", "--merge")
    assert_saved_logits(tmp_path / "merged", expected)


def test_adapter_on_checkpoint_loads_after_checkpoint_is_deleted(models, tmp_path):
    complete_training("sft", models(), tmp_path / "first", **ONE_STEP)
    checkpoint = str(tmp_path / "first/checkpoint-1")
    expected = ranks.run(2, train_and_compute_logits, "sft", checkpoint, tmp_path / "second", adapter={})
    shutil.rmtree(tmp_path / "first")
    base = json.loads((tmp_path / "second/adapter_config.json").read_text())["base_model_name_or_path"]
    assert Path(base).parent == tmp_path / "second"
    assert_saved_logits(tmp_path / "second", expected)
    complete_training("sft", models(), tmp_path / "second", overwrite_output_dir=True, **ONE_STEP)
    assert not Path(base).exists()


def test_adapter_rejects_retrained_base(models, tmp_path):
    first, second = tmp_path / "stage_1", tmp_path / "stage_2"
    complete_training("sft", models(), first, **ONE_STEP)
    complete_training("sft", str(first), second, adapter={}, **ONE_STEP)
    exporting.run_export(second, tmp_path / "before", "--merge")
    complete_training("sft", models(), first, overwrite_output_dir=True, learning_rate=0.04, **ONE_STEP)
    assert "was trained on different weights" in exporting.get_export_error(second, tmp_path / "after", "--merge")
    assert (
        "was trained on different weights"
        in attempt_training("sft", str(second), tmp_path / "stage_3", **ONE_STEP).error
    )


def test_stored_base_fingerprint_is_verified(models, tmp_path):
    base = str(exporting.SAMPLES / "tiny-llama")
    adapter = exporting.save_random_adapter(base, tmp_path / "adapter")
    shutil.copy(exporting.SAMPLES / "adapter-base-v1.json", adapter / "adapter_base.json")
    exporting.run_export(adapter, tmp_path / "merged", "--merge")
    assert "different weights" in exporting.get_export_error(
        adapter, tmp_path / "other", "--merge", "--model", models(seed=3)
    )


@pytest.fixture(scope="module")
def legacy_base(models, tmp_path_factory):
    """Return a model in transformers 4's format, with tensors that transformers does not load."""
    base = Path(shutil.copytree(models(), tmp_path_factory.mktemp("older") / "base"))
    config = json.loads((base / "config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    (base / "config.json").write_text(json.dumps(config | {"rope_theta": 500.0, "torch_dtype": "float32"}))
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<end>"}))
    weights = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.randn(3, 5), "mtp.norm": torch.ones(5)}
    save_file(weights, base / "model.safetensors", metadata={"format": "pt"})
    return base


@pytest.mark.parametrize("adapter", [None, {}], ids=["all weights", "LoRA"])
def test_unchanged_tensors_and_files_are_copied_from_base(adapter, legacy_base, tmp_path):
    complete_training("sft", str(legacy_base), tmp_path / "run", adapter=adapter, **ONE_STEP)
    exporting.run_export(tmp_path / "run/checkpoint-1", tmp_path / "exported", "--merge")
    exporting.run_export(tmp_path / "run", tmp_path / "converted", "--merge")
    original = exporting.read_tensors(legacy_base)
    for directory in [tmp_path / "exported", tmp_path / "converted"] + [tmp_path / "run"] * (adapter is None):
        actual = exporting.read_tensors(directory)
        assert actual.keys() == original.keys() and torch.equal(actual["mtp.fc.weight"], original["mtp.fc.weight"])
        for name in ("config.json", "tokenizer_config.json", "tokenizer.json", "special_tokens_map.json"):
            assert (directory / name).read_bytes() == (legacy_base / name).read_bytes(), name


def test_changed_settings_are_written_in_base_format(legacy_base, tmp_path):
    (tmp_path / "chat.jinja").write_text(tiny.TEMPLATE + "{# custom #}")
    settings = {"rope_scaling": {"rope_type": "linear", "factor": 2}, "chat_template_path": tmp_path / "chat.jinja"}
    complete_training("sft", str(legacy_base), tmp_path / "run", bf16=True, eos_token="<unk>", **settings, **ONE_STEP)
    config, tokenizer, special_tokens = (
        json.loads((tmp_path / "run" / f"{name}.json").read_text())
        for name in ("config", "tokenizer_config", "special_tokens_map")
    )
    assert (config["rope_theta"], config["rope_scaling"]["factor"], config["torch_dtype"]) == (500, 2, "bfloat16")
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast" and "{# custom #}" in tokenizer["chat_template"]
    assert tokenizer["eos_token"] == special_tokens["eos_token"] == "<unk>"


def train_save_and_report(trainer):
    trainer.save_metrics("train", trainer.train().metrics)
    trainer.save_model()


def test_overwrite_removes_all_files_of_previous_run(legacy_base, models, tmp_path):
    complete_training("sft", str(legacy_base), tmp_path / "used", train_save_and_report, **ONE_STEP)
    for name in ("used", "new"):
        complete_training("sft", models(), tmp_path / name, adapter={}, overwrite_output_dir=True, **ONE_STEP)
    used, new = ({path.name for path in (tmp_path / name).iterdir()} for name in ("used", "new"))
    assert used == new


@pytest.mark.parametrize(
    ("changes", "is_tied"),
    [
        ({"trainable_token_indices": [7, 9]}, True),
        ({"trainable_token_indices": {"embed_tokens": [7], "lm_head": [8, 9]}}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
    ids=["tied tokens", "untied tokens", "tied modules"],
)
def test_trained_embeddings_match_unsharded_peft(changes, is_tied, models, tmp_path):
    base = models(tie_word_embeddings=is_tied)
    model = load_with_adapter(base, runs.make_lora_config(target_modules=["q_proj"], **changes))
    config = runs.make_lora_config(target_modules=["q_proj"], **changes)
    actual = train_with_dscompat(
        base, tmp_path / "run", {"peft_config": config}, deepspeed=SHARDED, save_strategy="steps"
    )
    assert_same_losses(train_with_plain_pytorch(model, base), actual)
    assert_saved_logits(tmp_path / "run", exporting.compute_logits(model))
    for index, source in enumerate((tmp_path / "run", tmp_path / "run/checkpoint-3")):
        exporting.run_export(source, tmp_path / f"merged{index}", "--merge")
        assert_saved_logits(tmp_path / f"merged{index}", exporting.compute_logits(model))


@pytest.mark.parametrize("is_tied", [False, True])
def test_lora_trains_and_saves_embeddings_of_new_tokens(is_tied, models, tmp_path):
    base = models(vocab_size=tiny.VOCABULARY_SIZE + 2, tie_word_embeddings=is_tied)
    rows = [row | {"rejected": tiny.make_messages("assistant", "a<new>b")} for row in tiny.make_rows("dpo", 6)]
    settings = {"new_special_tokens": ["<new>"], "trainer_kwargs": {"train_dataset": rows, "eval_dataset": None}}
    outcome = complete_training("dpo", base, tmp_path / "run", adapter={}, **ONE_STEP | settings)
    assert outcome.result.get_column("loss") == pytest.approx([0.693147]) and "padded" not in outcome.log_text
    exporting.run_export(tmp_path / "run", tmp_path / "merged", "--merge")
    before, after = plain.load_model(base), plain.load_model(tmp_path / "merged")
    for get_table in (type(before).get_input_embeddings, type(before).get_output_embeddings):
        is_changed = (get_table(before).weight != get_table(after).weight).any(1)
        assert is_changed.nonzero().view(-1).tolist() == [tiny.VOCABULARY_SIZE]


def test_lora_trains_fp32_router_in_bf16_run(tmp_path):
    model = families.save_model(tmp_path / "model", "glm4_moe", "text")
    outcome = complete_training("sft", model, tmp_path / "run", adapter={}, bf16=True, **ONE_STEP)
    expected = plain.compute_sft_loss(
        plain.load_model(model), plain.encode_episodes(model, tiny.make_rows("sft"))
    ).item()
    assert outcome.result.get_column("loss") == pytest.approx([expected], rel=0.1)
    assert any(weight.any() for name, weight in outcome.result.weights.items() if ".gate.lora_B" in name)
