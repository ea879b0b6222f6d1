"""JSON extended with non-string keys, tuples, sets, bytes, dates and decimals."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

# An extended value is stored as {_TAG: [type name, content]}.
_TAG = "__dscompat_type__"
_STRING_ENCODED_TYPES = {"decimal": Decimal, "fraction": Fraction, "uuid": UUID}


def _tag_value(type_name: str, content: object) -> dict[str, object]:
    return {_TAG: [type_name, content]}


def _encode_mapping(value: Mapping[Any, object]) -> dict[str, object]:
    if _TAG not in value and all(isinstance(key, str) for key in value):
        return {key: _encode_value(item) for key, item in value.items()}
    return _tag_value("dict", [[_encode_value(key), _encode_value(item)] for key, item in value.items()])


def _encode_value(value: object) -> object:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list):
        return [_encode_value(item) for item in value]
    if isinstance(value, Mapping):
        return _encode_mapping(value)
    if isinstance(value, tuple):
        return _tag_value("tuple", [_encode_value(item) for item in value])
    if isinstance(value, set | frozenset):
        type_name = "set" if isinstance(value, set) else "frozenset"
        return _tag_value(type_name, sorted(map(_encode_value, value), key=json.dumps))
    if isinstance(value, bytes | bytearray):
        return _tag_value("bytes", base64.b64encode(value).decode())
    if isinstance(value, datetime):
        zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
        return _tag_value("datetime", [datetime.isoformat(value), zone])
    if isinstance(value, date):
        return _tag_value("date", value.isoformat())
    if isinstance(value, time):
        return _tag_value("time", value.isoformat())
    if isinstance(value, timedelta):
        return _tag_value("timedelta", [value.days, value.seconds, value.microseconds])
    for type_name, cls in _STRING_ENCODED_TYPES.items():
        if isinstance(value, cls):
            return _tag_value(type_name, str(value))
    if hasattr(value, "tolist"):  # NumPy and torch arrays and scalars
        return _encode_value(value.tolist())
    return str(value)


def _decode_datetime(content: list[Any]) -> datetime:
    text, zone = content
    timestamp = datetime.fromisoformat(text)
    return timestamp.astimezone(ZoneInfo(zone)) if zone else timestamp


_DECODERS: dict[str, Callable[[Any], object]] = {
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "bytes": base64.b64decode,
    "datetime": _decode_datetime,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": lambda parts: timedelta(*parts),
    **_STRING_ENCODED_TYPES,
}


def _decode_object(value: dict[str, Any]) -> object:
    if _TAG not in value:
        return value
    type_name, content = value[_TAG]
    return _DECODERS[type_name](content)


def dump_fields(fields: object) -> str:
    """Serialize `fields`. JSON types yield plain JSON; arrays become lists, and unsupported objects their `str`."""
    return json.dumps(_encode_value(fields))


def load_fields(text: str) -> Any:
    """Deserialize the output of `dump_fields`."""
    return json.loads(text, object_hook=_decode_object)
