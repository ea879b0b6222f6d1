"""The checkpoint writer, which fills a staging directory and renames it once it is complete."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dscompat._adapter.checkpoint import files
from dscompat._adapter.checkpoint.replication import NodeReplicas
from dscompat._adapter.checkpoint.snapshot import Snapshot
from dscompat._support import collectives
from dscompat._support.atomic_replacement import list_files
from dscompat._support.errors import CheckpointError, CompatError
from dscompat._support.managed_directory import fsync_path


def get_sibling_path(path: Path, purpose: str) -> Path:
    """Return the path of a hidden entry next to a checkpoint.

    Args:
        path: The checkpoint directory.
        purpose: The suffix of the name. A save uses "partial" for the staging directory, and "earlier" for the
            checkpoint that it replaces.

    Returns:
        The absolute path of `.NAME.PURPOSE` in the parent directory of `path`.
    """
    return path.absolute().with_name(f".{path.absolute().name}.{purpose}")


def resolve_checkpoint_path(path: Path) -> Path:
    """Return `path`, or the previous checkpoint next to it if a save was interrupted while replacing that one."""
    if not path.exists() and (previous := get_sibling_path(path, "earlier")).exists():
        return previous
    return path


def _merge_rank_records(rank_records: list[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {"files": {}, "tensors": {}, "scalars": {}, "random": []}
    for rank_record in rank_records:
        merged["files"] |= rank_record["files"]
        merged["scalars"] |= rank_record["scalars"]
        merged["random"].append(rank_record["random"])
        for key, tensor_record in rank_record["tensors"].items():
            merged["tensors"].setdefault(key, {**tensor_record, "pieces": []})["pieces"] += tensor_record["pieces"]
    return merged


def finish_replacement(path: Path) -> None:
    """Delete the previous checkpoint that a save has replaced, and move the user's files from it to the new one.

    Args:
        path: The directory of the new checkpoint.

    Raises:
        OSError: A file cannot be deleted or moved.
    """
    previous = get_sibling_path(path, "earlier")
    files.delete_checkpoint(previous)
    if previous.is_dir():
        for user_file in list(previous.iterdir()):
            if not (path / user_file.name).exists():
                user_file.rename(path / user_file.name)
        files.delete_checkpoint(previous)


def _commit_checkpoint(staging_directory: Path, path: Path) -> None:
    # The two renames are not atomic. If the process dies between them, loading falls back to `previous`.
    previous = get_sibling_path(path, "earlier")
    if path.exists():
        finish_replacement(path)
        path.rename(previous)
    staging_directory.rename(path)
    fsync_path(staging_directory.parent)
    finish_replacement(path)


def _create_staging_directory(staging_directory: Path, path: Path) -> None:
    if path.exists() and not files.list_checkpoint_files(path) and (not path.is_dir() or any(path.iterdir())):
        raise CheckpointError(f"{path} exists and is not a checkpoint, so it is not replaced.")
    files.delete_checkpoint(staging_directory)
    staging_directory.mkdir(parents=True, exist_ok=True)


@contextmanager
def _stage_checkpoint(path: Path, operation: str, *, is_writer: bool) -> Iterator[Path]:
    staging_directory = get_sibling_path(path, "partial")
    with collectives.raise_on_all_ranks(operation, CheckpointError):
        if is_writer:
            _create_staging_directory(staging_directory, path)
    try:
        yield staging_directory
        with collectives.raise_on_all_ranks(operation, CheckpointError):
            if is_writer:
                fsync_path(staging_directory)
                _commit_checkpoint(staging_directory, path)
    except CompatError:
        if is_writer:
            with suppress(OSError):
                files.delete_checkpoint(staging_directory)
        raise


def write_snapshot(snapshot: Snapshot, path: Path, replicas: NodeReplicas) -> None:
    """Write the snapshots of all ranks as one checkpoint. Call it on all ranks, from any thread.

    An existing checkpoint at `path` is replaced only after the new one is complete.

    Args:
        snapshot: This rank's result of `Engine.take_snapshot`. It is consumed, and cannot be written again.
        path: The checkpoint directory.
        replicas: The replicas of the directory, each of which receives the complete checkpoint.

    Raises:
        CheckpointError: `path` holds something other than a checkpoint, a rank cannot see the directory, or writing
            failed. All ranks raise it.
    """
    operation = f"Saving {path}"
    with _stage_checkpoint(path, operation, is_writer=replicas.is_writer) as staging_directory:
        writer = files.ShardWriter(staging_directory, collectives.get_rank())
        with collectives.raise_on_all_ranks(operation, CheckpointError):
            if not staging_directory.is_dir():
                raise CheckpointError(
                    f"Rank {collectives.get_rank()} does not see {staging_directory}. "
                    "All nodes must share that directory."
                )
            snapshot.pieces.reverse()
            while snapshot.pieces:
                writer.add(*snapshot.pieces.pop())
            writer.flush()
        rank_record = {"scalars": snapshot.scalars, "random": snapshot.random_state}
        rank_records = collectives.gather_on_rank_zero(
            {**rank_record, "files": writer.files, "tensors": writer.tensors}
        )
        with collectives.raise_on_all_ranks(operation, CheckpointError):
            if rank_records:
                files.write_manifest(
                    staging_directory, {**snapshot.manifest_entries, **_merge_rank_records(rank_records)}
                )
        if replicas.group is not None:
            replicas.exchange(list_files(staging_directory) if replicas.is_writer else {}, staging_directory, operation)


def _compute_verified_digest(path: Path) -> str | None:
    try:
        for name, record in files.read_manifest(path)["files"].items():
            files.verify_shard(path, name, record)
        return hashlib.sha256((path / files.MANIFEST_FILE).read_bytes()).hexdigest()
    except (CompatError, OSError):
        return None


def repair_replicas(path: Path, replicas: NodeReplicas) -> list[int]:
    """Copy a checkpoint to the replicas where it is missing, damaged or different. Call it on all ranks.

    The source is the replica of the lowest writer rank that has an intact checkpoint.

    Args:
        path: The checkpoint directory.
        replicas: The replicas of the directory.

    Returns:
        The writer ranks of the repaired replicas. It is empty if none needs repair, or if none is intact.

    Raises:
        CheckpointError: Copying failed. All ranks raise it.
    """
    if replicas.group is None:
        return []
    source = resolve_checkpoint_path(path)
    digests = collectives.all_gather_values(_compute_verified_digest(source) if replicas.is_writer else None)
    sender = next((rank for rank, digest in enumerate(digests) if digest), None)
    receivers = [] if sender is None else [rank for rank in replicas.writers if digests[rank] != digests[sender]]
    if receivers:
        operation = f"Copying {path} between the nodes"
        is_receiver = collectives.get_rank() in receivers
        outgoing_files = (
            {file.name: file for file in files.list_checkpoint_files(source)}
            if collectives.get_rank() == sender
            else {}
        )
        with _stage_checkpoint(path, operation, is_writer=is_receiver) as staging_directory:
            replicas.exchange(outgoing_files, staging_directory if is_receiver else None, operation)
    return receivers
