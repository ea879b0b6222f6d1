"""Validation of config keys against the installed DeepSpeed release.

`adapt_config` prepares the config of an `Engine`; `find_config_problems` checks the config of any other program.
"""

from __future__ import annotations

import copy
import difflib
import inspect
import re
from collections.abc import Collection, Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, get_args

from dscompat._support.errors import CompatError, ConfigError, DeepSpeedError
from dscompat._support.log import logger
from dscompat.shims.patching.registry import load_deepspeed
from dscompat.shims.release import get_installed_version, is_in_range

if TYPE_CHECKING:
    pass

_TOP_LEVEL_KEYS = frozenset(
    """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping optimizer scheduler
    fp16 bf16 data_types zero_optimization zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients
    gradient_predivide_factor communication_data_type disable_allgather activation_checkpointing aio checkpoint
    steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger timers tensorboard
    wandb csv_monitor comet torch_autocast""".split()
)
_AUTOCAST_KEYS = ("enabled", "dtype", "lower_precision_safe_modules")
# Sections that OpenRLHF and DeepSpeed-Chat always write, and the keys that enable each.
_ENABLING_KEYS = {
    "compile": ("deepcompile",),
    "hybrid_engine": ("enabled",),
    "tensor_parallel": ("autotp_size", "tp_size"),
    "torch_autocast": ("enabled",),
}
# Section -> key -> the releases that support it. Some releases ignore unknown keys in these sections, others raise.
_SECTION_KEY_RELEASES = {
    "fp16": dict.fromkeys(
        """enabled auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis
        min_loss_scale""".split(),
        "0.14.0+",
    ),
    "bf16": {"enabled": "0.14.0+", "immediate_grad_update": "0.14.0+", "check_grad_overflow": "0.17.1+"},
    "data_types": {"grad_accum_dtype": "0.14.0+"},
}
# Keys that may be omitted on a release that lacks them: they affect speed or logging, never the weights.
_OMITTABLE_KEYS = frozenset(
    """stage3_module_granularity_threshold stage3_use_all_reduce_for_fetch_params stage3_allgather_sequential
    log_trace_cache_warnings enable_sanity_checks leaf_module retain_gpu_grad_partition_until_step
    parameter_alignment check_grad_overflow""".split()
)

# Maps each key of a section to its nested keys, or to None if it has none or accepts any.
_KeyTree: TypeAlias = "dict[str, _KeyTree | None]"
# The pydantic models of sections, in the releases that have them.
_PYDANTIC_MODELS = {
    "zero_optimization": "runtime.zero.config.DeepSpeedZeroConfig",
    "fp16": "runtime.precision_config.DeepSpeedFP16Config",
    "bf16": "runtime.precision_config.DeepSpeedBF16Config",
    "tensorboard": "monitor.config.TensorBoardConfig",
    "wandb": "monitor.config.WandbConfig",
    "csv_monitor": "monitor.config.CSVConfig",
    "comet": "monitor.config.CometConfig",
    "comms_logger": "comm.config.CommsLoggerConfig",
    "hybrid_engine": "runtime.config.HybridEngineConfig",
    "compile": "compile.config.CompileConfig",
    "tensor_parallel": "runtime.tensor_parallel.config.TPTrainingConfig",
    "quantization": "runtime.quantization.config.DeepSpeedQuantizationConfig",
    "weight_quantization": "inference.config.WeightQuantConfig",
}
# DeepSpeed reads the other sections key by key. Their keys, at any depth, are string literals in these files.
_KEY_SOURCE_FILES = {
    **dict.fromkeys(
        "fp16 bf16 data_types torch_autocast sparse_attention eigenvalue progressive_layer_drop".split(),
        ("runtime/constants.py",),
    ),
    "checkpoint": ("runtime/constants.py", "runtime/model_checkpointing/constants.py"),
    "activation_checkpointing": ("runtime/activation_checkpointing/config.py",),
    "aio": ("runtime/swap_tensor/constants.py",),
    "autotuning": ("autotuning/constants.py",),
    "compression_training": ("compression/constants.py",),
    "curriculum_learning": ("runtime/data_pipeline/constants.py",),
    "data_efficiency": ("runtime/data_pipeline/constants.py",),
    "elasticity": ("elasticity/constants.py",),
    "expert_parallel": ("module_inject/auto_ep_config.py",),
    "flops_profiler": ("profiling/constants.py",),
    "nebula": ("nebula/constants.py",),
    "pipeline": ("runtime/config.py", "runtime/pipe/engine.py"),
    "timers": ("utils/config.py",),
}
_USER_KEYED_SECTIONS = ("arg_mappings", "curriculum_metrics", "different_groups")
# Read by `deepspeed.initialize` itself, or only once another section is enabled.
_DEFERRED_KEYS = {
    "sequence_parallel_size": ("__init__.py",),
    "data_parallel_size": ("__init__.py",),
    "eigenvalue": ("runtime/constants.py",),
}


