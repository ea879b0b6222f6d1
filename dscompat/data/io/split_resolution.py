"""Selection of the files in a directory that form a split.

The rules are those of `datasets`, except where they would drop, duplicate or leak rows.
"""

from __future__ import annotations

import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from dscompat._support import file_reading
from dscompat._support.errors import CompatError, DataError
from dscompat._support.safe_text import quote_value
from dscompat.data.io import readers

if TYPE_CHECKING:
    from datasets.utils.metadata import MetadataConfigs

Splits = dict[str, list[Path]]

_NON_DATA_FILE = re.compile(
    r"(dataset_infos?|dataset_dict|state|config)\.json|cache-.*|(readme|licen[cs]e|requirements|notice).*\.txt",
    re.IGNORECASE,
)
_UNSUPPORTED_DATA_SUFFIXES = (".zip", ".gz", ".tar", ".tgz", ".7z", ".rar", ".xlsx", ".xls", ".txt")
_SPLIT_WORDS = {
    "train": ("train", "training", "训练"),
    "validation": ("validation", "valid", "val", "dev", "验证"),
    "test": ("test", "testing", "tests", "eval", "evals", "evaluation", "holdout", "heldout", "测试"),
}
_WORD = re.compile(r"[Hh][eo]ld[-_ ][Oo]ut|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|(?<!预)训练|验证|测试")
_EXPLICIT_SPLIT_NAME = re.compile(
    rf"({'|'.join(chain(*_SPLIT_WORDS.values()))})([-_. ]?(set|data|split|part|shard|of|集|\d))*", re.IGNORECASE
)
_NON_SPLIT_PARTITION = re.compile(r"((?!split=|set=|subset=)[^/=]+=[^/]*/)+[^/]+$", re.IGNORECASE)
_SHARD = re.compile(r"(?P<name>.*)-\d{5}-of-(?P<count>\d{5}).*")
_MAX_FILES_SHOWN = 20


@dataclass(frozen=True)
class Selection:
    """The files of a split, and the other files in the directory that may be data but are not read."""

    paths: list[Path]
    skipped_paths: list[Path]


def format_paths(paths: Iterable[Path], directory: Path) -> str:
    """Format `paths` relative to `directory`, for a message."""
    names = [os.path.relpath(path, directory) for path in paths]
    shown = ", ".join(names[:_MAX_FILES_SHOWN])
    omitted_count = len(names) - _MAX_FILES_SHOWN
    return f"{shown} and {omitted_count:,} more" if omitted_count > 0 else shown


def read_partition(path: Path, directory: Path | None) -> dict[str, int | str | None]:
    """Return the columns that Hive-style subdirectories of `directory`, such as language=de, define for `path`."""
    parts = path.relative_to(directory).parts[:-1] if directory and path.is_relative_to(directory) else ()
    columns: dict[str, int | str | None] = {}
    for name, is_partition, text in (part.partition("=") for part in parts):
        if name and is_partition:
            value = int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else unquote(text)
            columns[unquote(name)] = None if text == "__HIVE_DEFAULT_PARTITION__" else value
    return columns


def _read_saved_names(path: Path, key: str) -> list[str] | None:
    """Return the names under `key` in a metadata file of `save_to_disk`, or None if the file or key is absent."""
    if not path.is_file():
        return None
    try:
        content = json.loads(file_reading.read_text(path, 2**24))
        if not isinstance(content, dict) or key not in content:
            return None
        return [entry["filename"] if isinstance(entry, dict) else str(entry) for entry in content[key]]
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise DataError(f"{path} cannot be read: {error}.") from None


def _read_saved_shards(directory: Path) -> list[Path] | None:
    """Return the shards that state.json lists, or None. A repeated `save_to_disk` leaves stale shards behind."""
    names = _read_saved_names(directory / "state.json", "_data_files")
    return None if names is None else [directory / Path(str(name)).name for name in names]


def _list_visible_files(directory: Path) -> list[Path]:
    files = []
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "__"))]
        shards = _read_saved_shards(Path(parent))
        if shards is not None:
            files += shards
            subdirectories.clear()
            continue
        # Excel creates a lock file, named ~$..., next to an open file.
        files += [Path(parent, name) for name in names if not name.startswith((".", "~$"))]
    return sorted(path for path in files if not _NON_DATA_FILE.fullmatch(path.name))


def _filter_data_files(paths: list[Path]) -> list[Path]:
    """Return the data files in `paths`. A .txt file counts only if there is no data in another format."""
    data = [path for path in paths if readers.get_format(path)]
    return [path for path in data if readers.get_format(path) != ".txt"] or data


def _get_stem(path: Path) -> str:
    return path.name[: path.name.lower().rindex(readers.get_format(path) or "")]


def _find_split_names(text: str) -> set[str]:
    """Return the splits that `text` names. Unlike `datasets`, this also matches Test, mathTest and testset."""
    words = {re.sub(r"[-_ ]|(set|data)$", "", word.lower()) for word in _WORD.findall(text)}
    return {split for split, names in _SPLIT_WORDS.items() if words.intersection(names)}


