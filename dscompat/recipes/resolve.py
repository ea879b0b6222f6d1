"""The resolution of a recipe, in any dialect, to a job and its trainer's config."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial, reduce
from typing import Any, NamedTuple

from dscompat._support.errors import CompatError, ConfigError
from dscompat._support.log import logger
from dscompat._support.safe_text import quote_value, suggest_name
from dscompat.config import accelerate
from dscompat.config.common import Settings
from dscompat.config.compat.key_rules import KeyTable, normalize_value
from dscompat.config.fields import build_config, convert_setting, was_given
from dscompat.config.methods import ALL_CONFIGS, CONFIGS
from dscompat.config.vllm import VllmSettings
from dscompat.migrations import LEGACY_SEMANTICS_KEY, is_removed_key
from dscompat.recipes import stored_settings
from dscompat.recipes.core import common_keys
from dscompat.recipes.core.argument_parsing import RLHF_COMMAND_KEY, Layer
from dscompat.recipes.core.dialect import Dialect, RecipeDraft
from dscompat.recipes.core.job import MAX_ERRORS, Job, build_quantization_config, ensure_list, raise_errors
from dscompat.recipes.dialect_selection import DIALECTS, get_dialect_id, select_dialect

_METHOD_KEYS = ("method", "stage", "rlhf_type")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_MERGED_SETTINGS = ("model_init_kwargs", "peft_kwargs", "env")
# For these, None means "no limit" or "off". Elsewhere a key without a value in a file counts as absent.
_NULLABLE_SETTINGS = ("max_length", "top_k", "kl_target")


class _Entry(NamedTuple):
    """A value, with the key that set it and the prefix of its error messages."""

    key: str
    value: Any
    error_prefix: str


def _get_field_names(config: type) -> set[str]:
    return {field.name for field in fields(config)}


_JOB_NAMES = _get_field_names(Job)
_NATIVE_NAMES = _JOB_NAMES.union(*map(_get_field_names, CONFIGS.values()))


@contextmanager
def _collect_errors(errors: list[str], entry: _Entry) -> Iterator[None]:
    try:
        yield
    except CompatError as error:
        errors.append(f"{entry.error_prefix}{error}")


def _merge_layers(layers: list[Layer], dialect: Dialect) -> dict[str, _Entry]:
    """Merge `layers` by the tool's key, in the order in which the keys take effect."""
    merged: dict[str, _Entry] = {}
    for error_prefix, values in layers:
        for key, value in values.items():
            if value is None and dialect.aliases.get(key, key) not in _NULLABLE_SETTINGS:
                continue
            merged.pop(key, None)
            merged[key] = _Entry(key, value, error_prefix)
    return merged


def _make_unknown_key_error(key: str, dialect: Dialect) -> ConfigError:
    if methods := [method for method, rules in dialect.method_rules.items() if key in rules]:
        return ConfigError(f"'{key}' is a setting of {', '.join(methods)} only.")
    for other in DIALECTS:
        if key in other.keys:
            return ConfigError(f"'{key}' is a key of {other.name}, but the other keys are {dialect.name}'s.")
    hint = suggest_name(key, _NATIVE_NAMES | dialect.keys, default="`dscompat train --help` lists them.")
    return ConfigError(f"{quote_value(key)} is not a setting that dscompat has. {hint}")


def _resolve_method(merged: dict[str, _Entry], dialect: Dialect, errors: list[str]) -> str | None:
    """Return the training method, or append to `errors` and return None if it is missing or invalid."""
    method_entries = [
        entry for key, entry in merged.items() if key in _METHOD_KEYS and key in dialect.keys | {"method"}
    ]
    if method_entries:
        entry = method_entries[-1]
        with _collect_errors(errors, entry):
            return str(convert_setting(Job, "method", dialect.translate(entry.key, entry.value)["method"]))
        return None
    values = {key: entry.value for key, entry in merged.items()}
    method = "dpo" if RLHF_COMMAND_KEY in merged else dialect.default_method(values)
    if method is None:
        errors.append(f"'method' is missing: one of {', '.join(ALL_CONFIGS)}.")
    return method


