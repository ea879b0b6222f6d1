"""The cache of exported checkpoints, through which a checkpoint can be used as a model."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from dscompat._support.atomic_replacement import list_files
from dscompat._support.errors import CheckpointError, CompatError, ConfigError, get_error_category
from dscompat._support.log import logger
from dscompat.checkpoints import MANIFEST_FILE
from dscompat.data.io.file_digests import get_file_digest
from dscompat.export.from_checkpoint import export_checkpoint
from dscompat.export.inputs import ExportSettings
from dscompat.migrations import check_legacy_checkpoint_as_model, read_legacy_adapter_config
from dscompat.models.storage.stored_checkpoint import StoredCheckpoint
from dscompat.models.storage.stored_zero_checkpoint import needs_zero_shards
from dscompat.models.storage.weight_files import resolve_if_directory


def export_to_cache(checkpoint_directory: Path, options: dict[str, Any], base: str | None = None) -> Path:
    """Export a checkpoint unless a valid export is cached, and return the directory of the model or adapter.

    All ranks may call this concurrently. It runs no collective.

    Args:
        checkpoint_directory: A dscompat or DeepSpeed checkpoint.
        options: Keyword arguments for `from_pretrained`.
        base: The first element of a (base, adapter) pair.
    """
    checkpoint = None if needs_zero_shards(checkpoint_directory) else _open_checkpoint(checkpoint_directory, base)
    base = None if base is None else resolve_if_directory(os.path.expanduser(base))
    cache_directory = get_cache_directory()
    try:
        entry = cache_directory / (
            _compute_key(checkpoint, base, options) if checkpoint else _compute_zero_key(checkpoint_directory, base)
        )
        directory = entry / checkpoint_directory.resolve().name  # a reward model is named after its directory
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            checksum_file = entry / f"{directory.name}.sha256.json"
            if not (
                directory.is_dir()
                and checksum_file.is_file()
                and checksum_file.read_text() == _compute_checksums(directory)
            ):
                # The pattern matches the staging directory of an export that was killed.
                for stale_directory in (*entry.glob(".*.partial-*"), directory):
                    shutil.rmtree(stale_directory, ignore_errors=True)
                _run_export(checkpoint_directory, directory, ExportSettings(base=base, options=options))
                checksum_file.write_text(_compute_checksums(directory))
    except OSError as error:
        raise CheckpointError(
            f"The model cache {cache_directory} cannot be used: {error}. Set DSCOMPAT_CACHE to another directory."
        ) from None
    logger.info(f"{checkpoint_directory} is a checkpoint, so it is loaded from its export in {directory}.")
    return directory


def _compute_checksums(directory: Path) -> str:
    return json.dumps({name: get_file_digest(path) for name, path in list_files(directory).items()})


def _open_checkpoint(directory: Path, base: str | None) -> StoredCheckpoint:
    try:
        checkpoint = StoredCheckpoint(directory)
    except (OSError, LookupError, TypeError, AttributeError, ValueError, RecursionError):
        raise CheckpointError(f"{directory / MANIFEST_FILE} is damaged, or cannot be read.") from None
    if not checkpoint.has_model_metadata:
        check_legacy_checkpoint_as_model(directory, has_base=base is not None, has_adapter=checkpoint.has_adapter)
    if base is not None and not checkpoint.has_adapter:
        raise ConfigError(
            f"{directory} is not an adapter: it is a checkpoint of a full model. Pass it without the base model {base}."
        )
    return checkpoint


def _run_export(checkpoint_directory: Path, output_directory: Path, settings: ExportSettings) -> None:
    try:
        export_checkpoint(checkpoint_directory, output_directory, settings)
    except CompatError as error:
        if " --" not in str(error):
            raise
        raise get_error_category(error)(
            f"{error} These are flags of `dscompat export`: run that command, and use its output directory."
        ) from None


def get_cache_directory() -> Path:
    """Return the directory of the cached models: under $DSCOMPAT_CACHE if it is set, else in the user's cache."""
    if configured_directory := os.environ.get("DSCOMPAT_CACHE"):
        return Path(configured_directory, "models").absolute()
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache_home / "dscompat" / "models"


def _compute_key(checkpoint: StoredCheckpoint, base: str | None, options: dict[str, Any]) -> str:
    """Return the cache key. The manifest contains the checksum of every shard, so it identifies the checkpoint."""
    digest = hashlib.sha256((checkpoint.directory / MANIFEST_FILE).read_bytes())
    digest.update(repr((base, options.get("revision"))).encode())
    if not checkpoint.has_model_metadata:
        digest.update(read_legacy_adapter_config(checkpoint.directory))
    return digest.hexdigest()[:32]


def _compute_zero_key(directory: Path, base: str | None) -> str:
    """Return the cache key of a DeepSpeed checkpoint. It has no checksums, so file sizes and mtimes identify it."""
    stats = sorted((name, path.stat().st_size, path.stat().st_mtime_ns) for name, path in list_files(directory).items())
    return hashlib.sha256(repr((directory.resolve(), stats, base)).encode()).hexdigest()[:32]
