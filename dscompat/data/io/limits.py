"""Limits on the time and memory that reading a data file can take."""

from __future__ import annotations

from dscompat._support.errors import DataError

# A million-token conversation is about 4 million characters.
MAX_CHARACTERS = 16_000_000
MAX_NESTING = 32
MAX_BLANK_LINES = 1_000_000
# Text compresses about 3 to 20 times. Small files can exceed that, so the ratio is checked only above a size.
MAX_EXPANSION = 200
EXPANSION_CHECK_THRESHOLD_BYTES = 64 * 2**20


def make_row_too_large_error(location: str) -> DataError:
    return DataError(f"{location}: the row has more than {MAX_CHARACTERS:,} characters. Split it, or remove it.")


def make_nesting_error(location: str) -> DataError:
    return DataError(f"{location}: the row is nested more than {MAX_NESTING} levels deep.")


def check_expansion(compressed_size: int, decompressed_size: int, location: str) -> None:
    """Raise DataError if a file's compression ratio exceeds MAX_EXPANSION."""
    if decompressed_size > max(EXPANSION_CHECK_THRESHOLD_BYTES, MAX_EXPANSION * compressed_size):
        raise DataError(
            f"{location} decompresses to more than {MAX_EXPANSION} times its size, which is the limit. "
            "If the file is valid, save it without compression."
        )


def check_record_size(record: object, location: str) -> int:
    """Check the size and nesting depth of `record`, and return its character count. A non-string value counts as 1."""
    level = [record]
    size = 0
    for _ in range(MAX_NESTING + 1):
        next_level: list[object] = []
        for value in level:
            if isinstance(value, dict):
                next_level.extend(value.values())
            elif isinstance(value, list | tuple):
                next_level.extend(value)
            else:
                size += len(value) if isinstance(value, str) else 1
        if size > MAX_CHARACTERS:
            raise make_row_too_large_error(location)
        if not next_level:
            return size
        level = next_level
    raise make_nesting_error(location)
