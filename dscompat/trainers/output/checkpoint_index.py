"""The index of the checkpoints that dscompat wrote to an output directory, and of the run that each belongs to."""

from __future__ import annotations

import fnmatch
import hashlib
import re
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypedDict

from dscompat._support.errors import CompatError
from dscompat._support.log import logger
from dscompat._support.managed_directory import REPORT_FILES, ManagedDirectory
from dscompat.checkpoints import (
    MANIFEST_FILE,
    delete_checkpoint,
    finish_replacement,
    get_sibling_path,
    list_checkpoint_files,
    read_manifest,
)
from dscompat.migrations import get_stored_checkpoint_number
from dscompat.trainers.output import jsonl

_CHECKPOINT_NAME = re.compile(r"checkpoint-(0|[1-9][0-9]*)")
_TEMPORARY_NAME = re.compile(r"\.(checkpoint-[0-9]+)\.(partial|earlier)")
_LOG_FILES = (jsonl.METRICS_FILE, jsonl.COMPLETIONS_FILE)


class _SupersededEntry(TypedDict):
    """A value of "superseded" in the directory's record."""

    digest: str
    logs: str | None  # the name of an overwritten run's log archive, or None for an abandoned checkpoint


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose manifest or record proves that a trainer wrote it under this name."""

    path: Path
    number: int
    digest: str
    is_provisional: bool
    file_sizes: dict[str, int]  # in bytes, by file name
    base_name: str | None

    @classmethod
    def from_path(cls, path: Path) -> Checkpoint | None:
        """Read the checkpoint at `path`.

        Return None for a user's directory, a renumbered copy, a symbolic link or an unreadable manifest.
        """
        match = _CHECKPOINT_NAME.fullmatch(path.name)
        if match is None or path.is_symlink():
            return None
        try:
            record_file, state, sizes = _read_record(path)
            digest = hashlib.sha256(record_file.read_bytes()).hexdigest()
        except (CompatError, OSError):
            return None
        if "trainer" not in state or get_stored_checkpoint_number(state) != int(match[1]):
            return None
        return cls(path, int(match[1]), digest, state["provisional"], sizes, state.get("model", {}).get("base"))

    def has_all_files(self) -> bool:
        paths = {self.path / name: size for name, size in self.file_sizes.items()}
        return all(path.is_file() and path.stat().st_size == size for path, size in paths.items())

    def delete(self) -> None:
        """Delete the checkpoint, unless it has changed on disk. Files that the user has added are preserved."""
        if Checkpoint.from_path(self.path) != self:
            return
        if not (self.path / MANIFEST_FILE).exists():
            ManagedDirectory(self.path).delete()
            return
        partial_path = get_sibling_path(self.path, "partial")
        has_only_checkpoint_files = len(list_checkpoint_files(self.path)) == len(list(self.path.iterdir()))
        # Rename it first, so that a partially deleted checkpoint is never taken for a valid one.
        should_rename = has_only_checkpoint_files and not partial_path.exists()
        delete_checkpoint(self.path.rename(partial_path) if should_rename else self.path)


def _read_record(path: Path) -> tuple[Path, dict[str, Any], dict[str, int]]:
    """Return the path of a checkpoint's manifest or record, the trainer state in it, and the file sizes it lists."""
    if (path / MANIFEST_FILE).exists():
        manifest = read_manifest(path)
        sizes = {name: entry["bytes"] for name, entry in manifest["files"].items()}
        return path / MANIFEST_FILE, manifest["state"], sizes
    directory = ManagedDirectory(path)  # a save_only_model checkpoint has no manifest
    record = directory.read_record()
    return (
        directory.record_file,
        record.get("state", {}),
        {name: signature[0] for name, signature in record["files"].items()},
    )


