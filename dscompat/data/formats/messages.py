"""Conversion of conversations in any supported format to the messages of transformers' chat templates.

A message has `role` and `content`. An assistant message may also have `reasoning_content`, `tool_calls` and `weight`,
and a user message `images`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, TypeGuard

from dscompat._support.safe_text import quote_value
from dscompat.data.formats import row_images, tool_calls
from dscompat.data.formats.value_parsing import (
    UNSUPPORTED_MEDIA_REASON,
    InvalidFieldError,
    is_empty,
    is_null,
    parse_bool,
    parse_number,
    parse_structure,
    parse_text,
)

Message = dict[str, Any]
Messages = list[Message]

# The value of `DatasetSource.tags` that selects ms-swift's parsing rules.
SWIFT_TAGS = {"dialect": "ms-swift"}
_CALL = "tool_call"
_RESULT = "tool_response"
_ROLES = {
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "system": "system",
    "developer": "system",
    "tool": "tool",
    "ipython": "tool",
    "function": "tool",
    "function_call": _CALL,
    "tool_call": _CALL,
    "observation": _RESULT,
    "observations": _RESULT,
    "function_response": _RESULT,
    "tool_response": _RESULT,
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_KEYS = ("weight", "loss", "loss_scale", "loss_weight")
_CALL_KEYS = ("tool_calls", "function_call")
_TEXT_BLOCKS = ("text", "input_text", "output_text", "refusal")
_SERIALIZED_START = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_SERIALIZED_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")


def is_swift(tags: Mapping[str, str]) -> bool:
    return tags.get("dialect") == SWIFT_TAGS["dialect"]


def make_role_messages(role: str, value: object, field: str) -> Messages:
    """Return a list of one message with `role` and the text of `value`."""
    return [{"role": role, "content": parse_text(value, field)}]


def _find_role_key(turn: Message, tags: Mapping[str, str]) -> str | None:
    return next((key for key in (tags.get("role_tag"), "role", "from") if key in turn), None)


def _find_content_key(turn: Message, tags: Mapping[str, str]) -> str | None:
    return next((key for key in (tags.get("content_tag"), "content", "value", "refusal") if key in turn), None)


def _normalize_role(name: object, tags: Mapping[str, str]) -> str | None:
    for alias, role in _ROLES.items():
        if tags.get(f"{alias}_tag") == str(name):
            return role
    return _ROLES.get(str(name).strip().lower().replace("-", "_"))


def _pop_weight(turn: Message, field: str) -> float | None:
    weight = None
    for key in _WEIGHT_KEYS:
        if key not in turn:
            continue
        value = turn.pop(key)
        flag = parse_bool(value)
        factor = parse_number(value, f"{field}.{key}") if flag is None else float(flag)
        if factor < 0:
            raise InvalidFieldError(f"'{field}.{key}' must be 0 or more, not {factor:g}")
        weight = factor if weight is None else weight * factor
    return weight


def _parse_block_text(block: Message, field: str) -> str:
    keys = ("text", "value", block["type"], "thinking", "content")
    return parse_text(next((block[key] for key in keys if block.get(key) is not None), None), field)


def _is_block_list(value: object) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and all(isinstance(block, dict) and "type" in block for block in value)


def _parse_tool_result(value: object, field: str) -> str:
    """Convert a tool result, which may be any JSON value, to text."""
    if value and _is_block_list(value):
        if all(block["type"] in _TEXT_BLOCKS for block in value):
            return "".join(_parse_block_text(block, field) for block in value)
        if any(str(block["type"]).startswith(("image", "audio", "video")) for block in value):
            raise InvalidFieldError(f"'{field}' has content that is not text")
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return parse_text(value, field)


def _parse_blocks(blocks: list[object], message: Message, field: str) -> Messages:
    """Add the content `blocks` to `message`. Return the tool results, which Anthropic's format puts in user turns."""
    texts = []
    reasoning_parts = []
    results = []
    for raw_block in blocks:
        block = parse_structure(raw_block)
        block_type = block.get("type") if isinstance(block, dict) else None
        if block_type in _TEXT_BLOCKS:
            texts.append(_parse_block_text(block, field))
        elif block_type in row_images.BLOCK_TYPES:
            texts.append(row_images.TAG)
            message["images"] = [*message.get("images", ()), row_images.unwrap_image(block)]
        elif block_type in _REASONING_KEYS:
            reasoning_parts.append(_parse_block_text(block, field))
        elif block_type in ("tool_call", "tool_use"):
            message.setdefault("tool_calls", []).extend(tool_calls.parse_calls(block.get("value") or block, field))
        elif block_type == "tool_result":
            result = {"role": _RESULT, "content": _parse_tool_result(block.get("content") or "", field)}
            if block.get("tool_use_id"):
                result["tool_call_id"] = block["tool_use_id"]
            results.append(result)
        else:
            raise InvalidFieldError(f"'{field}' contains {quote_value(raw_block)}, but {UNSUPPORTED_MEDIA_REASON}")
    message["content"] = "".join(texts)
    if any(reasoning_parts):
        message["reasoning_content"] = message.get("reasoning_content", "") + "".join(reasoning_parts)
    return results


