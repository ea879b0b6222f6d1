"""The rules for other tools' keys. A key is an alias, is translated, is ignored with a warning, or is rejected."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dscompat._support.errors import ConfigError
from dscompat._support.safe_text import quote_value
from dscompat.config.fields import convert_value

_EMPTY_LITERALS = ("none", "", "[]", "{}")


class KeyRule(NamedTuple):
    """The translation of one key of another tool."""

    description: str  # for the docs
    apply: Callable[[str, object], dict[str, object]]  # maps the key and its value to native settings
    ignore_reason: str = ""  # set if the key cannot affect the trained weights
    is_forwarded: bool = False  # whether the config passes the key to the trainer unchanged
    has_effect: bool = True  # false if no accepted value changes the run


@dataclass(frozen=True, kw_only=True)
class KeyTable:
    """The keys of one tool. A key that is not in the table is the native setting of that name."""

    aliases: Mapping[str, str]
    rules: Mapping[str, KeyRule]
    performance_keys: frozenset[str]
    method_rules: Mapping[str, Mapping[str, KeyRule]] = field(default_factory=dict)  # take precedence over `rules`

    @property
    def keys(self) -> set[str]:
        return {*self.aliases, *self.rules, *self.performance_keys}.union(*self.method_rules.values())

    def select_method(self, method: str) -> KeyTable:
        """Return a table whose `rules` include those of `method`."""
        return replace(self, rules={**self.rules, **self.method_rules.get(method, {})}, method_rules={})

    def translate(self, key: str, value: object) -> dict[str, Any]:
        """Return the native settings for `key` and `value`."""
        if key in self.rules:
            return self.rules[key].apply(key, value)
        if key in self.performance_keys:
            return {}
        return {self.aliases.get(key, key): value}

    def iter_warnings(self, raw_keys: Iterable[str]) -> Iterator[str]:
        """Yield one warning per reason, which lists the ignored ones among `raw_keys`."""
        keys_by_reason: dict[str, list[str]] = {}
        performance_keys = []
        for key in raw_keys:
            if key in self.rules:
                keys_by_reason.setdefault(self.rules[key].ignore_reason, []).append(key)
            elif key in self.performance_keys:
                performance_keys.append(key)
        if performance_keys:
            yield f"these change only speed or memory, and are not used: {', '.join(performance_keys)}."
        for reason, keys in keys_by_reason.items():
            if reason:
                yield f"these are not used, because {reason}: {', '.join(keys)}."


def split_names(text: str) -> frozenset[str]:
    """Split `text` at whitespace into a set of names."""
    return frozenset(text.split())


def parse_bool(key: str, value: object) -> bool:
    """Convert `value` to a bool. The ConfigError for an invalid value names `key`."""
    return bool(convert_value(key, value, bool))


def normalize_value(value: object) -> str:
    """Return a string that is equal for equivalent values from Python, YAML and flags."""
    text = str(value).lower()
    try:
        return f"{float(text):g}"
    except ValueError:
        return "none" if text in _EMPTY_LITERALS else text


def map_choices(help_text: str, hint: str = "", /, **options: dict[str, Any]) -> KeyRule:
    """Build a rule that maps each of `options` to its native settings. `hint` ends the error for any other value."""
    choices = ", ".join(options)

    def apply(key: str, value: object) -> dict[str, object]:
        if value == []:
            return {}
        option = str(value[0] if isinstance(value, list) and len(value) == 1 else value).lower()
        if option not in options:
            message = f"'{key}' is {quote_value(value)}, which dscompat does not support. Choices: {choices}. {hint}"
            raise ConfigError(message.strip())
        return options[option]

    return KeyRule(f"{help_text}: {choices}", apply)


def accept_only(accepted: object, reason: str) -> KeyRule:
    """Build a rule that accepts only `accepted`, the value that matches dscompat's behaviour."""
    accepted_values = {normalize_value(accepted)}
    if accepted_values <= {"none", "false"}:
        accepted_values = {"none", "false"}

    def apply(key: str, value: object) -> dict[str, object]:
        if normalize_value(value) not in accepted_values:
            raise ConfigError(f"'{key}' is {quote_value(value)}, but {reason}.")
        return {}

    prefix = "refused" if accepted in (None, False) else f"only {normalize_value(accepted)}"
    return KeyRule(f"{prefix}: {reason}", apply, has_effect=False)


def reject_keys(reason: str, keys: str = "", /, **defaults: object) -> dict[str, KeyRule]:
    """Build rules that require `keys` to be disabled or empty, and each key of `defaults` to have its default."""
    return {key: accept_only(default, reason) for key, default in (dict.fromkeys(keys.split()) | defaults).items()}


def ignore_keys(reason: str, keys: str) -> dict[str, KeyRule]:
    """Build rules that ignore `keys`, which cannot affect the trained weights."""
    rule = KeyRule(f"not used: {reason}", lambda key, value: {}, ignore_reason=reason, has_effect=False)
    return dict.fromkeys(keys.split(), rule)


def negate_flag(name: str) -> KeyRule:
    """Build a rule for a boolean key that is the negation of the setting `name`."""
    return KeyRule(f"the opposite of `{name}`", lambda key, value: {name: not parse_bool(key, value)})


def map_flag(**values: object) -> KeyRule:
    """Build a rule for a boolean key that sets `values` if it is true."""
    help_text = ", ".join(f"`{name}: {normalize_value(value)}`" for name, value in values.items())
    return KeyRule(help_text, lambda key, value: values if parse_bool(key, value) else {})


def map_loading_option(name: str) -> KeyRule:
    """Build a rule that passes the value to from_pretrained as the argument `name`."""
    return KeyRule(f"`{name}` in `model_init_kwargs`", lambda key, value: {"model_init_kwargs": {name: value}})


def defer_key(help_text: str) -> KeyRule:
    """Build a rule for a key that the dialect's `complete` function reads together with other keys."""
    return KeyRule(help_text, lambda key, value: {})


def forward_key(help_text: str) -> KeyRule:
    """Build a rule for a key that the trainer reads from `_other_keys`."""
    return KeyRule(help_text, lambda key, value: {}, is_forwarded=True)
