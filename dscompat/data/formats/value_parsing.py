"""Parsers for field values: text, booleans, numbers, and lists or objects serialized as text."""

from __future__ import annotations

import ast
import json
import math
import re
import warnings
from decimal import Decimal
from functools import partial
from typing import Any

from dscompat._support.literal_numbers import LiteralFloat
from dscompat._support.safe_text import quote_value

UNSUPPORTED_MEDIA_REASON = "dscompat trains on text and images only"
_BOOLEANS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}
# The tag with which ms-swift and Qwen-VL embed a file in text.
_MEDIA_TAG = re.compile(r"<(audio|video)>\s?(?:[^<>\s]+|[^<>\n]+\.\w{3,4})\s?</\1>")
# A string literal, or a construct in which NumPy's repr differs from Python's.
_REPR_PART = re.compile(
    r"""(?P<string>'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?)"""
    r"|(?P<gap>(?<=[}\])])\s+(?=[{\[]|array\())"
    r"|(?P<nan>\bnan\b)"
    r"|\barray(?=\()|,\s*dtype=\w+",
    re.DOTALL,
)
_SCALAR = re.compile(r"-?\d+(\.\d*)?(e[+-]?\d+)?|True|False|None")
# With "s" substituted for each string and scalar, matches an operator, a name, or two values without a comma.
_NOT_A_LITERAL = re.compile(r"[^][{}(),:s\s]|[]})s]\s*[\[{(s]")
# Python's parser takes about 500 bytes for each value.
_MAX_REPR_VALUES = 500_000


class InvalidFieldError(Exception):
    """A field of a row is missing or invalid. The caller adds the row's location to the message."""


def is_null(value: object) -> bool:
    """Return whether `value` is None or NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: object) -> bool:
    """Return whether `value` is null, or an empty string, list, tuple or dict."""
    return is_null(value) or (isinstance(value, str | list | tuple | dict) and not value)


def parse_text(value: object, field: str) -> str:
    """Convert a string or number to text. Raise InvalidFieldError for other values and for audio or video tags."""
    # A spreadsheet or a typed column turns an answer such as 4 into a number.
    if isinstance(value, bool) or not isinstance(value, str | int | float) or is_null(value):
        raise InvalidFieldError(f"'{field}' must be text, not {quote_value(value)}")
    text = format(Decimal(repr(value)), "f") if type(value) is float and 1e-15 < abs(value) < 1e-4 else str(value)
    if tag := _MEDIA_TAG.search(text):
        raise InvalidFieldError(f"'{field}' contains the tag {quote_value(tag[0])}, but {UNSUPPORTED_MEDIA_REASON}")
    return text


def parse_bool(value: object) -> bool | None:
    """Parse true/false, yes/no or 1/0. Return None for any other value."""
    return _BOOLEANS.get(str(value).strip().lower())


def parse_number(value: object, field: str) -> float:
    """Convert `value` to a finite float, or raise InvalidFieldError."""
    try:
        number = float(value)  # type: ignore[arg-type]  # TypeError is handled
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise InvalidFieldError(f"'{field}' must be a number, not {quote_value(value)}")
    return number


def _convert_repr_part(match: re.Match[str]) -> str:
    if match["gap"]:
        return ", "
    if match["nan"]:
        return "None"
    return match["string"] or ""


def _parse_repr(text: str) -> object:
    literal = _REPR_PART.sub(_convert_repr_part, text)
    skeleton = _SCALAR.sub("s", _REPR_PART.sub("s", literal))
    if len(skeleton) > 2 * _MAX_REPR_VALUES or _NOT_A_LITERAL.search(skeleton):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # invalid escape sequences
        value = ast.literal_eval(literal)
    return json.loads(json.dumps(value))


def parse_structure(value: object) -> Any:
    """Deserialize a list or object from JSON or from the repr that pandas writes.

    Tuples and arrays are converted to lists. Any other value is returned unchanged.
    """
    if isinstance(value, tuple):
        return list(value)
    if hasattr(value, "tolist"):  # an array in a row that came from pandas
        return value.tolist()
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (partial(json.loads, parse_float=LiteralFloat), _parse_repr):
        try:
            structure = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(structure, list | dict):
            return structure
    return value


def drop_nulls(value: object) -> object:
    """Remove null values from nested dicts. Arrow gives every struct in a column the same keys, filled with nulls."""
    if isinstance(value, dict):
        return {key: drop_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [drop_nulls(item) for item in value]
    return value
