"""Conversion of settings to JSON values, for storage and logging."""

from __future__ import annotations

import json
from typing import Any

from dscompat._support.safe_text import remove_secrets


def convert_to_json(value: object) -> Any:
    """Convert `value` to JSON values without secrets. An object that JSON cannot represent becomes a string."""
    return remove_secrets(json.loads(json.dumps(value, default=_encode_object, skipkeys=True)))


def _encode_object(value: object) -> str | list[str]:
    if callable(value):  # omit its memory address, which differs between ranks
        return getattr(getattr(value, "func", value), "__qualname__", type(value).__name__)
    return sorted(map(str, value)) if isinstance(value, set) else str(value)