def _translate_keys(
    merged: dict[str, _Entry], dialect: Dialect, table: KeyTable, errors: list[str]
) -> dict[str, list[_Entry]]:
    """Map each native setting to all entries that set it."""
    known_keys = _NATIVE_NAMES | table.keys
    uses_half_precision = any(normalize_value(merged[key].value) == "true" for key in ("bf16", "fp16") if key in merged)
    native: dict[str, list[_Entry]] = {}
    for key, entry in merged.items():
        if len(errors) >= MAX_ERRORS:
            break
        with _collect_errors(errors, entry):
            if key not in known_keys:
                raise _make_unknown_key_error(key, dialect)
            translated = table.translate(key, entry.value)
            if key in _DTYPE_KEYS and uses_half_precision and normalize_value(entry.value) == "float32":
                logger.warning(
                    f"'{key}' is float32 with bf16 or fp16, which means mixed precision: the optimizer has fp32 "
                    "weights."
                )
                continue
            for name, value in translated.items():
                native.setdefault(name, []).append(entry._replace(value=value))
    return native


def _validate_entry(name: str, entry: _Entry, method: str) -> _Entry:
    config = Job if name in _JOB_NAMES else ALL_CONFIGS[method]
    if name not in _get_field_names(config):
        methods = [other for other in CONFIGS if name in _get_field_names(CONFIGS[other])]
        raise ConfigError(f"'{entry.key}' is a setting of {', '.join(methods)}, not of {method}.")
    return entry._replace(value=convert_setting(config, name, entry.value, entry.key))


def _combine_entries(name: str, previous: _Entry, current: _Entry, overrides: list[str]) -> _Entry:
    """Combine two entries for the setting `name`. Append a warning to `overrides` if a value is discarded."""
    if name in _MERGED_SETTINGS and previous.value and current.value:
        return current._replace(value=previous.value | current.value)
    # A flag overrides the file without a warning.
    if previous.error_prefix != current.error_prefix or previous.value == current.value:
        return current
    if name == "reward":
        return current._replace(value=ensure_list(previous.value) + ensure_list(current.value))
    overrides.append(f"'{current.key}' overrides '{previous.key}', which sets the same setting to a different value.")
    return current


def _resolve_explicit_values(
    native: dict[str, list[_Entry]], method: str, dialect: Dialect, errors: list[str]
) -> dict[str, Any]:
    foreign_names = native.keys() - _JOB_NAMES - _get_field_names(ALL_CONFIGS[method])
    # Recipes share these keys among methods.
    vllm_names = foreign_names & _get_field_names(VllmSettings) - {"max_staleness"}
    ignored = foreign_names - vllm_names if dialect.ignores_other_methods else set()
    for names, reason in ((vllm_names, f"{method} generates nothing"), (ignored, f"{method} has no such settings")):
        if keys := [native[name][-1].key for name in native if name in names]:
            logger.warning(f"{reason}, so these are not used: {', '.join(keys)}.")

    values = {}
    overrides: list[str] = []
    for name, candidates in native.items():
        if name in vllm_names | ignored or (name in foreign_names and all(entry.value is None for entry in candidates)):
            continue
        valid_entries = []
        for entry in candidates:
            with _collect_errors(errors, entry):
                valid_entries.append(_validate_entry(name, entry, method))
        if valid_entries:
            values[name] = reduce(partial(_combine_entries, name, overrides=overrides), valid_entries).value
    for warning in dict.fromkeys(overrides):
        logger.warning(warning)
    return values


