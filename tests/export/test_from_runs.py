"""A checkpoint exports to the same files that `save_model` writes, and can be loaded as a model."""

import shutil

import pytest
import torch
import torch.distributed as dist
import transformers

import dscompat
from tests import ranks, tiny
from tests.export import exporting
from tests.export.exporting import (
    assert_same_logits,
    assert_same_tensors,
    compute_logits,
    get_export_error,
    load_model,
    run_export,
)
from tests.tiers import mark_slow
from tests.trainers import runs

pytestmark = pytest.mark.ranks

ONE_STEP = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1, "micro_batch_size": 3, "learning_rate": 0.5}
RANDOM_INIT = {"init_lora_weights": False}
PATTERNS = {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"v_proj": 2}}
TIED = {"tie_word_embeddings": True}
# Each case has the method, the model type, the config overrides and the LoRA settings.
DEFAULT_CASES = {
    "sft-tied": ("sft", "llama", TIED, None),
    "sft-experts": ("sft", "mixtral", {"num_local_experts": 12}, None),
    "sft-experts-lora": ("sft", "qwen3_moe", {}, RANDOM_INIT),
    "rm": ("rm", "llama", {}, None),
    "rm-lora": ("rm", "llama", {}, RANDOM_INIT),
    "dpo-patterns": ("dpo", "llama", {}, RANDOM_INIT | PATTERNS),
    "kto-conv1d-dora": ("kto", "gpt2", {}, RANDOM_INIT | {"use_dora": True}),
    "ppo": ("ppo", "llama", {}, None),
    "grpo-tied-targets": ("grpo", "llama", TIED, RANDOM_INIT | {"target_modules": ["embed_tokens", "lm_head"]}),
    "gkd-saved-head": ("gkd", "llama", TIED, RANDOM_INIT | {"modules_to_save": ["lm_head", "norm"]}),
}
SLOW_CASES = {
    f"{method}-{model_type}-{'lora' if adapter else 'all'}": (method, model_type, {}, adapter)
    for method, model_type in [("ppo", "gpt2"), ("rm", "mixtral"), ("dpo", "qwen3_moe"), ("sft", "gpt_neox")]
    for adapter in (None, RANDOM_INIT)
}
CASES = DEFAULT_CASES | SLOW_CASES
STACKS = [None, *mark_slow(["0.16.3+transformers-4.57"])]


def train_and_save(method, model, directory, **settings):
    runs.train(method, model, directory / "run", save=True, **ONE_STEP | settings)
    return directory / "run" / "checkpoint-1"


def assert_export_matches_saved_model(method, model, directory, base=None, **settings):
    checkpoint = train_and_save(method, model, directory, **settings)
    if dist.get_rank() != 0:
        return
    saved, classifier = directory / "run", method == "rm"
    isolated = shutil.copytree(checkpoint, directory / "isolated")  # the export must not read the run directory
    run_export(isolated, directory / "out", "--max_shard_size", "5KB")
    assert_same_tensors(directory / "out", saved)
    assert_same_logits(load_model(directory / "out", classifier), load_model(saved, classifier))
    assert (directory / "out" / "value_head.safetensors").is_file() == (method == "ppo")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (directory / "out" / name).read_bytes() == (saved / name).read_bytes()

    # Simulate a legacy checkpoint, whose manifest has no model metadata.
    exporting.rewrite_manifest(checkpoint, lambda manifest: manifest["state"].pop("model"))
    run_export(checkpoint, directory / "legacy", "--model", base or model)
    assert_same_tensors(directory / "legacy", saved)
    assert_same_logits(load_model(directory / "legacy", classifier), load_model(saved, classifier))

    if not (saved / "adapter_config.json").is_file():
        assert (directory / "out" / "model.safetensors.index.json").is_file()
        return
    for source in (isolated, saved):
        merged = directory / f"merged-{source.name}"
        run_export(source, merged, "--merge", "--dtype", "float32")
        assert not (merged / "adapter_config.json").exists()
        assert (merged / "value_head.safetensors").is_file() == (method == "ppo")
        assert_same_logits(load_model(merged, classifier), load_model(saved, classifier))


