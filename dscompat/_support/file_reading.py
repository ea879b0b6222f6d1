"""Readers of text and JSON files, with limits on the time and memory that an untrusted file can consume."""

from __future__ import annotations

import hashlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from dscompat._support.errors import ConfigError
from dscompat._support.safe_text import quote_value

# The limits for a config. dscompat.data has separate limits for a dataset row.
MAX_CHARACTERS = 2**20
MAX_VALUES = 50_000
MAX_DEPTH = 32
MAX_DIGITS = 100

TOO_LARGE_MESSAGE = (
    f"is too large for a config: the limits are {MAX_VALUES:,} values and {MAX_CHARACTERS:,} characters."
)
TOO_DEEP_MESSAGE = f"is nested more than {MAX_DEPTH} levels deep."
TOO_MANY_DIGITS_MESSAGE = f"has a number of more than {MAX_DIGITS} digits."


def detect_encoding(first_bytes: bytes) -> str:
    """Return the encoding of a text that begins with `first_bytes`: a variant of UTF-8, UTF-16 or UTF-32."""
    return json.detect_encoding(first_bytes[:4])


@contextmanager
def open_text(path: str | os.PathLike[str], *, errors: str = "strict", newline: str | None = None) -> Iterator[TextIO]:
    """Open a file or pipe in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    with open(os.path.expanduser(path), "rb") as binary:
        encoding = detect_encoding(binary.peek(4))
        with io.TextIOWrapper(binary, encoding, errors, newline) as text:
            yield text


def read_text(path: str | os.PathLike[str], max_characters: int = MAX_CHARACTERS) -> str:
    """Return the text of a file.

    Raises:
        OSError: The file cannot be read.
        ValueError: The file has an unsupported encoding, or more than `max_characters` characters.
    """
    try:
        with open_text(path) as file:
            text = file.read(max_characters + 1)
    except UnicodeError:
        raise ValueError("the text is not UTF-8 or UTF-16. Save the file as UTF-8") from None
    if len(text) > max_characters:
        raise ValueError(f"it is too large for a config, with more than {max_characters:,} characters")
    return text


def check_limits(value: object, subject: str) -> None:
    """Raise ConfigError, naming `subject`, if `value` is too large or too deeply nested to copy or print quickly.

    An object that is referenced several times counts once per reference.
    """
    value_count = 0
    character_count = 0
    pending = [(value, 0)]
    while pending:
        item, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise ConfigError(f"{subject} {TOO_DEEP_MESSAGE}")
        if isinstance(item, int) and abs(item) >= 10**MAX_DIGITS:
            raise ConfigError(f"{subject} {TOO_MANY_DIGITS_MESSAGE}")
        if isinstance(item, str | bytes):
            character_count += len(item)
        children = _list_children(item)
        value_count += len(children)
        if value_count > MAX_VALUES or character_count > MAX_CHARACTERS:
            raise ConfigError(f"{subject} {TOO_LARGE_MESSAGE}")
        pending.extend((child, depth + 1) for child in children)


def _list_children(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    return []


def _build_unique_dict(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result: dict[str, object] = {}
    for key, value in pairs:
        if key in result:
            raise ConfigError(f"{quote_value(key)} is a duplicate key.")
        result[key] = value
    return result


def parse_json(text: str, subject: str, *, allow_repeated_keys: bool = False) -> Any:
    """Parse JSON within the limits on nesting depth and integer length.

    Raises:
        json.JSONDecodeError: `text` has a syntax error.
        ConfigError: A key is repeated, or a limit is exceeded, in which case the message names `subject`.
    """

    def parse_int(digits: str) -> int:
        if len(digits) > MAX_DIGITS:
            raise ConfigError(f"{subject} {TOO_MANY_DIGITS_MESSAGE}")
        return int(digits)

    make_object = dict if allow_repeated_keys else _build_unique_dict
    try:
        return json.loads(text, object_pairs_hook=make_object, parse_int=parse_int)
    except RecursionError:
        raise ConfigError(f"{subject} {TOO_DEEP_MESSAGE}") from None


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
