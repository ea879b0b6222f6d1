"""Compare each dialect's defaults with the defaults of its tool.

TRL is installed. The wheels of LLaMA-Factory and ms-swift are only read, never installed or run: they are downloaded
with --slow, and used whenever they are already in the cache.
"""

import ast
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from dataclasses import MISSING, fields
from pathlib import Path
from types import SimpleNamespace

import pytest

from dscompat.recipes.llamafactory import dialect as llamafactory
from dscompat.recipes.swift import dialect as swift
from dscompat.recipes.trl import dialect as trl
from tests.cli.resolution import FACTORY, SWIFT, TRL, resolve_settings

WHEEL_CACHE = Path(tempfile.gettempdir(), "dscompat-tool-wheels")
REQUIRED_FLAGS = {"ppo": "--reward r", "grpo": "--reward r", "gkd": "--teacher_model t"}
# By setting: dscompat's default, and the tool's equivalent value.
EQUIVALENT_VALUES = {
    "bf16": (None, False),
    "fp16": (None, False),
    "optim": ("adamw_torch", "adamw_torch_fused"),
    "top_k": (0, -1),
    "scale_rewards": (None, "group"),
    "model_revision": (None, "main"),
    "vllm_mode": (None, "colocate"),
    "vllm_server_host": ("127.0.0.1", "0.0.0.0"),
}
WEIGHT_NEUTRAL_SETTINGS = {"padding_free", "report_to", "ddp_timeout", "dataset_num_proc", "sleep_level"}
WEIGHT_NEUTRAL_SETTINGS |= {"vllm_group_port", "vllm_model_impl", "vllm_gpu_memory_utilization"}
WEIGHT_NEUTRAL_SETTINGS |= {"vllm_enable_prefix_caching", "vllm_enable_lora"}


def open_wheel(name, version, pytestconfig):
    """Open the cached wheel. A download starts pip in another Python, so callers need the `ranks` marker."""
    path = WHEEL_CACHE / f"{name}-{version}-py3-none-any.whl"
    if not path.exists():
        if not pytestconfig.getoption("--slow"):
            pytest.skip(f"downloads {name}; pass --slow")
        pip_command = [
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--only-binary",
            ":all:",
            "--dest",
            WHEEL_CACHE,
        ]
        subprocess.run([*pip_command, f"{name}=={version}"], check=True, timeout=300)
    return zipfile.ZipFile(path)


def parse_field_defaults(archive, *paths):
    """Return the literal defaults of the dataclass fields in `paths`. A later field overrides an earlier one."""
    defaults = {}
    for path in paths:
        classes = [node for node in ast.parse(archive.read(path)).body if isinstance(node, ast.ClassDef)]
        for statement in (child for node in classes for child in node.body if isinstance(child, ast.AnnAssign)):
            value = statement.value
            if isinstance(value, ast.Call):
                value = next((keyword.value for keyword in value.keywords if keyword.arg == "default"), None)
            with suppress(ValueError):
                defaults[statement.target.id] = ast.literal_eval(value)
    return defaults


def parse_assigned_literals(archive, path, name):
    """Return the literals that `path` assigns to `self.<name>`, in order: defaults that depend on other settings."""
    assignments = [node for node in ast.walk(ast.parse(archive.read(path))) if isinstance(node, ast.Assign)]
    return [
        node.value.value
        for node in sorted(assignments, key=lambda node: node.lineno)
        if ast.unparse(node.targets[0]) == f"self.{name}" and isinstance(node.value, ast.Constant)
    ]


def get_class_defaults(*classes):
    return {field.name: field.default for cls in classes for field in fields(cls) if field.default is not MISSING}


def compare_defaults(line, dialect, tool_defaults):
    """Return the number of `tool_defaults` that have a dscompat setting, and the names of those that differ."""
    actual = resolve_settings(line)
    expected = {dialect.aliases.get(key, key): value for key, value in tool_defaults.items() if value is not None}
    shared = {name: value for name, value in expected.items() if name in actual}
    mismatches = {
        name
        for name, value in shared.items()
        if actual[name] not in (value, [value]) and (actual[name], value) != EQUIVALENT_VALUES.get(name)
    }
    return SimpleNamespace(setting_count=len(shared), mismatches=mismatches - WEIGHT_NEUTRAL_SETTINGS)


