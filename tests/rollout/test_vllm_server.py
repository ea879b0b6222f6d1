"""Test that an unmodified `vllm serve` samples from the latest weights, and that a run saves when it fails."""

import os
import signal
import sys
from functools import partial
from unittest import mock

import pytest
import torch

from dscompat.rollout.vllm.client import VllmClient
from dscompat.shims.release import get_installed_version, is_in_range
from tests import ranks
from tests.rollout import with_vllm
from tests.rollout.with_vllm import SIZES, assert_in_sync
from tests.trainers import attempts, plain, runs

pytestmark = with_vllm.needs_vllm
LOGP_DIFFERENCE = "sampling/sampling_logp_difference/mean"


def train_with_server(method, model, directory, url, **settings):
    return with_vllm.train_on_ranks(method, model, directory, use_vllm=True, vllm_server_base_url=url, **settings)


@pytest.fixture(scope="module")
def model(models):
    return models(**SIZES)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with with_vllm.run_server(
        model, tmp_path_factory.mktemp("server") / "log", *with_vllm.build_nccl_flags()
    ) as url_and_process:
        yield url_and_process


@pytest.fixture(scope="module")
def file_transfer_server(model, tmp_path_factory):
    flags = ["--enable-lora", "--logprobs-mode", "processed_logprobs"]
    with with_vllm.run_server(model, tmp_path_factory.mktemp("server") / "log", *flags) as url_and_process:
        yield url_and_process


@pytest.mark.ranks
@pytest.mark.parametrize(("method", "stage"), [("grpo", 0), ("grpo", 1), ("grpo", 3), ("ppo", 2), ("gkd", 3)])
def test_weights_sync_for_method_and_zero_stage(method, stage, model, models, server, tmp_path):
    settings = {"deepspeed": runs.make_zero_config(stage), "temperature": 0.8, "move_model_batches": 4}
    if method == "gkd":
        settings |= {"trainer_kwargs": {"teacher_model": models(seed=1, **SIZES)}, "lmbda": 0.9}
    outcome = train_with_server(method, model, tmp_path, server[0], **settings)
    assert_in_sync(outcome, model, tmp_path, updates_per_step=2 if method == "ppo" else 1)
    differences = outcome[0].result.get_column(LOGP_DIFFERENCE)
    assert len(differences) == 4 and max(differences) < 1e-3


def pop_sent_byte_count():
    from tests.rollout.gloo_for_nccl import GlooCommunicator

    byte_count, GlooCommunicator.bytes_sent = sum(GlooCommunicator.bytes_sent), ()
    return byte_count


@pytest.mark.ranks
def test_merged_lora_sends_only_changed_layers_if_server_accepts_partial_updates(model, server, tmp_path):
    ranks.run(2, pop_sent_byte_count)
    settings = {"adapter": {"target_modules": ["q_proj"]}, "learning_rate": 1.0, "deepspeed": runs.make_zero_config(3)}
    outcome = train_with_server("grpo", model, tmp_path, server[0], vllm_group_port=ranks.find_free_port(), **settings)
    assert_in_sync(outcome, model, tmp_path)
    sizes = {name: weight.nbytes for name, weight in plain.load_model(model).state_dict().items()}
    attention_bytes = sum(size for name, size in sizes.items() if "self_attn" in name)
    total_bytes = sum(sizes.values())
    assert ranks.run(2, pop_sent_byte_count) == total_bytes + 3 * (
        attention_bytes if is_in_range("0-0.34.99", get_installed_version("vllm")) else total_bytes
    )


