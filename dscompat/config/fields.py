"""The base class of all configs: a dataclass that validates its values and records which of them the user set.

pydantic validates each value (see `validation`), but the configs cannot be pydantic models:

- `HfArgumentParser`, `TrlParser`, `dataclasses.replace` and `asdict` accept only dataclasses, not a `BaseModel`.
- Users subclass a config with the standard `@dataclass`, which generates a new `__init__`. That bypasses the validation
  of a pydantic dataclass, and rejects TRL's keywords. Only a metaclass runs around every generated `__init__`.
- The parsers and `replace` pass every field, so `model_fields_set` would report all settings as explicit. `was_given`
  needs the marked defaults of `setting_rules` to distinguish a parser's default from an equal value of the user.
"""

from __future__ import annotations

import inspect
from abc import ABCMeta
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import MISSING, Field, InitVar, dataclass, fields, make_dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from dscompat._support.errors import ConfigError
from dscompat._support.safe_text import quote_value, remove_secrets, suggest_name
from dscompat.config.setting_rules import Constraints, DefaultMarker, get_declaration, setting

__all__ = ["BaseConfig", "build_config", "convert_setting", "convert_value", "replace_defaults", "setting", "was_given"]

_EXPLICIT = "_explicit"
_OTHER_KEYS = "_other_keys"
_INIT_VARS: Any = [(_EXPLICIT, InitVar, frozenset()), (_OTHER_KEYS, InitVar, None)]
_INIT_VAR_FIELDS = vars(make_dataclass("Carrier", _INIT_VARS))["__dataclass_fields__"]


class UnknownSettingError(ConfigError, TypeError):
    """A config was constructed with a keyword that is not one of its settings."""


def convert_value(key: str, value: object, field_type: object, constraints: Constraints | None = None) -> Any:
    """Convert `value` to `field_type` and validate it. The ConfigError for an invalid value names `key`."""
    from dscompat.config import validation  # imported lazily, so that `--help` does not load pydantic

    return validation.convert_value(key, value, field_type, constraints or validation.NO_CONSTRAINTS)


def convert_setting(config_class: type, name: str, value: object, key: str | None = None) -> Any:
    """Convert and validate `value` for the setting `name`. Errors name `key` if the user wrote that alias."""
    declared = get_declaration(config_class, name)
    if declared is None:
        return value
    field_type, constraints = declared
    return convert_value(key or name, value, field_type, constraints)


def _describe_unknown_setting(config_class: type, name: str) -> str:
    field_names = [field.name for field in fields(config_class)]
    hint = suggest_name(name, field_names, default="To store a custom value, add a field in a subclass.")
    return f"{quote_value(name)} is not a setting of {config_class.__name__}. {hint}"


def _translate_other_keys(config_class: type[BaseConfig], keywords: dict[str, Any]) -> dict[str, Any]:
    """Replace other tools' keys in `keywords` with native settings, and return the replaced items."""
    parameters = inspect.signature(config_class.__init__).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return {}
    other_keys = {key: keywords.pop(key) for key in list(keywords) if key not in parameters and key != _EXPLICIT}
    for key, value in other_keys.items():
        translated = config_class._translate(key, value)
        if translated is None or translated.keys() - parameters.keys():
            raise UnknownSettingError(_describe_unknown_setting(config_class, key))
        for name, native_value in translated.items():
            current = keywords.get(name)
            is_explicit = current is not None and not isinstance(current, DefaultMarker) and _EXPLICIT not in keywords
            if is_explicit and current != native_value:
                raise ConfigError(
                    f"'{key}' sets '{name}' to {quote_value(native_value)}, but '{name}' is {quote_value(current)}. "
                    "Remove one of them."
                )
            keywords[name] = native_value
            if _EXPLICIT in keywords:
                keywords[_EXPLICIT] |= {name}
    return other_keys


def _equals_default(field: Field[Any], value: object) -> bool:
    default = field.default if field.default_factory is MISSING else field.default_factory()
    if isinstance(value, str | int | float | list | dict):
        return (value in (default, [default])) is True
    return value is default


def _find_explicit_keywords(config_class: type, keywords: Mapping[str, Any]) -> set[str]:
    """Return the names of the constructor's `keywords` that the user set explicitly."""
    if _EXPLICIT in keywords:
        # dataclasses.replace passes the changes first, then `_explicit`, then the fields that it copies.
        changed = takewhile(lambda name: name != _EXPLICIT, keywords)
        return {*keywords[_EXPLICIT], *changed}

    settable = [field for field in fields(config_class) if field.init]
    if any(field.name not in keywords for field in settable):
        return set(keywords)

    # A call with every field comes from a parser, whose defaults are marked, or from `asdict`, whose are not.
    is_from_parser = any(isinstance(value, DefaultMarker) for value in keywords.values())
    explicit = set()
    for field in settable:
        value = keywords[field.name]
        if is_from_parser and isinstance(field.default, DefaultMarker):
            is_default = value is field.default
        else:
            is_default = isinstance(value, DefaultMarker) or _equals_default(field, value)
        if not is_default:
            explicit.add(field.name)
    return explicit


class _ConfigMeta(ABCMeta):
    """The metaclass that wraps the `__init__` which @dataclass generates for each subclass, including a user's."""

    def __call__(cls: Any, /, *args: Any, **keywords: Any) -> Any:
        other_keys = keywords.pop(_OTHER_KEYS, {}) | _translate_other_keys(cls, keywords)
        explicit = _find_explicit_keywords(cls, keywords)
        keywords.pop(_EXPLICIT, None)

        config = cls.__new__(cls)
        config._other_keys = other_keys
        config._explicit = frozenset(explicit)
        config._keywords = keywords
        config.__init__(*args, **keywords)
        config._keywords = None
        config._validate()  # again, for values that a subclass's __post_init__ assigned
        return config