@pytest.mark.parametrize("method", ["sft", "rm", "dpo", "kto", "grpo"])
def test_defaults_match_trl(method):
    tool = pytest.importorskip("trl")
    config = getattr(tool, "RewardConfig" if method == "rm" else f"{method.upper()}Config")
    tool_defaults = get_class_defaults(tool.ModelConfig, config)
    tool_defaults["bf16"] = config(use_cpu=True).bf16
    tool_defaults.pop("max_length", None)  # no default truncates a row that fits the model's context
    if method == "sft":
        del tool_defaults["shuffle_dataset"]  # a shuffle before packing; TRL's sampler shuffles in any case
    comparison = compare_defaults(
        f"{TRL} {method} --use_peft {REQUIRED_FLAGS.get(method, '')}", trl.DIALECT, tool_defaults
    )
    assert comparison.setting_count > 30
    assert comparison.mismatches == set()


@pytest.mark.ranks
@pytest.mark.parametrize("stage", ["sft", "rm", "dpo", "kto", "ppo"])
def test_defaults_match_llamafactory(stage, pytestconfig):
    from transformers import TrainingArguments

    paths = [f"llamafactory/hparams/{name}_args.py" for name in ("generating", "model", "data", "finetuning")]
    tool_defaults = get_class_defaults(TrainingArguments) | parse_field_defaults(
        open_wheel("llamafactory", "0.9.5", pytestconfig), *paths
    )
    tool_defaults["gradient_checkpointing"] = not tool_defaults["disable_gradient_checkpointing"]
    tool_defaults["shuffle_dataset"] = not tool_defaults["disable_shuffling"]
    del tool_defaults["max_length"]  # a generation setting; cutoff_len maps to dscompat's max_length
    comparison = compare_defaults(
        f"{FACTORY} {stage} {REQUIRED_FLAGS.get(stage, '')}", llamafactory.DIALECT, tool_defaults
    )
    assert comparison.setting_count > 30
    # With evaluation data, dscompat evaluates at the end. The chat template sets the default of enable_thinking.
    assert comparison.mismatches == {"eval_strategy", "enable_thinking"}


@pytest.mark.ranks
@pytest.mark.parametrize("rlhf_type", ["rm", "dpo", "simpo", "kto", "ppo", "grpo", "gkd"])
def test_defaults_match_swift(rlhf_type, pytestconfig):
    from transformers import TrainingArguments

    archive = open_wheel("ms_swift", "4.6.0", pytestconfig)
    names = ("base_args/base", "base_args/data", "base_args/template", "tuner", "sft", "rlhf")
    paths = ["swift/trainers/arguments.py", "swift/rlhf_trainers/args_mixin.py"]
    paths += [f"swift/arguments/{name}_args.py" for name in names]
    tool_defaults = get_class_defaults(TrainingArguments) | parse_field_defaults(archive, *paths)
    full_tuning_rate, tool_defaults["learning_rate"] = parse_assigned_literals(archive, paths[-2], "learning_rate")
    grpo_beta, simpo_beta, gkd_beta, default_beta = parse_assigned_literals(archive, paths[-1], "beta")
    tool_defaults["beta"] = {"grpo": grpo_beta, "simpo": simpo_beta, "gkd": gkd_beta}.get(rlhf_type, default_beta)
    if rlhf_type != "simpo":
        del tool_defaults["simpo_gamma"]
    if rlhf_type == "grpo":
        tool_defaults["loss_type"] = parse_assigned_literals(archive, paths[-1], "loss_type")[-1]

    line = f"{SWIFT} {rlhf_type} {REQUIRED_FLAGS.get(rlhf_type, '')}"
    comparison = compare_defaults(line, swift.DIALECT, tool_defaults)
    assert comparison.setting_count > 30
    assert comparison.mismatches == set()
    assert resolve_settings(f"{line} --tuner_type full")["learning_rate"] == full_tuning_rate
