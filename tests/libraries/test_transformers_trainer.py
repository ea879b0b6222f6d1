"""Test the repairs to transformers' Trainer, loader and savers, and resuming from the Trainer's checkpoints."""

import json
from functools import partial

import pytest
import torch
import torch.distributed as dist

import dscompat
from dscompat.export.from_checkpoint import export_checkpoint
from dscompat.export.inputs import ExportSettings
from dscompat.shims import unwrapped_training
from dscompat.shims.patching import registry
from dscompat.shims.zero3 import sharded_init
from tests import ranks, tiny
from tests.contract import models as contract_models
from tests.gradients import repairs
from tests.libraries import trainer_runs
from tests.tiers import mark_slow
from tests.trainers import plain, runs

pytestmark = pytest.mark.ranks


def load_model(directory, **options):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(directory, **options)


def clip_at_max_grad_norm(model_directory, directory):
    model = load_model(model_directory)
    model(**{key: torch.tensor([value]) for key, value in trainer_runs.ROWS[0].items()}).loss.backward()
    norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9))
    assert norm > 1.1
    for max_grad_norm, expected in ((0.2, 0.2), (0.0, norm)):
        assert trainer_runs.measure_update(model_directory, directory, max_grad_norm) == pytest.approx(expected, 1e-3)
    with registry.restrict_repairs(repairs.list_fault_ids_except("trainer-clipping-ignored")):
        assert trainer_runs.measure_update(model_directory, directory, 0.2) > 0.9


def test_trainer_clips_at_max_grad_norm(models, tmp_path):
    ranks.run(2, clip_at_max_grad_norm, models(), tmp_path)


def save_while_sharded(model_directory, directory):
    import peft
    from safetensors.torch import load_file

    directory /= str(dist.get_rank())
    full_model, peft_model = (
        load_model(model_directory),
        peft.get_peft_model(load_model(model_directory), runs.make_lora_config()),
    )
    engines = [
        unwrapped_training.initialize_engine(
            model, contract_models.build_config(3), optimizer=contract_models.create_sgd(model)
        )
        for model in (full_model, peft_model)
    ]
    for action in (
        partial(full_model.save_pretrained, directory),
        partial(peft_model.save_pretrained, directory),
        peft_model.merge_and_unload,
    ):
        with pytest.raises(dscompat.ModelError, match="sharded, so it would see empty tensors"):
            action()
    with dscompat.gather_params(engines[1]):
        peft_model.save_pretrained(directory / "gathered")
    with registry.restrict_repairs(repairs.list_fault_ids_except("saved-while-sharded")):
        peft_model.save_pretrained(directory / "bare")
    sizes = [
        {tensor.numel() > 0 for tensor in load_file(directory / name / "adapter_model.safetensors").values()}
        for name in ("gathered", "bare")
    ]
    assert sizes == [{True}, {False}]


def test_saving_sharded_weights_raises_model_error(models, tmp_path):
    ranks.run(2, save_while_sharded, models(), tmp_path)


def load_with_larger_vocabulary(model_directory):
    def load_sharded():
        with sharded_init.set_transformers_config(contract_models.build_config(3)):
            return load_model(model_directory, vocab_size=tiny.VOCABULARY_SIZE + 3, ignore_mismatched_sizes=True)

    model, expected = load_sharded(), load_model(model_directory)
    with dscompat.gather_params(model.parameters()):
        torch.testing.assert_close(model.model.layers.state_dict(), expected.model.layers.state_dict())
        assert model.lm_head.weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.2)
    with registry.restrict_repairs(repairs.list_fault_ids_except("mismatched-sizes-loaded")):
        try:
            load_sharded()
        except RuntimeError as error:  # on the rank that reads the values
            return str(error)
    return None


def test_mismatched_sizes_are_ignored(models):
    assert "size mismatch" in ranks.run(1, load_with_larger_vocabulary, models())


SETTINGS = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1, "max_steps": 4, "max_grad_norm": 1.0}
SETTINGS |= {"optim": "adamw_torch", "lr_scheduler_type": "linear"}
ROW = {"prompt": tiny.make_messages("user", "abc"), "completion": tiny.make_messages("assistant", "defg")}


