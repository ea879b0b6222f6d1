"""Inject faults, and check that the run reports the cause, stops all ranks and leaves its checkpoints intact."""

import functools
import os
import resource
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytest

from tests import forked, tiny
from tests.trainers import runs
from tests.trainers.kill_harness import KillHarness

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def harness(models, tmp_path_factory):
    return KillHarness(models(), tmp_path_factory.mktemp("harness"))


@pytest.fixture
def run_settings(harness, request):
    """Return the settings of a run whose outputs must equal those of the uninterrupted run."""
    return {**harness.settings, "output_dir": harness.directory / request.node.name}


def assert_resumes(harness, run_settings):
    output = forked.train(resume_from_checkpoint=True, **run_settings)
    assert harness.read_outputs(run_settings["output_dir"].name) == harness.read_outputs("uninterrupted")
    return output


def install_step_hook(step_index, action, rank="1"):
    """Patch Trainer so that `rank` calls `action(trainer)` at the start of step `step_index`. Use it as `prepare`."""
    from dscompat.trainers.trainer import Trainer

    prepare = Trainer._prepare_step

    def prepare_with_action(self, step):
        if step == step_index and rank in (os.environ["RANK"], "all"):
            action(self)
        return prepare(self, step)

    Trainer._prepare_step = prepare_with_action


def make_step_hook(*args):
    return functools.partial(install_step_hook, *args)


def test_killed_run_resumes_exactly(harness, request):
    seeds = [1, 2, 0, *range(3, 100)] if request.config.getoption("--slow") else [1, 2]
    interrupted_save_count = sum(map(harness.kill_and_resume, seeds))
    print(f"{interrupted_save_count} of {len(seeds)} kills interrupted a save")
    assert interrupted_save_count >= (50 if len(seeds) == 100 else 1)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_signal_saves_checkpoint_and_exits(signal_number, harness, run_settings):
    command = forked.Command(
        "train", *forked.build_flags(**run_settings | {"save_steps": 100}), prepare=make_step_hook(3, pause_training)
    )
    command.wait_until(lambda: (run_settings["output_dir"] / "paused").exists())
    (os.killpg if signal_number == signal.SIGINT else os.kill)(command.process.pid, signal_number)
    assert command.wait(30) in (130, 143)
    assert "saved step 3" in command.output
    assert_resumes(harness, run_settings)


def pause_training(trainer):
    Path(trainer.args.output_dir, "paused").touch()
    time.sleep(1)


def raise_error(trainer):
    raise ValueError("on purpose")


def test_exception_on_one_rank_is_reported_once(harness, run_settings):
    command = forked.Command("train", *forked.build_flags(**run_settings), prepare=make_step_hook(3, raise_error))
    command.wait_until(lambda: (run_settings["output_dir"] / "checkpoint-2").exists())
    assert command.wait(30) == 1
    assert command.output.count("Traceback") == 1
    assert "rank 1 failed" in command.output
    assert command.output.strip().endswith("ValueError: on purpose")
    assert_resumes(harness, run_settings)


def run_extra_forward(trainer):
    import torch

    trainer.model(torch.tensor([[7, 8]]))


def test_extra_forward_on_one_rank_is_reported(harness, run_settings):
    message = forked.train_expecting_error(**run_settings, prepare=make_step_hook(3, run_extra_forward))
    assert "diverged" in message
    assert "rank 1 is at a forward of the policy (step 3)" in message
    assert_resumes(harness, run_settings)


def suspend_process(trainer):
    os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("rank", [1, 0])
@pytest.mark.slow
def test_suspended_rank_is_reported_and_can_continue(rank, harness, run_settings):
    arguments = forked.build_flags(**run_settings, stall_seconds=3, ddp_timeout=180_000_000)
    command = forked.Command("train", *arguments, prepare=make_step_hook(4, suspend_process, str(rank)))
    command.wait_until(lambda: f"rank {rank} does not respond" in command.output, 60)
    assert f"rank {1 - rank} has not advanced" in command.output
    assert "step 4" in command.output
    assert "in checked_barrier" in command.output
    command.ranks[rank].resume()
    assert command.wait() == 0
    assert harness.read_outputs(run_settings["output_dir"].name) == harness.read_outputs("uninterrupted")


def advance_slowly(trainer):
    for _ in range(18):
        trainer._context.watchdog.record_progress()
        time.sleep(0.5)


@pytest.mark.slow
def test_slow_step_is_distinguished_from_stall(run_settings):
    output = forked.train(**run_settings | {"max_steps": 4}, stall_seconds=3, prepare=make_step_hook(4, advance_slowly))
    assert "rank 1 is still advancing, at step 4" in output


def fill_disk(trainer):
    runs.wait_for_save(trainer)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_full_disk_during_save_is_reported(harness, run_settings):
    message = forked.train_expecting_error(**run_settings, prepare=make_step_hook(3, fill_disk))
    assert "checkpoint-3 failed" in message
    assert "File too large" in message
    assert_resumes(harness, run_settings)


def mock_full_disk():
    mock.patch("shutil.disk_usage", return_value=shutil.disk_usage("/")._replace(free=1000)).start()


