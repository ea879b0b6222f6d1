"""Converting a trainer's dataset arguments to typed sources, with the settings that affect how they are read."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from dscompat._support.errors import DataError
from dscompat._support.safe_text import quote_value
from dscompat.config.common import Settings
from dscompat.data.io.sources import DatasetSource, normalize_sources
from dscompat.rewards.user_code import describe_error

DatasetArgument: TypeAlias = str | os.PathLike[str] | DatasetSource | Iterable[object]
EvalDatasetArgument: TypeAlias = DatasetArgument | Mapping[str, DatasetArgument]
FormattingFunction: TypeAlias = Callable[[dict[str, Any]], str]


@dataclass(frozen=True)
class DatasetSources:
    """The datasets of a run, before any row is read."""

    train: list[DatasetSource]  # empty without a train_dataset
    evaluation: dict[str, list[DatasetSource]]  # by the name in the metrics' keys, which is "" for a single set

    @property
    def all_evaluation(self) -> list[DatasetSource]:
        return [source for sources in self.evaluation.values() for source in sources]

    @property
    def local_paths(self) -> list[Path]:
        return [path for source in self.train + self.all_evaluation if (path := source.local_path) is not None]


def parse_datasets(
    train_dataset: DatasetArgument | None,
    eval_dataset: EvalDatasetArgument | None,
    args: Settings,
    formatting_func: FormattingFunction | None = None,
) -> DatasetSources:
    """Return the sources of both arguments. Each has the others as its `peers`, for the checks that compare them."""
    train = [] if train_dataset is None else parse_dataset(train_dataset, "train", args, formatting_func)
    sources = DatasetSources(train, parse_eval_datasets(eval_dataset, args, formatting_func))
    peers = (*sources.train, *sources.all_evaluation)

    def add_peers(group: list[DatasetSource]) -> list[DatasetSource]:
        return [replace(source, peers=peers) for source in group]

    return DatasetSources(add_peers(train), {name: add_peers(group) for name, group in sources.evaluation.items()})


def parse_eval_datasets(
    eval_dataset: EvalDatasetArgument | None, args: Settings, formatting_func: FormattingFunction | None = None
) -> dict[str, list[DatasetSource]]:
    """Return the sources of each evaluation set by its name."""
    if eval_dataset is None:
        return {}
    datasets = eval_dataset if isinstance(eval_dataset, Mapping) else {"": eval_dataset}
    return {str(name): parse_dataset(dataset, "test", args, formatting_func) for name, dataset in datasets.items()}


def parse_dataset(
    dataset: DatasetArgument, split: str, args: Settings, formatting_func: FormattingFunction | None = None
) -> list[DatasetSource]:
    """Return the sources of one dataset, or of a list of datasets that are concatenated."""
    sources = normalize_sources(dataset, split)
    if formatting_func is not None:
        sources = [replace(source, transform=partial(_format_row, formatting_func)) for source in sources]
    return [_apply_settings(source, args) for source in sources]


def _apply_settings(source: DatasetSource, args: Settings) -> DatasetSource:
    limit = min(filter(None, (source.limit, args.max_samples)), default=source.limit)
    encoding = source.encoding or args.dataset_encoding
    text_column = args._other_keys.get("dataset_text_field") or "text"
    columns = source.columns if text_column == "text" or source.transform else {text_column: "text", **source.columns}
    return replace(source, limit=limit, encoding=encoding, media_dir=args.media_dir, columns=columns)


def _format_row(formatting_func: FormattingFunction, row: dict[str, Any]) -> dict[str, Any]:
    try:
        text = formatting_func(row)
    except Exception as error:  # user code may raise anything
        raise DataError(f"'formatting_func' raised {describe_error(error)}") from error
    if not isinstance(text, str):
        raise DataError(f"'formatting_func' must return one text for one row, not {quote_value(text)}.")
    return {"text": text}
