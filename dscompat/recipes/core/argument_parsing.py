"""The parser of a recipe's keys and values, from a config file and from command-line flags."""

from __future__ import annotations

import os
import re
import shlex
from typing import Any, NamedTuple

from dscompat._support import file_reading
from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat._support.safe_text import quote_value
from dscompat.config.methods import ALL_CONFIGS

RLHF_COMMAND_KEY = "the word rlhf"
PRETRAINING_HINT = (
    "For plain text use sft with packing: true, which truncates a text at max_length and does not split it."
)
MAX_FLAG_FILE_CHARACTERS = 2**16  # shlex takes quadratic time in the length of a word
_REPEATABLE_KEYS = ("dataset", "eval_dataset", "reward")
_METHODS = {name: name for name in ALL_CONFIGS} | {"reward": "rm"}
_QUOTED_OR_COMMENT = re.compile(r"""(?P<quoted>'[^']*'|"(?:\\.|[^"\\])*"|\\.)|(?<!\S)#.*""")
_OVERRIDE = re.compile(r"\w+=")  # LLaMA-Factory's overrides have no dashes


class Layer(NamedTuple):
    """The keys and values from one origin: the config file, or the flags."""

    error_prefix: str  # starts each error message for these keys
    values: dict[str, Any]


class RepeatedValues(list[str]):
    """The concatenated values of a repeated flag. `last` holds those of its last occurrence."""

    last: list[str]


def split_flags(arguments: list[str]) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """Split `arguments` into the positional arguments, and each flag with its values."""
    positional: list[str] = []
    flags: list[tuple[str, list[str]]] = []
    current_values: list[str] | None = None  # the values of the flag that accepts further arguments
    for argument in arguments:
        if argument.startswith("--") or (current_values is None and _OVERRIDE.match(argument)):
            key, equals, value = argument.removeprefix("--").partition("=")
            values = [value] if equals else []
            flags.append((key.replace("-", "_"), values))
            current_values = None if equals else values
        elif current_values is None:
            positional.append(argument)
        else:
            current_values.append(argument)
    return positional, flags


def _get_flag_value(values: list[str]) -> bool | str | list[str]:
    if not values:
        return True
    return values[0] if len(values) == 1 else values


def merge_flags(flags: list[tuple[str, list[str]]]) -> dict[str, Any]:
    """Merge `flags` into a dict. A repeatable flag accumulates its values; any other keeps the last."""
    merged: dict[str, list[str]] = {}
    replaced: dict[str, None] = {}
    for key, values in flags:
        if key in _REPEATABLE_KEYS:
            if key in merged:
                merged[key] = repeated = RepeatedValues(merged[key] + values)
                repeated.last = values
            else:
                merged[key] = values
            continue
        if merged.get(key, values) != values:
            replaced[key] = None
        merged[key] = values
    if replaced:
        logger.warning(
            f"these flags are repeated, so the last value applies: {', '.join(f'--{key}' for key in replaced)}."
        )
    return {key: _get_flag_value(values) for key, values in merged.items()}


def split_shell_arguments(text: str) -> list[str]:
    """Split `text` as a shell does. shlex alone would treat the # of `data.jsonl#500` as the start of a comment."""
    without_comments = _QUOTED_OR_COMMENT.sub(lambda match: match["quoted"] or "", text.replace("\\\n", " "))
    return shlex.split(without_comments)


def _parse_flag_file(text: str, path: str) -> dict[str, Any]:
    if len(text) > MAX_FLAG_FILE_CHARACTERS:
        raise ConfigError(f"{path} is too large: a file of flags may have {MAX_FLAG_FILE_CHARACTERS:,} characters.")
    try:
        arguments = split_shell_arguments(text)
    except ValueError as error:
        raise ConfigError(f"{path} cannot be read: {error}.") from None
    positional, flags = split_flags(arguments)
    if positional:
        raise ConfigError(f"{path}: {quote_value(positional[0])} belongs to no flag. Flags begin with --.")
    return merge_flags(flags)


def _is_flag_file(text: str) -> bool:
    lines = (line.strip() for line in text.splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    return first.startswith("--") and not first.startswith("---")


def read_config_file(path: str) -> dict[str, Any]:
    """Read a config file that contains YAML, JSON or flags."""
    from dscompat.recipes.core import yaml_file  # imported lazily, so that `--help` needs no PyYAML

    try:
        text = file_reading.read_text(path)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(f"{path} cannot be read: {error}.") from None
    if _is_flag_file(text):
        return _parse_flag_file(text, path)
    if path.endswith(".json"):
        text = text.expandtabs(2)  # JSON is YAML, except that it may be indented with tabs
    content = yaml_file.parse_yaml(text, path)
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must contain lines of `key: value`.")
    return {str(key): value for key, value in content.items()}


def _split_arguments(arguments: list[str]) -> tuple[list[str], list[tuple[str, list[str]]]]:
    positional, flags = split_flags(arguments)
    if positional and positional[0] in _METHODS:  # as in `trl dpo`
        method = _METHODS[positional.pop(0)]
        flags.insert(0, ("method", [method]))
    elif positional[:1] == ["rlhf"]:  # as in `swift rlhf`
        del positional[0]
        flags.insert(0, (RLHF_COMMAND_KEY, []))
    elif positional[:1] == ["pt"] and not os.path.exists("pt"):
        raise ConfigError(f"dscompat does not pretrain. {PRETRAINING_HINT}")
    return positional, flags


def find_method(arguments: list[str]) -> str | None:
    """Return the method that `arguments` select, or None. The config file is not read."""
    _, flags = _split_arguments([argument for argument in arguments if argument not in ("-h", "--help")])
    method_values = dict(flags).get("method")
    if not method_values:
        return None
    if method_values[0] not in _METHODS:
        raise ConfigError(f"'method' must be one of {', '.join(ALL_CONFIGS)}, not {quote_value(method_values[0])}.")
    return _METHODS[method_values[0]]


def read_layers(arguments: list[str]) -> list[Layer]:
    """Return the layers of a command line: the config file if there is one, then the flags, which override it."""
    file_reading.check_limits(arguments, "The command line")
    paths, flags = _split_arguments(arguments)
    values = merge_flags(flags)
    values.pop("local_rank", None)  # added by a launcher
    if "config" in values:
        paths.append(str(values.pop("config")))
    if len(paths) > 1:
        raise ConfigError(f"{quote_value(paths[1])} is neither a flag nor the one config file. Flags begin with --.")
    files = [Layer(f"{path}: ", read_config_file(path)) for path in paths]
    return [*files, Layer("", values)]