def list_checkpoint_paths(directory: Path) -> list[Path]:
    """Return all `checkpoint-<number>` paths in `directory` by descending number, including unmanaged ones."""
    numbers = set()
    for path in directory.glob("*checkpoint-*"):
        # An interrupted replacement leaves the previous checkpoint under a temporary name.
        name = path.name[1:].removesuffix(".earlier") if path.name.endswith(".earlier") else path.name
        if match := _CHECKPOINT_NAME.fullmatch(name):
            numbers.add(int(match[1]))
    return [directory / f"checkpoint-{number}" for number in sorted(numbers, reverse=True)]


class CheckpointIndex:
    """One rank's index of the checkpoints in the output directory.

    A checkpoint is superseded if it is abandoned (the run has rolled back to an earlier one) or overwritten (a new run
    has started with overwrite_output_dir). It stays on disk until its replacement is complete. The directory's record
    lists the superseded checkpoints, for later resumes.
    """

    def __init__(self, directory: ManagedDirectory) -> None:
        self._directory = directory
        self._log_archive = directory.private_directory / "earlier"
        self._checkpoints: dict[str, Checkpoint] = {}
        self._superseded: dict[str, _SupersededEntry] = {}  # by checkpoint name

    def scan(self) -> None:
        """Rebuild the index from the directory."""
        checkpoints = filter(None, map(Checkpoint.from_path, list_checkpoint_paths(self._directory.path)))
        self._checkpoints = {checkpoint.path.name: checkpoint for checkpoint in checkpoints}
        self._superseded = {}
        for name, entry in self._directory.read_record().get("superseded", {}).items():
            if name in self._checkpoints and self._checkpoints[name].digest == entry["digest"]:
                self._superseded[name] = entry

    def recover_interrupted_saves(self) -> None:
        """Delete partial checkpoints, and complete or roll back interrupted replacements."""
        for path in sorted(self._directory.path.glob(".checkpoint-*")):
            match = _TEMPORARY_NAME.fullmatch(path.name)
            if match is None or path.is_symlink():
                continue
            target = self._directory.path / match[1]
            if match[2] == "partial":
                delete_checkpoint(path)
            elif list_checkpoint_files(path) and target.exists():
                finish_replacement(target)
            elif list_checkpoint_files(path):
                path.rename(target)

    def list_current(self) -> list[Checkpoint]:
        """Return the checkpoints of the current run, the newest first."""
        checkpoints = [checkpoint for name, checkpoint in self._checkpoints.items() if name not in self._superseded]
        return sorted(checkpoints, key=lambda checkpoint: checkpoint.number, reverse=True)

    def list_abandoned(self) -> list[Checkpoint]:
        """Return the checkpoints that a rollback has superseded."""
        return [self._checkpoints[name] for name, entry in self._superseded.items() if entry["logs"] is None]

    def list_overwritten(self) -> list[Checkpoint]:
        """Return the checkpoints of overwritten runs."""
        return [self._checkpoints[name] for name, entry in self._superseded.items() if entry["logs"] is not None]

    def list_base_names(self) -> list[str | None]:
        """Return the base model's name of each checkpoint, including the superseded ones."""
        return [checkpoint.base_name for checkpoint in self._checkpoints.values()]

    def is_superseded(self, path: Path) -> bool:
        return path.name in self._superseded

    def prepare_save_path(self, path: Path, *, for_model_only: bool) -> None:
        """Move an existing `path` to a backup location, unless a save can replace it safely.

        A save replaces an empty directory, or a checkpoint of the same type (full or model-only).
        """
        existing = Checkpoint.from_path(path)
        if existing is None and path.is_dir() and not path.is_symlink() and not any(path.iterdir()):
            return
        is_model_only = not (path / MANIFEST_FILE).exists()
        if existing is None:
            self._directory.move_to_backup(path.name)
        elif is_model_only != for_model_only:
            backup_path = path.rename(path.with_name(f"{path.name}-{existing.digest[:8]}"))
            logger.warning(f"{path} has save_only_model={is_model_only}, unlike this run. It is kept as {backup_path}.")

    def add(self, path: Path) -> None:
        """Register the checkpoint that was saved at `path` as part of the current run."""
        if checkpoint := Checkpoint.from_path(path):
            self._checkpoints[path.name] = checkpoint
        if self._superseded.pop(path.name, None):
            self._save_record()

    def delete(self, checkpoint: Checkpoint) -> None:
        checkpoint.delete()
        del self._checkpoints[checkpoint.path.name]
        if self._superseded.pop(checkpoint.path.name, None):
            self._save_record()

    def prune(self, limit: int | None, best_path: Path | None) -> None:
        """Delete outdated provisional checkpoints and those beyond `limit`, but never the newest or `best_path`."""
        checkpoints = self.list_current()
        if not checkpoints:
            return
        newest, *older = checkpoints
        candidates = [checkpoint for checkpoint in older if checkpoint.path != best_path]
        obsolete = [checkpoint for checkpoint in candidates if checkpoint.is_provisional]

        if limit:
            remaining_slots = limit - (len(older) - len(candidates))  # the best checkpoint counts toward the limit
            if not newest.is_provisional or newest.path == best_path:
                remaining_slots -= 1
            regular = [checkpoint for checkpoint in candidates if not checkpoint.is_provisional]
            # In order of retention priority: complete, damaged, abandoned.
            regular.sort(key=lambda checkpoint: not checkpoint.has_all_files())
            regular += [checkpoint for checkpoint in self.list_abandoned() if checkpoint.path != best_path]
            obsolete += regular[max(remaining_slots, 0) :]
        for checkpoint in obsolete:
            self.delete(checkpoint)

    def abandon_from(self, number: int) -> None:
        """Mark the current run's checkpoints from `number` on as abandoned."""
        for checkpoint in self.list_current():
            if checkpoint.number >= number:
                self._superseded[checkpoint.path.name] = {"digest": checkpoint.digest, "logs": None}
        self._save_record()

    def supersede_run(self) -> None:
        """Mark the directory's run as overwritten, and move its logs and reports to a new log archive."""
        archive_directory = next(path for index in count(1) if not (path := self._log_archive / str(index)).exists())
        checkpoints = [*self.list_current(), *self.list_abandoned()]
        log_names = [name for name in _LOG_FILES if jsonl.is_run_log(self._directory.path / name)]
        previous_files = set(self._directory.list_managed_files()) - self._directory.installed_names
        log_names += [name for pattern in REPORT_FILES for name in fnmatch.filter(previous_files, pattern)]
        if not checkpoints and not log_names:
            return
        archive_directory.mkdir(parents=True)
        for checkpoint in checkpoints:
            self._superseded[checkpoint.path.name] = {"digest": checkpoint.digest, "logs": archive_directory.name}
        self._save_record()
        for name in log_names:
            (self._directory.path / name).rename(archive_directory / name)

    def resume_run(self, path: Path, number: int) -> None:
        """Make the run of checkpoint `path` the current run, and abandon its checkpoints after `number`."""
        archive_name = self._superseded[path.name]["logs"] if path.name in self._superseded else None
        if archive_name is not None:
            self.supersede_run()
            for log_file in (self._log_archive / archive_name).glob("*"):
                self._directory.move_to_backup(log_file.name)
                log_file.rename(self._directory.path / log_file.name)
            self._superseded = {
                name: entry for name, entry in self._superseded.items() if entry["logs"] != archive_name
            }
        self._superseded.pop(path.name, None)
        self.abandon_from(number + 1)

    def delete_overwritten_run(self) -> None:
        """Delete the checkpoints and logs of overwritten runs. Call it after the new run has saved a replacement."""
        for checkpoint in self.list_overwritten():
            self.delete(checkpoint)
        shutil.rmtree(self._log_archive, ignore_errors=True)

    def _save_record(self) -> None:
        self._directory.update_record(superseded=self._superseded)
