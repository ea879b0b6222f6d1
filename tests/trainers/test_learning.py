"""Test that each method learns, and that one method's output is a valid input to the next."""

import math
import shutil
from statistics import mean

import pytest

from tests import ranks, tiny
from tests.trainers import runs

pytestmark = pytest.mark.ranks

FAST_LEARNING = {
    "optim": "adamw_torch",
    "learning_rate": 0.02,
    "lr_scheduler_type": "constant",
    "micro_batch_size": 3,
    "max_steps": 25,
}


def train_and_evaluate(method, models, directory, **settings):
    trainer_kwargs = {"train_dataset": tiny.make_rows(method, 60), "eval_dataset": tiny.make_rows(method, 24, seed=1)}
    trainer_kwargs |= runs.get_auxiliary_models(method, models) | settings.pop("trainer_kwargs", {})
    return ranks.run(
        2,
        runs.train,
        method,
        models(),
        directory,
        trainer_kwargs=trainer_kwargs,
        eval_on_start=True,
        **FAST_LEARNING | settings,
    )


@pytest.mark.parametrize(
    ("method", "settings"), [("ppo", {"kl_coef": 0.0}), ("grpo", {"beta": 0.0, "baseline": "rloo"})]
)
def test_rl_increases_reward(method, settings, models, tmp_path):
    before, after = train_and_evaluate(method, models, tmp_path, **settings).get_column("eval_reward")
    assert after > before + 0.25


@pytest.mark.parametrize(("method", "factor"), [("gkd", 0.8), ("sft", 0.85), ("dpo", 0.5)])
def test_training_decreases_evaluation_loss(method, factor, models, tmp_path):
    before, after = train_and_evaluate(method, models, tmp_path).get_column("eval_loss")
    assert after < factor * before


def test_kto_separates_evaluation_rows(models, tmp_path):
    result = train_and_evaluate("kto", models, tmp_path)
    assert result.get_column("eval_rewards/chosen")[-1] > result.get_column("eval_rewards/rejected")[-1] + 0.5


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [{"r": 8}, None], ids=str)
def test_reward_model_separates_evaluation_rows_and_trains_policy(adapter, models, tmp_path):
    assert (
        train_and_evaluate("rm", models, tmp_path / "rm", adapter=adapter, save=True).get_column("eval_accuracy")[-1]
        > 0.9
    )
    rewards = {"reward_funcs": [str(tmp_path / "rm"), tiny.share_of_early_letters]}
    result = train_and_evaluate(
        "grpo", models, tmp_path / "grpo", trainer_kwargs=rewards, reward_weights=[1, 0], beta=0.0
    )
    before, after = result.get_column("eval_rewards/share_of_early_letters/mean")
    assert after > before + 0.1


@pytest.mark.parametrize("adapter", [{}, {"modules_to_save": ["lm_head"]}], ids=["lora", "with a copied head"])
@pytest.mark.slow
def test_continued_adapter_uses_initial_adapter_as_reference(adapter, models, tmp_path):
    train_and_evaluate("sft", models, tmp_path / "sft", adapter=adapter, save=True, max_steps=5)
    sft_directory = str(tmp_path / "sft")
    implicit = ranks.run(2, runs.train, "dpo", sft_directory, tmp_path / "implicit", save=True)
    explicit = ranks.run(
        2, runs.train, "dpo", sft_directory, tmp_path / "explicit", trainer_kwargs={"ref_model": sft_directory}
    )
    assert implicit.get_column("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    runs.assert_same_result(implicit, explicit)
    assert [path.name for path in (tmp_path / "implicit").rglob("*.safetensors")] == ["adapter_model.safetensors"]


@pytest.mark.parametrize("label", [True, False])
def test_kto_trains_with_single_label(label, models, tmp_path):
    rows = [{**row, "label": label} for row in tiny.make_rows("kto", 7)]
    result = ranks.run(
        2, runs.train, "kto", models(), tmp_path, trainer_kwargs={"train_dataset": rows}, pref_ftx=0.1, eval_steps=1
    )
    assert all(map(math.isfinite, result.get_column("loss") + result.get_column("eval_loss")))
    assert len(result.get_column("eval_loss")) == 3


def test_kto_converts_pairs_to_labeled_rows(models, tmp_path):
    pairs = tiny.make_rows("dpo", 6)
    sides = (("chosen", True), ("rejected", False))
    rows = [
        {"prompt": row["prompt"], "completion": row[side], "label": label} for row in pairs for side, label in sides
    ]
    paired = ranks.run(2, runs.train, "kto", models(), tmp_path / "a", trainer_kwargs={"train_dataset": pairs})
    runs.assert_same_result(
        paired, ranks.run(2, runs.train, "kto", models(), tmp_path / "b", trainer_kwargs={"train_dataset": rows}), 0
    )


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
def test_gkd_handles_truncated_completions_and_padded_teacher_vocabulary(mode, models, tmp_path):
    trainer_kwargs = {"teacher_model": models(seed=1, vocab_size=tiny.VOCABULARY_SIZE + 5)}
    losses = []
    for length in (20, 200):
        rows = [
            {
                "prompt": tiny.make_messages("user", "hello"),
                "completion": tiny.make_messages("assistant", "abcde" * 100),
            }
        ] * 3
        all_kwargs = {"train_dataset": rows, "eval_dataset": rows, **trainer_kwargs}
        settings = {"max_length": length, "truncation_mode": mode, "sft_alpha": 0.0, "lmbda": 0.0, "max_steps": 1}
        result = ranks.run(
            2, runs.train, "gkd", models(), tmp_path / str(length), trainer_kwargs=all_kwargs, **settings
        )
        losses.append(mean(result.get_column("loss") + result.get_column("eval_loss")))
    assert 0.5 < losses[1] / losses[0] < 2


def test_teacher_with_different_tokenizer_is_rejected(models, tmp_path):
    teacher = shutil.copytree(models(seed=1), tmp_path / "teacher")
    tiny.save_tokenizer(teacher, letters=tiny.LETTERS[::-1])
    assert "a different tokenizer" in ranks.run(
        2, runs.get_training_error, "gkd", models(), tmp_path / "out", trainer_kwargs={"teacher_model": teacher}
    )


@pytest.mark.parametrize("stage", [0, 3])
def test_missing_weight_is_rejected(stage, models, tmp_path):
    from safetensors.torch import load_file, save_file

    model = shutil.copytree(models(), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    assert "layers.1.mlp.up_proj" in ranks.run(
        2, runs.get_training_error, "sft", model, tmp_path / "out", deepspeed=runs.make_zero_config(stage)
    )


def train_from_objects(path, directory):
    import datasets
    import transformers

    trainer_kwargs = {"processing_class": transformers.AutoTokenizer.from_pretrained(path)}
    trainer_kwargs["train_dataset"] = datasets.Dataset.from_list(tiny.make_rows("dpo"))
    return runs.train(
        "dpo", transformers.AutoModelForCausalLM.from_pretrained(path), directory, trainer_kwargs=trainer_kwargs
    )


def test_loaded_objects_train_identically_to_paths(models, tmp_path):
    from_paths = ranks.run(2, runs.train, "dpo", models(), tmp_path / "named")
    runs.assert_same_result(from_paths, ranks.run(2, train_from_objects, models(), tmp_path / "objects"), 0)