def _pop_assistant_parts(turn: Message, field: str) -> Message:
    parts: Message = {}
    for key in _REASONING_KEYS:
        reasoning = turn.pop(key, None)
        if not is_empty(reasoning):
            parts.setdefault("reasoning_content", parse_text(reasoning, f"{field}.{key}"))
    for key in _CALL_KEYS:
        calls = parse_structure(turn.pop(key, None))
        if not is_empty(calls):
            parts.setdefault("tool_calls", tool_calls.parse_calls(calls, f"{field}.{key}"))
    return parts


def _parse_turn(raw_turn: object, field: str, tags: Mapping[str, str]) -> Messages:
    """Parse one turn. Tool calls and results keep the roles `_CALL` and `_RESULT` until `_merge_turns`."""
    turn = parse_structure(raw_turn)
    if not isinstance(turn, dict):
        raise InvalidFieldError(f"'{field}' must be a message with a role and content, not {quote_value(raw_turn)}")
    turn = {key: value for key, value in turn.items() if not is_null(value)}
    if "assistant" in turn and ("human" in turn or "user" in turn):
        question = turn.get("human", turn.get("user"))
        return make_role_messages("user", question, field) + make_role_messages("assistant", turn["assistant"], field)

    role_key = _find_role_key(turn, tags)
    if role_key is None:
        raise InvalidFieldError(f"'{field}' has no role")
    role = _normalize_role(turn[role_key], tags)
    if role is None:
        raise InvalidFieldError(
            f"'{field}' has the role {quote_value(turn[role_key])}; expected one of {', '.join(_ROLES)}"
        )
    del turn[role_key]
    if images := row_images.parse_image_list(turn.pop("images", None)):
        turn["images"] = images

    weight = _pop_weight(turn, field)
    is_assistant = role in ("assistant", _CALL)
    parts = _pop_assistant_parts(turn, field) if is_assistant else {}
    content_key = _find_content_key(turn, tags)
    if content_key is None and not parts:
        raise InvalidFieldError(f"'{field}' has no content")
    content = turn.pop(content_key) if content_key else ""
    message = {"content": "", **turn, **parts, "role": role}
    if weight or (is_assistant and weight is not None):  # ignored on other turns, with a warning
        message["weight"] = weight

    if role == _CALL:
        if content or "tool_calls" not in message:
            message["content"], message["tool_calls"] = tool_calls.parse_text_and_calls(content, field)
    elif role in ("tool", _RESULT):
        message["content"] = _parse_tool_result(content, field)
    elif isinstance(content, list):
        results = _parse_blocks(content, message, field)
        if results:
            return [*results, message] if message["content"] else results
    else:
        message["content"] = parse_text(content, field)
    return [message]


def _is_continuation(previous: Message, message: Message, tags: Mapping[str, str]) -> bool:
    """Return whether both messages are one turn. ms-swift stores a turn's text and each call as separate messages."""
    if previous["role"] != "assistant":
        return False
    if message["role"] == _CALL:
        return True
    return message["role"] == "assistant" and is_swift(tags) and "tool_calls" not in previous


def _extend_turn(turn: Message, part: Message, field: str) -> None:
    # A call without a weight inherits the weight of the preceding call.
    default = turn.get("weight", 1.0) if "tool_calls" in turn else 1.0
    if part.get("weight", default) != turn.get("weight", 1.0):
        raise InvalidFieldError(f"'{field}' has different weights for the parts of one turn; they must be equal")
    for key in ("content", "reasoning_content", "tool_calls"):
        if key in part:
            turn[key] = turn[key] + part[key] if key in turn else part[key]


