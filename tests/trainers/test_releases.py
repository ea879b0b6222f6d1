"""Test that losses are equal on all DeepSpeed and transformers releases, and that checkpoints are portable."""

import pytest

from dscompat.shims.release import NEWEST_VERSION
from tests import ranks
from tests.contract.models import record_invalidations
from tests.tiers import mark_slow
from tests.trainers import runs

pytestmark = pytest.mark.ranks

CELLS = [
    "0.14.5",
    "0.16.3+transformers-4.57",
    *mark_slow(["0.15.2", "0.16.3", "0.16.4", "0.17.6", "0.18.3", f"{NEWEST_VERSION}+transformers-4.57"]),
]
# Method, architecture, adapter.
DEFAULT_CASES = [("dpo", "llama", {}), ("grpo", "qwen3_moe", None)]
SLOW_CASES = [
    ("sft", "gpt2", {}),
    ("rm", "qwen2", {}),
    ("kto", "qwen2", {}),
    ("ppo", "gpt2", {}),
    ("gkd", "llama", None),
]
ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "weight_decay": 0.1, "warmup_steps": 1}
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}


def train_and_load(method, model, output_directory, **settings):
    import peft
    import torch
    import transformers

    with record_invalidations() as invalidations:
        result = runs.train(
            method, model, output_directory, save=True, eval_steps=2, gradient_checkpointing=True, **settings
        )
    assert not invalidations
    task = "SequenceClassification" if method == "rm" else "CausalLM"
    if settings["adapter"] is None:
        loaded, report = getattr(transformers, f"AutoModelFor{task}").from_pretrained(
            output_directory, output_loading_info=True
        )
        assert not report["missing_keys"]
    else:
        loaded = getattr(peft, f"AutoPeftModelFor{task}").from_pretrained(
            output_directory, **({"num_labels": 1} if method == "rm" else {})
        )
    assert result.weights or torch.distributed.get_rank() != 0  # only rank 0 gathers the weights
    for name, weight in (result.weights or {}).items():
        assert name.startswith("v_head.") or torch.equal(loaded.state_dict()[name.removeprefix("model.")], weight), name
    return result


@pytest.fixture(scope="module")
def newest_results():
    """Cache the results on the newest releases, by method."""
    return {}


@pytest.mark.parametrize(("method", "architecture", "adapter"), [*DEFAULT_CASES, *mark_slow(SLOW_CASES)], ids=str)
@pytest.mark.parametrize("cell", CELLS)
def test_losses_match_newest_release(cell, method, architecture, adapter, models, tmp_path, newest_results):
    common = {"adapter": adapter, "trainer_kwargs": runs.get_auxiliary_models(method, models, architecture)}
    if method not in newest_results:
        newest_results[method] = ranks.run(2, train_and_load, method, models(architecture), tmp_path / "new", **common)
    actual = ranks.run(2, train_and_load, method, models(architecture), tmp_path / "old", **common, cell=cell)
    # transformers 4 uses other parameter names for the experts.
    runs.assert_same_result(
        newest_results[method], actual, weights="moe" not in architecture or "transformers" not in cell
    )


@pytest.mark.parametrize("cell", CELLS)
def test_reward_model_trains_repeatedly_in_one_process(cell, models, tmp_path):
    first, *later = (
        ranks.run(
            2, runs.train, "rm", models(), tmp_path / str(index), deepspeed=runs.make_zero_config(stage), cell=cell
        )
        for index, stage in enumerate((0, 3, 3, 2))
    )
    for result in later:
        runs.assert_same_result(first, result)


@pytest.mark.parametrize("method", ["dpo", "ppo", *mark_slow(["grpo", "sft", "rm", "kto", "gkd"])])
def test_resumed_run_is_bitwise_equal_to_uninterrupted_run(method, models, tmp_path):
    common = {
        "trainer_kwargs": runs.get_auxiliary_models(method, models),
        "adapter": {"lora_dropout": 0.1},
        **ADAM,
        **SAVING,
    }
    common |= {"disable_dropout": False, "logging_steps": 3, "eval_steps": 4}
    uninterrupted = ranks.run(2, runs.train, method, models(), tmp_path, **common)
    (tmp_path / "checkpoint-4").rename(tmp_path / "removed")
    resumed = ranks.run(2, runs.train, method, models(), tmp_path, **common, resume_from_checkpoint=True)
    runs.assert_same_result(uninterrupted, resumed, tolerance=0)


@pytest.mark.parametrize("method", ["dpo", *mark_slow(["sft", "rm", "kto"])])
def test_run_resumes_across_releases_rank_counts_and_stages(method, models, tmp_path):
    common = {**ADAM, "save_strategy": "steps", "save_steps": 1, "max_steps": 4}
    uninterrupted = ranks.run(2, runs.train, method, models(), tmp_path / "uninterrupted", **common)
    checkpoint = None
    for segment, (cell, rank_count, stage) in enumerate(
        [("0.14.5", 2, 3), (None, 1, 2), (None, 3, 0), ("0.14.5", 2, 3)]
    ):
        layout = {"cell": cell, "deepspeed": runs.make_zero_config(stage), "resume_from_checkpoint": checkpoint}
        resumed = ranks.run(rank_count, runs.train, method, models(), tmp_path / str(segment), **common, **layout)
        checkpoint = tmp_path / f"{segment}/checkpoint-{segment + 1}"
    uninterrupted.history = uninterrupted.history[3:]
    runs.assert_same_result(uninterrupted, resumed)
