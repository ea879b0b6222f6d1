"""The dialect of TRL's command line, which adds keys to those of TRL's configs."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from dscompat._support.errors import ConfigError, DataError
from dscompat._support.log import logger
from dscompat._support.safe_text import quote_value
from dscompat.config.compat import accelerate_file, trl_keys
from dscompat.config.compat.key_rules import (
    KeyRule,
    accept_only,
    defer_key,
    ignore_keys,
    map_choices,
    parse_bool,
    split_names,
)
from dscompat.config.fields import convert_value
from dscompat.config.methods import ALL_CONFIGS
from dscompat.data.io.sources import DatasetSource
from dscompat.recipes.core import argument_parsing, common_keys
from dscompat.recipes.core.dialect import Dialect, RecipeDraft
from dscompat.recipes.core.job import ensure_list

_ACCELERATE_PRESETS: dict[str, dict[str, Any]] = {
    "single_gpu": {"num_processes": 1},
    "multi_gpu": {},
    **{f"zero{stage}": {"distributed_type": "deepspeed", "zero_stage": stage} for stage in (1, 2, 3)},
    **{f"fsdp{version}": {"distributed_type": "fsdp"} for version in (1, 2)},
}
_MIXTURE_KEYS = ("path", "name", "data_dir", "data_files", "split", "columns", "fraction")


def _complete_launch(recipe: RecipeDraft) -> None:
    name = recipe.raw_values.get("accelerate_config")
    if name is None:
        return
    name = convert_value("accelerate_config", name, str)
    if name in _ACCELERATE_PRESETS:
        values = _ACCELERATE_PRESETS[name] | {"mixed_precision": "bf16"}
    else:
        values = accelerate_file.flatten_accelerate_config(argument_parsing.read_config_file(name))
    if int(convert_value("num_machines", values.get("num_machines", 1), int)) > 1:
        raise ConfigError(f"{name} is for several machines. Start with `accelerate launch -m dscompat train`.")
    if "num_processes" in values:
        recipe.explicit.setdefault("nproc", convert_value("num_processes", values["num_processes"], int))
    common_keys.apply_accelerate(recipe, values)


def _complete_lora(recipe: RecipeDraft) -> None:
    recipe.add_defaults(lora_alpha=32, lora_dropout=0.05, lora_target_modules=["peft-default"])
    # The native lora_rank implies an adapter. TRL's lora_r does not.
    use_peft = recipe.raw_values.get("use_peft", "lora_rank" in recipe.raw_values)
    if parse_bool("use_peft", use_peft):
        recipe.add_defaults(lora_rank=16)
    elif recipe.explicit.pop("lora_rank", None):
        recipe.warn_no_effect("lora_r", "lora_rank", because="'use_peft' is not true")


def _select_columns(names: tuple[str, ...], row: dict[str, Any]) -> dict[str, Any]:
    if missing := [name for name in names if name not in row]:
        raise DataError(f"'columns' in 'datasets' has {quote_value(missing[0])}, which the row lacks.")
    return {name: row[name] for name in names}


def _parse_mixture_entry(entry: object) -> DatasetSource:
    if not isinstance(entry, dict) or not isinstance(entry.get("path"), str) or entry.keys() - _MIXTURE_KEYS:
        raise ConfigError(f"Each of 'datasets' needs a path, and may have {', '.join(_MIXTURE_KEYS[1:])}.")
    columns = convert_value("columns", entry.get("columns"), list[str] | None)
    return DatasetSource(
        entry["path"],
        subset=convert_value("name", entry.get("name"), str | None),
        split=convert_value("split", entry.get("split", "train"), str),
        transform=partial(_select_columns, tuple(columns)) if columns else None,
        load_options={key: entry[key] for key in ("data_dir", "data_files") if entry.get(key)},
    )


def _build_mixture(entries: list[Any]) -> list[DatasetSource]:
    sources = list(map(_parse_mixture_entry, entries))
    fractions = [convert_value("fraction", entry.get("fraction"), float | None) for entry in entries]
    if all(fraction is None for fraction in fractions):
        return sources
    if None in fractions or min(fractions) < 0 or not any(fractions):
        raise ConfigError("'fraction' must be a number of 0 or more for each of 'datasets', or for none.")
    # The dataset that is exhausted first limits the size of the mixture.
    scale = min(source.count_rows() / fraction for source, fraction in zip(sources, fractions, strict=True) if fraction)
    counts = [round(scale * fraction) for fraction in fractions]
    return [replace(source, limit=count) for source, count in zip(sources, counts, strict=True) if count]


def _build_split_sources(recipe: RecipeDraft, key: str, default: str) -> list[DatasetSource]:
    subset = recipe.raw_values.get("dataset_config")
    split = recipe.raw_values.get(key, default)
    return [DatasetSource(name, subset=subset, split=split) for name in ensure_list(recipe.explicit.get("dataset"))]


def _complete_datasets(recipe: RecipeDraft) -> None:
    if not recipe.has("eval_dataset", "val_size"):
        recipe.add_defaults(eval_strategy="no")
    dataset_name_keys = ("dataset_config", "dataset_train_split", "dataset_test_split")
    if recipe.raw_values.get("datasets"):
        recipe.warn_no_effect("dataset", "dataset_name", *dataset_name_keys, because="'datasets' is set")
        recipe.explicit["dataset"] = _build_mixture(ensure_list(recipe.raw_values["datasets"]))
        return
    if "dataset" in recipe.raw_values:
        recipe.warn_no_effect(*dataset_name_keys, because="it belongs to 'dataset_name', and 'dataset' is set")
        return

    if recipe.has("eval_dataset", "val_size"):
        recipe.warn_no_effect("dataset_test_split", because="'eval_dataset' or 'val_size' is set")
    elif recipe.get("eval_strategy") in ("steps", "epoch"):
        recipe.add_defaults(eval_dataset=_build_split_sources(recipe, "dataset_test_split", "test"))
    else:
        recipe.warn_no_effect("dataset_test_split", because="'eval_strategy' is not steps or epoch")
    recipe.explicit["dataset"] = _build_split_sources(recipe, "dataset_train_split", "train")


def _complete_ppo(recipe: RecipeDraft) -> None:
    if recipe.method != "ppo":
        recipe.warn_no_effect("total_episodes", "sft_model_path", because="it belongs to ppo")
        return
    if "sft_model_path" in recipe.raw_values:
        recipe.explicit["model"] = recipe.raw_values["sft_model_path"]
    if "total_episodes" in recipe.raw_values and "max_steps" not in recipe.explicit:
        config = ALL_CONFIGS["ppo"]
        sizes = ("per_device_train_batch_size", "gradient_accumulation_steps", "ppo_buffer_size")
        rows_per_step = math.prod(recipe.get(name, getattr(config, name)) for name in sizes) * recipe.count_ranks()
        episodes = convert_value("total_episodes", recipe.raw_values["total_episodes"], int)
        recipe.explicit["max_steps"] = max(
            1, math.ceil(episodes * recipe.get("sequence_parallel_size", 1) / rows_per_step)
        )
    elif "total_episodes" in recipe.raw_values:
        recipe.warn_no_effect("total_episodes", because="'max_steps' is set")
    if recipe.raw_values.keys() & {"total_episodes", "sft_model_path", "reward_model_path"}:
        logger.warning("PPO trains a value head on the policy, where TRL since 0.12 trains a copy of the reward model.")


def _complete_native(recipe: RecipeDraft) -> None:
    task_type = "SEQ_CLS" if recipe.method == "rm" else "CAUSAL_LM"
    if recipe.get_choice("lora_task_type") != task_type.lower():
        recipe.warn_no_effect("lora_task_type", because=f"{recipe.method} trains an adapter of type {task_type}")
    _complete_ppo(recipe)
    common_keys.apply_do_eval(recipe)


def _complete(recipe: RecipeDraft) -> None:
    _complete_launch(recipe)
    for warning in trl_keys.drop_ignored_settings(recipe.method, recipe.raw_values, recipe.explicit):
        logger.warning(warning)
    recipe.add_defaults(**trl_keys.get_defaults(recipe.method))
    if not recipe.has("bf16", "fp16"):
        recipe.add_defaults(bf16=True)
    _complete_lora(recipe)
    _complete_datasets(recipe)
    _complete_native(recipe)


def _complete_without_defaults(recipe: RecipeDraft) -> None:
    _complete_launch(recipe)
    for key in ("use_peft", "datasets", "dataset_config", "dataset_train_split", "dataset_test_split"):
        if key in recipe.raw_values:
            raise ConfigError(f"'{key}' is read only with --dialect trl. Pass that flag, or remove the key.")
    _complete_native(recipe)


_JOB_KEYS = ("trust_remote_code", "teacher_model_name_or_path")
_CONFIG_RULES: dict[str, KeyRule] = {key: rule for key, rule in trl_keys.TABLE.rules.items() if key not in _JOB_KEYS}
DIALECT = Dialect(
    name="TRL",
    marker_keys=split_names("dataset_name datasets use_peft"),
    aliases={
        **trl_keys.TABLE.aliases,
        "model_name_or_path": "model",
        "dataset_name": "dataset",
        "dataset_streaming": "stream_dataset",
        "test_split_size": "val_size",
        "num_processes": "nproc",
        "lora_r": "lora_rank",
        "teacher_model_name_or_path": "teacher_model",
        "reward_model_name_or_path": "reward",
        "reward_model_path": "reward",
        "reward_funcs": "reward",
    },
    rules={
        **_CONFIG_RULES,
        "do_train": common_keys.RULES["do_train"],
        "do_eval": common_keys.RULES["do_eval"],
        "use_peft": defer_key("LoRA, of rank 16 unless `lora_r` is set"),
        "datasets": defer_key("`dataset`, each with its `name`, `split`, `data_files`, `columns` and `fraction`"),
        "dataset_config": defer_key("the subset of a Hub dataset or a directory"),
        "dataset_train_split": defer_key("its split to train on"),
        "dataset_test_split": defer_key("its split to evaluate on"),
        "accelerate_config": defer_key("a file of accelerate, or single_gpu, multi_gpu, zero1, zero2 or zero3"),
        "mixed_precision": map_choices(
            "`bf16`, `fp16`", bf16={"bf16": True}, fp16={"fp16": True}, no={"bf16": False, "fp16": False}
        ),
        "num_machines": accept_only(
            1, "each machine is started by its launcher. Use `accelerate launch -m dscompat train`"
        ),
        **ignore_keys("a free port is selected automatically", "main_process_port"),
        "total_episodes": defer_key("`max_steps` of ppo, as the rows to train on"),
        "sft_model_path": defer_key("`model` of ppo"),
        "dtype": common_keys.DTYPE_RULE,
        "torch_dtype": common_keys.DTYPE_RULE,
        "attn_implementation": common_keys.map_attention(),
        "bnb_4bit_quant_storage": common_keys.QUANT_STORAGE_RULE,
        "lora_task_type": defer_key("follows from the method"),
        "lora_target_parameters": KeyRule(
            "`target_parameters` in `peft_kwargs`",
            lambda key, value: {"peft_kwargs": {"target_parameters": convert_value(key, value, list[str])}},
        ),
    },
    method_rules=trl_keys.TABLE.method_rules,
    performance_keys=trl_keys.TABLE.performance_keys | split_names("ignore_bias_buffers"),
    complete=_complete,
)
# The native dialect accepts TRL's keys, without TRL's defaults.
NATIVE = replace(DIALECT, name="dscompat", complete=_complete_without_defaults)
