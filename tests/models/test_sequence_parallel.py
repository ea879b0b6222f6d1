import shutil

import pytest

from tests import ranks, tiny
from tests.tiers import mark_slow
from tests.trainers import runs

pytestmark = pytest.mark.ranks

# (world_size, sp_size, ZeRO stage). An sp_size of 4 exceeds the number of key heads.
LAYOUTS = [(2, 2, 0), (2, 2, 3), (4, 4, 3), (4, 2, 2)]
SLOW_LAYOUTS = [(4, 4, 1), (4, 2, 3)]


@pytest.mark.parametrize("method", ["dpo", *mark_slow(["gkd", "sft", "rm", "kto", "ppo", "grpo"])])
@pytest.mark.parametrize("cell", [None, *mark_slow(["0.14.5", "0.17.6"])])
def test_sequence_parallel_run_matches_baseline(cell, method, models, tmp_path, request):
    common = {
        "adapter": {} if method in ("dpo", "ppo", "rm") else None,
        "trainer_kwargs": runs.get_auxiliary_models(method, models),
        "micro_batch_size": 3,
    }
    baseline = ranks.run(2, runs.train, method, models(), tmp_path / "baseline", **common, cell=cell)
    layouts = LAYOUTS + SLOW_LAYOUTS if request.config.getoption("--slow") else LAYOUTS
    for world_size, sp_size, stage in layouts:
        layout = {"sequence_parallel_size": sp_size, "deepspeed": runs.make_zero_config(stage), "cell": cell}
        directory = tmp_path / f"{world_size}-{sp_size}-{stage}"
        runs.assert_same_result(
            baseline, ranks.run(world_size, runs.train, method, models(), directory, **common, **layout)
        )


def test_sp_size_need_not_divide_head_count(models, tmp_path):
    model = models(hidden_size=18, num_attention_heads=9, num_key_value_heads=3)
    baseline = ranks.run(2, runs.train, "dpo", model, tmp_path / "baseline", padding_free=False)
    runs.assert_same_result(
        baseline, ranks.run(2, runs.train, "dpo", model, tmp_path / "split", sequence_parallel_size=2)
    )


def test_ranks_of_group_have_same_possibly_empty_local_batch(models, tmp_path):
    datasets = {"train_dataset": tiny.make_rows("ppo", 7), "eval_dataset": None}
    common = {
        "trainer_kwargs": datasets,
        "micro_batch_size": 3,
        "max_steps": 2,
        "shuffle_dataset": False,
        "deepspeed": "zero0",
    }
    baseline = ranks.run(2, runs.train, "ppo", models(), tmp_path / "baseline", **common)
    parallel, local_batches = ranks.run(
        4,
        runs.train_and_record_local_batches,
        "ppo",
        models(),
        tmp_path / "parallel",
        **common,
        sequence_parallel_size=2,
    )
    first_group = [[0, 1, 2], []]
    second_group = [[3, 4, 5], [6]]
    assert local_batches == [first_group, first_group, second_group, second_group]
    runs.assert_same_result(baseline, parallel)


def test_checkpoint_resumes_with_different_sp_size(models, tmp_path):
    common = {"adapter": {}, "micro_batch_size": 3, "save_strategy": "steps", "save_steps": 1}
    baseline = ranks.run(2, runs.train, "kto", models(), tmp_path / "a", **common, sequence_parallel_size=2)
    resumed = ranks.run(
        2, runs.train, "kto", models(), tmp_path / "b", **common, resume_from_checkpoint=tmp_path / "a/checkpoint-1"
    )
    baseline.history = baseline.history[1:]
    runs.assert_same_result(baseline, resumed)


@pytest.mark.parametrize(
    ("sp_size", "model_type", "changes", "expected"),
    [
        (3, "llama", {}, "Valid sizes: 1, 2."),
        (2, "llama", {"attention_chunk_size": 4}, "'sequence_parallel_size' must be 1 for"),
    ],
)
def test_invalid_sp_size_is_rejected_before_loading_weights(sp_size, model_type, changes, expected, models, tmp_path):
    model = shutil.copytree(
        models(model_type, **changes), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    assert expected in ranks.run(2, get_trainer_error, str(model), tmp_path / "out", sp_size)


def get_trainer_error(model, directory, sp_size):
    from dscompat import ConfigError, trainers

    with pytest.raises(ConfigError) as exc_info:
        args = trainers.SFTConfig(output_dir=directory, sequence_parallel_size=sp_size)
        trainers.SFTTrainer(model, args=args, train_dataset=tiny.make_rows("sft"))
    return str(exc_info.value)