def _select_values(names: set[str], values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _merge_model_init_kwargs(job: Job, recipe: RecipeDraft) -> dict[str, Any]:
    """Merge the arguments of from_pretrained: the tool's defaults, then the job's, then the user's."""
    options = dict(recipe.defaults.get("model_init_kwargs") or {})
    user_options = recipe.explicit.get("model_init_kwargs") or {}
    if "torch_dtype" in user_options:
        options.pop("dtype", None)
    for name, option in (("trust_remote_code", "trust_remote_code"), ("model_revision", "revision")):
        value = getattr(job, name)
        if value:
            options[option] = value
        if was_given(job, name) and user_options.get(option, value) != value:
            logger.warning(f"'{name}' has no effect, because 'model_init_kwargs' has a different {option}.")
    if job.load_in_4bit or job.load_in_8bit:
        if "quantization_config" in user_options:
            raise ConfigError(
                "load_in_4bit or load_in_8bit conflicts with model_init_kwargs.quantization_config. Set only one."
            )
        config = build_quantization_config(
            4 if job.load_in_4bit else 8, job.bnb_4bit_quant_type, job.use_bnb_nested_quant
        )
        options["quantization_config"] = config | options.get("quantization_config", {})
    return options | user_options


def _build_args(job: Job, recipe: RecipeDraft) -> Settings:
    config = ALL_CONFIGS[recipe.method]
    explicit = _select_values(_get_field_names(config), recipe.explicit)
    defaults = _select_values(_get_field_names(config), recipe.defaults)
    options = _merge_model_init_kwargs(job, recipe)
    if options:
        target = explicit if "model_init_kwargs" in explicit else defaults
        target["model_init_kwargs"] = options
    return build_config(config, explicit, defaults)


def resolve_recipe(layers: list[Layer], count_ranks: Callable[[int | None], int]) -> tuple[Job, Settings]:
    """Resolve the `layers` of a recipe to a job and its trainer's config.

    `count_ranks` receives `nproc`, and is called only if a default depends on the world size.
    """
    values = {key: value for layer in layers for key, value in layer.values.items() if value is not None}
    legacy_dialect = stored_settings.select_legacy_dialect(values, _NATIVE_NAMES, has_legacy_semantics=False)
    stored = stored_settings.read_resumed_settings(values, legacy_dialect.default_output_dir)
    is_legacy_run = stored is not None and bool(stored.get(LEGACY_SEMANTICS_KEY, True))
    if is_legacy_run or (stored is not None and stored.get("legacy_defaults", True)):
        dialect = stored_settings.select_legacy_dialect(values, _NATIVE_NAMES, is_legacy_run)
    else:
        dialect = select_dialect(values, _NATIVE_NAMES)

    errors: list[str] = []
    merged = _merge_layers(layers, dialect)
    method = _resolve_method(merged, dialect, errors)
    merged.pop(RLHF_COMMAND_KEY, None)
    if stored is not None:
        merged = {key: entry for key, entry in merged.items() if not is_removed_key(key, entry.value)}
    table = dialect.select_method(method or "")
    native = _translate_keys(merged, dialect, table, errors)
    explicit = _resolve_explicit_values(native, method, dialect, errors) if method else {}
    raise_errors(errors)
    assert method is not None
    for warning in table.iter_warnings(merged):
        logger.warning(warning)

    raw_values = {key: entry.value for key, entry in merged.items()}
    explicit["method"] = method
    if nproc := (explicit.get("env") or {}).get("NPROC_PER_NODE"):  # defaults depend on it before `env` is applied
        explicit.setdefault("nproc", convert_setting(Job, "nproc", nproc, "NPROC_PER_NODE"))
    recipe = RecipeDraft(method, raw_values, explicit, lambda: count_ranks(recipe.explicit.get("nproc")))
    recipe.defaults["dialect"] = get_dialect_id(dialect)
    common_keys.apply_accelerate(recipe, accelerate.read_environment())
    if stored is not None and is_legacy_run:
        stored_settings.complete_legacy_recipe(recipe, dialect, stored)
    else:
        dialect.complete(recipe)

    job = build_config(Job, _select_values(_JOB_NAMES, recipe.explicit), _select_values(_JOB_NAMES, recipe.defaults))
    args = _build_args(job, recipe)
    args._other_keys = {
        key: raw_values[key] for key in raw_values if key in table.rules and table.rules[key].is_forwarded
    }
    args._other_keys |= {LEGACY_SEMANTICS_KEY: is_legacy_run, "dialect": recipe.defaults["dialect"]}
    for warning in job._iter_warnings():
        logger.warning(warning)
    if job.lora_rank and job.lora_dropout and args.disable_dropout and was_given(job, "lora_dropout"):
        logger.warning("'lora_dropout' has no effect unless disable_dropout is false.")
    return job, args
