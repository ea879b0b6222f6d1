"""The declaration of a setting: its default, its help line and its allowed values."""

from __future__ import annotations

import argparse
import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, get_args, get_type_hints


@dataclass(frozen=True, eq=False)
class Constraints:
    """The help line and the constraints that `setting` declares for a field."""

    help: str = ""
    choices: tuple[object, ...] = ()
    bounds: Mapping[str, float] = field(default_factory=dict)
    synonyms: Mapping[str, str] = field(default_factory=dict)
    is_path: bool = False
    is_verbatim: bool = False

    @property
    def description(self) -> str:
        if not self.choices:
            return self.help
        return f"{self.help} Choices: {', '.join(map(str, self.choices))}."


class DefaultMarker:
    """The marker of a field's default.

    A parser passes every field, so only this type distinguishes a default from an equal value of the user.
    """


class _DefaultInt(DefaultMarker, int):
    """A marked int default."""


class _DefaultFloat(DefaultMarker, float):
    """A marked float default."""


class _DefaultStr(DefaultMarker, str):
    """A marked str default."""


_MARKED_TYPES: dict[type, type] = {int: _DefaultInt, float: _DefaultFloat, str: _DefaultStr}
_BUILTIN_TYPES = {marked: plain for plain, marked in _MARKED_TYPES.items()}
# Not in the fields' metadata, because HfArgumentParser passes all of that to argparse.
_CONSTRAINTS_BY_FIELD: dict[Field[Any], Constraints] = {}


def unmark_default(value: object) -> object:
    """Return `value` as a built-in type if it is a marked default, or else unchanged."""
    if isinstance(value, DefaultMarker):
        return _BUILTIN_TYPES[type(value)](value)
    return value


def _try_parse(parse: Callable[[str], object], text: str) -> object:
    if isinstance(text, DefaultMarker):
        return text
    try:
        return parse(text)
    except (TypeError, ValueError):
        return text


class _StoreFlag(argparse.Action):
    """An argparse action that stores text which the field's type cannot parse, such as JSON or `None`, unchanged."""

    def __init__(self, *args: Any, in_parsers: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if in_parsers is not None:
            self.default = _DefaultStr(in_parsers)
        is_boolean = getattr(self.type, "__name__", "") == "string_to_bool" or bool in get_args(self.type)
        if is_boolean:  # HfArgumentParser requires a value after a flag whose default is None, such as --bf16
            self.nargs = "?"
            self.const = True
        self.type = partial(_try_parse, self.type or str)  # type: ignore[arg-type]

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, values)


def setting(
    default: object,
    help: str,
    *choices: object,
    ge: float | None = None,
    gt: float | None = None,
    le: float | None = None,
    lt: float | None = None,
    path: bool = False,
    verbatim: bool = False,
    synonyms: Mapping[str, str] | None = None,
    in_parsers: str | None = None,
) -> Any:
    """Declare a dataclass field whose value is converted to the annotated type and validated.

    For a list, `choices` and the bounds apply to each item.

    Args:
        default: The default value. A list, dict or set is copied for each config.
        help: The line that `--help` prints.
        *choices: The allowed values. By default, any value of the type is allowed.
        ge: The inclusive lower bound.
        gt: The exclusive lower bound.
        le: The inclusive upper bound.
        lt: The exclusive upper bound.
        path: Whether to expand a leading `~`.
        verbatim: Whether a string for a list setting is one item, instead of being split at commas.
        synonyms: Maps alternative spellings, in lower case, to choices.
        in_parsers: The default that an argument parser displays and passes, if it differs from `default`.

    Returns:
        A dataclass field.
    """
    limits = {"ge": ge, "gt": gt, "le": le, "lt": lt}
    bounds = {name: limit for name, limit in limits.items() if limit is not None}
    constraints = Constraints(help, choices, bounds, synonyms or {}, path, verbatim)

    if type(default) in _MARKED_TYPES:
        default = _MARKED_TYPES[type(default)](default)
    metadata: dict[str, object] = {"help": constraints.description.replace("%", "%%"), "default": default}
    # For a default of True, HfArgumentParser adds a --no_ flag and sets its action.
    if default is not True:
        metadata["action"] = partial(_StoreFlag, in_parsers=in_parsers)

    declared: Any
    if isinstance(default, list | dict | set):
        declared = field(default_factory=partial(copy.deepcopy, default), metadata=metadata)
    else:
        declared = field(default=default, metadata=metadata)
    _CONSTRAINTS_BY_FIELD[declared] = constraints
    return declared


def _resolve_field_type(owner: type, name: str) -> Any:
    # Not Field.type, which HfArgumentParser overwrites. Other fields' annotations may not be resolvable.
    holder = SimpleNamespace(__annotations__={name: inspect.get_annotations(owner)[name]})
    module = sys.modules.get(owner.__module__)
    try:
        return get_type_hints(holder, getattr(module, "__dict__", {}), include_extras=True)[name]
    except NameError:  # a type that is local to a function, or imported only for type checkers
        return Any


@cache
def get_declaration(config_class: type, name: str) -> tuple[Any, Constraints] | None:
    """Return the type and constraints of the field `name`, or None if `setting` did not declare it.

    A subclass that redeclares a setting as a plain field, to change its default, inherits the constraints.
    """
    field_type = None
    for owner in config_class.__mro__:
        declared = vars(owner).get("__dataclass_fields__", {}).get(name)
        if declared is None or name not in inspect.get_annotations(owner):
            continue
        if field_type is None:
            field_type = _resolve_field_type(owner, name)
        if declared in _CONSTRAINTS_BY_FIELD:
            return field_type, _CONSTRAINTS_BY_FIELD[declared]
    return None


def get_description(config_class: type, name: str) -> str:
    """Return the help line of the setting `name`, including its choices."""
    declared = get_declaration(config_class, name)
    return declared[1].description if declared else ""
