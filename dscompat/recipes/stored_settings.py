"""The settings stored in the checkpoint that a command resumes, and the resumption of runs from earlier releases."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dscompat._support.errors import CompatError
from dscompat._support.log import logger
from dscompat.config.common import Settings
from dscompat.config.compat.key_rules import parse_bool
from dscompat.config.fields import convert_setting
from dscompat.data.io.sources import DatasetSource
from dscompat.migrations import LEGACY_RECIPE_DEFAULTS
from dscompat.recipes.core.argument_parsing import RLHF_COMMAND_KEY, RepeatedValues
from dscompat.recipes.core.dialect import Dialect, RecipeDraft
from dscompat.recipes.dialect_selection import DIALECTS, TRL_DATASET_KEYS, select_dialect
from dscompat.recipes.swift import dialect as swift
from dscompat.recipes.trl import dialect as trl


def read_resumed_settings(raw_values: Mapping[str, object], default_output_dir: str) -> dict[str, Any] | None:
    """Return the settings in the checkpoint that the command resumes, or None if it resumes none."""
    try:
        resume = convert_setting(Settings, "resume_from_checkpoint", raw_values.get("resume_from_checkpoint"))
        output_dir = convert_setting(Settings, "output_dir", raw_values.get("output_dir", default_output_dir))
    except CompatError:  # reported together with the errors of the other keys
        return None
    if not resume:
        return None

    from dscompat.trainers.output.checkpoint_index import list_checkpoint_paths

    for directory in list_checkpoint_paths(Path(output_dir)) if resume is True else [Path(resume)]:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # reported when the trainer resumes
            state = json.loads((directory / "manifest.json").read_bytes())["state"]
            return dict(state.get("settings", {}))
    return None


def select_legacy_dialect(
    values: Mapping[str, object], native_names: Collection[str], has_legacy_semantics: bool
) -> Dialect:
    """Return the dialect of a run that began before version 0.2.0, when any key of a tool selected that tool."""
    has_marker_key = any(dialect.marker_keys & values.keys() for dialect in DIALECTS)
    if "dialect" in values or RLHF_COMMAND_KEY in values or has_marker_key:
        return select_dialect(values, native_names)
    foreign_keys = values.keys() - native_names - (trl.NATIVE.keys - TRL_DATASET_KEYS)
    best_match = max(DIALECTS, key=lambda dialect: len(foreign_keys & dialect.keys))
    if foreign_keys & best_match.keys:
        return best_match
    is_trl_recipe = has_legacy_semantics or "dataset" not in values or "lora_r" in values
    return trl.DIALECT if "model_name_or_path" in values and is_trl_recipe else trl.NATIVE


def complete_legacy_recipe(recipe: RecipeDraft, dialect: Dialect, stored: Mapping[str, object]) -> None:
    """Complete `recipe` for a resumed run with legacy semantics, taking the affected settings from `stored`.

    The stored values replace the dialect's defaults, so an explicit value of the user still takes precedence.
    """
    if dialect.name != trl.NATIVE.name:
        logger.warning(
            f"the run began under a release that interpreted {dialect.name}'s keys differently, "
            "so the affected settings are restored from its checkpoint."
        )
    recipe.add_defaults(**{name: stored.get(name, value) for name, value in _get_legacy_defaults(recipe).items()})
    if recipe.defaults["dialect"] == "llamafactory":
        recipe.add_defaults(model_init_kwargs=None)  # no dtype=auto; the stored value may have redacted secrets
    if recipe.explicit.pop("template", None):
        recipe.warn_no_effect("template", because="the resumed run used the tokenizer's chat template")

    # The run applied these explicit values, which `complete` would drop or reject.
    protected_names = ["shuffle_dataset", "label_smoothing"]
    if recipe.get_choice("rlhf_type") in ("cpo", "simpo") and recipe.explicit.get("loss_type") != ["sigmoid"]:
        protected_names.append("loss_type")
    protected = {name: recipe.explicit.pop(name) for name in protected_names if name in recipe.explicit}
    for key, value in recipe.raw_values.items():
        if isinstance(value, RepeatedValues):  # the run read the datasets of every occurrence of the flag
            recipe.raw_values[key] = list(value)
    dialect.complete(recipe)
    recipe.explicit |= protected
    _restore_row_selection(recipe, dialect)


def _get_legacy_defaults(recipe: RecipeDraft) -> dict[str, object]:
    """Return the affected settings, with the values for a checkpoint that does not store them."""
    defaults = dict(LEGACY_RECIPE_DEFAULTS.get(recipe.defaults["dialect"], {}))
    if recipe.defaults["dialect"] != "swift":
        return defaults
    requests_evaluation = recipe.has("eval_steps") or recipe.get("eval_strategy") in ("steps", "epoch")
    defaults["val_size"] = 0.01 if requests_evaluation and not recipe.has("eval_dataset") else 0
    defaults["shuffle_dataset"] = parse_bool("dataset_shuffle", recipe.raw_values.get("dataset_shuffle", True))
    if recipe.get_choice("rlhf_type") == "orpo":
        defaults["loss_type"] = ["orpo"]
    elif recipe.get_choice("rlhf_type") == "cpo":
        defaults["simpo_gamma"] = 0.5
    return defaults


def _restore_row_selection(recipe: RecipeDraft, dialect: Dialect) -> None:
    """Select the rows that the run read, which its stored settings do not record.

    `name#N` and `num_samples` selected the first N rows, and self-cognition rows kept their placeholders.
    """
    for name in ("dataset", "eval_dataset"):
        sources = recipe.explicit.get(name)
        for index, source in enumerate(sources if isinstance(sources, list) else ()):
            if isinstance(source, DatasetSource):
                transform = None if dialect is swift.DIALECT else source.transform
                limit = source.sample_size or source.limit
                recipe.explicit[name][index] = replace(source, limit=limit, sample_size=None, transform=transform)
