"""The selection of the dialect whose defaults apply to a recipe."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

from dscompat._support.errors import ConfigError
from dscompat.config.common import Settings
from dscompat.config.fields import convert_setting, was_given
from dscompat.recipes.core.argument_parsing import RLHF_COMMAND_KEY
from dscompat.recipes.core.dialect import Dialect
from dscompat.recipes.core.job import Job
from dscompat.recipes.llamafactory import dialect as llamafactory
from dscompat.recipes.swift import dialect as swift
from dscompat.recipes.trl import dialect as trl

DIALECTS = (llamafactory.DIALECT, swift.DIALECT, trl.DIALECT)
_DIALECTS_BY_ID = dict(zip(("llamafactory", "swift", "trl", "dscompat"), (*DIALECTS, trl.NATIVE), strict=True))
TRL_DATASET_KEYS = frozenset(("dataset_config", "dataset_train_split", "dataset_test_split"))


def get_dialect_id(dialect: Dialect) -> str:
    """Return the value of the setting `dialect` that selects `dialect`."""
    return next(name for name, candidate in _DIALECTS_BY_ID.items() if candidate.name == dialect.name)


def describe_defaults(job: Job, args: Settings) -> str:
    """Describe the job's dialect, and each default of that dialect that differs from dscompat's."""
    changed = [
        f"{field.name}={getattr(config, field.name)}"
        for config in (job, args)
        for field in fields(config)
        if not was_given(config, field.name)
        and field.name not in ("dialect", "eval_dataset")
        and getattr(config, field.name) not in (field.default, [field.default])
    ]
    return f"the dialect is {job.dialect}" + (f", whose defaults set {', '.join(changed)}." if changed else ".")


def select_dialect(values: Mapping[str, Any], native_names: Collection[str]) -> Dialect:
    """Select the dialect of `values`. Only a key that names a tool's method, tuner or dataset selects that tool."""
    if "dialect" in values:
        dialect = _DIALECTS_BY_ID[convert_setting(Job, "dialect", values["dialect"])]
        return _accept_unused_keys(values.keys() - native_names) if dialect is trl.NATIVE else dialect
    if RLHF_COMMAND_KEY in values:
        return swift.DIALECT
    if selected := next((dialect for dialect in DIALECTS if dialect.marker_keys & values.keys()), None):
        return selected

    native = _accept_unused_keys(values.keys() - native_names)
    for key in sorted(values.keys() - native_names - (native.keys - TRL_DATASET_KEYS)):
        if candidates := [dialect for dialect in DIALECTS if key in dialect.keys]:
            native_name = candidates[0].aliases.get(key)
            choices = " or ".join(f"--dialect {get_dialect_id(candidate)}" for candidate in candidates)
            raise ConfigError(
                f"'{key}' is a key of {' and '.join(candidate.name for candidate in candidates)}, whose defaults "
                "differ from "
                f"dscompat's, and no other key selects a dialect. Pass {choices}, or "
                + (f"use '{native_name}' instead." if native_name else "remove the key.")
            )
    return native


def _accept_unused_keys(keys: Collection[str]) -> Dialect:
    """Return the native dialect, extended by those of `keys` that have no effect in the tool that defines them."""
    rules, speed_only = dict(trl.NATIVE.rules), set(trl.NATIVE.performance_keys)
    for key in set(keys) - trl.NATIVE.keys:
        for dialect in DIALECTS:
            if key in dialect.performance_keys:
                speed_only.add(key)
            elif key in dialect.rules and not dialect.rules[key].has_effect:
                rules[key] = dialect.rules[key]
    return replace(trl.NATIVE, rules=rules, performance_keys=frozenset(speed_only))
