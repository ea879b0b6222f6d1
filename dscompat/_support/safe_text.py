"""Sanitization of text for display, which removes secrets and terminal control characters."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

REDACTED = "***"
MAX_QUOTED_CHARACTERS = 80
# C0 and C1 controls, and the Unicode controls that reorder a line.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SECRET_KEY = re.compile(
    r"(^|[_-])(secret|passw(or)?d|passphrase|credentials?|dsn|authorization|cookie)$"
    r"|(^|[_-])(api[_-]?|(access|secret|private)[_-])key$|(^|(^|[_-])(auth|hub|hf|access|api|bearer|session)[_-])token$",
    re.I,
)
_SECRET_VARIABLE = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSW(OR)?D|CREDENTIALS?|DSN)$")
_MIN_SECRET_LENGTH = 8
# Credentials outside a complete URL: in a path that an HTTP client quotes, a connection string or a header.
_CREDENTIAL = re.compile(
    r"(?P<name>[?&](key|sig|signature|auth|\w{0,20}token)=|\bBearer (?=[\w.~+/-]{16})"
    r"|(?<![a-z])(passw(or)?d|pwd|secret|api[_-]?key|access_token)(=|['\"]: ['\"]))[^\s&;'\")]+",
    re.I,
)
_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9]{1,9}://)(?P<login>[^/\s]*@)?(?P<path>[^\s?]*)(?P<query>\?\S+)?", re.I)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_PUNCTUATION = ".,:;'\")]}"
_BYTES_PER_UNIT = {"KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


def escape_control_characters(text: str) -> str:
    """Escape each control character except tab and line feed, as `repr` does."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def _redact_url(match: re.Match[str]) -> str:
    login = f"{REDACTED}@" if match["login"] else ""
    address = match["scheme"] + login + match["path"]
    query = match["query"]
    if not query:
        return address
    # Trailing punctuation ends the sentence or the quotation, and is not part of the URL.
    query_end = len(query.rstrip(_PUNCTUATION))
    return f"{address}?{REDACTED}{query[query_end:]}"


def remove_secrets(value: object) -> Any:
    """Return a copy of a string or of nested settings without tokens, passwords, and the login and query of URLs."""
    if isinstance(value, str):
        return _HUB_TOKEN.sub(REDACTED, _URL.sub(_redact_url, value))
    if isinstance(value, Mapping):
        return {key: _redact_item(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [remove_secrets(item) for item in value]
    return value


def _redact_item(key: object, value: object) -> object:
    # `token: true` is not a secret: it selects the stored login.
    if _SECRET_KEY.search(str(key)) and not isinstance(value, bool | None):
        return REDACTED
    return remove_secrets(value)


def redact_message(message: str) -> str:
    """Return an error message without credentials, including those in environment variables."""
    for name, value in list(os.environ.items()):
        if len(value) >= _MIN_SECRET_LENGTH and _SECRET_VARIABLE.search(name):
            message = message.replace(value, REDACTED)
    return _CREDENTIAL.sub(rf"\g<name>{REDACTED}", remove_secrets(message))


def sanitize_text(text: str) -> str:
    """Return `text` without secrets or control characters, for a terminal or a log."""
    return escape_control_characters(redact_message(text))


def quote_value(value: object) -> str:
    """Return the truncated `repr` of a user's value, for an error message.

    Secrets are removed first, because a truncated URL would not be recognized.
    """
    text = repr(remove_secrets(value))
    if len(text) > MAX_QUOTED_CHARACTERS:
        return text[:MAX_QUOTED_CHARACTERS] + "..."
    return text


def suggest_name(name: str, known_names: Iterable[str], default: str = "") -> str:
    """Return "Did you mean ...?" with the closest of `known_names` to `name`, or `default` if none is close."""
    matches = difflib.get_close_matches(name, sorted(known_names), n=1, cutoff=0.7)
    return f"Did you mean '{matches[0]}'?" if matches else default


def parse_byte_size(size: str) -> int:
    """Return the number of bytes in a size such as "500MB", or 0 if `size` is invalid."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([KMG]I?B)", size.upper())
    return int(float(match[1]) * _BYTES_PER_UNIT[match[2]]) if match else 0


def get_first_line(error: BaseException) -> str:
    """Return the first line of the error's message, joined with the second if it ends with a colon."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[: 1 + lines[0].endswith(":")])
