"""Test that a signal or a recoverable error saves a checkpoint, from which the run resumes exactly."""

import functools
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from dscompat.distributed import signals
from tests import forked, ranks, tiny
from tests.rewards.service import run_reward_server
from tests.tiers import mark_slow
from tests.trainers import runs
from tests.trainers.attempts import ADAM, attempt_training, complete_training, list_checkpoint_steps

pytestmark = pytest.mark.ranks

NO_SAVE_SETTINGS = {"save_strategy": "no", "deepspeed": runs.make_zero_config(3), "micro_batch_size": 1, **ADAM}


def assert_resumes_exactly(method, model, directory, rank_count=2, **settings):
    expected = complete_training(method, model, directory / "uninterrupted", **settings).result
    resumed = complete_training(
        method, model, directory / "out", resume_from_checkpoint=True, size=rank_count, **settings
    ).result
    runs.assert_same_result(expected, resumed, tolerance=0 if rank_count == 2 else 1e-5)


def train_and_signal_at_forward(signal_number, forward_count, trainer):
    """Train, and send `signal_number` to rank 1 only, in its `forward_count`-th forward with gradients in step 2."""
    forwards = []

    def count_and_signal(*_):
        forwards.extend([1] * (trainer.state.global_step == 1 and torch.is_grad_enabled()))
        if len(forwards) == forward_count and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal_number)
            time.sleep(0.2)

    trainer.model.get_input_embeddings().register_forward_pre_hook(count_and_signal)
    with mock.patch.object(signals, "GRACE_PERIOD_SECONDS", 0):
        trainer.train()


def test_signal_within_update_saves_previous_update(models, tmp_path):
    settings = NO_SAVE_SETTINGS | {"adapter": {"lora_dropout": 0.3}, "disable_dropout": False}
    outcome = attempt_training(
        "dpo", models(), tmp_path / "out", functools.partial(train_and_signal_at_forward, signal.SIGHUP, 1), **settings
    )
    assert (outcome.exit_code, list_checkpoint_steps(tmp_path / "out")) == (129, [1])
    assert_resumes_exactly("dpo", models(), tmp_path, **settings)


@pytest.mark.parametrize("rank_count", [2, *mark_slow([1])])
def test_signal_within_step_saves_completed_updates(rank_count, models, tmp_path):
    train_and_signal = functools.partial(
        train_and_signal_at_forward, signal.SIGTERM, 4
    )  # in update 2: an update has 3 forwards
    outcome = attempt_training(
        "ppo", models(), tmp_path / "out", train_and_signal, log_completions=True, **NO_SAVE_SETTINGS
    )
    assert outcome.exit_code == 143
    assert "saved step 1 and a part of the next" in outcome.log_text
    assert_resumes_exactly("ppo", models(), tmp_path, rank_count, log_completions=True, **NO_SAVE_SETTINGS)
    logs = [(tmp_path / name / "completions.jsonl").read_text() for name in ("uninterrupted", "out")]
    assert logs[0] == logs[1]


def signal_and_sleep_in_step_3(completion_ids, trainer_state):
    if trainer_state.global_step == 2:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(120)
    return tiny.share_of_early_letters(completion_ids)


def train_with_short_grace_period(trainer):
    with mock.patch.object(signals, "GRACE_PERIOD_SECONDS", 0.2):
        trainer.train()


def test_signal_interrupts_slow_reward_function(models, tmp_path):
    start_time = time.monotonic()
    trainer_kwargs = {"reward_funcs": signal_and_sleep_in_step_3}
    outcome = attempt_training(
        "grpo",
        models(),
        tmp_path / "out",
        train_with_short_grace_period,
        trainer_kwargs=trainer_kwargs,
        **NO_SAVE_SETTINGS,
    )
    assert time.monotonic() - start_time < 60
    assert (outcome.exit_code, list_checkpoint_steps(tmp_path / "out")) == (143, [2])
    assert_resumes_exactly("grpo", models(), tmp_path, **NO_SAVE_SETTINGS)


