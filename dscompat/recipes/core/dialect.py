"""A dialect, which is one tool's keys and defaults, and the draft that it completes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dscompat._support.log import logger
from dscompat.config.compat.key_rules import KeyTable


@dataclass
class RecipeDraft:
    """The mutable values of a recipe, before they become a job and a config."""

    method: str
    raw_values: dict[str, Any]  # under the tool's keys
    explicit: dict[str, Any]  # the values that the user set, under native names
    count_ranks: Callable[[], int]
    defaults: dict[str, Any] = field(default_factory=dict)  # the tool's defaults, under native names

    def get(self, name: str, fallback: Any = None) -> Any:
        """Return the explicit value of the setting `name`, or else the tool's default, or else `fallback`."""
        return self.explicit.get(name, self.defaults.get(name, fallback))

    def has(self, *names: str) -> bool:
        """Return whether any of `names` has an explicit value or a default of the tool."""
        return any(name in self.explicit or name in self.defaults for name in names)

    def add_defaults(self, **defaults: object) -> None:
        """Add `defaults`, without overriding existing ones."""
        self.defaults = defaults | self.defaults

    def merge_entries(self, name: str, **entries: object) -> None:
        """Merge `entries` into the dict setting `name`, without overriding the user's entries."""
        self.explicit[name] = entries | (self.explicit.get(name) or {})

    def get_choice(self, key: str) -> str:
        """Return the lower-case raw value of a key with a `map_choices` rule, or an empty string."""
        return str(self.raw_values.get(key, "")).lower()

    def warn_no_effect(self, *keys: str, because: str) -> None:
        """Log a warning for each of the tool's `keys` that the recipe contains."""
        for key in keys:
            if key in self.raw_values:
                logger.warning(f"'{key}' has no effect, because {because}.")


@dataclass(frozen=True, kw_only=True)
class Dialect(KeyTable):
    """One tool's keys and defaults."""

    name: str
    marker_keys: frozenset[str]  # the keys that select this dialect
    complete: Callable[[RecipeDraft], None]  # adds the tool's defaults, and applies the keys that depend on others
    default_method: Callable[[Mapping[str, Any]], str | None] = lambda raw_values: None
    ignores_other_methods: bool = False  # whether the tool accepts the keys of its other methods
    default_output_dir: str = "trainer_output"