class ConfigProblem(TypedDict):
    """A config key that the installed release would ignore or reject."""

    key: str
    nearest: str | None  # the most similar valid key
    message: str


def _check_keys(section: dict[str, Any], known_keys: Collection[str], path: str) -> None:
    """Raise for a key of `section` that is not in `known_keys`, or delete it if it is in `_OMITTABLE_KEYS`."""
    for key in [key for key in section if key not in known_keys]:
        if key not in _OMITTABLE_KEYS:
            matches = difflib.get_close_matches(key, list(known_keys), n=1)
            hint = f"Did you mean '{matches[0]}'?" if matches else "Remove it."
            raise ConfigError(
                f"'{path}{key}' is not a setting that works on DeepSpeed {get_installed_version()}. {hint}"
            )
        del section[key]
        logger.warning_once(
            f"DeepSpeed {get_installed_version()} lacks '{path}{key}', so it is omitted. The weights are not affected."
        )


def _get_field_names(model: Any) -> set[str]:
    """Return the field names and aliases of `model`, a model class of pydantic 1 or 2."""
    fields = getattr(model, "model_fields", None) or model.__fields__
    return {*fields, *(field.alias for field in fields.values() if field.alias)}


def _check_zero_section(zero: dict[str, Any]) -> None:
    model = import_module("deepspeed.runtime.zero.config").DeepSpeedZeroConfig
    _check_keys(zero, _get_field_names(model), "zero_optimization.")
    try:
        model(**copy.deepcopy(zero))
    except ValueError as error:
        if not hasattr(error, "errors"):
            raise
        problem = error.errors()[0]
        key = ".".join(map(str, ("zero_optimization", *problem["loc"])))
        raise ConfigError(f"'{key}': {problem['msg']}.") from None


def _is_disabled(name: str, section: object) -> bool:
    if name not in _ENABLING_KEYS or not isinstance(section, dict):
        return False
    values = [section.get(key) for key in _ENABLING_KEYS[name]]
    return not any(value is True or value not in (None, 0, 1) for value in values)


def adapt_config(resolved: dict[str, Any]) -> dict[str, Any]:
    """Return a validated copy of the config `resolved` that has the same meaning on every release.

    Defaults that differ between releases are set explicitly.
    """
    on_cpu = load_deepspeed().get_accelerator().device_name() == "cpu"
    config = {key: copy.deepcopy(value) for key, value in resolved.items() if not _is_disabled(key, value)}
    if is_in_range("0.17.2+", get_installed_version()):
        _check_keys(config.get("torch_autocast", {}), _AUTOCAST_KEYS, "torch_autocast.")
    elif "torch_autocast" in config:
        raise DeepSpeedError(
            f"'torch_autocast' needs DeepSpeed 0.17.2 or newer, and {get_installed_version()} is installed."
        )
    if unsupported := [key for key in config if key in _ENABLING_KEYS and key != "torch_autocast"]:
        raise ConfigError(f"'{unsupported[0]}' is enabled, but an Engine does not support it. Disable it.")
    _check_keys(config, _TOP_LEVEL_KEYS, "")
    for name, keys in _SECTION_KEY_RELEASES.items():
        _check_keys(
            config.get(name, {}), [key for key in keys if is_in_range(keys[key], get_installed_version())], f"{name}."
        )
    zero = config["zero_optimization"]
    if zero.get("reduce_bucket_size") == 0:
        raise ConfigError("'zero_optimization.reduce_bucket_size' must be above 0.")
    for section in ("offload_optimizer", "offload_param"):
        if isinstance(zero.get(section), dict):
            # From 0.19.5 `pin_memory` defaults to true. Pinning requires an accelerator, so it is disabled on a CPU.
            zero[section]["pin_memory"] = zero[section].get("pin_memory", True) and not on_cpu
    _check_zero_section(zero)
    if (zero.get("offload_optimizer") or {}).pop("ratio", 1) != 1:
        logger.warning_once("'offload_optimizer.ratio' is set to 1: an Engine offloads the entire optimizer.")

    config.setdefault("gradient_clipping", 0.0)  # the default is 1.0 from 0.19.3
    config.setdefault("steps_per_print", 2**62)  # the default is 10 up to 0.15.1
    config.setdefault("zero_allow_untested_optimizer", True)
    config.setdefault("zero_force_ds_cpu_optimizer", False)
    if is_in_range("0.19.8+", get_installed_version()):
        config.setdefault("data_types", {})["keep_in_fp32_modules"] = []
    if zero["stage"] == 0 and config["bf16"]["enabled"] and config.get("data_types", {}).get("grad_accum_dtype"):
        # Stage 0 rejects bf16 accumulation up to 0.17.5 and fp32 accumulation from 0.18.5.
        logger.warning_once("stage 0 with bf16 and 'grad_accum_dtype' runs as stage 1, which gives the same weights.")
        zero["stage"] = 1
    return config


