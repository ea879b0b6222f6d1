"""Test that dialect selection is never implicit, and that YAML scalars keep their literal text."""

import json

import pytest

from dscompat import ConfigError
from tests import forked, tiny
from tests.cli.resolution import resolve_settings
from tests.cli.test_dry_run import dry_run  # noqa: F401

BASE_COMMAND = "sft --model m --dataset d"


@pytest.mark.parametrize("key", ["--model_type llama", "--overwrite_cache true", "--use_unsloth false"])
def test_ignored_key_selects_no_dialect(key):
    assert resolve_settings(f"{BASE_COMMAND} {key}") == resolve_settings(BASE_COMMAND)


@pytest.mark.parametrize(
    ("key", "dialect"),
    [("dataset_dir", "llamafactory"), ("cutoff_len", "llamafactory"), ("split_dataset_ratio", "swift")],
)
def test_ambiguous_command_is_rejected_unless_it_resumes_a_legacy_run(key, dialect, tmp_path):
    line = f"sft --model m --dataset {__file__} --{key} 8 --output_dir {tmp_path}"
    with pytest.raises(ConfigError, match=f"'{key}' is a key of .* --dialect {dialect}"):
        resolve_settings(line)
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1/manifest.json").write_text(
        json.dumps({"state": {"settings": {"earlier_meanings": False}}})
    )
    assert resolve_settings(f"{line} --resume_from_checkpoint true")["dialect"] == dialect


def test_run_logs_its_dialect_and_defaults(dry_run, caplog):  # noqa: F811
    dry_run()
    assert "the dialect is dscompat." in caplog.text
    dry_run(dialect="swift", weight_decay=0.5)
    (line,) = [line for line in caplog.messages if "the dialect is swift" in line]
    assert "lora_rank=8" in line and "learning_rate=0.0001" in line and "weight_decay" not in line


@pytest.mark.parametrize("text", ["1.10", "0123", "1e3", "0x1F", "12:30", "1_000", "2027-01-10", "no", "+5"])
def test_yaml_strings_keep_their_literal_text(text, tmp_path):
    (tmp_path / "run.yaml").write_text(f"output_dir: {text}\nrun_name: {text}\nenv:\n  NAME: {text}\n")
    settings = resolve_settings(f"sft {tmp_path}/run.yaml --model m --dataset d")
    assert settings["output_dir"] == settings["run_name"] == str(settings["env"]["NAME"]) == text


def test_yaml_numbers_are_decimal(tmp_path):
    (tmp_path / "run.yaml").write_text("max_steps: 0100\nseed: 089\nlr_scheduler_kwargs: {min_lr: 1e-6}\n")
    settings = resolve_settings(f"sft {tmp_path}/run.yaml --model m --dataset d")
    assert (settings["max_steps"], settings["seed"], settings["lr_scheduler_kwargs"]) == (100, 89, {"min_lr": 1e-6})


REWARD_WITH_FILES = """
import atexit, gzip, os
prefix = f"{os.path.dirname(__file__)}/rank{os.environ['RANK']}"
text_file, gzip_file = open(f"{prefix}.txt", "w"), gzip.open(f"{prefix}.gz", "wt")
atexit.register(text_file.write, "exit")

def score(completions):
    text_file.write("call ")
    gzip_file.write("call ")
    return list(map(len, completions))
"""


@pytest.mark.ranks
def test_reward_files_are_flushed_and_exit_handlers_run(models, tmp_path):
    import gzip

    (tmp_path / "code").mkdir()
    (tmp_path / "code/reward.py").write_text(REWARD_WITH_FILES)
    settings = {
        "dataset": tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("grpo")),
        "output_dir": tmp_path / "out",
    }
    settings |= {"reward": f"{tmp_path}/code/reward.py:score", "max_steps": 1, "max_completion_length": 2}
    forked.train("grpo", model=models(), nproc=2, **settings)
    for rank in range(2):
        assert (tmp_path / f"code/rank{rank}.txt").read_text() == "call exit"
        assert gzip.decompress((tmp_path / f"code/rank{rank}.gz").read_bytes()) == b"call "
