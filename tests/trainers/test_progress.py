"""Test that progress is counted in rows, and that only comparable evaluations rank checkpoints."""

import functools
import math
import os
import random
import signal
import tracemalloc

import pytest
import torch
import transformers

from dscompat.trainers.output import jsonl
from tests import ranks, tiny
from tests.export import exporting
from tests.tiers import mark_slow
from tests.trainers import runs
from tests.trainers.attempts import attempt_training, complete_training, list_checkpoint_steps
from tests.trainers.test_best_model import OVERFITTING

ROW_COUNT = 22


class SimulatedKillError(Exception):
    """Simulates SIGKILL: `train` exits without saving."""


def run_segment(model, directory, kill_after, should_evaluate, **settings):
    """Return the row indices by step index, the log, the best step, and the weights if the run has ended."""
    trainer = runs.build_trainer("sft", model, directory, **settings)
    prepare, rows_by_step = trainer._algorithm_class.prepare, {}

    def record_rows(algorithm, samples, step):
        if step.training:
            if len(rows_by_step) == kill_after:
                raise SimulatedKillError
            local_batches = runs.gather_from_ranks([sample.index for sample in samples])
            rows_by_step[step.index] = [index for local_batch in local_batches for index in local_batch]
        return prepare(algorithm, samples, step)

    weights = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer._algorithm_class, "prepare", record_rows)
        try:
            trainer.train()
            weights = runs.gather_weights(trainer)
        except SimulatedKillError:
            pass
    if should_evaluate:  # these rows have a much lower loss than the evaluation set
        trainer.evaluate([{"prompt": "a", "completion": "<end>"}, *tiny.make_rows("sft", 1)])
    return rows_by_step, trainer.state.log_history, trainer.state.best_global_step, weights