def _import_attribute(name: str) -> Any:
    """Return `deepspeed.<name>`, or None if the installed release lacks it."""
    module, _, attribute = name.rpartition(".")
    try:
        return getattr(import_module(f"deepspeed.{module}"), attribute, None)
    except ModuleNotFoundError:
        return None


def _read_string_literals(files: tuple[str, ...]) -> set[str]:
    paths = (Path(load_deepspeed().__path__[0], file) for file in files)
    source = "".join(path.read_text("utf-8") for path in paths if path.exists())
    return set(re.findall(r"""["']([a-z]\w*)["']""", source))


def _discover_top_level_keys() -> set[str]:
    """Return the top-level keys that DeepSpeed looks up. It has no list of them, and ignores unknown ones."""
    accessed_keys = {key for key, files in _DEFERRED_KEYS.items() if key in _read_string_literals(files)}

    class RecordingDict(dict[str, Any]):
        def __contains__(self, key: Any) -> bool:
            accessed_keys.add(key)
            return super().__contains__(key)

        def get(self, key: str, default: Any = None) -> Any:
            accessed_keys.add(key)
            return super().get(key, default)

        def keys(self) -> Any:
            return self

    _import_attribute("runtime.config.DeepSpeedConfig")(RecordingDict(train_micro_batch_size_per_gpu=1))
    return accessed_keys - set(_import_attribute("runtime.config._REMOVED_TOP_LEVEL_CONFIG_KEYS") or ())


def _get_model_keys(annotation: object) -> _KeyTree | None:
    """Return the keys of the pydantic model `annotation`, which may be wrapped in `Optional`."""
    for model in (annotation, *get_args(annotation)):
        if fields := getattr(model, "model_fields", None) or getattr(model, "__fields__", None):
            return {
                name: _get_model_keys(field.annotation)
                for field_name, field in fields.items()
                for name in (field_name, field.alias or field_name)
            }
    return None


def _build_recursive_tree(names: Collection[str]) -> _KeyTree:
    """Return a tree that accepts `names` at any depth."""
    keys: _KeyTree = {}
    keys.update({name: None if name in _USER_KEYED_SECTIONS else keys for name in names})
    return keys


def _get_optimizer_keys(section: dict[str, Any]) -> _KeyTree:
    """Return the arguments of all optimizers, because the class that is built depends on the device and offload."""
    import torch

    classes = [torch.optim.Optimizer]
    for cls in classes:
        classes.extend(cls.__subclasses__())
    names = {name for cls in classes for name in inspect.signature(cls.__init__).parameters}
    names = (names | {"torch_adam", "adam_w_mode"}) - {"self", "params", "model_params", "defaults"}
    known_types = {"lamb", "lion", *(cls.__name__.lower() for cls in classes)} - {"muon"}  # DeepSpeed's Muon differs
    if str(section.get("type")).lower() not in known_types and isinstance(section.get("params"), dict):
        # This optimizer's arguments are unknown, so only probable misspellings are reported.
        names |= {key for key in section["params"] if not _find_closest_key(key, names, 0.8)}
    return dict.fromkeys(names)


