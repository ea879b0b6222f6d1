"""The helpers that TRL's scripts import along with a trainer. They are loaded from TRL, and no trainer needs them."""

from __future__ import annotations

import argparse
from dataclasses import fields
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from dscompat._support.log import logger
from dscompat.config.common import Settings
from dscompat.config.compat import trl_keys
from dscompat.config.fields import build_config, was_given

NAMES = (
    "DatasetMixtureConfig",
    "ModelConfig",
    "ScriptArguments",
    "TrlParser",
    "get_dataset",
    "get_kbit_device_map",
    "get_peft_config",
    "get_quantization_config",
)


def _is_dscompat_config(config_class: object) -> bool:
    return isinstance(config_class, type) and issubclass(config_class, Settings)


def _apply_trl_semantics(config: Settings, other_keys: dict[str, Any]) -> Settings:
    field_values = {field.name: getattr(config, field.name) for field in fields(config) if field.init}
    explicit_values = {name: value for name, value in field_values.items() if was_given(config, name)} | other_keys
    for notice in trl_keys.drop_ignored_settings(config._method, dict(explicit_values), explicit_values):
        logger.warning(notice)
    defaults = trl_keys.get_defaults(config._method) | {
        "eval_strategy": "no",
        "bf16": "fp16" not in explicit_values or None,
    }
    config = build_config(
        type(config), explicit_values, {name: value for name, value in defaults.items() if name in field_values}
    )
    config._other_keys["dialect"] = "trl"
    return config


@cache
def _build_parser_class(base: Any) -> type:
    class TrlParser(base):
        """TRL's parser. For a dscompat config it also accepts TRL-only keys, and applies TRL's defaults."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._added_keys: set[str] = set()
            for config in filter(_is_dscompat_config, self.dataclass_types):
                for key in sorted(trl_keys.TABLE.select_method(config._method).keys):
                    if f"--{key}" not in self._option_string_actions:
                        self._added_keys.add(key)
                        self.add_argument(f"--{key}", nargs="?", const=True, help=argparse.SUPPRESS)

        def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
            namespace, rest = super().parse_known_args(args, namespace)
            values = {key: vars(namespace).pop(key, None) for key in self._added_keys}
            self._other_keys = {key: value for key, value in values.items() if value is not None}
            return namespace, rest

        def parse_args_into_dataclasses(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
            parsed = super().parse_args_into_dataclasses(*args, **kwargs)
            return tuple(
                _apply_trl_semantics(result, self._other_keys) if isinstance(result, Settings) else result
                for result in parsed
            )

    return TrlParser


def load_helper(name: str) -> object:
    if not find_spec("trl"):
        raise ImportError(f"{name} is defined in TRL, and dscompat only re-exports it. Run `pip install trl`.")
    helper = getattr(import_module("trl"), name)
    return _build_parser_class(helper) if name == "TrlParser" else helper
