"""Finding the checkpoint that a run may resume, so that the model is built as that checkpoint's run built it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from dscompat import migrations
from dscompat._support.errors import CompatError
from dscompat._support.log import logger
from dscompat.config.common import Settings
from dscompat.models.loading import model_class
from dscompat.models.loading.source import ModelSource
from dscompat.models.storage.stored_checkpoint import StoredCheckpoint, is_checkpoint
from dscompat.trainers.output.checkpoint_index import list_checkpoint_paths

ConfigT = TypeVar("ConfigT", bound=Settings)


def find_checkpoint(args: Settings) -> StoredCheckpoint | None:
    """Return the checkpoint that the run may resume from. `train` can still request one in output_dir."""
    if isinstance(args.resume_from_checkpoint, str):
        directories = [Path(args.resume_from_checkpoint).expanduser()]
    elif args.overwrite_output_dir and not args.resume_from_checkpoint:
        directories = []
    else:
        directories = list_checkpoint_paths(Path(args.output_dir))
    for directory in filter(is_checkpoint, directories):
        try:
            return StoredCheckpoint(directory)
        except (CompatError, LookupError, TypeError, AttributeError, ValueError):  # the resume reports the damage
            continue
    return None


def apply_stored_defaults(args: ConfigT) -> ConfigT:
    """Return `args`, or a copy with the defaults of the release that started the run to be resumed."""
    checkpoint = find_checkpoint(args)
    return args if checkpoint is None else migrations.restore_legacy_defaults(args, checkpoint.settings)


def list_trained_names(checkpoint: StoredCheckpoint | None) -> list[str]:
    return list(checkpoint.trained) if checkpoint else []


def apply_stored_class(source: ModelSource, args: Settings) -> ModelSource:
    """Return `source`, with the text-only class if the run to be resumed loaded this multimodal model with it."""
    class_name = None if source.module is not None else model_class.get_text_class_name(source.config)
    if class_name is None or not model_class.is_image_text_source(source):
        return source
    if not model_class.has_text_class_layout(list_trained_names(find_checkpoint(args))):
        return source
    logger.info(
        f"the checkpoint's run loaded {source.name} as a {class_name}, without its vision tower, and so does this one."
    )
    return replace(source, options=source.options | {"architectures": [class_name]})
