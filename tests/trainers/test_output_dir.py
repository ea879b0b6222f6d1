"""Test that a run deletes only files that it wrote, and only after their replacements are on disk."""

import functools
import json
import os
import re
import shutil
import signal
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest

from dscompat import CompatError, ConfigError
from dscompat.trainers.output import directory_checks
from tests import forked, tiny
from tests.trainers import runs
from tests.trainers.attempts import ADAM, attempt_training, complete_training, hash_files, list_checkpoint_steps

USER_FILES = (
    "checkpoint-best/weights.safetensors",
    "checkpoint-notes.txt",
    "checkpoint-9/results.txt",
    "checkpoint-1/evaluation.txt",
    ".checkpoint-7.partial/notes.txt",
    "training_plan.png",
    "model_best.safetensors",
    "README.md",
)


@pytest.fixture(scope="module")
def finished_run(models, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    complete_training("sft", models(), directory, max_steps=4)
    return directory


@pytest.fixture
def previous_run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "out")


def write_user_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"the user's {name}")


def read_logged_steps(directory):
    return [entry["step"] for entry in forked.read_metrics(directory) if "loss" in entry]


@pytest.mark.ranks
@pytest.mark.parametrize("overwrite", [True, False])
def test_output_dir_equal_to_base_model_is_rejected(overwrite, models, tmp_path):
    model = shutil.copytree(models(), tmp_path / "model")
    original_contents = sorted(model.rglob("*"))
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("sft"))
    settings = {"method": "sft", "model": model, "dataset": rows, "lora_rank": 4}
    message = forked.train_expecting_error(**settings, output_dir=model, overwrite_output_dir=overwrite)
    assert "an input of this run" in message
    assert "overwrite_output_dir" not in message
    assert sorted(model.rglob("*")) == original_contents


@pytest.mark.ranks
def test_output_dir_containing_any_input_is_rejected(previous_run, models, tmp_path):
    shutil.copytree(models(seed=1), previous_run / "other")
    (previous_run / "reward.py").write_text("def length(completions):\n    return list(map(len, completions))\n")
    (previous_run / "template.jinja").write_text(tiny.TEMPLATE)
    rows = tiny.write_rows(previous_run / "rows.jsonl", tiny.make_rows("sft"))
    original_contents = hash_files(previous_run)
    for method, model, settings in (
        ("sft", str(previous_run / "checkpoint-2"), {}),
        ("sft", models(), {"trainer_kwargs": {"eval_dataset": rows}}),
        ("sft", models(), {"chat_template_path": previous_run / "template.jinja"}),
        ("dpo", models(), {"trainer_kwargs": {"ref_model": previous_run / "other"}}),
        ("gkd", models(), {"trainer_kwargs": {"teacher_model": previous_run / "other"}}),
        ("grpo", models(), {"trainer_kwargs": {"reward_funcs": f"{previous_run}/reward.py:length"}}),
    ):
        assert (
            "an input of this run"
            in attempt_training(method, model, previous_run, overwrite_output_dir=True, **settings).error
        )
    assert hash_files(previous_run) == original_contents


def test_overlap_check_resolves_symlinks(tmp_path):
    write_user_files(tmp_path, "model/model.safetensors", "out/real.safetensors", "data/rows.jsonl")
    model, data = tmp_path / "model", tmp_path / "data"
    (tmp_path / "alias").symlink_to(model)
    (tmp_path / "linking").mkdir()
    (tmp_path / "linking/model.safetensors").symlink_to(model / "model.safetensors")
    (tmp_path / "linked_model").mkdir()
    (tmp_path / "linked_model/model.safetensors").symlink_to(tmp_path / "out/real.safetensors")
    for directory, inputs, relation, overlapping_path in (
        (tmp_path / "alias", [model], "is", model),
        (model / "sub" / "..", [tmp_path / "alias"], "is", tmp_path / "alias"),
        (tmp_path, [model], "contains", model),
        (tmp_path / "out", [tmp_path / "linked_model"], "contains", tmp_path / "linked_model"),
        (tmp_path / "linking", [model], "links to", model),
        (data / "run", [], "is inside", data),
    ):
        message = f"output_dir {directory} {relation} {overlapping_path}, which is an input of this run"
        with pytest.raises(ConfigError, match=re.escape(message)):
            directory_checks.check_no_input_overlap(directory, inputs, [data])
    directory_checks.check_no_input_overlap(model / "tuned", [model], [data])
    directory_checks.check_no_input_overlap(tmp_path / "model-2", [model], [data])


