"""Test the keys of `dscompat train` that select models, data and the adapter."""

import json
import shutil

import pytest
import torch
from torch.nn.functional import logsigmoid

from tests import forked, tiny
from tests.export import exporting
from tests.trainers import plain

pytestmark = pytest.mark.ranks


@pytest.fixture
def one_step_settings(tmp_path):
    return {"output_dir": tmp_path / "out", "max_steps": 1, "save_strategy": "no", "learning_rate": 0}


def test_dataset_remote_code_and_lora_keys_are_applied(one_step_settings, models, tmp_path):
    model = exporting.add_custom_code(shutil.copytree(models(), tmp_path / "model"))
    datasets = {"dataset": tiny.make_rows("sft", 4), "eval_dataset": tiny.make_rows("sft", 3, seed=1)}
    files = {}
    for key, rows in datasets.items():
        renamed = [{"source_text": row["prompt"], "target_text": row["completion"]} for row in rows]
        files[key] = tiny.write_rows(tmp_path / f"{key}.jsonl", renamed)
    forked.train(
        **one_step_settings,
        **files,
        method="sft",
        model=model,
        trust_remote_code=True,
        columns={"source_text": "prompt", "target_text": "completion"},
        lora_rank=3,
        lora_alpha=5,
        lora_dropout=0.25,
        lora_target_modules=["q_proj", "up_proj"],
        lora_modules_to_save=["lm_head"],
        use_rslora=True,
        use_dora=True,
    )

    adapter_config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    expected = {"r": 3, "lora_alpha": 5, "lora_dropout": 0.25, "use_rslora": True, "use_dora": True}
    assert {key: adapter_config[key] for key in expected} == expected
    assert (sorted(adapter_config["target_modules"]), adapter_config["modules_to_save"]) == (
        ["q_proj", "up_proj"],
        ["lm_head"],
    )
    # A new adapter changes no output.
    step, evaluation = forked.read_metrics(tmp_path / "out")
    losses = [
        plain.compute_sft_loss(plain.load_model(models()), plain.encode_episodes(models(), rows)).item()
        for rows in datasets.values()
    ]
    assert [step["loss"], evaluation["eval_loss"]] == pytest.approx(losses, abs=1e-5)


def test_policy_and_reference_load_separate_adapters(one_step_settings, models, tmp_path):
    rows = tiny.make_rows("dpo", 4)
    adapter = exporting.save_random_adapter(models(), tmp_path / "policy")
    ref_adapter = exporting.save_random_adapter(models(seed=1), tmp_path / "reference", r=3)
    pairs = list(
        zip(
            plain.encode_episodes(models(), rows, "chosen"),
            plain.encode_episodes(models(), rows, "rejected"),
            strict=True,
        )
    )

    def compute_logp_margins(directory):
        model = exporting.load_model(directory).merge_and_unload()
        return torch.stack(
            [
                plain.compute_logps(model, chosen).sum() - plain.compute_logps(model, rejected).sum()
                for chosen, rejected in pairs
            ]
        )

    expected = -logsigmoid(0.1 * (compute_logp_margins(adapter) - compute_logp_margins(ref_adapter))).mean().item()
    dataset = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    model_settings = {"model": models(), "adapter": adapter, "ref_model": models(seed=1), "ref_adapter": ref_adapter}
    forked.train(**one_step_settings, **model_settings, method="dpo", dataset=dataset)
    assert forked.read_metrics(tmp_path / "out")[0]["loss"] == pytest.approx(expected, abs=1e-5)


def test_teacher_model_is_distilled(one_step_settings, models, tmp_path):
    rows = tiny.make_rows("gkd", 4)
    dataset = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    forked.train(
        **one_step_settings, method="gkd", model=models(), teacher_model=models(seed=1), dataset=dataset, lmbda=0
    )
    expected = plain.run_gkd(
        models(), models(seed=1), [], plain.encode_episodes(models(), rows), learning_rate=0, beta=0.5
    )
    assert forked.read_metrics(tmp_path / "out")[0]["loss"] == pytest.approx(expected.get_column("loss")[0], abs=1e-6)