def _find_paired_split_names(name: str, names: Container[str]) -> set[str]:
    """Match a split name inside a word only if its counterpart exists: xtrain with xtest, but not "latest"."""
    counterparts = {"train": "test", "test": "train"}
    return {split for split, other in counterparts.items() if split in name and name.replace(split, other) in names}


def _read_card_configs(directory: Path) -> MetadataConfigs:
    """Return the subsets that the directory's README.md declares."""
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCardData, metadata_load

    card = directory / "README.md"
    if not card.is_file():
        return MetadataConfigs()
    try:
        with card.open("rb") as file:
            has_metadata = file.read(64).lstrip().startswith(b"---")
        configs = (metadata_load(card) or {}).get("configs") if has_metadata else None
        file_reading.check_limits(configs, f"'configs' in {card}")
        metadata_configs = MetadataConfigs.from_dataset_card_data(DatasetCardData(configs=configs))
        metadata_configs.get_default_config_name()
    except CompatError:
        raise
    except Exception as error:  # the errors of YAML and the two libraries have no common base class
        reason = " ".join(str(error).split())[:200]
        raise DataError(f"{card} has metadata that cannot be read: {reason}") from None
    return metadata_configs


class _DatasetDirectory:
    """A dataset directory, or one subset of it."""

    def __init__(self, path: Path, patterns: Any = None) -> None:
        self.path = path
        self.visible_files = _list_visible_files(path)
        self.data_files = _filter_data_files(self.visible_files)
        self._patterns = patterns  # `data_files` of the dataset card
        if not self.data_files:
            contents = f" It contains {format_paths(self.visible_files, path)}." if self.visible_files else ""
            raise DataError(f"{path} contains no data file ({', '.join(readers.SUFFIXES)}).{contents}")

    def _make_selection_error(self, reason: str) -> DataError:
        return DataError(
            f"{self.path}: {reason}. It contains {format_paths(self.data_files, self.path)}. Specify the files to read."
        )

    def _get_relative_path(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _match_patterns(self, patterns: dict[str, list[str]], candidates: list[Path]) -> Splits:
        from datasets.data_files import resolve_pattern

        root = self.path.resolve()  # as in `datasets`, which does not resolve symlinks to files
        splits = {}
        for split, split_patterns in patterns.items():
            matched: set[str] = set()
            for pattern in split_patterns:
                if "://" in pattern or "::" in pattern:
                    raise self._make_selection_error(
                        f"its README.md names {quote_value(pattern)}, which is outside the directory"
                    )
                with suppress(FileNotFoundError):
                    matched.update(map(os.path.abspath, resolve_pattern(pattern, glob.escape(str(root)))))
            if paths := [
                path for path in candidates if os.path.abspath(root / self._get_relative_path(path)) in matched
            ]:
                splits[str(split)] = paths
        return splits

    def _read_declared_splits(self) -> Splits | None:
        """Return the splits that the dataset card or dataset_dict.json declares, or None."""
        from datasets.data_files import sanitize_patterns

        if self._patterns is not None:
            readable = [path for path in self.visible_files if readers.get_format(path)]
            try:
                return self._match_patterns(sanitize_patterns(self._patterns), readable)
            except (ValueError, TypeError) as error:
                raise self._make_selection_error(f"'data_files' in its README.md is not valid ({error})") from None
        names = _read_saved_names(self.path / "dataset_dict.json", "splits")
        if names is None or _read_saved_shards(self.path) is not None:
            return None
        return {name: [path for path in self.data_files if path.parent == self.path / name] for name in names}

    def _infer_splits(self) -> Splits:
        """Infer the splits from file names. The result is empty if no name indicates a split."""
        from datasets.data_files import DEFAULT_PATTERNS_ALL, get_data_patterns

        try:
            patterns = get_data_patterns(glob.escape(str(self.path.resolve())))
        except (ValueError, FileNotFoundError) as error:
            raise self._make_selection_error(f"its splits cannot be determined ({error})") from None
        if all(
            _NON_SPLIT_PARTITION.match(self._get_relative_path(path)) for path in self.data_files
        ):  # partition values are not split names
            return {}
        splits = {} if patterns == DEFAULT_PATTERNS_ALL else self._match_patterns(patterns, self.data_files)
        assigned = set(chain(*splits.values()))
        names = {self._get_relative_path(path): path for path in self.data_files if path not in assigned}
        lenient_splits = defaultdict(list)
        for name, path in names.items():
            for split in sorted(_find_split_names(name) or _find_paired_split_names(name, names)):
                lenient_splits[split].append(path)
        return {**lenient_splits, **splits}

    def _has_explicit_split_name(self, path: Path) -> bool:
        """Return whether `path` clearly names a split: train.jsonl or train/a.jsonl, not training_tips.jsonl."""
        parts = [*path.relative_to(self.path).parts[:-1], _get_stem(path)]
        return any(_EXPLICIT_SPLIT_NAME.fullmatch(part) or _SHARD.fullmatch(part) for part in parts)

    def _check_inferred_split(self, splits: Splits, split: str) -> None:
        selected = splits[split]
        assigned = {path for paths in splits.values() for path in paths}
        unassigned = [path for path in self.data_files if path not in assigned]
        if unassigned and len(splits) == 1 and not all(map(self._has_explicit_split_name, selected)):
            raise self._make_selection_error(
                f"only {format_paths(selected, self.path)} would count as the {split} split, by its name"
            )
        for path in selected:
            named_splits = _find_split_names(self._get_relative_path(path))
            if "train" in named_splits and len(named_splits) > 1:
                raise self._make_selection_error(
                    f"{self._get_relative_path(path)} may contain either training or test rows"
                )

    def _check_no_duplicates(self, paths: list[Path]) -> None:
        seen: dict[str, Path] = {}
        shard_counts: dict[tuple[Path, str], str] = {}
        for path in paths:
            shard = _SHARD.fullmatch(_get_stem(path))
            name = shard["name"] if shard else _get_stem(path)
            previous = seen.setdefault(name, path)
            is_other_format = previous.name[len(_get_stem(previous)) :] != path.name[len(_get_stem(path)) :]
            is_other_sharding = previous.parent == path.parent and bool(shard) != bool(
                _SHARD.fullmatch(_get_stem(previous))
            )
            if shard and shard_counts.setdefault((path.parent, name), shard["count"]) != shard["count"]:
                is_other_sharding = True
            if is_other_format or is_other_sharding:
                raise self._make_selection_error(
                    f"{self._get_relative_path(previous)} and {self._get_relative_path(path)} may contain the same rows"
                )

    def _find_custom_split_files(self, split: str) -> list[Path]:
        """Return the files of a split whose name `datasets` does not recognize, such as train_sft."""
        prefix_pattern = re.compile(re.escape(split) + r"($|[-_. \d])")
        return [path for path in self.data_files if any(map(prefix_pattern.match, path.relative_to(self.path).parts))]

    def _make_missing_split_error(self, split: str, splits: Splits) -> DataError:
        return self._make_selection_error(f"it has no split {quote_value(split)}, only {', '.join(splits) or 'train'}")

    def _resolve_paths(self, split: str) -> list[Path]:
        declared = self._read_declared_splits()
        splits = self._infer_splits() if declared is None else declared
        if declared is None and not splits and split in ("train", "test"):
            return self.data_files
        name = _resolve_split_name(split, splits)
        if name is not None:
            if declared is None:
                self._check_inferred_split(splits, name)
            return splits[name]
        if declared is None and split not in _SPLIT_WORDS and (paths := self._find_custom_split_files(split)):
            return paths
        # Hugging Face libraries name a single split "train", whatever its purpose.
        is_from_library = declared is not None or all(_SHARD.fullmatch(_get_stem(path)) for path in self.data_files)
        if split == "test" and list(splits) == ["train"] and is_from_library:
            return splits["train"]
        raise self._make_missing_split_error(split, splits)

    def select_files(self, split: str) -> Selection:
        paths = self._resolve_paths(split)
        if self._patterns is None:
            self._check_no_duplicates(paths)
        selected = set(paths)
        candidates = [
            path
            for path in self.visible_files
            if readers.get_format(path) or path.suffix.lower() in _UNSUPPORTED_DATA_SUFFIXES
        ]
        return Selection(paths, [path for path in candidates if path not in selected])


def _resolve_split_name(requested: str, splits: Splits) -> str | None:
    if requested in splits:
        return requested
    standard_name = next((split for split, words in _SPLIT_WORDS.items() if requested.lower() in words), None)
    if standard_name is None:
        return None
    for candidate in (standard_name, "validation") if requested == "test" else (standard_name,):
        names = [name for name in splits if _find_split_names(name) == {candidate}]
        if names:
            return names[0] if len(names) == 1 else None
    return None


def _open_subset(directory: Path, subset: str | None) -> _DatasetDirectory:
    configs = _read_card_configs(directory)
    if not configs:
        if subset is None or (subset == "default" and not (directory / subset).is_dir()):
            return _DatasetDirectory(directory)
        subdirectories = sorted(
            path.name for path in directory.iterdir() if path.is_dir() and not path.name.startswith(".")
        )
        for parent in (directory, directory / "data"):
            if (parent / subset).is_dir():
                return _DatasetDirectory(parent / subset)
        raise DataError(
            f"{directory} has no subset {quote_value(subset)}. "
            f"Its subdirectories are: {', '.join(subdirectories) or 'none'}."
        )

    name = subset or configs.get_default_config_name()
    by_name = {str(key): config for key, config in configs.items()}
    if name is None or str(name) not in by_name:
        reason = f"has no subset {quote_value(subset)}" if subset else "has several subsets, and none is selected"
        raise DataError(
            f"{directory} {reason}: its README.md lists {', '.join(by_name)}. "
            "Select one with dataset_config, or specify its files."
        )
    config = by_name[str(name)]
    return _DatasetDirectory(directory / str(config.get("data_dir") or ""), config.get("data_files"))


def select_files(directory: Path, split: str, subset: str | None) -> Selection:
    """Select the files of `split` and `subset` in `directory`.

    A missing test split falls back to the validation split, or to all files if no file name indicates a split.
    """
    return _open_subset(directory, subset).select_files(split)
