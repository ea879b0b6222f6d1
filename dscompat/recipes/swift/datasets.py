"""The dataset syntax of ms-swift."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from dscompat._support.errors import CompatError, ConfigError
from dscompat._support.log import logger
from dscompat.config.fields import convert_value
from dscompat.data.formats import column_names
from dscompat.data.formats.messages import SWIFT_TAGS
from dscompat.data.io.sources import MAX_SAMPLE_SIZE, DatasetSource
from dscompat.recipes.core.argument_parsing import RepeatedValues
from dscompat.recipes.core.dialect import RecipeDraft
from dscompat.recipes.core.job import ensure_list

_DATASET = re.compile(r"(?:HF::)?(?P<name>.+?)(?::(?P<subset>[\w.-]+))?(?:#(?P<count>[1-9]\d{0,17}))?")
_SELF_COGNITION = ("self-cognition", "swift/self-cognition", "modelscope/self-cognition")
_EMPTY_THINK = "<think>\n\n</think>\n\n"
# Maps a subset to the suffix of the query and the prefix of the response.
_AFFIXES_BY_SUBSET = {None: ("", ""), "qwen3": (" /no_think", _EMPTY_THINK), "empty_think": ("", _EMPTY_THINK)}


def _parse_source(text: str, split: str) -> DatasetSource:
    """Parse a dataset of the form name[:subset][#count]."""
    match = None if os.path.exists(text) else _DATASET.fullmatch(text)
    if match is None:
        return DatasetSource(text, tags=SWIFT_TAGS, split=split)
    draws = int(match["count"]) if match["count"] else None
    if (draws or 0) > MAX_SAMPLE_SIZE:
        raise ConfigError(f"{text} asks for more than {MAX_SAMPLE_SIZE:,} rows. Increase num_train_epochs instead.")
    return DatasetSource(match["name"], tags=SWIFT_TAGS, subset=match["subset"], sample_size=draws, split=split)


def _fill_identity(names: dict[str, list[str]], subset: str | None, row: dict[str, Any]) -> dict[str, Any]:
    """Fill the placeholders of a self-cognition row.

    Each value of `names` is a Chinese and an English name, or one name for both.
    """
    question, answer = str(row.get("query")), str(row.get("response"))
    for placeholder, translations in names.items():
        name = translations[0 if row.get("tag") == "zh" else -1]
        question, answer = question.replace(placeholder, name), answer.replace(placeholder, name)
    suffix, prefix = _AFFIXES_BY_SUBSET[subset]
    return {"query": question + suffix, "response": prefix + answer}


def _build_self_cognition_source(source: DatasetSource, recipe: RecipeDraft) -> DatasetSource:
    keys = {"{{NAME}}": "model_name", "{{AUTHOR}}": "model_author"}
    names = {
        placeholder: list(map(str, ensure_list(recipe.raw_values[key])))
        for placeholder, key in keys.items()
        if recipe.raw_values.get(key)
    }
    if source.subset not in _AFFIXES_BY_SUBSET:
        raise ConfigError(f"{source.name} has the subsets qwen3 and empty_think, not {source.subset}.")
    origin = source.origin if source.local_path else _SELF_COGNITION[-1]
    return replace(source, origin=origin, subset=None, transform=partial(_fill_identity, names, source.subset))


def complete_sources(recipe: RecipeDraft) -> None:
    """Convert the recipe's dataset names to sources."""
    has_identity = False
    for key, name, split in (("dataset", "dataset", "train"), ("val_dataset", "eval_dataset", "test")):
        if name not in recipe.explicit:
            continue
        names = ensure_list(recipe.explicit[name])
        if isinstance(recipe.raw_values.get(key), RepeatedValues):
            names = [
                *recipe.raw_values[key].last,
                *names[len(recipe.raw_values[key]) :],
            ]  # followed by the cached datasets
            logger.warning(
                f"as in ms-swift, only the last --{key} counts. To use several, name them after one --{key}."
            )
        sources = recipe.explicit[name] = [
            _parse_source(item, split) if isinstance(item, str) else item for item in names
        ]
        for index, source in enumerate(sources):
            if not isinstance(source, DatasetSource):  # Job rejects it
                continue
            sources[index] = source = replace(source, seed=recipe.get("data_seed", 42))
            if source.name in _SELF_COGNITION:
                sources[index] = _build_self_cognition_source(source, recipe)
                has_identity = True
    if not has_identity:
        recipe.warn_no_effect("model_name", "model_author", because="no dataset is swift/self-cognition")


def infer_method(raw_values: Mapping[str, Any]) -> str:
    """Infer sft or dpo from the first row.

    The flags of `swift sft` and of `swift rlhf`, whose default is DPO, can be identical.
    """
    try:
        source = _parse_source(convert_value("dataset", raw_values.get("dataset"), list[str])[0], "train")
        _, row = next(iter(replace(source, sample_size=None).iter_records()))
        columns = convert_value("columns", raw_values.get("columns"), dict[str, Any] | None) or {}
        names = {column_names.normalize_name(str(columns.get(name, name))) for name in row}
    except (CompatError, StopIteration, TypeError):  # reported when the dataset is loaded
        return "dpo"
    method = "sft" if names.isdisjoint(column_names.REJECTED) else "dpo"
    logger.warning(
        f"no method is named, so it is {method}, inferred from the first row. Begin with sft or rlhf, as for ms-swift."
    )
    return method
