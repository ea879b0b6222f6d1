"""Output directories that may also contain the user's files, which are never deleted or overwritten."""

from __future__ import annotations

import filecmp
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from dscompat._support.atomic_replacement import AtomicReplacement, list_files
from dscompat._support.errors import CheckpointError
from dscompat._support.log import logger

PRIVATE_DIRECTORY = ".dscompat"  # dscompat manages everything in this subdirectory
BASE_DIRECTORY_PATTERN = re.compile(r"base-[0-9a-f]{12}")  # holds the base model of a run's adapter
REPORT_FILES = ("training_*.png", "*_results.json", "trainer_state.json", "README.md")
_RECORD_FILE = "written.json"
_FORMAT_VERSION = 1


def _get_file_signature(path: Path) -> list[int]:
    """Return the size and modification time of `path`, which change when the user edits or replaces the file."""
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class ManagedDirectory:
    """A directory with a record of the files that dscompat wrote to it. Only those are deleted or replaced.

    Any other file with a conflicting name is moved to a backup subdirectory, with a warning. Use it from one rank.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.private_directory = path / PRIVATE_DIRECTORY
        self.record_file = self.private_directory / _RECORD_FILE
        self.installed_names: set[str] = set()  # the files that this instance has installed
        self._replacement = AtomicReplacement(path, self.private_directory / "replacement")
        self._backup_directory: Path | None = None

    def read_record(self) -> dict[str, Any]:
        """Return the record. If it is missing or unreadable, return an empty one, so that no file can be deleted."""
        record = None
        with suppress(OSError, ValueError):
            record = json.loads(self.record_file.read_bytes())
        if not isinstance(record, dict):
            return {"format_version": _FORMAT_VERSION, "files": {}}
        if record.get("format_version") != _FORMAT_VERSION:
            raise CheckpointError(
                f"{self.record_file} was written by a newer dscompat. Upgrade to write to {self.path}."
            )
        return record

    def update_record(self, **entries: object) -> None:
        """Set `entries` in the record, atomically."""
        self.private_directory.mkdir(parents=True, exist_ok=True)
        temporary = self.record_file.with_suffix(".new")
        temporary.write_text(json.dumps(self.read_record() | entries, indent=1))
        fsync_path(temporary)
        temporary.replace(self.record_file)

    def list_managed_files(self) -> list[str]:
        """Return the names of the files that dscompat wrote and that have not been modified since."""
        managed_names = []
        for name, signature in self.read_record()["files"].items():
            path = self.path / name
            is_inside = path.resolve().is_relative_to(self.path.resolve())
            if is_inside and path.is_file() and _get_file_signature(path) == signature:
                managed_names.append(name)
        return managed_names

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield an empty directory on the same file system, in which to write files before `install`."""
        if restored := {name: _get_file_signature(self.path / name) for name in self._replacement.finish()}:
            self.update_record(files=self.read_record()["files"] | restored)
        directory = self.private_directory / "staging"
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    def install(
        self, staging_directory: Path, is_obsolete: Callable[[str, bool], bool] = lambda name, is_managed: False
    ) -> None:
        """Move the files of `staging_directory` into the directory atomically, and remove obsolete files.

        `is_obsolete` takes the name of another file and whether it is managed. An obsolete managed file is deleted,
        and any other obsolete file is moved to the backup subdirectory.
        """
        new_files = list_files(staging_directory)
        signatures = {name: _get_file_signature(self.path / name) for name in self.list_managed_files()}
        existing_names = {*signatures, *(path.name for path in self.path.iterdir() if not path.is_dir())}
        obsolete_names = sorted(
            name for name in existing_names - new_files.keys() if is_obsolete(name, name in signatures)
        )
        for name in obsolete_names:
            if name not in signatures:
                self.move_to_backup(name)
        obsolete_names = [name for name in obsolete_names if signatures.pop(name, None)]
        for name, path in new_files.items():
            if name not in signatures:
                if (self.path / name).is_file() and filecmp.cmp(path, self.path / name, shallow=False):
                    path.unlink()  # the user's identical file stays unmanaged
                    continue
                self.move_to_backup(name)
            fsync_path(path)
            signatures[name] = _get_file_signature(path)
        self._replacement.apply(staging_directory, obsolete_names)
        fsync_path(self.path)
        self.update_record(files=signatures)
        self.installed_names.update(new_files)

    def move_to_backup(self, name: str) -> None:
        """Move the user's file or directory `name` to the backup subdirectory, if it exists."""
        source = self.path / name
        if not os.path.lexists(source):
            return
        if self._backup_directory is None or os.path.lexists(self._backup_directory / name):
            today = time.strftime("%Y-%m-%d")
            candidates = (self.path / f"replaced-{today}-{index}" for index in count(1))
            self._backup_directory = next(directory for directory in candidates if not directory.exists())
        target = self._backup_directory / name
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
        logger.warning(
            f"{source} conflicts with the output, and dscompat has no record of writing it. It is kept as {target}."
        )

    def delete(self) -> None:
        """Delete the managed files, and the directory if it is then empty."""
        for name in self.list_managed_files():
            (self.path / name).unlink()
        shutil.rmtree(self.private_directory, ignore_errors=True)
        with suppress(OSError):
            self.path.rmdir()