@pytest.mark.parametrize("cell", STACKS)
@pytest.mark.parametrize("case", [*DEFAULT_CASES, *mark_slow(SLOW_CASES)])
def test_checkpoint_export_matches_saved_model(case, cell, models, tmp_path):
    method, model_type, changes, adapter = CASES[case]
    trainer_kwargs = runs.get_auxiliary_models(method, models, model_type)
    ranks.run(
        2,
        assert_export_matches_saved_model,
        method,
        models(model_type, **changes),
        tmp_path,
        adapter=adapter,
        trainer_kwargs=trainer_kwargs,
        cell=cell,
    )


def test_continued_adapter_exports_without_reference_adapter(models, tmp_path):
    initial_adapter = exporting.save_random_adapter(
        models(), tmp_path / "start", modules_to_save=["norm"], task_type="CAUSAL_LM"
    )
    ranks.run(2, assert_export_matches_saved_model, "dpo", str(initial_adapter), tmp_path, base=models())
    assert "dscompat_reference" in (tmp_path / "isolated" / "manifest.json").read_text()


@pytest.mark.parametrize("method", ["sft", "rm"])
def test_legacy_adapter_checkpoint_needs_only_base_and_scale(method, models, tmp_path):
    adapter = {"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 3}, "modules_to_save": ["norm"]}
    checkpoint = ranks.run(2, train_and_save, method, models(), tmp_path, adapter=RANDOM_INIT | adapter)
    exporting.rewrite_manifest(checkpoint, lambda manifest: manifest["state"].pop("model"))
    run_export(checkpoint, tmp_path / "out", "--model", models(), "--lora_alpha", "8", "--use_rslora")
    assert_same_logits(load_model(tmp_path / "out", method == "rm"), load_model(tmp_path / "run", method == "rm"))


def test_legacy_checkpoint_rejects_base_with_more_layers(models, tmp_path):
    checkpoint = ranks.run(2, train_and_save, "sft", models(), tmp_path)
    exporting.rewrite_manifest(checkpoint, lambda manifest: manifest["state"].pop("model"))
    error = get_export_error(checkpoint, tmp_path / "out", "--model", models(num_hidden_layers=3))
    assert "had no weight 'model.layers.2." in error


def test_bf16_checkpoint_exports_bf16_or_fp32_master_weights(models, tmp_path):
    checkpoint = ranks.run(2, train_and_save, "sft", models(), tmp_path, bf16=True)
    run_export(checkpoint, tmp_path / "half")
    assert_same_tensors(tmp_path / "half", tmp_path / "run")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "half").dtype == torch.bfloat16

    run_export(checkpoint, tmp_path / "full", "--dtype", "fp32")
    half, full = (exporting.read_tensors(tmp_path / name)["lm_head.weight"] for name in ("half", "full"))
    assert torch.equal(full.bfloat16(), half)
    assert not torch.equal(full, half.float())


def train_partly_frozen(base, directory):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.model.layers[0].requires_grad_(False)
    model.get_input_embeddings().requires_grad_(False)
    return train_and_save("sft", model, directory)


def test_frozen_weights_are_read_from_matching_base(models, tmp_path):
    base = shutil.copytree(models(), tmp_path / "base")
    checkpoint = ranks.run(2, train_partly_frozen, str(base), tmp_path)
    run_export(checkpoint, tmp_path / "out")
    assert_same_tensors(tmp_path / "out", tmp_path / "run")

    moved = base.rename(tmp_path / "moved")
    assert "Pass its new path as --model" in get_export_error(checkpoint, tmp_path / "again")
    assert "differs" in get_export_error(checkpoint, tmp_path / "again", "--model", models(seed=1))
    run_export(checkpoint, tmp_path / "again", "--model", moved)
    assert_same_tensors(tmp_path / "again", tmp_path / "run")


def train_adapter_and_norm(base, directory):
    import peft

    model = peft.get_peft_model(load_model(base), runs.make_lora_config(**RANDOM_INIT), adapter_name="mine")
    model.get_base_model().model.norm.requires_grad_(True)
    trainer = runs.build_trainer("sft", model, directory, **ONE_STEP, deepspeed=runs.make_zero_config(1))
    trainer.train()
    return compute_logits(trainer.model.eval())


def test_base_weights_trained_with_adapter_require_merge(models, tmp_path):
    expected = ranks.run(2, train_adapter_and_norm, models(), tmp_path / "run")
    checkpoint = tmp_path / "run" / "checkpoint-1"
    assert "Export it with --merge" in get_export_error(checkpoint, tmp_path / "out")
    run_export(checkpoint, tmp_path / "out", "--merge")
    torch.testing.assert_close(compute_logits(load_model(tmp_path / "out")), expected, atol=2e-5, rtol=1e-4)


