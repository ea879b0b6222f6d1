"""The conversion and validation of one value with pydantic, shared by Python calls, YAML and flags."""

from __future__ import annotations

import os
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from enum import Enum
from functools import lru_cache, partial
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic
from pydantic import BeforeValidator

from dscompat._support import file_reading
from dscompat._support.errors import ConfigError
from dscompat._support.safe_text import quote_value, remove_secrets
from dscompat.config.setting_rules import Constraints, unmark_default

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_NONE_LITERALS = ("None", "null")
_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list[float]: "a list of numbers",
    list[str]: "a list of names",
}
# Maps pydantic's error type to the name of the bound and its wording in a message.
_BOUND_ERRORS = {
    "greater_than_equal": ("ge", "at least"),
    "greater_than": ("gt", "above"),
    "less_than_equal": ("le", "at most"),
    "less_than": ("lt", "below"),
}
NO_CONSTRAINTS = Constraints()


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _parse_bool(value: object) -> bool:
    text = str(value).lower()
    if text not in _BOOLEANS:
        raise ValueError
    return _BOOLEANS[text]


def _parse_float(value: Any) -> float:
    if not (_is_number(value) or isinstance(value, str)):
        raise ValueError
    return float(value)


def _parse_int(value: object) -> int:
    if _is_number(value) and isinstance(value, Integral):
        return int(value)
    try:
        # Decimal reads "1e3", and keeps the digits that a float would round away.
        number = Decimal(value if isinstance(value, str) else _parse_float(value))
    except InvalidOperation:
        raise ValueError from None
    if not number.is_finite() or number.adjusted() >= file_reading.MAX_DIGITS or number != number.to_integral_value():
        raise ValueError
    return int(number)


def _parse_str(value: object) -> str:
    if isinstance(value, Enum):  # such as transformers' SchedulerType
        value = value.value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not (_is_number(value) or isinstance(value, str)):
        raise ValueError
    return str(value)


def _parse_list(value: object) -> list[object]:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _parse_choice_list(value: object) -> list[object]:
    """Convert `value` to a list of choices. HfArgumentParser passes `--report_to a,b` as a list of one item."""
    items = _parse_list(value)
    return _parse_list(items[0]) if len(items) == 1 else items


_CONVERTERS: dict[object, Callable[[object], object]] = {
    bool: _parse_bool,
    int: _parse_int,
    float: _parse_float,
    str: _parse_str,
}


def _get_union_members(field_type: object) -> tuple[Any, ...]:
    if get_origin(field_type) in (Union, UnionType):
        return get_args(field_type)
    return (field_type,)


def _is_dict(field_type: object) -> bool:
    return dict in (field_type, get_origin(field_type))


def _build_scalar_schema(scalar_type: type, constraints: Constraints) -> Any:
    converter = BeforeValidator(_CONVERTERS[scalar_type])
    if constraints.choices:
        return Annotated[Literal[constraints.choices], converter]
    limits: dict[str, Any] = dict(constraints.bounds) if scalar_type in (int, float) else {}
    if scalar_type is float:
        limits["allow_inf_nan"] = False
    return Annotated[scalar_type, pydantic.Field(**limits), converter]


def _build_schema(field_type: Any, constraints: Constraints) -> Any:
    """Build the pydantic type for `field_type`, with its constraints and the conversions from strings."""
    members = _get_union_members(field_type)
    if len(members) > 1:
        schemas = tuple(_build_schema(member, constraints) for member in members if member is not NoneType)
        if len(schemas) == 1:
            return schemas[0]
        return Annotated[Union[schemas], pydantic.Field(union_mode="left_to_right")]  # noqa: UP007
    if field_type in _CONVERTERS:
        return _build_scalar_schema(field_type, constraints)
    if get_origin(field_type) is list and get_args(field_type):
        item_schema = _build_schema(get_args(field_type)[0], constraints)
        list_type: Any = list
        return Annotated[
            list_type[item_schema], BeforeValidator(_parse_choice_list if constraints.choices else _parse_list)
        ]
    return field_type


@lru_cache(maxsize=1024)
def _get_type_adapter(field_type: object, constraints: Constraints) -> pydantic.TypeAdapter[tuple[Any]]:
    # Inside a tuple, because pydantic rejects `config` for a type that can define one, such as a dataclass.
    tuple_type: Any = tuple
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(tuple_type[_build_schema(field_type, constraints)], config=config)


def _make_validation_error(
    key: str, value: object, field_type: object, constraints: Constraints, error: pydantic.ValidationError
) -> ConfigError:
    for detail in error.errors():
        invalid_value = detail["input"]
        if detail["type"] == "literal_error" and constraints.choices:
            return ConfigError(
                f"'{key}' must be one of {', '.join(map(str, constraints.choices))}, not {quote_value(invalid_value)}."
            )
        if detail["type"] in _BOUND_ERRORS:
            bound, comparison = _BOUND_ERRORS[detail["type"]]
            limit = detail["ctx"][bound]
            return ConfigError(f"'{key}' must be {comparison} {limit:.15g}, not {float(invalid_value):.15g}.")

    expected = _get_union_members(field_type)[0]
    if _is_dict(expected):
        # Omit the value: a secret in invalid JSON cannot be located for redaction.
        return ConfigError(f'\'{key}\' must be a JSON object, such as {{"key": "value"}}.')
    value = remove_secrets({key: value})[key]
    if expected in _TYPE_NAMES:
        return ConfigError(f"'{key}' must be {_TYPE_NAMES[expected]}, not {quote_value(value)}.")
    return ConfigError(f"'{key}' cannot be {quote_value(value)}: {error.errors()[0]['msg']}.")


def _expand_home(key: str, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(partial(_expand_home, key), value))
    if not isinstance(value, str | os.PathLike):
        return value
    if "\0" in str(value):
        raise ConfigError(f"'{key}' must be a path, not {quote_value(value)}.")
    return os.path.expanduser(value) if str(value).startswith("~") else value


def _parse_json_object(key: str, text: str) -> object:
    """Parse `text` as a JSON object. Return any other text unchanged, so that pydantic rejects it."""
    try:
        parsed = file_reading.parse_json(text, f"'{key}'")
    except ValueError:
        return text
    file_reading.check_limits(parsed, f"'{key}'")
    return parsed if isinstance(parsed, dict) else text


def convert_value(key: str, value: object, field_type: object, constraints: Constraints = NO_CONSTRAINTS) -> Any:
    """Convert `value` to `field_type`, or raise a one-line ConfigError that names `key`."""
    value = unmark_default(value)
    file_reading.check_limits(value, f"'{key}'")
    members = _get_union_members(field_type)

    is_none = value is None or (isinstance(value, str) and value in _NONE_LITERALS)
    if is_none and NoneType in members:
        return None
    if constraints.is_verbatim and isinstance(value, str):
        value = [value]
    if constraints.synonyms:
        scalar = value[0] if isinstance(value, list) and len(value) == 1 else value
        value = constraints.synonyms.get(str(scalar).lower(), value)
    if isinstance(value, str) and _is_dict(members[0]):
        value = _parse_json_object(key, value)

    try:
        (value,) = _get_type_adapter(field_type, constraints).validate_python((value,))
    except pydantic.ValidationError as error:
        raise _make_validation_error(key, value, field_type, constraints, error) from None
    return _expand_home(key, value) if constraints.is_path else value