@dataclass(repr=False)
class BaseConfig(metaclass=_ConfigMeta):
    """A dataclass whose settings are converted and validated on construction and on assignment."""

    # In slots, so that `vars(config)` holds only settings. `_keywords` is None after construction.
    __slots__ = ("_explicit", "_keywords", "_other_keys")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # @dataclass keeps methods that the class defines. Its generated __repr__ would print secrets.
        for name in {"__repr__", "__eq__"} - vars(cls).keys():
            setattr(cls, name, getattr(cls, name))

    def _get_compared_values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.compare}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._get_compared_values() == other._get_compared_values()

    def __post_init__(self) -> None:
        self._validate()

    def _validate(self) -> None:
        for field in fields(self):
            if get_declaration(type(self), field.name):
                value = convert_setting(type(self), field.name, getattr(self, field.name))
                object.__setattr__(self, field.name, value)
        self._check_consistency()

    @classmethod
    def _translate(cls, key: str, value: object) -> dict[str, Any] | None:
        """Return the native settings for another tool's `key`, or None if `key` is unknown."""
        return None

    def _check_consistency(self) -> None:
        """Raise ConfigError if individually valid settings conflict with each other."""

    def _iter_warnings(self) -> Iterator[str]:
        """Yield a warning for each explicit setting that has no effect because of another setting."""
        yield from ()

    def _describe_unused(self, *names: str, because: str) -> Iterator[str]:
        """Yield one warning that lists the explicitly set `names`, or nothing if there are none."""
        explicit_names = [f"'{name}'" for name in names if was_given(self, name) and getattr(self, name) is not None]
        if explicit_names:
            verb = "has" if len(explicit_names) == 1 else "have"
            yield f"{', '.join(explicit_names)} {verb} no effect, because {because}."

    def __setattr__(self, name: str, value: object) -> None:
        field = type(self).__dataclass_fields__.get(name)
        if field is None:
            is_plain_attribute = name.startswith("_") or self._keywords is not None or name in dir(self)
            if not is_plain_attribute:
                return self._set_other_key(name, value)
        elif self._keywords is None:
            # The trainer checks consistency later: assigning two settings may pass through an invalid state.
            value = convert_setting(type(self), name, value)
            self._explicit |= {name}
        elif field.default is not MISSING and value is not self._keywords.get(name, field.default):
            self._explicit |= {name}  # passed by position, or assigned by a subclass during construction
        object.__setattr__(self, name, value)

    def _set_other_key(self, key: str, value: object) -> None:
        translated = self._translate(key, value)
        if translated is None or translated.keys() - type(self).__dataclass_fields__.keys():
            raise ConfigError(_describe_unknown_setting(type(self), key))
        for name, native_value in translated.items():
            setattr(self, name, native_value)
        object.__setattr__(self, _OTHER_KEYS, self._other_keys | {key: value})

    if TYPE_CHECKING:

        def __init__(self) -> None:
            self._explicit: frozenset[str]
            self._keywords: dict[str, Any] | None
            self._other_keys: dict[str, Any]  # other tools' keys, with their unconverted values

    else:

        def __getattr__(self, name: str) -> object:
            # TRL's scripts read trust_remote_code from their config, even if it was not set.
            readable = {} if name.startswith("_") else {"trust_remote_code": False, **self._other_keys}
            if name not in readable:
                raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
            return readable[name]

        def __getattribute__(self, name: str) -> object:
            value = object.__getattribute__(self, name)
            if name == "__dataclass_fields__":
                # An instance lists `_explicit` as an InitVar, so dataclasses.replace passes it to the new config.
                # `fields`, `asdict`, parsers and a subclass's __post_init__ do not receive it.
                return _INIT_VAR_FIELDS | value
            return value

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return super().__reduce_ex__(2)  # the older protocols cannot store slots

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name, None) for field in fields(self) if field.repr}
        arguments = ", ".join(f"{name}={value!r}" for name, value in remove_secrets(values).items())
        # Redact the text too, because nested objects may contain URLs with credentials.
        return str(remove_secrets(f"{type(self).__qualname__}({arguments})"))


ConfigT = TypeVar("ConfigT", bound=BaseConfig)


def was_given(args: BaseConfig, name: str) -> bool:
    """Return whether the user set a setting explicitly, even to its default.

    The default of an argument parser or of another tool does not count as explicit.

    Args:
        args: A config, such as a `DPOConfig`.
        name: The name of the setting.

    Raises:
        ConfigError: `name` is not a field of `args`.
    """
    if name not in type(args).__dataclass_fields__:
        raise ConfigError(_describe_unknown_setting(type(args), name))
    return name in args._explicit


def build_config(config_class: type[ConfigT], explicit: Mapping[str, Any], defaults: Mapping[str, Any]) -> ConfigT:
    """Build a config from the `explicit` values, with `defaults` overriding the defaults of `config_class`."""
    values = dict(explicit)
    other_keys = _translate_other_keys(config_class, values)
    config = config_class(**{**defaults, **values})
    config._explicit = frozenset(values)
    config._other_keys = other_keys
    return config


def replace_defaults(args: ConfigT, **values: object) -> ConfigT:
    """Return a copy of `args` with `values`, which do not count as explicit.

    Return `args` itself if no value changes.
    """
    if all(getattr(args, name) == value for name, value in values.items()):
        return args
    config = copy(args)
    for name, value in values.items():
        setattr(config, name, value)
    config._explicit = args._explicit
    return config