def test_checkpoint_stores_chat_template_but_no_hub_token(models, tmp_path):
    base = shutil.copytree(models(), tmp_path / "base")
    template = tmp_path / "template.jinja"
    template.write_text("." + tiny.TEMPLATE)
    settings = {"model_init_kwargs": {"token": "hf_verysecret"}, "chat_template_path": str(template)}
    checkpoint = ranks.run(2, train_and_save, "sft", str(base), tmp_path, **settings)
    assert not [path for path in checkpoint.iterdir() if b"verysecret" in path.read_bytes()]
    shutil.rmtree(base)  # the export does not need the base, because all weights were trained
    run_export(checkpoint, tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template.read_text()
    assert "needs neither" in get_export_error(checkpoint, tmp_path / "other", "--lora_alpha", "8")


def test_model_only_checkpoint_is_cast_on_export(models, tmp_path):
    checkpoint = ranks.run(2, train_and_save, "ppo", models(), tmp_path, save_only_model=True)
    assert "nothing to merge" in run_export(checkpoint, tmp_path / "out", "--merge", "--dtype", "bfloat16")
    expected = {name: tensor.bfloat16() for name, tensor in exporting.read_tensors(checkpoint).items()}
    torch.testing.assert_close(exporting.read_tensors(tmp_path / "out"), expected, atol=0, rtol=0)


def train_one_step(method, model, directory, **trainer_kwargs):
    return runs.train(method, model, directory, max_steps=1, micro_batch_size=3, trainer_kwargs=trainer_kwargs)


def test_checkpoints_load_as_policy_reference_and_reward(models, tmp_path):
    policy = ranks.run(2, train_and_save, "sft", models(), tmp_path / "sft", adapter=RANDOM_INIT)
    reference = ranks.run(2, train_and_save, "sft", models(seed=1), tmp_path / "reference")
    reward = ranks.run(2, train_and_save, "rm", models(), tmp_path / "rm")
    results = []
    for name, to_path in (("checkpoints", str), ("saved", lambda checkpoint: str(checkpoint.parent))):
        trainer_kwargs = {"ref_model": to_path(reference), "reward_funcs": to_path(reward)}
        results.append(ranks.run(2, train_one_step, "grpo", to_path(policy), tmp_path / name, **trainer_kwargs))
    runs.assert_same_result(*results, tolerance=1e-7)


def get_lora_alpha_or_error(model, directory):
    try:
        return runs.build_trainer("sft", model, directory).model.active_peft_config.lora_alpha
    except dscompat.CompatError as error:
        return str(error)


def test_legacy_checkpoint_loads_as_adapter_with_base_and_scale(tmp_path):
    base = str(exporting.SAMPLES / "tiny-llama")
    run_directory = shutil.copytree(exporting.SAMPLES / "dpo-run-v1", tmp_path / "run")
    checkpoint = str(run_directory / "checkpoint-1")
    assert f"dscompat export {checkpoint} OUT --model BASE" in ranks.run(
        2, get_lora_alpha_or_error, checkpoint, tmp_path / "new"
    )
    assert "--lora_alpha" in ranks.run(2, get_lora_alpha_or_error, (base, checkpoint), tmp_path / "new")
    for alpha in (8, 5):  # the cache must not return the adapter of the first alpha
        runs.make_lora_config(target_modules=["v_proj"], lora_alpha=alpha).save_pretrained(run_directory)
        assert ranks.run(2, get_lora_alpha_or_error, (base, checkpoint), tmp_path / "new") == alpha


def test_custom_model_code_is_exported_and_requires_trust(models, tmp_path):
    base = exporting.add_custom_code(shutil.copytree(models(), tmp_path / "base"))
    trusted = {"trust_remote_code": True}
    checkpoint = ranks.run(2, train_and_save, "sft", str(base), tmp_path, model_init_kwargs=trusted)
    shutil.rmtree(base)
    assert "pass --trust_remote_code" in get_export_error(checkpoint, tmp_path / "out")
    run_export(checkpoint, tmp_path / "out", "--trust_remote_code")
    assert_same_tensors(tmp_path / "out", tmp_path / "run")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", **trusted)
    assert type(model).__name__ == "CustomForCausalLM"
