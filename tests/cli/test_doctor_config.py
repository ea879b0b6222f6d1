"""Test `doctor --config`: key validation against a real release, and the verdict."""

import json
import re
from pathlib import Path

import pytest

import dscompat
from dscompat.cli import run
from dscompat.cli.doctor import command, configs, probe
from dscompat.shims import config_keys
from dscompat.shims.patching import registry
from tests import ranks
from tests.tiers import mark_slow

AUTO = "auto"
VALID_CONFIG = {
    "_comment": "the keys that transformers' Trainer accepts, and others",
    "train_batch_size": AUTO,
    "gradient_accumulation_steps": AUTO,
    "gradient_clipping": AUTO,
    "steps_per_print": 10,
    "fp16": {"enabled": AUTO, "loss_scale": 0, "hysteresis": 2, "fp16_master_weights_and_grads": False},
    "bf16": {"enabled": AUTO},
    "optimizer": {"type": "AdamW", "params": {"lr": AUTO, "betas": AUTO, "weight_decay": AUTO, "torch_adam": True}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": AUTO, "total_num_steps": AUTO}},
    "zero_optimization": {
        "stage": AUTO,
        "reduce_bucket_size": AUTO,
        "stage3_max_live_parameters": 1e9,
        "zero_hpz_partition_size": 2,
        "offload_optimizer": {"device": AUTO, "pin_memory": True},
        "offload_param": {"device": "nvme", "nvme_path": "."},
    },
    "activation_checkpointing": {"partition_activations": True, "number_checkpoints": None},
    "aio": {"block_size": 262144, "queue_depth": 32},
    "checkpoint": {"use_node_local_storage": True, "parallel_write": {"pipeline_stage": False}},
    "comms_logger": {"enabled": False, "prof_all": True},
    "data_types": {"grad_accum_dtype": "fp32"},
    "data_efficiency": {"data_sampling": {"num_workers": 1}},
    "flops_profiler": {"enabled": False, "profile_step": 1},
    "hybrid_engine": {"enabled": False, "max_out_tokens": 512},
    "tensorboard": {"enabled": False, "output_path": "runs"},
}
CELLS = [None, *mark_slow(["0.14.0", "0.16.3", "0.17.6", "0.19.6"])]


def find_key_suggestions(config):
    return {
        problem["key"]: problem["nearest"]
        for problem in config_keys.find_config_problems({"zero_optimization": {}, **config})
    }


def iter_misspellings(section, path=""):
    """Yield `section` with the last two letters of one key swapped, the misspelled key, and the correct key."""
    for key, value in section.items():
        misspelled_key = key[:-2] + key[-1] + key[-2]
        if len(key) > 3 and misspelled_key != key and not key.startswith("_"):
            yield (
                {misspelled_key if name == key else name: item for name, item in section.items()},
                path + misspelled_key,
                path + key,
            )
        if isinstance(value, dict):
            for changed, *names in iter_misspellings(value, f"{path}{key}."):
                yield {**section, key: changed}, *names


def check_key_suggestions():
    assert find_key_suggestions(VALID_CONFIG) == {}
    templates = list(Path(registry.load_deepspeed().__path__[0], "autotuning/config_templates").glob("*.json"))
    assert [find_key_suggestions(json.loads(path.read_text())) for path in templates] == [{}] * 4
    assert find_key_suggestions({"optimizer": {"type": "OneBitAdam", "params": {"freeze_step": 1}}}) == {}
    assert find_key_suggestions({"data_efficiency": {"curriculum_metrics": {"custom_name": {}}}}) == {}

    misspellings = list(iter_misspellings(VALID_CONFIG))
    assert len(misspellings) > 50
    for config, misspelled_key, correct_key in misspellings:
        assert find_key_suggestions(config) == {misspelled_key: correct_key}
    assert find_key_suggestions({"zero_optimisation": {"offload_optimiser": {}}}) == {
        "zero_optimisation": "zero_optimization",
        "zero_optimisation.offload_optimiser": "zero_optimization.offload_optimizer",
    }
    misplaced = {"offload_param": {}, "optimizer": {"type": "Adam", "lr": 1}, "gradient_checkpointing": True}
    assert find_key_suggestions(misplaced) == {
        "offload_param": "zero_optimization.offload_param",
        "optimizer.lr": "optimizer.params.lr",
        "gradient_checkpointing": None,
    }
    (problem,) = config_keys.find_config_problems({"zero_optimization": {"offload_param": {"device": "disk"}}})
    assert "'zero_optimization.offload_param.device'" in problem["message"]


@pytest.mark.ranks
@pytest.mark.parametrize("cell", CELLS)
def test_config_check_reports_only_invalid_keys(cell):
    ranks.run(2, check_key_suggestions, cell=cell)


def test_auto_stage_reports_faults_of_every_stage(tmp_path, monkeypatch, capsys):
    # The stub avoids importing DeepSpeed.
    monkeypatch.setattr(probe, "probe_deepspeed", lambda config: {"device": "cpu", "config_problems": []})
    (tmp_path / "ds.json").write_text(json.dumps(VALID_CONFIG), "utf-8-sig")
    command.main(["--config", str(tmp_path / "ds.json")])
    output = capsys.readouterr().out
    assert output.startswith("Your jobs are EXPOSED")
    assert "hooks-renamed (exposed; repaired under `dscompat run`)" in output
    assert "plain-backward-divided-twice" in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"zero_optimization": {"offload_optimizer": "cpu"}}', "'zero_optimization.offload_optimizer' must be"),
        ('{"zero_optimization": {"stage": "auto"}, "fp16": true}', "'fp16' must be"),
        ("[]", "expected an object"),
        ('{"a": 1,\n}', "line [12], column"),
    ],
)
def test_malformed_config_is_rejected(text, message, tmp_path):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(dscompat.ConfigError, match=f"^DeepSpeed config {re.escape(str(tmp_path))}/ds.json: {message}"):
        configs.read_config(str(tmp_path / "ds.json"))