def save_to_directory(directory, trainer):
    trainer.save_model(directory)


@pytest.mark.ranks
def test_save_model_preserves_base_model_and_unmanaged_model(models, tmp_path):
    base = shutil.copytree(models(), tmp_path / "base")
    other = shutil.copytree(models(seed=1), tmp_path / "other")
    original_contents = hash_files(other)
    assert (
        "an input"
        in attempt_training("sft", str(base), tmp_path / "a", functools.partial(save_to_directory, base)).error
    )
    outcome = complete_training(
        "sft", str(base), tmp_path / "b", functools.partial(save_to_directory, other), adapter={}
    )
    assert set(original_contents.values()) <= set(hash_files(other).values())
    assert "It is kept as" in outcome.log_text
    assert not (other / "model.safetensors").exists()


@pytest.mark.ranks
def test_overwrite_preserves_user_files(previous_run, models):
    write_user_files(previous_run, *USER_FILES)
    shutil.copytree(previous_run / "checkpoint-2", previous_run / "checkpoint-100")
    copied_contents = hash_files(previous_run / "checkpoint-100")
    complete_training(
        "sft", models(), previous_run, adapter={}, max_steps=2, overwrite_output_dir=True, save_total_limit=1
    )
    assert [(previous_run / name).read_text() for name in USER_FILES] == [f"the user's {name}" for name in USER_FILES]
    assert hash_files(previous_run / "checkpoint-100") == copied_contents
    assert (list_checkpoint_steps(previous_run), read_logged_steps(previous_run)) == ([2], [1, 2])
    assert not list(previous_run.rglob("model.safetensors"))  # the previous run's weights would shadow the adapter


@pytest.mark.ranks
def test_conflicting_user_files_are_renamed(previous_run, models):
    (previous_run / "checkpoint-4/manifest.json").unlink()
    write_user_files(previous_run, "model.safetensors", "config.json", "metrics.jsonl")
    user_digests = [hash_files(previous_run)[name] for name in ("model.safetensors", "config.json", "metrics.jsonl")]
    user_digests += hash_files(previous_run / "checkpoint-4").values()
    outcome = complete_training("sft", models(), previous_run, max_steps=4, resume_from_checkpoint=True)
    assert "after step 3" in outcome.log_text
    assert list_checkpoint_steps(previous_run) == [1, 2, 3, 4]
    assert set(user_digests) <= set(hash_files(previous_run).values())


def crash_in_step_2(trainer):
    prepare = trainer._prepare_step

    def prepare_or_crash(step_index):
        if step_index == 2:
            raise CompatError("crashed")
        return prepare(step_index)

    trainer._prepare_step = prepare_or_crash
    trainer.train()


@pytest.mark.ranks
def test_crashed_overwrite_preserves_previous_run(previous_run, models):
    original_contents = hash_files(previous_run)
    rerun = {"overwrite_output_dir": True, "save_steps": 100, "learning_rate": 0.5}
    assert attempt_training("sft", models(), previous_run, crash_in_step_2, **rerun).error == "crashed"
    assert read_logged_steps(previous_run) == [1]
    changed = {name for name, digest in original_contents.items() if hash_files(previous_run).get(name) != digest}
    assert changed == {"metrics.jsonl", "run_settings.json"}
    complete_training("sft", models(), previous_run, max_steps=5, resume_from_checkpoint=previous_run / "checkpoint-3")
    assert (list_checkpoint_steps(previous_run), read_logged_steps(previous_run)) == ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5])


