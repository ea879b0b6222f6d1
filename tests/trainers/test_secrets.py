"""Test that output contains no secrets, and no terminal escape codes from user input."""

import pytest

from tests import forked, tiny
from tests.rewards.service import run_reward_server

ESCAPE_CODES = "\x1b[2J\x1b]0;owned\x07"


@pytest.mark.ranks
def test_output_contains_no_secrets_or_escape_codes(models, tmp_path):
    rows = [{"prompt": f"hello{ESCAPE_CODES}"}, *tiny.make_rows("grpo", 3)]
    with run_reward_server() as service:
        service.reply = lambda body: (200, {"scores": [len(text) for text in body["messages"]]})
        settings = {
            "method": "ppo",
            "model": models(),
            "dataset": tiny.write_rows(tmp_path / f"rows{ESCAPE_CODES}.jsonl", rows),
            "output_dir": tmp_path / f"out{ESCAPE_CODES}",
            "reward": service.url.replace("//", "//me:s3cret@") + "/score?key=s3cret",
            "model_init_kwargs": {"token": "hf_s3cret"},
            "report_to": ["wandb", "tensorboard"],
            "lora_rank": 2,
            "max_steps": 1,
            "max_completion_length": 4,
            "log_completions": True,
        }
        output = forked.train(**settings, dry_run=True) + forked.train(**settings)
        assert service.requests
    assert "s3cret" not in output
    assert "\x1b[2J" not in output
    assert "\x07" not in output
    files = [path for path in settings["output_dir"].rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files)
    assert [path for path in files if b"s3cret" in path.read_bytes()] == []
