"""Test asynchronous checkpoints, and saving a model without gathering all its weights at once."""

import json
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

from dscompat._adapter.checkpoint import files
from dscompat.export import from_engine
from dscompat.trainers.checkpointing import manager
from tests import ranks
from tests.trainers import runs
from tests.trainers.attempts import ADAM, attempt_training, complete_training, hash_files, list_checkpoint_steps

pytestmark = pytest.mark.ranks


def train_with_writes_blocked_until_step_3(trainer):
    """Block checkpoint writes until step 3 is done, so that the save of step 2 overlaps with later updates."""
    is_unblocked = threading.Event()
    add = files.ShardWriter.add
    was_called = threading.Event()

    def wait_and_add(*args):
        was_called.set()
        assert is_unblocked.wait(20), "training is blocked by the checkpoint write"
        return add(*args)

    runs.add_micro_batch_hook(trainer, lambda _: trainer.state.global_step == 3 and is_unblocked.set())
    with mock.patch.object(files.ShardWriter, "add", wait_and_add):
        trainer.train()
    assert was_called.is_set() or not trainer.is_world_process_zero()


def load_checkpoint_tensors(checkpoint):
    return {path.name: load_file(path) for path in checkpoint.glob("*.safetensors")}


@pytest.mark.parametrize("stage", [0, 3])
def test_async_save_overlaps_training_and_equals_sync_save(stage, models, tmp_path):
    settings = {"save_steps": 2, "max_steps": 4, "deepspeed": runs.make_zero_config(stage), **ADAM}
    complete_training("dpo", models(), tmp_path / "async", train_with_writes_blocked_until_step_3, **settings)
    complete_training("dpo", models(), tmp_path / "sync", async_save=False, **settings)
    actual, expected = (load_checkpoint_tensors(tmp_path / name / "checkpoint-2") for name in ("async", "sync"))
    assert any(not key.startswith("values/") for tensors in actual.values() for key in tensors)
    for name, tensors in actual.items():
        compared = {key: tensor for key, tensor in tensors.items() if not key.startswith("values/")}
        torch.testing.assert_close(compared, {key: expected[name][key] for key in compared}, atol=0, rtol=0)


def train_and_assert_main_thread_writes(trainer):
    threads = set()
    flush = files.ShardWriter.flush

    def record_thread(writer):
        threads.add(threading.current_thread())
        flush(writer)

    with mock.patch.object(files.ShardWriter, "flush", record_thread):
        trainer.train()
    assert threads == {threading.main_thread()}


def train_with_low_memory(trainer):
    with mock.patch.object(manager, "get_free_host_bytes", lambda: 1000):
        train_and_assert_main_thread_writes(trainer)


def test_save_is_synchronous_if_requested_or_memory_is_low(models, tmp_path):
    complete_training("sft", models(), tmp_path / "disabled", train_and_assert_main_thread_writes, async_save=False)
    outcome = complete_training("sft", models(), tmp_path / "low_memory", train_with_low_memory)
    assert outcome.log_text.count("too little memory") == 1
    assert list_checkpoint_steps(tmp_path / "low_memory") == [1, 2, 3]


def train_with_full_disk(trainer):
    with mock.patch.object(files, "_write_verified", side_effect=OSError("No space left on device")):
        trainer.train()


def test_failed_async_save_stops_run_before_next_save(models, tmp_path):
    outcome = attempt_training("sft", models(), tmp_path, train_with_full_disk, save_steps=20, max_steps=39)
    assert "checkpoint-20 failed: No space left" in outcome.error
    assert outcome.state.global_step < 35
    assert not list(tmp_path.glob("*checkpoint*"))


def train_and_assert_sharded_save(trainer):
    trainer.train()
    with mock.patch.object(from_engine, "_write_weights", wraps=from_engine._write_weights) as write_weights:
        trainer.save_model()
    shard_bytes = [sum(tensor.nbytes for tensor in call.args[1].values()) for call in write_weights.call_args_list]
    if trainer.is_world_process_zero():
        assert len(shard_bytes) > 2
        assert max(shard_bytes) < sum(shard_bytes) / 2
    else:
        write_weights.assert_not_called()


@pytest.mark.parametrize(
    ("method", "architecture", "config_overrides"),
    [("sft", "mixtral", {}), ("ppo", "llama", {"tie_word_embeddings": True}), ("rm", "llama", {})],
)
def test_model_is_saved_one_shard_at_a_time(method, architecture, config_overrides, models, tmp_path):
    model = models(architecture, num_hidden_layers=4, **config_overrides)
    settings = {"save_strategy": "no", "deepspeed": runs.make_zero_config(3), "max_steps": 1}
    complete_training(method, model, tmp_path / "single", **settings)
    complete_training(
        method, model, tmp_path / "shards", train_and_assert_sharded_save, max_shard_size="5KB", **settings
    )

    index = json.loads((tmp_path / "shards/model.safetensors.index.json").read_text())
    shards = {key: load_file(tmp_path / "shards" / name)[key] for key, name in index["weight_map"].items()}
    torch.testing.assert_close(shards, load_file(tmp_path / "single/model.safetensors"), atol=0, rtol=0)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in shards.values())
    auxiliary_digests = [
        {
            name: digest
            for name, digest in hash_files(tmp_path / directory).items()
            if name.startswith(("config", "value"))
        }
        for directory in ("single", "shards")
    ]
    assert auxiliary_digests[0] == auxiliary_digests[1]
    auto_class = (
        transformers.AutoModelForSequenceClassification if method == "rm" else transformers.AutoModelForCausalLM
    )
    assert not auto_class.from_pretrained(tmp_path / "shards", output_loading_info=True)[1]["missing_keys"]


def record_files_opened_in_slow_step(model, directory):
    trainer = runs.build_trainer("sft", model, directory, max_steps=1, micro_batch_size=3)
    opened = []
    is_watching = False
    sleep_count = 0
    sys.addaudithook(lambda event, args: is_watching and event == "open" and opened.append(args[0]))

    def sleep_and_record(_):
        nonlocal is_watching, sleep_count
        sleep_count += 1
        is_watching = True
        time.sleep(2.2)
        is_watching = False

    runs.add_micro_batch_hook(trainer, sleep_and_record)
    trainer.train()
    assert sleep_count > 0
    return [path for path in opened if not isinstance(path, int)]


def test_watchdog_opens_no_files(models, tmp_path):
    assert ranks.run(2, record_files_opened_in_slow_step, models(), tmp_path) == []