def _match_results(calls: list[Message], results: Messages) -> Messages:
    """Sort `results` in the order of `calls`, as most templates render no ids. Add the tool names, which some need."""
    call_ids = [str(call.get("id")) for call in calls]
    by_id = {str(result.get("tool_call_id")): result for result in results}
    if len(by_id) == len(results) == len(calls) and by_id.keys() == set(call_ids):
        results = [by_id[call_id] for call_id in call_ids]
    for index, result in enumerate(results):
        if result["role"] == _RESULT and len(results) == len(calls):
            result.setdefault("name", calls[index]["function"]["name"])
        result["role"] = "tool"
    return results


def _merge_turns(parts: Messages, field: str, tags: Mapping[str, str]) -> Messages:
    turns: Messages = []
    results: Messages = []

    def flush_results() -> None:
        calls = turns[-1].get("tool_calls") if turns else None
        turns.extend(_match_results(calls or [], results))
        results.clear()

    for part in parts:
        if part["role"] in ("tool", _RESULT):
            results.append(part)
            continue
        if results:
            flush_results()
        if turns and _is_continuation(turns[-1], part, tags):
            _extend_turn(turns[-1], part, field)
        else:
            turns.append({**part, "role": "assistant"} if part["role"] == _CALL else part)
    flush_results()
    return turns


def _convert_to_turn_list(value: object) -> object:
    if not isinstance(value, dict):
        return value
    # Older releases of `datasets` store a list of objects as an object of lists.
    lengths = {len(item) if isinstance(item, list) else None for item in value.values()}
    if len(lengths) == 1 and None not in lengths:
        return [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=True)]
    return [value]


def parse_conversation(value: object, field: str, tags: Mapping[str, str]) -> Messages:
    """Parse a list of turns into standard messages. `field` names the value in error messages."""
    turns = _convert_to_turn_list(parse_structure(value))
    if not isinstance(turns, list) or not turns:
        raise InvalidFieldError(f"'{field}' must be a list of messages, not {quote_value(value)}")
    parts = []
    for index, turn in enumerate(turns):
        parts += _parse_turn(turn, f"{field}[{index}]", tags)
    return _merge_turns(parts, field, tags)


def _is_turn(value: object, tags: Mapping[str, str]) -> bool:
    if not isinstance(value, dict):
        return False
    has_content = _find_content_key(value, tags) is not None or any(key in value for key in _CALL_KEYS)
    return has_content and _find_role_key(value, tags) is not None


def is_conversation(value: object, tags: Mapping[str, str]) -> bool:
    """Return whether a list or object consists of messages, as opposed to other JSON with a `role` key."""
    turns: list[Any] = value if isinstance(value, list) else [value]
    if not all(_is_turn(turn, tags) for turn in turns):
        return False
    return any(_normalize_role(turn[_find_role_key(turn, tags)], tags) for turn in turns)


def parse_serialized_conversation(text: str, field: str, tags: Mapping[str, str]) -> Messages | None:
    """Parse a conversation that is serialized in `text`. Return None for any other text."""
    value = parse_structure(text)
    if not isinstance(value, str):
        return parse_conversation(value, field, tags) if is_conversation(value, tags) else None
    is_quotation = re.search(r"\}\s*\]", text) and not text.rstrip().endswith("]")
    if _SERIALIZED_START.match(text) and _SERIALIZED_ROLE.search(text) and not is_quotation:
        raise InvalidFieldError(
            f"'{field}' starts like a serialized conversation, but is truncated or is not valid JSON"
        )
    return None


def parse_history(value: object, tags: Mapping[str, str]) -> Messages:
    """Parse a `history` column: a list of messages or of [question, answer] pairs."""
    exchanges = parse_structure(value)
    if isinstance(exchanges, list) and is_conversation(exchanges, tags):
        return parse_conversation(exchanges, "history", tags)
    pairs = [parse_structure(pair) for pair in exchanges] if isinstance(exchanges, list) else [None]
    turns = []
    for pair in pairs:
        if not isinstance(pair, list) or len(pair) != 2:
            raise InvalidFieldError("'history' must be a list of [question, answer] pairs")
        turns += make_role_messages("user", pair[0], "history") + make_role_messages("assistant", pair[1], "history")
    return turns