def test_reward_service_failure_saves_completed_steps(models, tmp_path):
    with run_reward_server() as service:
        settings = NO_SAVE_SETTINGS | {
            "trainer_kwargs": {"reward_funcs": service.url, "eval_dataset": None},
            "reward_retries": 1,
        }

        def score_messages(body):
            return 200, {"scores": [len(set(text)) for text in body["messages"]]}

        service.reply = lambda body: score_messages(body) if len(service.requests) <= 4 else (503, {})
        outcome = attempt_training("ppo", models(), tmp_path / "out", **settings)
        assert "status 503" in outcome.error
        assert "saved step 2" in outcome.error
        service.reply = score_messages
        assert_resumes_exactly("ppo", models(), tmp_path, **settings)


def signal_during_export(trainer):
    trainer.train()
    save = trainer.processing_class.save_pretrained
    trainer.processing_class.save_pretrained = lambda path: (os.kill(os.getpid(), signal.SIGTERM), save(path))
    trainer.save_model()


def test_signal_during_save_model_lets_save_complete(models, tmp_path):
    assert (
        attempt_training("sft", models(), tmp_path / "out", signal_during_export, **NO_SAVE_SETTINGS).exit_code == 143
    )
    complete_training("sft", models(), tmp_path / "uninterrupted", **NO_SAVE_SETTINGS)
    saved = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("uninterrupted", "out")]
    assert saved[0] == saved[1]


def patch_slow_disk():
    from dscompat._adapter.checkpoint import files
    from dscompat.export import from_engine

    def add_delay(function):
        def call_after_delay(*args):
            time.sleep(5)
            return function(*args)

        return call_after_delay

    files.write_manifest = add_delay(files.write_manifest)
    from_engine._write_weights = add_delay(from_engine._write_weights)


def build_cli_settings(model, directory, **settings):
    rows = tiny.write_rows(directory / "rows.jsonl", tiny.make_rows("grpo"))
    defaults = {
        "method": "grpo",
        "model": model,
        "dataset": rows,
        "output_dir": directory / "out",
        "deepspeed": "zero3",
    }
    return defaults | {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4} | settings


@pytest.mark.slow
def test_save_may_exceed_ddp_timeout(models, tmp_path):
    (tmp_path / "r.py").write_text("def length(completions):\n    return list(map(len, completions))\n")
    settings = build_cli_settings(
        models(), tmp_path, reward=f"{tmp_path}/r.py:length", max_steps=1, nproc=2, ddp_timeout=4
    )
    forked.train(**settings, prepare=patch_slow_disk)
    assert (tmp_path / "out/model.safetensors").exists()


SLOW_REWARD = """
import pathlib, time

def slow(completions, trainer_state):
    if trainer_state.global_step == 2:
        pathlib.Path(__file__).with_name("sleeping").touch()
        time.sleep(600)
    return [len(str(completion)) for completion in completions]
"""


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["torchrun", "closed terminal"])
def test_torchrun_termination_or_terminal_hangup_saves_checkpoint(scenario, models, tmp_path):
    (tmp_path / "r.py").write_text(SLOW_REWARD)
    flags = forked.build_flags(**build_cli_settings(models(), tmp_path, reward=f"{tmp_path}/r.py:slow", max_steps=9))
    bin_directory = Path(sys.executable).parent
    master_fd, slave_fd = pty.openpty()
    if scenario == "torchrun":
        launcher = [
            bin_directory / "torchrun",
            "--nproc-per-node=2",
            f"--master-port={ranks.find_free_port()}",
            "-m",
            "dscompat",
        ]
        process = subprocess.Popen([*launcher, "train", *flags])
    else:
        command = [sys.executable, "-m", "dscompat", "train", "--nproc=2", *flags]
        process = subprocess.Popen(command, preexec_fn=functools.partial(os.login_tty, slave_fd))
    try:
        deadline = time.monotonic() + 200
        while not (tmp_path / "sleeping").exists():
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.1)
        if scenario == "torchrun":
            process.terminate()
        os.close(master_fd)
        assert process.wait(25) != 0
    finally:
        process.kill()
        os.close(slave_fd)
    assert list_checkpoint_steps(tmp_path / "out") == [2]
