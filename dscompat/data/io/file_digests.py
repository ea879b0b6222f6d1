"""Digests of data files, cached for large files so that only one rank reads each, once."""

from __future__ import annotations

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from dscompat._support.file_reading import compute_file_digest

_MIN_CACHED_FILE_BYTES = 16 * 2**20
# Two writes within the coarsest file system timestamp resolution can have equal timestamps.
_MIN_FILE_AGE_SECONDS = 2


def get_cache_directory() -> Path:
    """Return the directory of the token cache, which also stores cached file digests."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("DSCOMPAT_CACHE") or home / "dscompat" / "tokens")


def get_file_digest(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`, from the cache if the file is large and unchanged."""
    file_stat = path.stat()
    if file_stat.st_size >= _MIN_CACHED_FILE_BYTES and time.time() - file_stat.st_ctime >= _MIN_FILE_AGE_SECONDS:
        # Unlike mtime, ctime cannot be reset by a program.
        cache_key = (
            str(path.resolve()),
            file_stat.st_ino,
            file_stat.st_size,
            file_stat.st_mtime_ns,
            file_stat.st_ctime_ns,
        )
        cache_path = get_cache_directory() / f"{hashlib.sha256(repr(cache_key).encode()).hexdigest()[:32]}.sha256"
        with suppress(OSError), FileLock(cache_path.with_suffix(".lock")):  # the token cache reports directory errors
            if not cache_path.is_file() or not cache_path.stat().st_size:
                cache_path.write_text(compute_file_digest(path))
            return cache_path.read_text()
    return compute_file_digest(path)