def _get_scheduler_keys(section: dict[str, Any]) -> _KeyTree | None:
    import torch

    scheduler_type = str(section.get("type"))
    scheduler = _import_attribute(f"runtime.lr_schedules.{scheduler_type}") or getattr(
        torch.optim.lr_scheduler, scheduler_type, None
    )
    return dict.fromkeys(inspect.signature(scheduler).parameters) if inspect.isclass(scheduler) else None


def _build_key_tree(config: dict[str, Any]) -> _KeyTree:
    top_level_keys = _discover_top_level_keys()
    keys: _KeyTree = dict.fromkeys(top_level_keys)
    for name in top_level_keys:
        if name in _PYDANTIC_MODELS and (model := _import_attribute(_PYDANTIC_MODELS[name])):
            keys[name] = _get_model_keys(model)
        elif strings := _read_string_literals(_KEY_SOURCE_FILES.get(name, ())):
            excluded = top_level_keys if "runtime/constants.py" in _KEY_SOURCE_FILES[name] else set()
            keys[name] = _build_recursive_tree((strings | {"enabled"}) - excluded)
    optimizer_params = _get_optimizer_keys(config.get("optimizer", {}))
    keys["optimizer"] = {"type": None, "legacy_fusion": None, "params": optimizer_params}
    keys["scheduler"] = {"type": None, "params": _get_scheduler_keys(config.get("scheduler", {}))}
    keys["bfloat16"] = keys["bf16"]
    return keys


def _find_closest_key(key: str, known_keys: Collection[str], cutoff: float) -> str | None:
    matches = difflib.get_close_matches(key.lower(), known_keys, n=1, cutoff=cutoff)
    return matches[0] if matches else None


def _suggest_key(
    key: str, known_keys: _KeyTree, path: str, top_level_keys: _KeyTree
) -> tuple[str | None, _KeyTree | None]:
    """Return the full name of the most similar key, in this or another section, and its nested keys."""
    relaxed_cutoff = 0.7 if len(key) < 8 else 0.8  # one typo lowers the similarity of a short key more
    for prefix, keys, cutoff in (
        (path, known_keys, 0.85),
        (f"{path}params.", known_keys.get("params"), 0.85),
        ("", top_level_keys, 0.85),
        ("zero_optimization.", top_level_keys["zero_optimization"], 0.85),
        (path, known_keys, relaxed_cutoff),
    ):
        if keys and (name := _find_closest_key(key, keys, cutoff)):
            return prefix + name, keys[name]
    return None, None


def _find_unknown_keys(
    section: dict[str, Any], known_keys: _KeyTree, top_level_keys: _KeyTree, path: str, corrected_path: str
) -> Iterator[ConfigProblem]:
    """Yield the unknown keys of `section`. Misspelt sections are searched too, so one run reports every error."""
    for key, value in section.items():
        # JSON has no comments, so users write them as keys. Only pydantic models reject those.
        if key.startswith(("_", "#", "//")) and corrected_path.split(".")[0] not in _PYDANTIC_MODELS:
            continue
        corrected_key, subtree = (
            (corrected_path + key, known_keys[key])
            if key in known_keys
            else _suggest_key(key, known_keys, corrected_path, top_level_keys)
        )
        if key not in known_keys:
            hint = f"Did you mean '{corrected_key}'?" if corrected_key else "Remove it."
            message = f"'{path}{key}' is not a key of DeepSpeed {get_installed_version()}. {hint}"
            yield {"key": path + key, "nearest": corrected_key, "message": message}
        if subtree and isinstance(value, dict):
            yield from _find_unknown_keys(value, subtree, top_level_keys, f"{path}{key}.", f"{corrected_key}.")


def _drop_auto_values(section: dict[str, Any]) -> dict[str, Any]:
    explicit = {key: value for key, value in section.items() if value != "auto"}
    return {key: _drop_auto_values(value) if isinstance(value, dict) else value for key, value in explicit.items()}


def find_config_problems(config: dict[str, Any]) -> list[ConfigProblem]:
    """Return the keys that the installed release would ignore or reject, or else an invalid ZeRO value."""
    keys = _build_key_tree(config)
    if unknown_keys := list(_find_unknown_keys(config, keys, keys, "", "")):
        return unknown_keys
    try:
        _check_zero_section(_drop_auto_values(config["zero_optimization"]))
    except (CompatError, AssertionError) as error:  # DeepSpeed asserts if a key and its alias are both set
        return [{"key": "zero_optimization", "nearest": None, "message": str(error)}]
    return []