@pytest.mark.ranks
def test_file_transfer_syncs_full_weights_then_adapter(model, file_transfer_server, tmp_path):
    """Start the second run while the server still has the first run's weights."""
    url, _ = file_transfer_server
    full = train_with_server("grpo", model, tmp_path / "full", url + "/v1/", temperature=0.8, move_model_batches=3)
    assert_in_sync(full, model, tmp_path / "full", 0.8)
    assert "through files" in full[0].log_text

    port = url.rpartition(":")[2]
    address = {"use_vllm": True, "vllm_server_host": "127.0.0.1", "vllm_server_port": port}
    lora = with_vllm.train_on_ranks("grpo", model, tmp_path / "lora", adapter={}, vllm_enable_lora=True, **address)
    assert_in_sync(lora, model, tmp_path / "lora")
    assert not list(tmp_path.glob("*/.dscompat/vllm"))

    attempt, _ = train_with_server("grpo", model, tmp_path / "filtered", url, top_p=0.9)
    assert "Start it without --logprobs-mode" in attempt.error


def run_without_vllm(*args, **settings):
    """Train with every import of vllm failing, as on a Python version for which vLLM has no build."""
    blocked_modules = {name: None for name in ("vllm", *sys.modules) if name.partition(".")[0] == "vllm"}
    with mock.patch.dict(sys.modules, blocked_modules), mock.patch("tests.rollout.gloo_for_nccl.install"):
        return with_vllm.train_and_record(*args, **settings)


@pytest.mark.ranks
def test_trainer_does_not_require_vllm_package(model, server, tmp_path):
    outcome = ranks.run(2, run_without_vllm, "grpo", model, tmp_path, use_vllm=True, vllm_server_base_url=server[0])
    assert_in_sync(outcome, model, tmp_path)
    assert "For NCCL, install vLLM in the trainer's environment" in outcome[0].log_text
    assert len(outcome[0].result.get_column(LOGP_DIFFERENCE)) == 4


@pytest.mark.ranks
def test_unfinished_update_of_killed_run_is_closed(model, server, tmp_path):
    VllmClient(server[0], 60).post("/start_weight_update")
    assert_in_sync(train_with_server("grpo", model, tmp_path, server[0]), model, tmp_path)


@pytest.mark.ranks
def test_resumed_run_matches_uninterrupted_run(model, server, tmp_path):
    uninterrupted, _ = train_with_server("grpo", model, tmp_path / "uninterrupted", server[0], save_only_model=False)
    checkpoint = str(tmp_path / "uninterrupted/checkpoint-2")
    resumed, _ = train_with_server(
        "grpo", model, tmp_path / "resumed", server[0], save_only_model=False, resume_from_checkpoint=checkpoint
    )
    torch.testing.assert_close(resumed.result.weights, uninterrupted.result.weights, atol=1e-4, rtol=0)


@pytest.mark.ranks
def test_skipped_weight_sync_stops_training(model, server, tmp_path):
    attempt, _ = train_with_server("grpo", model, tmp_path, server[0], prepare=with_vllm.skip_later_syncs)
    assert "does not hold the policy's weights" in attempt.error


@pytest.mark.ranks
def test_async_rollouts_use_previous_step_weights(model, server, tmp_path):
    attempt, exchanges = train_with_server("grpo", model, tmp_path, server[0], max_staleness=1)
    assert attempt.result.get_column("sampling/updates_behind") == [0, 1, 1, 1]
    checkpoints = {0: model, 1: tmp_path / "checkpoint-1", 2: tmp_path / "checkpoint-2"}
    assert with_vllm.compute_max_logp_difference(exchanges, checkpoints) < 2e-4
    assert len(exchanges) == 4 * runs.ROWS_PER_UPDATE


@pytest.mark.ranks
def test_weights_update_during_pending_requests(model, server, tmp_path):
    settings = {"max_staleness": 3, "max_steps": 8, "max_completion_length": 100, "save_strategy": "no"}
    attempt, _ = train_with_server("grpo", model, tmp_path, server[0], learning_rate=0.01, **settings)
    assert attempt.result.get_column("sampling/updates_behind") == [0, 1, 2, 3, 3, 3, 3, 3]


@pytest.mark.ranks
def test_server_with_different_model_is_rejected(models, server, tmp_path):
    attempt, _ = train_with_server("grpo", models(**SIZES, num_hidden_layers=1), tmp_path, server[0])
    assert "serves another model" in attempt.error and "num_hidden_layers is 2" in attempt.error


