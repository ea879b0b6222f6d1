"""Test multi-node runs, simulated by two ranks that use separate files."""

import shutil
from unittest import mock

import pytest
import torch.distributed as dist

from dscompat.trainers.reporting import run_settings
from tests import ranks, tiny
from tests.trainers import runs
from tests.trainers.attempts import ADAM, attempt_on_current_rank, complete_training, hash_files, list_checkpoint_steps

pytestmark = pytest.mark.ranks


def train_on_node(method, settings_by_rank, **common):
    """Train with this rank's entry of `settings_by_rank`, and assert that all ranks succeed or all fail."""
    settings = common | settings_by_rank[dist.get_rank()]
    model, directory = settings.pop("model"), settings.pop("directory")
    outcome = attempt_on_current_rank(method, model, directory, **settings)
    assert len(set(runs.gather_from_ranks(outcome.error is None))) == 1
    return outcome


def train_on_separate_disks(models, root, names="ab", method="dpo", **settings):
    settings_by_rank = [{"directory": root / name} for name in names]
    return ranks.run(2, train_on_node, method, settings_by_rank, model=models(), **ADAM | settings)


def test_unshared_output_dir_is_rejected_before_first_step(models, tmp_path):
    outcome = train_on_separate_disks(models, tmp_path)
    assert "differs between rank 0 and rank 1" in outcome.error
    assert "save_on_each_node" in outcome.error
    assert outcome.state.global_step == 0


def test_save_on_each_node_replicates_files_and_resumes_from_any_node(models, tmp_path):
    settings = {"max_steps": 4, "deepspeed": runs.make_zero_config(3), "save_total_limit": 2}
    expected = complete_training("dpo", models(), tmp_path / "shared", **ADAM, **settings).result
    settings["save_on_each_node"] = True
    assert train_on_separate_disks(models, tmp_path, **settings).error is None
    first, second = (hash_files(tmp_path / name) for name in "ab")
    assert first.keys() == second.keys() == hash_files(tmp_path / "shared").keys()
    assert {name for name in first if first[name] != second[name]} <= {"run_settings.json", "metrics.jsonl"}
    assert first["model.safetensors"] == hash_files(tmp_path / "shared")["model.safetensors"]

    # The first node is replaced, and the second has lost the last checkpoint.
    (tmp_path / "b/checkpoint-4/rank0-0.safetensors").write_bytes(b"")
    resumed = train_on_separate_disks(models, tmp_path, "cb", resume_from_checkpoint=True, **settings)
    assert "checkpoint-3 was missing or damaged on the node of rank 0" in resumed.log_text
    assert list_checkpoint_steps(tmp_path / "c") == list_checkpoint_steps(tmp_path / "b") == [3, 4]
    expected.history = expected.history[3:]
    runs.assert_same_result(expected, resumed.result, tolerance=0)


def test_save_on_each_node_works_on_shared_disk(models, tmp_path):
    complete_training("sft", models(), tmp_path, save_on_each_node=True, load_best_model_at_end=True, eval_steps=1)
    assert list_checkpoint_steps(tmp_path) == [1, 2, 3]


def build_differing_settings(difference, models, directory):
    rows = tiny.make_rows("grpo")
    if difference == "rows":
        return {"trainer_kwargs": {"train_dataset": [*rows[:-1], rows[0]]}}
    if difference == "a missing file":
        return {"trainer_kwargs": {"train_dataset": str(directory / "missing.jsonl")}}
    if difference == "model":
        return {"model": models(rms_norm_eps=0.1)}
    if difference == "template":
        model = shutil.copytree(models(), directory / "model")
        tiny.save_tokenizer(model, template="." + tiny.TEMPLATE)
        return {"model": model}
    overrides = {
        "setting": {"learning_rate": 0.5},
        "lora": {"adapter": {"lora_alpha": 3}},
        "zero": {"deepspeed": "zero1"},
    }
    return overrides[difference]


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("rows", "disagree on the checksum of the training data's tokens"),
        ("template", "disagree on the checksum of the training data's tokens"),
        ("a missing file", "missing.jsonl: no such file"),
        ("model", "disagree on 'rms_norm_eps' of the policy: 1e-06 on rank 0"),
        ("setting", "disagree on 'learning_rate': 0.05 on rank 0"),
        ("lora", "disagree on 'lora.lora_alpha'"),
        ("zero", "zero_optimization.stage': 2 on rank 0"),
    ],
)
def test_nodes_with_different_inputs_are_rejected(difference, message, models, tmp_path):
    settings_by_rank = [{}, build_differing_settings(difference, models, tmp_path)]
    outcome = ranks.run(
        2, train_on_node, "grpo", settings_by_rank, model=models(), directory=tmp_path / "out", adapter={}
    )
    assert message in outcome.error


def test_nodes_compare_file_contents_and_not_paths(models, tmp_path):
    settings_by_rank = []
    for name in "ab":
        model = shutil.copytree(models(), tmp_path / name)
        (model / "r.py").write_text("def length(completions):\n    return [len(str(text)) for text in completions]\n")
        rows = tiny.write_rows(model / "rows.jsonl", tiny.make_rows("grpo"))
        settings_by_rank.append(
            {"model": model, "trainer_kwargs": {"train_dataset": rows, "reward_funcs": f"{model}/r.py:length"}}
        )
    assert ranks.run(2, train_on_node, "grpo", settings_by_rank, directory=tmp_path / "same", max_steps=1).error is None
    (tmp_path / "b/r.py").write_text("def length(completions):\n    return [0] * len(completions)\n")
    assert "r.py" in ranks.run(2, train_on_node, "grpo", settings_by_rank, directory=tmp_path / "other").error


def train_with_other_deepspeed_version_on_rank_1(model, directory):
    with mock.patch.dict(run_settings.get_versions(), {"deepspeed": "0.16.3"} if dist.get_rank() else {}):
        return attempt_on_current_rank("sft", model, directory)


def test_nodes_with_different_package_versions_are_rejected(models, tmp_path):
    error = ranks.run(2, train_with_other_deepspeed_version_on_rank_1, models(), tmp_path).error
    assert "disagree on the version of deepspeed" in error
    assert "'0.16.3' on rank 1" in error
