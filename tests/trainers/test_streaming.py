"""Test that streams train like datasets on any rank count, are read lazily, and resume exactly."""

import itertools
import json
from unittest import mock

import datasets
import pytest
import torch
import torch.distributed as dist

from dscompat.data.datasets import token_cache
from tests import forked, ranks, tiny
from tests.tiers import mark_slow
from tests.trainers import plain, runs
from tests.trainers.attempts import (
    ADAM,
    attempt_on_current_rank,
    attempt_training,
    complete_training,
    list_checkpoint_steps,
)

pytestmark = pytest.mark.ranks


class InfiniteDataset(torch.utils.data.IterableDataset):
    def __init__(self):
        self.yielded_count = 0

    def __iter__(self):
        for row in itertools.cycle(tiny.make_rows("dpo", 50)):
            self.yielded_count += 1
            yield row


class SinglePassIterable:
    """An iterable that yields each row only once, even if it is iterated again."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        while self.rows:
            yield self.rows.pop(0)


def write_train_dataset(directory, rows, name="rows.jsonl"):
    return {"train_dataset": tiny.write_rows(directory / name, rows), "eval_dataset": None}


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo", *mark_slow(["rm", "ppo", "gkd"])])
def test_unshuffled_stream_trains_like_dataset(method, models, tmp_path):
    trainer_kwargs = write_train_dataset(
        tmp_path, tiny.make_rows(method, 5 if method == "grpo" else 11)
    ) | runs.get_auxiliary_models(method, models)
    common = {
        "trainer_kwargs": trainer_kwargs,
        "shuffle_dataset": False,
        "max_steps": 4,
        "max_length": 22,
        "truncation_mode": "drop",
    }
    uninterrupted = ranks.run(
        1, runs.train, method, models(), tmp_path / "uninterrupted", **common, deepspeed="zero0", micro_batch_size=6
    )
    streamed = ranks.run(
        2, runs.train, method, models(), tmp_path / "streamed", **common, micro_batch_size=3, stream_dataset=True
    )
    runs.assert_same_result(uninterrupted, streamed)


@pytest.mark.parametrize("layout", [{}, {"sequence_parallel_size": 2}], ids=["two ranks", "one sequence"])
@pytest.mark.slow
def test_kto_stream_resumes_within_row_on_other_rank_count(layout, models, tmp_path):
    """Mix pairs (two samples) with unpaired rows (one sample), so that steps end within rows."""
    rows = [*tiny.make_rows("kto", 3), *tiny.make_rows("dpo", 7)]
    settings = {
        "trainer_kwargs": write_train_dataset(tmp_path, rows),
        "streaming": True,
        "shuffle_buffer_size": 4,
        "max_steps": 5,
        **ADAM,
    }
    uninterrupted = complete_training("kto", models(), tmp_path / "uninterrupted", size=1, **settings).result
    manifests = [
        json.loads((tmp_path / f"uninterrupted/checkpoint-{step}/manifest.json").read_text()) for step in range(1, 5)
    ]
    assert {manifest["state"]["stream"]["samples"] for manifest in manifests} == {1, 2}
    for step in (1, 2, 3, 4):
        resume_settings = {"resume_from_checkpoint": tmp_path / f"uninterrupted/checkpoint-{step}"}
        resumed = complete_training(
            "kto", models(), tmp_path / str(step), **settings, **resume_settings, **layout
        ).result
        assert resumed.get_column("loss") == pytest.approx(uninterrupted.get_column("loss")[step:], abs=1e-5)
        torch.testing.assert_close(resumed.weights, uninterrupted.weights, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("method", "extra_settings"), [("dpo", {}), ("grpo", {"max_staleness": 1})])
def test_iterable_dataset_resumes_exactly(method, extra_settings, models, tmp_path):
    rows = (
        datasets.Dataset.from_list(tiny.make_rows(method, 9))
        .to_iterable_dataset(num_shards=3)
        .shuffle(0, buffer_size=3)
    )
    settings = {"trainer_kwargs": {"train_dataset": rows}, "max_steps": 6, "adapter": {}, **ADAM, **extra_settings}
    uninterrupted = complete_training(method, models(), tmp_path / "uninterrupted", **settings).result
    resume_settings = {"resume_from_checkpoint": tmp_path / "uninterrupted/checkpoint-3"}
    resumed = complete_training(method, models(), tmp_path / "resumed", **settings, **resume_settings).result
    if not extra_settings:  # with max_staleness, pending rollouts are regenerated with newer weights
        uninterrupted.history = uninterrupted.history[3:]
        runs.assert_same_result(uninterrupted, resumed, tolerance=0)
    assert resumed.get_column("epoch") == uninterrupted.get_column("epoch")[-len(resumed.get_column("epoch")) :]
    assert resumed.get_column("prompts/mean_length") == uninterrupted.get_column("prompts/mean_length")[3:]


def record_sources_by_step(model, directory, **settings):
    trainer = runs.build_trainer("sft", model, directory, streaming=True, micro_batch_size=3, **settings)
    local_sources = []
    runs.add_micro_batch_hook(trainer, lambda samples: local_sources.append([sample.source for sample in samples]))
    trainer.train()
    return [sorted(itertools.chain(*step)) for step in zip(*runs.gather_from_ranks(local_sources), strict=True)]


def test_epoch_contains_each_row_once_except_validation_rows(models, tmp_path):
    paths = [
        tiny.write_rows(tmp_path / name, tiny.make_rows("sft", count))
        for name, count in (("a.jsonl", 9), ("b.json", 5))
    ]
    settings = {
        "trainer_kwargs": {"train_dataset": paths, "eval_dataset": None},
        "val_size": 2,
        "shuffle_buffer_size": 4,
    }
    steps = ranks.run(2, record_sources_by_step, models(), tmp_path / "out", **settings, max_steps=4)
    expected = [f"{path}, line {line}" for path, last in zip(paths, (9, 5), strict=True) for line in range(2, last + 1)]
    assert sorted(steps[0] + steps[1]) == sorted(steps[2] + steps[3]) == expected
    assert steps[0] != steps[2]
    assert {source.split(",")[0] for source in steps[0]} == set(paths)


def count_read_and_tokenized_rows(model, directory):
    rows = InfiniteDataset()
    trainer = runs.build_trainer(
        "dpo", model, directory, trainer_kwargs={"train_dataset": rows}, shuffle_buffer_size=10, max_steps=10
    )
    with mock.patch.object(token_cache, "encode_batch", wraps=token_cache.encode_batch) as encode:
        for _ in range(10):
            runs.run_step(trainer)
    return runs.gather_from_ranks((rows.yielded_count, encode.call_count))


def test_infinite_stream_is_read_on_rank_0_and_tokenized_on_all_ranks(models, tmp_path):
    (rank_0_reads, rank_0_encodes), (rank_1_reads, rank_1_encodes) = ranks.run(
        2, count_read_and_tokenized_rows, models(), tmp_path
    )
    assert (rank_0_reads, rank_1_reads) == (1000, 0)
    assert 30 <= rank_0_encodes <= 33 and 30 <= rank_1_encodes <= 33


def train_on_single_pass_iterable(model, directory, row_count):
    trainer_kwargs = {
        "train_dataset": SinglePassIterable(tiny.make_rows("sft", row_count) if dist.get_rank() == 0 else [])
    }
    return attempt_on_current_rank("sft", model, directory, trainer_kwargs=trainer_kwargs, save_strategy="no")


def test_exhausted_single_pass_stream_saves_and_reports_error(models, tmp_path):
    outcome = ranks.run(2, train_on_single_pass_iterable, models(), tmp_path, 12)
    assert "cannot be read again. Lower 'max_steps'. The run saved step 2" in outcome.error


def test_invalid_row_mid_stream_saves_checkpoint_and_new_column_is_logged(models, tmp_path):
    rows = tiny.make_rows("sft", 132)
    rows[105] |= {"mood": "calm"}
    common = {
        "streaming": True,
        "shuffle_dataset": False,
        "max_steps": 3,
        "save_strategy": "no",
        "micro_batch_size": 11,
    }
    common |= {"gradient_accumulation_steps": 2}
    uninterrupted = complete_training(
        "sft", models(), tmp_path / "uninterrupted", trainer_kwargs=write_train_dataset(tmp_path, rows), **common
    )
    assert "columns not used: 'mood'" in uninterrupted.log_text

    invalid_dataset = write_train_dataset(tmp_path, [*rows[:120], {"prompt": "p"}, *rows[121:]])
    error = attempt_training("sft", models(), tmp_path / "out", trainer_kwargs=invalid_dataset, **common).error
    assert "rows.jsonl, line 121" in error
    assert list_checkpoint_steps(tmp_path / "out") == [2]
    resume_settings = {"resume_from_checkpoint": True, **common}
    resumed = complete_training(
        "sft", models(), tmp_path / "out", trainer_kwargs=write_train_dataset(tmp_path, rows), **resume_settings
    )
    runs.assert_same_result(uninterrupted.result, resumed.result, tolerance=0)


def test_resume_rejects_changed_stream(models, tmp_path):
    rows = tiny.make_rows("sft", 130)
    common = {"max_steps": 2, "micro_batch_size": 30, "gradient_accumulation_steps": 2, "shuffle_dataset": False}
    complete_training(
        "sft", models(), tmp_path / "out", trainer_kwargs=write_train_dataset(tmp_path, rows), streaming=True, **common
    )
    common["resume_from_checkpoint"] = tmp_path / "out/checkpoint-1"
    assert (
        "it streams"
        in attempt_training(
            "sft", models(), tmp_path / "out", trainer_kwargs=write_train_dataset(tmp_path, rows), **common
        ).error
    )
    rows[110] = rows[0]
    error = attempt_training(
        "sft", models(), tmp_path / "out", trainer_kwargs=write_train_dataset(tmp_path, rows), streaming=True, **common
    ).error
    assert "first 120 rows have changed" in error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_steps": -1}, "give 'max_steps'"),
        ({"max_length": None}, "give 'max_length'"),
        ({"dataloader_drop_last": True}, "leave 'dataloader_drop_last' out"),
        ({"val_size": 0.1}, "Give a count"),
        ({"val_size": 11}, "leaves none of the 11 rows"),
        ({"save_strategy": "epoch"}, "'save_strategy' is epoch"),
        ({"dynamic_sample": True}, "cannot be streamed"),
    ],
)
def test_streaming_rejects_settings_that_need_full_dataset(settings, message, models, tmp_path):
    outcome = attempt_training(
        "grpo", models(), tmp_path, trainer_kwargs={"eval_dataset": None}, streaming=True, **settings
    )
    assert message in outcome.error


def test_llamafactory_streaming_keys_work_in_dry_run_and_training(models, tmp_path):
    with open(tiny.write_rows(tmp_path / "rows.jsonl", tiny.make_rows("sft", 1500)), "a") as file:
        file.write("{a line that is never reached\n")
    settings = {"stage": "sft", "model_name_or_path": models(), "dataset": tmp_path / "rows.jsonl", "max_steps": 2}
    settings |= {"streaming": True, "buffer_size": 8, "output_dir": tmp_path / "out"}
    assert "shuffle_buffer_size: 8" in forked.train(**settings, dry_run=True)
    assert "Trained for 2 steps" in forked.train(**settings)


def test_stream_packs_rows_in_order_and_resumes_on_other_rank_count(models, tmp_path):
    rows = tiny.make_rows("sft", 40)
    settings = {
        "trainer_kwargs": write_train_dataset(tmp_path, rows),
        "streaming": True,
        "shuffle_dataset": False,
        "max_steps": 5,
    }
    settings |= {"packing": True, "max_length": 48, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    actual = complete_training("sft", models(), tmp_path / "uninterrupted", **settings).result

    steps, packs = [[]], [0] * 6
    for answer in plain.encode_episodes(models(), rows):
        length = len(answer.prompt + answer.ids)
        if min(packs) + length > 48:
            steps, packs = [*steps, []], [0] * 6
        packs[[used + length <= 48 for used in packs].index(True)] += length
        steps[-1].append(answer)
    assert 1 < len(steps) < 5
    model = plain.load_model(models())
    training = plain.TrainingLoop({"model": model}, 0.05)
    for answers in (steps * 3)[:5]:
        training.update(plain.compute_sft_loss(model, answers))
        training.end_step()
    runs.assert_equals_oracle(training.get_result(), actual)

    checkpoint = tmp_path / "uninterrupted/checkpoint-1"
    resumed = complete_training(
        "sft", models(), tmp_path / "resumed", size=1, **settings, resume_from_checkpoint=checkpoint
    ).result
    torch.testing.assert_close(resumed.weights, actual.weights, atol=1e-5, rtol=0)
