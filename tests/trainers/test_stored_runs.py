"""Resume sample runs of each stored format version, interrupted after step 1. Never regenerate the samples."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from dscompat._support.managed_directory import ManagedDirectory
from dscompat.trainers import SFTConfig
from dscompat.trainers.algorithms.sft import SFT
from dscompat.trainers.setup.stored_run import apply_stored_defaults
from tests import ranks, tiny
from tests.data import chat
from tests.data.chat import make_assistant_turn, make_user_turn
from tests.data.test_preprocessing import TEMPLATE
from tests.data.tokenizing import build_datasets
from tests.trainers import runs
from tests.trainers.attempts import attempt_training

SAMPLES = Path(__file__).parents[1] / "samples"
MODEL = str(SAMPLES / "tiny-llama")
SETTINGS = {
    "adapter": {"target_modules": ["v_proj"]}, "optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4,
    "save_strategy": "steps", "save_steps": 1, "micro_batch_size": 3,
}  # fmt: skip
METHOD_SETTINGS = {"dpo": {}, "ppo": {"log_completions": True}}
METHOD_SETTINGS["sft"] = {"streaming": True, "shuffle_buffer_size": 4, "early_stopping_patience": 5}


def read_logs(directory):
    return {path.name: list(map(json.loads, path.read_text().splitlines())) for path in directory.glob("*.jsonl")}


@pytest.mark.ranks
@pytest.mark.parametrize(("method", "version"), [("dpo", 1), ("ppo", 1), ("ppo", 2), ("sft", 2)])
def test_stored_run_resumes_like_uninterrupted_run(method, version, tmp_path):
    """Cover a stop between the two updates of step 2 (PPO, version 2), and a stream with a callback (SFT)."""
    sample, settings = SAMPLES / f"{method}-run-v{version}", SETTINGS | METHOD_SETTINGS[method]
    directory = shutil.copytree(sample, tmp_path / "stored")
    expected = ranks.run(2, runs.train, method, MODEL, tmp_path / "uninterrupted", **settings)
    runs.assert_same_result(
        expected, ranks.run(2, runs.train, method, MODEL, directory, **settings, resume_from_checkpoint=True)
    )
    stored_logs = read_logs(sample)
    assert "metrics.jsonl" in stored_logs
    for name, stored in stored_logs.items():
        assert read_logs(directory)[name][: len(stored)] == stored
        assert len(read_logs(directory)[name]) == len(read_logs(tmp_path / "uninterrupted")[name])


@pytest.mark.ranks
def test_version_1_checkpoint_rejects_changed_data_and_warns_of_unchecked_settings(tmp_path):
    settings = SETTINGS | {"resume_from_checkpoint": SAMPLES / "dpo-run-v1/checkpoint-1"}
    trainer_kwargs = {"train_dataset": tiny.make_rows("dpo", seed=5)}
    assert "other data" in attempt_training("dpo", MODEL, tmp_path, trainer_kwargs=trainer_kwargs, **settings).error
    outcome = attempt_training("dpo", MODEL, tmp_path, **settings | {"learning_rate": 3e-4})
    assert "from an earlier release" in outcome.log_text
    assert outcome.result.get_column("learning_rate") == pytest.approx([2e-4, 1e-4])


def test_stored_run_keeps_defaults_of_its_release():
    args = apply_stored_defaults(SFTConfig(resume_from_checkpoint=str(SAMPLES / "sft-run-v2/checkpoint-1")))
    rows = [{"messages": [make_user_turn("Q" * length), make_assistant_turn("A")]} for length in (3000, *[1] * 4)]
    datasets = build_datasets(rows, None, chat.build_tokenizer(TEMPLATE), SFT.get_spec(args), replace(args, val_size=2))
    assert (datasets.max_sample_length, len(datasets.train), len(datasets.eval)) == (1024, 3, 2)


def test_stored_directory_record_and_settings_are_readable():
    directory = SAMPLES / "ppo-run-v2"
    assert list(ManagedDirectory(directory).read_record()["files"]) == ["run_settings.json"]
    assert json.loads((directory / "run_settings.json").read_text())["settings"]["learning_rate"] == 1e-3