def train_with_transformers(model_directory, directory, stage, uses_lora):
    """Return the final weights of a run that saves after 2 of its 4 steps."""
    import peft

    (episode,) = plain.encode_episodes(model_directory, [ROW])
    rows = [{"input_ids": episode.prompt + episode.ids, "labels": [-100] * len(episode.prompt) + episode.ids}] * 12
    adapt = (
        partial(peft.get_peft_model, peft_config=runs.make_lora_config(task_type="CAUSAL_LM"))
        if uses_lora
        else lambda model: model
    )
    config = contract_models.build_config(stage)
    torch.manual_seed(0)
    options = {"adapt": adapt, "rows": rows, "save_strategy": "steps", "save_steps": 2, **SETTINGS}
    with trainer_runs.create_trainer(model_directory, directory, config, **options) as trainer:
        trainer.train()
        return dscompat.full_state_dict(trainer.deepspeed, trainable_only=True)


def resume_with_dscompat(model_directory, directory, checkpoint, uses_lora):
    arguments = {"train_dataset": [ROW] * 12, "eval_dataset": None}
    trainer = runs.build_trainer(
        "sft",
        model_directory,
        directory,
        trainer_kwargs=arguments,
        adapter={} if uses_lora else None,
        deepspeed=runs.make_zero_config(2),
        **SETTINGS,
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    assert [entry["step"] for entry in trainer.state.log_history if "loss" in entry] == [3, 4]
    return {name.removeprefix("model."): value for name, value in runs.gather_weights(trainer).items()}


def read_initial_weights(checkpoint, model_directory, directory):
    import transformers

    arguments = {"train_dataset": [ROW] * 12, "eval_dataset": None}
    arguments["processing_class"] = transformers.AutoTokenizer.from_pretrained(model_directory)
    trainer = runs.build_trainer("sft", checkpoint, directory, trainer_kwargs=arguments)
    return {name.removeprefix("model."): value for name, value in runs.gather_weights(trainer).items()}


@pytest.mark.parametrize(
    ("stage", "uses_lora", "cell"),
    [(3, False, None), (3, True, None), *mark_slow([(2, False, "0.14.5"), (3, True, "0.16.3"), (0, False, None)])],
)
def test_transformers_checkpoint_resumes_and_exports(stage, uses_lora, cell, models, tmp_path):
    import peft

    expected = ranks.run(2, train_with_transformers, models(), tmp_path / "transformers", stage, uses_lora, cell=cell)
    checkpoint = str(tmp_path / "transformers/checkpoint-2")
    resumed = ranks.run(1, resume_with_dscompat, models(), tmp_path / "dscompat", checkpoint, uses_lora)
    torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=0)

    last_checkpoint = tmp_path / "transformers/checkpoint-4"
    settings = (
        ExportSettings() if (last_checkpoint / "config.json").exists() or uses_lora else ExportSettings(base=models())
    )
    export_checkpoint(last_checkpoint / "global_step4", tmp_path / "out", settings)
    model = (
        peft.PeftModel.from_pretrained(load_model(models()), tmp_path / "out")
        if uses_lora
        else load_model(tmp_path / "out")
    )
    torch.testing.assert_close({name: model.state_dict()[name] for name in expected}, expected)
    if not uses_lora:
        initial_weights = ranks.run(1, read_initial_weights, str(last_checkpoint), models(), tmp_path / "next")
        torch.testing.assert_close(initial_weights, expected)


def compute_first_reward(model_directory, reward_directory, directory):
    result = runs.train(
        "grpo", model_directory, directory, trainer_kwargs={"reward_funcs": reward_directory}, max_steps=1
    )
    return result.get_column("reward")[0]


def test_openrlhf_reward_model_normalizes_rewards(models, tmp_path):
    import shutil

    reward = shutil.copytree(models(classifier=True), tmp_path / "reward")
    config = {
        key: value for key, value in json.loads((reward / "config.json").read_text()).items() if "label" not in key
    }
    config |= {"architectures": ["RewardModel"], "normalize_reward": True, "mean": 0.5, "std": 2.0}
    (reward / "config.json").write_text(json.dumps(config))
    raw, normalized = (
        ranks.run(1, compute_first_reward, models(), str(reward_directory), tmp_path / name)
        for name, reward_directory in (("raw", models(classifier=True)), ("normalized", reward))
    )
    assert normalized == pytest.approx((raw - 0.5) / 2, abs=1e-5)