@pytest.mark.ranks
def test_pruning_keeps_valid_checkpoint_instead_of_corrupt_one(previous_run, models):
    for step in (1, 3):
        shutil.rmtree(previous_run / f"checkpoint-{step}")
    shard = previous_run / "checkpoint-4/rank0-0.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    complete_training(
        "sft", models(), previous_run, max_steps=6, save_steps=6, save_total_limit=2, resume_from_checkpoint=True
    )
    assert list_checkpoint_steps(previous_run) == [2, 6]


@pytest.mark.ranks
def test_abandoned_checkpoint_is_kept_but_not_resumed(previous_run, models):
    complete_training("sft", models(), previous_run, max_steps=2, resume_from_checkpoint=previous_run / "checkpoint-1")
    assert list_checkpoint_steps(previous_run) == [1, 2, 3, 4]
    assert (
        "checkpoint-2, after"
        in complete_training("sft", models(), previous_run, max_steps=3, resume_from_checkpoint=True).log_text
    )


@pytest.mark.ranks
def test_pruning_removes_only_recorded_model_only_checkpoints(models, tmp_path):
    write_user_files(tmp_path, "checkpoint-0/model.safetensors")
    complete_training("sft", models(), tmp_path, save_only_model=True, save_total_limit=1, overwrite_output_dir=True)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-0", "checkpoint-3"]


def train_with_free_bytes(free_bytes, trainer):
    with mock.patch("shutil.disk_usage", return_value=shutil.disk_usage("/")._replace(free=free_bytes)):
        trainer.train()


@pytest.mark.ranks
def test_disk_space_check_counts_all_retained_checkpoints(models, tmp_path):
    complete_training("sft", models(), tmp_path / "one", max_steps=1, **ADAM)
    checkpoint_bytes = sum(path.stat().st_size for path in (tmp_path / "one/checkpoint-1").glob("*.safetensors"))
    train_on_small_disk = functools.partial(train_with_free_bytes, 3 * checkpoint_bytes)
    assert (
        "6 checkpoints"
        in attempt_training("sft", models(), tmp_path / "a", train_on_small_disk, max_steps=6, **ADAM).error
    )
    complete_training("sft", models(), tmp_path / "b", train_on_small_disk, max_steps=6, save_total_limit=1, **ADAM)


def suspend_in_step_2():
    from dscompat.trainers.trainer import Trainer

    prepare = Trainer._prepare_step

    def prepare_or_suspend(self, step_index):
        if step_index == 2:
            runs.wait_for_save(self)
            os.kill(os.getpid(), signal.SIGSTOP)
        return prepare(self, step_index)

    Trainer._prepare_step = prepare_or_suspend


@pytest.mark.ranks
def test_output_dir_is_locked_until_process_exits(models, tmp_path):
    directory = tmp_path / "out"
    settings = {
        "method": "sft",
        "model": models(),
        "dataset": tiny.write_rows(tmp_path / "r.jsonl", tiny.make_rows("sft")),
    }
    settings |= {"output_dir": directory, "max_steps": 3, "save_steps": 1, "logging_steps": 1}
    first_run = forked.Command("train", *forked.build_flags(**settings), prepare=suspend_in_step_2)
    try:
        first_run.wait_until(lambda: (directory / "checkpoint-1").exists())
        assert f"process {first_run.process.pid}" in forked.train_expecting_error(**settings, overwrite_output_dir=True)
        assert "in use by another run" in attempt_training("sft", models(), directory, overwrite_output_dir=True).error
    finally:
        first_run.kill()
    forked.train(**settings, resume_from_checkpoint=True)
    assert read_logged_steps(directory) == [1, 2, 3]


@pytest.mark.ranks
def test_run_settings_file_records_settings_and_versions(finished_run, models):
    saved = json.loads(Path(finished_run, "run_settings.json").read_text())
    assert (saved["format_version"], saved["trainer"], saved["models"]) == (1, "SFTTrainer", {"policy": models()})
    assert (saved["settings"]["max_steps"], saved["deepspeed"]["zero_optimization"]["stage"]) == (4, 2)
    assert saved["versions"]["torch"] == metadata.version("torch")
    assert "deepspeed" in saved["versions"]
