"""Test that a kill at any point of an overwriting save leaves the old files or the new files."""

import itertools
import os

import pytest

from dscompat._support.managed_directory import ManagedDirectory

OLD_FILES = {"shard-1": b"old 1", "shard-2": b"old 2", "index": b"old index", "config.json": b"old config"}
NEW_FILES = {"shard-1": b"new 1", "shard-2": b"new 2", "index": b"new index", "templates/chat": b"new template"}


class Killed(BaseException):
    """A simulated kill. No handler catches it, and only the staging directory is cleaned up."""


def install_files(directory, files):
    managed_directory = ManagedDirectory(directory)
    with managed_directory.create_staging_directory() as staging:
        for name, content in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(content)
        managed_directory.install(staging, lambda name, is_managed: is_managed)


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in OLD_FILES | NEW_FILES if (directory / name).exists()}


def raise_link_error(*args, **kwargs):
    raise OSError("Operation not supported")


@pytest.mark.parametrize("has_links", [True, False])
def test_interrupted_install_does_not_mix_old_and_new_files(has_links, tmp_path, monkeypatch):
    outcomes = []
    for kill_index in itertools.count():
        directory = tmp_path / str(kill_index)
        install_files(directory, OLD_FILES)
        calls = itertools.count()

        def inject_kill(original, calls=calls, kill_index=kill_index):
            def call(*args, **kwargs):
                if next(calls) >= kill_index:
                    raise Killed
                return original(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in ("replace", "rename", "unlink", "link", "symlink"):
                patch.setattr(os, name, inject_kill(getattr(os, name)))
            if not has_links:
                patch.setattr(os, "link", raise_link_error)
            try:
                install_files(directory, NEW_FILES)
                break
            except Killed:
                outcomes.append(actual_files := read_files(directory))
        is_unmixed = actual_files.items() <= OLD_FILES.items() or actual_files.items() <= NEW_FILES.items()
        assert actual_files in (OLD_FILES, NEW_FILES) if has_links else is_unmixed
        install_files(directory, NEW_FILES)
        assert read_files(directory) == NEW_FILES and not any(path.is_symlink() for path in directory.rglob("*"))
    assert OLD_FILES in outcomes and NEW_FILES in outcomes and read_files(directory) == NEW_FILES
