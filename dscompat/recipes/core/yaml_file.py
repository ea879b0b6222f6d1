"""The parser of YAML configs, with limits on the time and memory that a malicious file can consume."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import yaml

from dscompat._support import file_reading
from dscompat._support.errors import ConfigError
from dscompat._support.literal_numbers import LiteralFloat, LiteralInt
from dscompat._support.safe_text import quote_value

_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_EXPONENT_NOTATION = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$")
_TEXT_KEYS = ("output_dir", "logging_dir", "run_name", "system", "reward_label", "hub_revision", "model_revision")
_MERGE_TAG = "tag:yaml.org,2002:merge"


class _BoundedLoader(yaml.SafeLoader):
    """A loader that rejects duplicate keys, and counts values before aliases and merge keys expand them."""

    def __init__(self, text: str, path: str) -> None:
        super().__init__(text)
        self._path = path
        self._depth = 0
        self._value_count = 0
        self._value_counts_by_node: dict[yaml.Node, int] = {}

    def _make_error(self, mark: Any, problem: str) -> ConfigError:
        return ConfigError(f"{self._path}, line {mark.line + 1}: {problem}")

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()
        if self._depth > file_reading.MAX_DEPTH:
            raise self._make_error(event.start_mark, f"the file {file_reading.TOO_DEEP_MESSAGE}")

        initial_count = self._value_count
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1

        if not isinstance(event, yaml.AliasEvent):
            self._check_node(node)
            self._value_count += 1
            self._value_counts_by_node[node] = self._value_count - initial_count
        elif node in self._value_counts_by_node:
            self._value_count += self._value_counts_by_node[node]
        else:
            raise self._make_error(event.start_mark, "an alias refers to the value that contains it.")
        if self._value_count > file_reading.MAX_VALUES:
            raise self._make_error(event.start_mark, f"the file {file_reading.TOO_LARGE_MESSAGE}")
        return node

    def _check_node(self, node: yaml.Node) -> None:
        if node.tag in _NUMBER_TAGS and len(node.value) > file_reading.MAX_DIGITS:
            raise self._make_error(node.start_mark, f"the file {file_reading.TOO_MANY_DIGITS_MESSAGE}")
        if not isinstance(node, yaml.MappingNode):
            return
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == _MERGE_TAG:
                continue
            if key.value in seen:
                raise self._make_error(key.start_mark, f"{quote_value(key.value)} is a duplicate key.")
            seen.add(key.value)


def _construct_number(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> object:
    """Construct a number as in YAML 1.2: 0100 is decimal, 1e-5 is a float, and 12:30 is a string."""
    for number_class in (LiteralInt, LiteralFloat):
        with suppress(ValueError):
            return number_class(node.value)
    is_special = node.value.lower().lstrip("+-") in (".inf", ".nan")
    return loader.construct_yaml_float(node) if is_special else node.value


for _tag in _NUMBER_TAGS:
    _BoundedLoader.add_constructor(_tag, _construct_number)
_BoundedLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
_BoundedLoader.add_implicit_resolver(_NUMBER_TAGS[1], _EXPONENT_NOTATION, list("-+0123456789"))


def _retag_text_values(root: yaml.Node | None) -> None:
    """Retag scalars such as `no` and `on` as strings, for the keys that accept arbitrary text."""
    for key, node in root.value if isinstance(root, yaml.MappingNode) else ():
        values = [node] if key.value in _TEXT_KEYS else []
        if key.value == "env" and isinstance(node, yaml.MappingNode):
            values = [value for _, value in node.value]
        for value in values:
            if value.tag == "tag:yaml.org,2002:bool":
                value.tag = "tag:yaml.org,2002:str"


def parse_yaml(text: str, path: str) -> Any:
    """Parse the YAML document `text`. Error messages name `path`."""
    try:
        loader = _BoundedLoader(text, path)
        _retag_text_values(root := loader.get_single_node())
        content = root and loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML ({error.problem}).") from None
    except yaml.reader.ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line_number}: not valid YAML ({error.reason}).") from None
    except (ValueError, LookupError, AttributeError, TypeError):  # PyYAML's errors for `!!bool x`
        raise ConfigError(f"{path}: not valid YAML (a value does not fit its type. Put it in quotes).") from None
    file_reading.check_limits(content, path)
    return content