@pytest.mark.ranks
def test_server_startup_timeout_is_reported_without_password(model, tmp_path):
    url = f"http://user:hunter2@127.0.0.1:{ranks.find_free_port()}"
    attempt, _ = train_with_server("grpo", model, tmp_path, url, vllm_server_timeout=1.5)
    assert "was not ready within 1.5 s" in attempt.error
    assert "hunter2" not in attempt.error + attempt.log_text


def inject_before_third_call(method, action, trainer):
    """Call `action(trainer)` on rank 0 just before the third call of the generator's `method`."""
    generator = runs.get_generator(trainer)
    original = getattr(generator, method)
    calls = []

    def call_with_action(argument):
        calls.append(argument)
        if len(calls) == 3 and torch.distributed.get_rank() == 0:
            action(trainer)
        return original(argument)

    setattr(generator, method, call_with_action)


def send_signal(process_group, signal_number, trainer):
    os.killpg(process_group, signal_number)


def corrupt_weight_names(trainer):
    weights = runs.get_weight_reader(trainer)
    iter_buckets = weights.iter_buckets
    weights.iter_buckets = lambda **options: (
        {f"no.{name}": value for name, value in bucket.items()} for bucket in iter_buckets(**options)
    )


def assert_saved_and_resumes(attempt, message, model, directory, url=None):
    assert message in attempt.error and "saved step 2" in attempt.error
    assert attempts.list_checkpoint_steps(directory) == [2]
    if url is not None:
        resumed, _ = train_with_server(
            "grpo", model, directory, url, resume_from_checkpoint=True, save_only_model=False
        )
        assert resumed.state.global_step == 4
        assert max(resumed.result.get_column(LOGP_DIFFERENCE)) < 1e-3


FAILURE_SETTINGS = {"save_only_model": False, "save_strategy": "no", "vllm_server_timeout": 4}


@pytest.mark.ranks
def test_failed_update_saves_checkpoint_and_server_stays_usable(model, server, tmp_path):
    prepare = partial(inject_before_third_call, "update_weights", corrupt_weight_names)
    attempt, _ = train_with_server("grpo", model, tmp_path, server[0], prepare=prepare, **FAILURE_SETTINGS)
    assert_saved_and_resumes(attempt, "Updating vLLM's weights failed", model, tmp_path, server[0])


@pytest.mark.ranks
def test_server_timeout_saves_checkpoint(model, server, tmp_path):
    url, process = server
    prepare = partial(inject_before_third_call, "generate", partial(send_signal, process.pid, signal.SIGSTOP))
    try:
        attempt, _ = train_with_server("grpo", model, tmp_path, url, prepare=prepare, **FAILURE_SETTINGS)
    finally:
        os.killpg(process.pid, signal.SIGCONT)
    assert_saved_and_resumes(attempt, "which is vllm_server_timeout", model, tmp_path, url)


@pytest.mark.ranks
def test_server_crash_saves_checkpoint(model, server, tmp_path):
    """Kill the shared server. No later test may use the `server` fixture."""
    url, process = server
    prepare = partial(inject_before_third_call, "generate", partial(send_signal, process.pid, signal.SIGKILL))
    attempt, _ = train_with_server("grpo", model, tmp_path, url, prepare=prepare, **FAILURE_SETTINGS)
    assert_saved_and_resumes(attempt, "is unreachable", model, tmp_path)


@pytest.mark.ranks
def test_tensor_parallel_server_replies_stay_in_order(model, tmp_path):
    flags = ["--tensor-parallel-size", "2", *with_vllm.build_nccl_flags()]
    with with_vllm.run_server(model, tmp_path / "log", *flags) as (url, _):
        assert_in_sync(train_with_server("grpo", model, tmp_path / "run", url), model, tmp_path / "run")
        reply = VllmClient(url, 60).post("/collective_rpc", {"method": "__getattr__", "args": ["rank"]})
    assert reply == {"results": ["0", "1"]}
