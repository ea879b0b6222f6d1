"""The text of `dscompat train --help`, generated from the descriptions of the settings."""

from __future__ import annotations

import inspect
import textwrap
from dataclasses import fields
from typing import NamedTuple

from dscompat.config import common
from dscompat.config.fields import BaseConfig
from dscompat.config.freezing import FreezingSettings
from dscompat.config.hub import HubSettings
from dscompat.config.importance_sampling import ImportanceSamplingSettings
from dscompat.config.methods import ALL_CONFIGS, CONFIGS, get_base_method
from dscompat.config.setting_rules import get_description
from dscompat.config.tools import ToolSettings
from dscompat.config.vllm import VllmSettings
from dscompat.recipes.core.job import Job, applies_to

_USAGE = """usage: dscompat train {method} [CONFIG.yaml] [--key value ...]

Flags override the file. LLaMA-Factory's YAML, the flags of ms-swift and TRL's names work too.
It starts the ranks, unless a launcher or a scheduler has. Defaults are in brackets."""
_METHOD_HELP_HINT = "`dscompat train dpo --help` shows only one method's settings, with that method's defaults."
_SHARED_GROUPS: dict[type[BaseConfig], str] = {
    common.DataSettings: "Data and batches",
    common.ImageSettings: "Images",
    FreezingSettings: "Freezing weights",
    common.OptimizerSettings: "Optimizer",
    common.PerformanceSettings: "Memory and speed",
    common.OutputSettings: "Saving, evaluation and logging",
    HubSettings: "The Hugging Face Hub",
    common.CustomLossSettings: "Custom loss",
    common.ReferenceModelSettings: "Reference model",
    common.SamplingSettings: "Generation",
    VllmSettings: "vLLM and asynchronous rollouts",
    ImportanceSamplingSettings: "Importance sampling",
    common.RewardSettings: "Rewards",
    ToolSettings: "Tools and environments",
}
_METHOD_TITLES = {
    "sft": "Supervised fine-tuning",
    "rm": "Reward modelling",
    "dpo": "Direct preference optimisation and related losses",
    "kto": "KTO",
    "ppo": "PPO with a value head; a step is one rollout",
    "grpo": "GRPO and RLOO; batch sizes count completions, and a step is one rollout",
    "gkd": "Generalised knowledge distillation",
    "orpo": "dpo with ORPO's loss, as in TRL",
    "cpo": "dpo with the loss of CPO or SimPO, as in TRL",
    "rloo": "grpo with RLOO's loss and defaults, as in TRL",
}
_JOB_TITLE = "What to train"
_WIDTH = 110
_INDENT = 34


class Entry(NamedTuple):
    """One setting, as help and the docs show it."""

    name: str
    default: str
    description: str


class Group(NamedTuple):
    """Settings under one heading."""

    title: str
    entries: list[Entry]


def _list_declared_settings(config: type) -> list[str]:
    return [name for name in inspect.get_annotations(config) if not name.startswith("_")]


def _build_group(title: str, config: type[BaseConfig], names: list[str]) -> Group:
    defaults = {field.name: field.default for field in fields(config)}
    entries = []
    for name in names:
        default = "" if defaults[name] is None else str(defaults[name]).lower()
        entries.append(Entry(name, default, get_description(config, name)))
    return Group(title, entries)


def _get_method_title(method: str) -> str:
    return f"{method}: {_METHOD_TITLES[method]}" if method in _METHOD_TITLES else method


def list_setting_groups() -> list[Group]:
    """Return the settings of all methods. A method's group repeats the shared settings whose default it changes."""
    setting_groups = [_build_group(_JOB_TITLE, Job, _list_declared_settings(Job))]
    for settings_class, title in _SHARED_GROUPS.items():
        methods = [method for method, config in CONFIGS.items() if issubclass(config, settings_class)]
        if len(methods) < len(CONFIGS):
            title += f" ({', '.join(methods)})"
        setting_groups.append(_build_group(title, settings_class, _list_declared_settings(settings_class)))
    for method, config in ALL_CONFIGS.items():
        setting_groups.append(_build_group(_get_method_title(method), config, _list_declared_settings(config)))
    return setting_groups


def _list_method_groups(method: str) -> list[Group]:
    """Return the settings of `method`, each once, with that method's defaults."""
    config = ALL_CONFIGS[method]
    shared_groups = [settings_class for settings_class in _SHARED_GROUPS if issubclass(config, settings_class)]
    shared_names = {name for settings_class in shared_groups for name in _list_declared_settings(settings_class)}
    job_names = [name for name in _list_declared_settings(Job) if applies_to(name, method)]
    method_names = [
        name for name in _list_declared_settings(CONFIGS[get_base_method(method)]) if name not in shared_names
    ]

    setting_groups = [_build_group(_JOB_TITLE, Job, job_names)]
    if method_names:
        setting_groups.append(_build_group(_get_method_title(method), config, method_names))
    for settings_class in shared_groups:
        setting_groups.append(
            _build_group(_SHARED_GROUPS[settings_class], config, _list_declared_settings(settings_class))
        )
    return setting_groups


def _format_entry(entry: Entry) -> list[str]:
    flag = f"  --{entry.name} ".ljust(_INDENT)
    default = f" [{entry.default}]" if entry.default else ""
    return textwrap.wrap(entry.description + default, _WIDTH, initial_indent=flag, subsequent_indent=" " * _INDENT)


def format_help(method: str | None = None) -> str:
    """Return the help text for `method`, or for all methods if it is None."""
    lines = [_USAGE.format(method=method or "[METHOD]")]
    if method is None:
        lines.append(_METHOD_HELP_HINT)
    for group in _list_method_groups(method) if method else list_setting_groups():
        lines.append(f"\n{group.title}")
        for entry in group.entries:
            lines += _format_entry(entry)
    return "\n".join(lines)
