"""A streaming reader for logs of any size, which removes terminal control sequences."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

from dscompat._support.errors import DataError

_CHUNK_SIZE = 2**16
_CHUNK_OVERLAP = 400  # longer than any signature, including any escape sequences inside it
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def iter_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its line number, as `grep -n` counts. A very long line is split into overlapping chunks."""
    source = sys.stdin.fileno() if path == "-" else path
    try:
        with open(source, encoding="utf-8-sig", errors="ignore", newline="\n", closefd=path != "-") as file:
            line_number, overlap = 1, ""
            while chunk := file.readline(_CHUNK_SIZE):
                # NUL bytes fill a log that was rotated while open, and half of one that PowerShell wrote.
                text = overlap + chunk.replace("\0", "").replace("\xa0", " ")
                for part in (
                    _ESCAPE_SEQUENCE.sub("", text).rstrip("\r\n").split("\r")
                ):  # a progress bar redraws after \r
                    yield line_number, part
                if chunk.endswith("\n"):
                    line_number, overlap = line_number + 1, ""
                else:
                    overlap = text[-_CHUNK_OVERLAP:]
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