def test_insufficient_disk_space_fails_before_first_update(run_settings):
    assert "of free disk space" in forked.train_expecting_error(**run_settings, prepare=mock_full_disk)
    assert not (run_settings["output_dir"] / "metrics.jsonl").exists()


def test_unwritable_output_directory_is_rejected(run_settings, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot be written" in forked.train_expecting_error(**run_settings | {"output_dir": tmp_path / "file/out"})


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])], ids=["cut", "altered"]
)
def test_corrupt_checkpoint_is_reported_and_skipped(corrupt_bytes, harness, run_settings):
    directory = shutil.copytree(harness.directory / "uninterrupted", run_settings["output_dir"])
    shard = directory / "checkpoint-8/rank1-0.safetensors"
    shard.write_bytes(corrupt_bytes(shard.read_bytes()))
    assert f"{shard} is damaged" in forked.train_expecting_error(**run_settings, resume_from_checkpoint=shard.parent)
    assert f"skipping a checkpoint: {shard} is damaged" in assert_resumes(harness, run_settings)


def test_resume_never_silently_restarts(harness, run_settings, models):
    assert "no checkpoint to resume from" in forked.train_expecting_error(**run_settings, resume_from_checkpoint=True)
    shutil.copytree(harness.directory / "uninterrupted", run_settings["output_dir"], dirs_exist_ok=True)
    assert "another model" in forked.train_expecting_error(
        **run_settings | {"model": models("gpt2")}, resume_from_checkpoint=True
    )
    assert "other data" in forked.train_expecting_error(**run_settings, max_samples=9, resume_from_checkpoint=True)
    assert "already contains" in forked.train_expecting_error(**run_settings)
    assert harness.read_outputs(run_settings["output_dir"].name) == harness.read_outputs("uninterrupted")


def test_save_only_model_warns_that_run_cannot_resume(run_settings):
    assert "cannot resume" in forked.train(**run_settings | {"max_steps": 1}, save_only_model=True)
    assert (run_settings["output_dir"] / "checkpoint-1/model.safetensors").exists()


def inject_infinite_loss(token):
    from dscompat.trainers.algorithms.dpo import DPO

    compute_loss = DPO.compute_loss

    def compute_infinite_loss(self, examples):
        totals, has_token = compute_loss(self, examples), any(token in example.prompt for example in examples)
        return {
            name: total._replace(sum=total.sum + (float("inf") if has_token else 0)) for name, total in totals.items()
        }

    DPO.compute_loss = compute_infinite_loss


def test_nonfinite_loss_does_not_update_weights(run_settings, models, tmp_path):
    from safetensors.torch import load_file

    rows = tiny.make_rows("dpo", 4)
    rows[2]["prompt"] = tiny.make_messages("user", "?")
    settings = run_settings | {
        "dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "per_device_train_batch_size": 1,
    }
    settings |= {"gradient_accumulation_steps": 2, "save_only_model": True}
    message = forked.train_expecting_error(
        **settings, prepare=functools.partial(inject_infinite_loss, tiny.VOCABULARY_SIZE - 1)
    )
    assert "5 updates in a row" in message
    assert f"on {tmp_path}/rows.jsonl, line 3." in message
    saved, initial = (
        load_file(Path(directory, "model.safetensors"))
        for directory in (run_settings["output_dir"] / "checkpoint-4", models())
    )
    assert all(saved[name].equal(initial[name]) for name in initial)


def trigger_out_of_memory(trainer):
    import torch

    torch.empty(2**50)


def test_out_of_memory_error_names_settings_to_lower(run_settings):
    assert "Lower per_device_train_batch_size" in forked.train_expecting_error(
        **run_settings, prepare=make_step_hook(2, trigger_out_of_memory)
    )


def break_evaluation(first_failing_step):
    from dscompat import CompatError
    from dscompat.trainers.algorithms.dpo import DPO

    prepare = DPO.prepare

    def prepare_or_fail(self, examples, step):
        if not step.training and step.index >= first_failing_step:
            raise CompatError("evaluation is broken")
        return prepare(self, examples, step)

    DPO.prepare = prepare_or_fail


@pytest.mark.parametrize(
    ("first_failing_step", "expected_checkpoints"), [(0, []), (6, ["checkpoint-6"])], ids=["at once", "later"]
)
def test_evaluation_failure_saves_completed_steps(first_failing_step, expected_checkpoints, harness, run_settings):
    settings = run_settings | {"eval_dataset": run_settings["dataset"], "eval_steps": 3, "save_steps": 100}
    assert "evaluation is broken" in forked.train_expecting_error(
        **settings, prepare=functools.partial(break_evaluation, first_failing_step)
    )
    assert [path.name for path in run_settings["output_dir"].glob("checkpoint-*")] == expected_checkpoints


def disable_preflight():
    from dscompat.trainers import trainer

    mock.patch.object(trainer, "run_preflight", return_value=None).start()


def test_preflight_does_not_change_result(harness, run_settings):
    forked.train(**run_settings, prepare=disable_preflight)
    assert harness.read_outputs(run_settings["output_dir"].name) == harness.read_outputs("uninterrupted")
