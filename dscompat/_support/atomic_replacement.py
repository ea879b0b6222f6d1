"""Atomic replacement of several files in a directory.

A reader sees either all old files or all new ones, even if the process is killed.

Each name first becomes a symbolic link through `current`, which points at hard links to the old files. One rename
points `current` at the new files. Then each link is replaced by its target.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from pathlib import Path


def list_files(directory: Path) -> dict[str, Path]:
    """Return the files under `directory`, by relative name."""
    return {path.relative_to(directory).as_posix(): path for path in sorted(directory.rglob("*")) if path.is_file()}


class AtomicReplacement:
    """A replacement of files in `directory`. Its state is in `journal`, which must be on the same file system."""

    def __init__(self, directory: Path, journal: Path) -> None:
        self._directory = directory
        self._journal = journal
        self._old, self._new, self._current = (journal / name for name in ("old", "new", "current"))

    def apply(self, staging_directory: Path, obsolete_names: Collection[str]) -> None:
        """Move the files of `staging_directory` into the directory, and delete `obsolete_names`."""
        new_names = list(list_files(staging_directory))
        names = [*new_names, *obsolete_names]
        for name in names:
            (self._directory / name).parent.mkdir(parents=True, exist_ok=True)
        self._old.mkdir(parents=True)
        staging_directory.rename(self._new)
        old_names = [name for name in names if (self._directory / name).exists()]
        if len(names) > 1 and self._link_old_files(old_names):
            for name in names:
                self._replace_symlink(self._directory / name, self._current / name)
            self._replace_symlink(self._current, self._new)
        else:
            # Without links, delete the old files first. A kill then leaves an unloadable model, never a mixed one.
            for name in old_names if len(names) > 1 else obsolete_names:
                (self._directory / name).unlink()
            for name in new_names:
                (self._new / name).replace(self._directory / name)
        self.finish()

    def finish(self) -> list[str]:
        """Replace the links with their targets, including links that a killed process left, and return their names."""
        restored_names = []
        for name in list_files(self._old) | list_files(self._new):
            path = self._directory / name
            if not path.is_symlink():
                continue
            if (self._current / name).exists():
                (self._current / name).replace(path)
                restored_names.append(name)
            else:
                path.unlink()
        shutil.rmtree(self._journal, ignore_errors=True)
        return restored_names

    def _link_old_files(self, names: list[str]) -> bool:
        """Hard-link `names` into the journal. Return False if the file system lacks hard or symbolic links."""
        try:
            self._current.symlink_to(self._old.name)
            for name in names:
                (self._old / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(self._directory / name, self._old / name)
        except OSError:
            return False
        return True

    def _replace_symlink(self, link: Path, target: Path) -> None:
        temporary = self._journal / "link"
        temporary.symlink_to(os.path.relpath(target, link.parent))
        temporary.replace(link)
