"""Deciding whether a run streams its training rows, and checking the settings that a stream excludes."""

from __future__ import annotations

from dataclasses import replace

from dscompat._support.errors import (
    ConfigError,
)
from dscompat._support.log import logger
from dscompat.config.common import Settings
from dscompat.config.methods import GRPOConfig
from dscompat.data.datasets.stream import RowStream
from dscompat.data.io.sources import DatasetSource
from dscompat.trainers.method_spec import MethodSpec

_STRATEGIES = ("save_strategy", "eval_strategy", "logging_strategy")


def _check_settings(args: Settings, spec: MethodSpec) -> None:
    if args.max_steps <= 0:
        raise ConfigError("The length of a stream is not known, so give 'max_steps'.")
    if spec.max_length is None:
        raise ConfigError("The longest row of a stream is not known, so give 'max_length'.")
    if args.dataloader_drop_last:
        raise ConfigError("The length of a stream is not known, so leave 'dataloader_drop_last' out.")
    if 0 < args.val_size < 1:
        raise ConfigError(f"'val_size' is {args.val_size:g}, but the length of a stream is not known. Give a count.")
    for name in _STRATEGIES:
        if getattr(args, name) == "epoch":
            raise ConfigError(f"'{name}' is epoch, but the length of a stream is not known. Use steps.")
    if isinstance(args, GRPOConfig) and args.dynamic_sample:
        raise ConfigError(
            "'dynamic_sample' draws spare prompts from the whole dataset, so the rows cannot be streamed."
        )


def build_stream(sources: list[DatasetSource], args: Settings, spec: MethodSpec) -> RowStream | None:
    """Return the stream of the training `sources`, or None if all rows are tokenized before training."""
    is_streamed = args.stream_dataset or any(source.is_iterable_only for source in sources)
    notices: list[str] = []
    if not is_streamed or not args.shuffle_dataset:
        notices += args._describe_unused("shuffle_buffer_size", because="no stream is shuffled")
    if is_streamed:
        notices += args._describe_unused("dataset_num_proc", because="each rank tokenizes its own part of a stream")
    for notice in notices:
        logger.warning(notice)
    if not is_streamed or not sources:
        return None

    _check_settings(args, spec)
    if any(getattr(source.origin, "_distributed", None) for source in sources):
        raise ConfigError("The dataset is split by node, but rank 0 reads the rows of all ranks. Pass it unsplit.")
    return RowStream(
        [replace(source, is_streamed=True) for source in sources],
        seed=args._data_seed,
        buffer_size=args.shuffle_buffer_size if args.shuffle_dataset else None,
        held_out_count=int(args.val_size),
        skip_duplicates=not args._has_legacy_defaults,
    )