@pytest.fixture
def run_doctor(tmp_path, monkeypatch, capsys):
    """Return a function that writes a config, and returns the doctor's exit status and findings for it."""
    monkeypatch.setattr(probe, "probe_deepspeed", lambda config: {"device": "cpu", "config_problems": []})

    def run_with_config(content, *arguments, name="ds.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        status = command.main(["--config", str(tmp_path / name), "--json", *arguments])
        return status, json.loads(capsys.readouterr().out)

    return run_with_config


def test_fail_on_counts_only_faults_without_an_active_repair(run_doctor, monkeypatch):
    config = {"zero_optimization": {"stage": 2}, "gradient_accumulation_steps": 4}
    status, report = run_doctor(config)
    assert (status, report["safe"]) == (0, False)
    status, report = run_doctor(config, "--fail-on", "silent")
    assert status == 1
    assert "direct-write-lost" in report["verdict"][-1] and "no-sync-asserts" not in report["verdict"][-1]

    monkeypatch.setenv("PYTHONPATH", run._SITE_DIRECTORY)
    status, report = run_doctor(config, "--fail-on", "crash")
    assert (status, report["safe"]) == (0, True)
    monkeypatch.setenv("DSCOMPAT_SKIP_REPAIRS", "already-reduced")
    statuses = [run_doctor(config, "--fail-on", effect)[0] for effect in ("silent", "crash")]
    assert (statuses, run_doctor(config)[1]["safe"]) == ([0, 1], False)


def test_invalid_values_are_reported_with_exit_status_1(run_doctor):
    both_precisions = {"bf16": {"enabled": True}, "fp16": {"enabled": True}}
    status, report = run_doctor({**both_precisions, "gradient_accumulation_steps": -4, "gradient_clipping": "high"})
    keys = [problem["key"] for problem in report["config_problems"]]
    assert (status, report["safe"]) == (1, False)
    assert keys == ["gradient_accumulation_steps", "gradient_clipping", "fp16.enabled"]
    assert run_doctor({"train_batch_size": 10, "train_micro_batch_size_per_gpu": 4})[0] == 1


ACCELERATE_TEMPLATE = """compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: 'no'
deepspeed_config:
  {}
"""


def test_accelerate_config_matches_equivalent_deepspeed_config(run_doctor, tmp_path):
    def list_faults(*arguments, **options):
        return [fault["id"] for fault in run_doctor(*arguments, **options)[1]["faults"]]

    settings = {"gradient_accumulation_steps": 2, "gradient_clipping": 1.0}
    expected = list_faults({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}, **settings})
    assert expected
    lines = "\n  ".join(f"{key}: {value}" for key, value in {"zero_stage": 3, **settings}.items())
    assert (
        list_faults(ACCELERATE_TEMPLATE.format(f"{lines}\n  offload_optimizer_device: cpu"), name="a.yaml") == expected
    )
    assert list_faults(ACCELERATE_TEMPLATE.format("deepspeed_config_file: ds.json"), name="a.yml") == expected
    quoted = ACCELERATE_TEMPLATE.format("gradient_accumulation_steps: '1'")
    assert list_faults(quoted, name="a.yaml") == list_faults(quoted.replace("'1'", "1"), name="a.yaml")
    with pytest.raises(dscompat.ConfigError, match="'gradient_clipping' must be of type float, not 'high'"):
        run_doctor(ACCELERATE_TEMPLATE.format("gradient_clipping: high"), name="a.yaml")
    with pytest.raises(dscompat.ConfigError, match="'distributed_type' is FSDP"):
        run_doctor("distributed_type: FSDP", name="a.yaml")
