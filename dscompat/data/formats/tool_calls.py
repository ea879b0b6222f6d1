"""Conversion of tool schemas and tool calls to the format of transformers' chat templates."""

from __future__ import annotations

import re
from typing import Any, TypeGuard

from dscompat._support.safe_text import quote_value
from dscompat.data.formats.value_parsing import InvalidFieldError, is_empty, parse_structure

_THINK_BLOCK = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def _parse_list(value: object) -> list[object]:
    value = parse_structure(value)
    return value if isinstance(value, list) else [value]


def _has_name(function: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _parse_call(value: object, field: str) -> dict[str, Any]:
    call = parse_structure(value)
    function = parse_structure(call.get("function") or call) if isinstance(call, dict) else None
    if function is None or not _has_name(function):
        raise InvalidFieldError(
            f"'{field}' must be a tool call in JSON, with a name and arguments, not {quote_value(value)}"
        )

    candidates = (
        function[key] for key in ("arguments", "parameters", "input", "args") if not is_empty(function.get(key))
    )
    arguments = parse_structure(next(candidates, {}))
    if not isinstance(arguments, dict):
        raise InvalidFieldError(f"the arguments in '{field}' must be a JSON object, not {quote_value(arguments)}")

    normalized = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if call.get("id") is not None:
        return {"id": call["id"], **normalized}
    return normalized


def parse_calls(value: object, field: str) -> list[dict[str, Any]]:
    """Parse one tool call or a list of them. `field` names the value in error messages."""
    return [_parse_call(call, field) for call in _parse_list(value)]


def parse_text_and_calls(content: Any, field: str) -> tuple[str, list[dict[str, Any]]]:
    """Parse a tool-call turn into its text and its calls.

    LLaMA-Factory allows a `<think>` block before the calls, or any text if they are in `<tool_call>` tags.
    """
    if not isinstance(parse_structure(content), str):
        return "", parse_calls(content, field)

    think_block = _THINK_BLOCK.match(content)
    text = think_block[0] if think_block else ""
    rest = content[len(text) :]
    if not isinstance(parse_structure(rest), str) or "<tool_call>" not in rest:
        return text, parse_calls(rest, field)

    before, *tagged = rest.split("<tool_call>")
    text += before
    parsed_calls = []
    for part in tagged:
        call, _, after = part.partition("</tool_call>")
        parsed_calls += parse_calls(call, field)
        text += after.strip()
    return text.rstrip(), parsed_calls


def _parse_schema(value: object, field: str) -> Any:
    tool = parse_structure(value)
    if callable(tool):  # transformers derives a schema from its signature
        return tool
    if isinstance(tool, dict) and tool.get("type") not in (None, "function") and "name" not in tool:
        return tool  # a built-in tool of the model, such as a code interpreter
    is_wrapped = isinstance(tool, dict) and "function" in tool
    function = parse_structure(tool["function"]) if is_wrapped else tool
    if not _has_name(function):
        raise InvalidFieldError(
            f"'{field}' must be JSON for a list of tools, each with a name, not {quote_value(value)}"
        )

    normalized = {}
    for key, item in function.items():
        if key in ("parameters", "input_schema"):
            normalized["parameters"] = parse_structure(item)
        elif is_wrapped or key != "type":
            normalized[key] = item
    if is_wrapped and "type" in tool:
        return {**tool, "function": normalized}  # templates render the keys in the row's order
    return {"type": "function", "function": normalized}


def parse_schemas(value: object, field: str) -> list[Any]:
    """Parse one tool definition or a list of them into JSON schemas. Callables are returned unchanged."""
    if is_empty(parse_structure(value)) or (isinstance(value, str) and value.strip() in ("", "null")):
        return []
    return [_parse_schema(tool, field) for tool in _parse_list(value)]


def is_schema_list(value: object) -> bool:
    """Return whether `value` is a function schema or a list of them."""
    return all(_has_name(parse_structure(tool)) for tool in _parse_list(value))