@pytest.mark.ranks
@pytest.mark.parametrize("seed", [0, 1, 2, *mark_slow(range(3, 20))])
def test_random_kills_and_resumes_train_each_row_once_per_epoch(seed, models, tmp_path):
    rng = random.Random(seed)
    keeps_batch_size = seed % 3 == 0
    common = {
        "trainer_kwargs": {"train_dataset": tiny.make_rows("sft", ROW_COUNT)},
        "max_steps": -1,
        "num_train_epochs": 2,
        "warmup_steps": 3,
        "save_strategy": "steps",
        "save_steps": 1,
        "eval_strategy": "epoch",
        "load_best_model_at_end": True,
    }

    def run_with_layout(directory, rank_count, batch_size, kill_after=None, should_evaluate=False, **settings):
        layout = {"micro_batch_size": batch_size // rank_count, "gradient_accumulation_steps": 1}
        layout["deepspeed"] = runs.make_zero_config(rng.choice([0, 2, 3]))
        return ranks.run(
            rank_count, run_segment, models(), directory, kill_after, should_evaluate, **common | layout | settings
        )

    expected_rows, expected_log, expected_best, expected_weights = run_with_layout(tmp_path / "uninterrupted", 1, 4)
    directory, rows_by_step, weights = tmp_path / "run", {}, None
    run_with_layout(directory, 2, 6, rng.randint(1, 3), seed=1)  # another run, which the next one overwrites
    settings = {"overwrite_output_dir": True}
    while weights is None:
        batch_size = 4 if keeps_batch_size or not rows_by_step else rng.choice([2, 4, 6, 10])
        segment = run_with_layout(
            directory, rng.choice([1, 2]), batch_size, rng.randint(2, 5), rng.random() < 0.5, **settings
        )
        rows, log, best_step, weights = segment
        rows_by_step |= rows
        settings = {"resume_from_checkpoint": True}

    order, expected_order = (
        [row for step in sorted(by_step) for row in by_step[step]] for by_step in (rows_by_step, expected_rows)
    )
    assert order == expected_order and sorted(order) == sorted([*range(ROW_COUNT)] * 2)
    rates, expected_rates = (
        {entry["step"]: entry["learning_rate"] for entry in entries if "learning_rate" in entry}
        for entries in (log, expected_log)
    )
    rate_by_position = [expected_rates[step] for step in expected_rows for _ in expected_rows[step]]
    position = 0
    for step in sorted(rows_by_step):
        assert rates[step] == pytest.approx(rate_by_position[position]), step
        position += len(rows_by_step[step])
    scheduled = [entry for entry in log if "evaluation_series" in entry]
    assert [entry["epoch"] for entry in scheduled] == [1, 2]
    assert best_step == min(scheduled, key=lambda entry: entry["eval_loss"])["step"]
    if keeps_batch_size:
        assert best_step == expected_best
        torch.testing.assert_close(weights, expected_weights, atol=1e-5, rtol=0)


@pytest.mark.ranks
@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_online_methods_rank_checkpoints_by_eval_reward(method, models, tmp_path):
    settings = {"eval_steps": 1, "learning_rate": 0.3, "load_best_model_at_end": True, "early_stopping_patience": 9}
    outcome = complete_training(method, models(), tmp_path, **settings)
    assert outcome.state.best_metric == max(outcome.result.get_column("eval_reward"))


def train_and_evaluate_on_training_rows(trainer):
    trainer.train()
    trainer.save_model()
    assert trainer.evaluate(tiny.make_rows("sft", 6))["eval_loss"] < trainer.state.best_metric


@pytest.mark.ranks
def test_evaluation_on_other_dataset_does_not_rank_checkpoints(models, tmp_path):
    settings = OVERFITTING | {"load_best_model_at_end": True}
    first = complete_training("sft", models(), tmp_path, train_and_evaluate_on_training_rows, **settings)
    second = complete_training("sft", models(), tmp_path, resume_from_checkpoint=True, **settings)
    assert second.state.best_model_checkpoint == first.state.best_model_checkpoint != str(tmp_path / "checkpoint-8")

    trainer_kwargs = settings["trainer_kwargs"] | {"eval_dataset": tiny.make_rows("sft", 5, seed=7)}
    third = complete_training(
        "sft", models(), tmp_path, resume_from_checkpoint=True, **settings | {"trainer_kwargs": trainer_kwargs}
    )
    assert third.state.best_metric == third.result.get_column("eval_loss")[-1] > first.state.best_metric


class ActionCallback(transformers.TrainerCallback):
    """Calls `action` on the last rank at `event`, once `step` steps are done."""

    def __init__(self, event, step, action):
        def act(args, state, control, **kwargs):
            if state.global_step == step and args.process_index == args.world_size - 1:
                action()

        setattr(self, event, act)


def train_with_action(event, step, action, trainer):
    trainer.add_callback(ActionCallback(event, step, action))
    trainer.train()


def send_sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def raise_value_error():
    raise ValueError("callback failed")


@pytest.fixture(scope="module")
def early_stopped_run(models, tmp_path_factory):
    directory = tmp_path_factory.mktemp("early")
    settings = OVERFITTING | {"load_best_model_at_end": True, "early_stopping_patience": 1}
    outcome = complete_training("sft", models(), directory, **settings)
    assert outcome.state.best_global_step < outcome.state.global_step < 8
    return directory, settings, outcome


@pytest.mark.ranks
def test_resume_after_early_stop_restores_best_model(early_stopped_run, models):
    directory, settings, first = early_stopped_run
    resumed = complete_training("sft", models(), directory, resume_from_checkpoint=True, **settings)
    assert resumed.state.global_step == first.state.global_step
    torch.testing.assert_close(resumed.result.weights, first.result.weights, atol=0, rtol=0)


@pytest.mark.ranks
@pytest.mark.parametrize("event", ["on_evaluate", "on_train_end"])
def test_signal_after_last_step_saves_best_model(event, early_stopped_run, models, tmp_path):
    directory, settings, first = early_stopped_run
    act = functools.partial(train_with_action, event, first.state.global_step, send_sigterm)
    assert attempt_training("sft", models(), tmp_path, act, **settings).exit_code == 128 + signal.SIGTERM
    exporting.assert_same_tensors(tmp_path, directory)


@pytest.mark.ranks
@pytest.mark.parametrize(("method", "adapter"), [("sft", None), ("sft", {}), ("ppo", {})])
def test_best_model_is_loaded_with_save_only_model(method, adapter, models, tmp_path):
    settings = {
        "adapter": adapter,
        "eval_steps": 1,
        "load_best_model_at_end": True,
        "deepspeed": runs.make_zero_config(3),
    }
    settings |= {"metric_for_best_model": "runtime" if method == "ppo" else "loss", "greater_is_better": True}
    outcome = complete_training(method, models(), tmp_path, save_only_model=True, **settings)
    assert method == "ppo" or outcome.state.best_global_step == 1
    exporting.assert_same_tensors(tmp_path, outcome.state.best_model_checkpoint)


def stop_before_first_step(trainer):
    train_with_action("on_step_begin", 0, raise_value_error, trainer)


@pytest.mark.ranks
def test_resume_rejects_checkpoint_of_overwritten_run(models, tmp_path):
    complete_training("sft", models(), tmp_path)
    assert attempt_training("sft", models(), tmp_path, stop_before_first_step, overwrite_output_dir=True).error
    assert "was overwritten" in attempt_training("sft", models(), tmp_path, resume_from_checkpoint=True).error


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("event", "saved_step"), [("on_substep_end", 1), ("on_pre_optimizer_step", 1), ("on_optimizer_step", 2)]
)
def test_callback_error_within_update_saves_checkpoint(event, saved_step, models, tmp_path):
    settings = {"micro_batch_size": 1, "save_strategy": "no"}
    outcome = attempt_training(
        "sft", models(), tmp_path / "run", functools.partial(train_with_action, event, 1, raise_value_error), **settings
    )
    assert "ValueError: callback failed" in outcome.error and list_checkpoint_steps(tmp_path / "run") == [saved_step]
    resumed = complete_training("sft", models(), tmp_path / "run", resume_from_checkpoint=True, **settings)
    runs.assert_same_result(
        complete_training("sft", models(), tmp_path / "uninterrupted", **settings).result, resumed.result, tolerance=0
    )


def train_with_trl_config(model, directory):
    import trl

    from dscompat.trainers import GRPOTrainer

    sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "steps_per_generation": 2, "num_iterations": 2}
    intervals = {"max_steps": 10, "warmup_steps": 2, "save_steps": 8, "logging_steps": 4}
    config = trl.GRPOConfig(directory, use_cpu=True, bf16=False, max_completion_length=4, **sizes, **intervals)
    trainer = GRPOTrainer(model, tiny.share_of_early_letters, config, train_dataset=tiny.make_rows("grpo"))
    trainer.train()
    return runs.get_engine(trainer).global_step, runs.collect_result(trainer).get_column("learning_rate")


@pytest.mark.ranks
def test_trl_config_intervals_count_optimizer_steps(models, tmp_path):
    pytest.importorskip("trl")
    update_count, rates = ranks.run(1, train_with_trl_config, models(), str(tmp_path))
    schedule = [1e-6 * min(step / 2, (10 - step) / 8) for step in range(10)]
    assert update_count == 10 and list_checkpoint_steps(tmp_path) == [2, 3]
    assert rates == pytest.approx([math.fsum(part) / len(part) for part in (schedule[:4], schedule[4:8], schedule[8:])])


def train_and_get_learning_rates(model, directory, scheduler):
    trainer = runs.build_trainer(
        "sft", model, directory, adapter={}, loraplus_lr_ratio=16, deepspeed={"scheduler": scheduler}
    )
    trainer.train()
    return [group["lr"] for group in runs.get_engine(trainer).torch_optimizer.param_groups]


@pytest.mark.ranks
def test_deepspeed_scheduler_preserves_learning_rate_ratio(models, tmp_path):
    params = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
    rates = ranks.run(1, train_and_get_learning_rates, models(), tmp_path / "a", {"type": "WarmupLR", "params": params})
    assert rates == pytest.approx([0.05, 0.8])
    with pytest.raises(pytest.fail.Exception, match="ConfigError: DeepSpeed's OneCycle"):
        ranks.run(1, train_and_get_learning_rates, models(), tmp_path / "b", {"type": "OneCycle", "params": {}})


def test_log_truncation_does_not_load_file_into_memory(tmp_path):
    path = tmp_path / "run" / jsonl.COMPLETIONS_FILE
    path.parent.mkdir()
    jsonl.append_entries(path, [{"step": step, "completion": "a" * 1000} for step in range(2000)])
    tracemalloc.start()
    assert jsonl.is_run_log(path)
    jsonl.truncate_after_step(path, 1499, tmp_path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(path.read_text().splitlines()) == 1500 and peak_bytes < path.stat().st_size / 2
