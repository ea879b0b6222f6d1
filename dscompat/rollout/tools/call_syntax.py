"""Parsers for tool calls, derived from a chat template.

No model is special-cased. The template renders calls that consist of marker words, and the text between the markers
becomes the grammar. Arguments are either one JSON object, or key-value pairs with template-specific delimiters.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from dscompat.data.formats import tool_calls
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.tokenization.chunked_tokenizer import count_common_prefix

ToolCall = dict[str, Any]  # has the keys `name` and `arguments`
# Renders a turn from its calls and content, without the end-of-turn token. Returns "" if the template rejects it.
TurnRenderer = Callable[[list[ToolCall], str], str]

NAME_MARKER = "zqxfirstxqz"
SECOND_NAME_MARKER = "zqxsecondxqz"
KEY_MARKER = "zqxkeyaxqz"
VALUE_MARKER = "zqxvaluexqz"
_SECOND_KEY_MARKER = "zqxkeybxqz"
_TEXT_MARKER = "zqxtextxqz"
_NUMBER_MARKER = 9081726354
_IDENTIFIER_PATTERN = r"[\w.\-]+"
_JSON_DECODER = json.JSONDecoder(strict=False)  # models write line breaks into strings
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def make_call(name: str, **arguments: object) -> ToolCall:
    return {"name": name, "arguments": arguments}


def _build_pattern(fragment: str) -> str:
    """Build a regex for template text that allows any whitespace, and any tool name in place of a marker name."""
    pieces = [re.escape(piece) for piece in re.split(r"\s+|(?<=>)(?=<)", fragment.strip())]
    return re.sub(f"{NAME_MARKER}|{SECOND_NAME_MARKER}", lambda _: _IDENTIFIER_PATTERN, r"\s*".join(pieces))


def _extract_between(text: str, first: str, second: str) -> str:
    """Return the text from the last `first` to the last `second`, or to the end if `second` is empty."""
    rest = text.rpartition(first)[2]
    return rest.rpartition(second)[0] if second else rest


def _find_call_opening(render: TurnRenderer, find_call_start: Callable[[str], int]) -> str:
    """Return the text that precedes a turn's first call, whether or not the turn also has content."""
    turns = [render([make_call(NAME_MARKER, **{KEY_MARKER: VALUE_MARKER})], text) for text in ("", _TEXT_MARKER)]
    heads = [turn[: find_call_start(turn)].rpartition(_TEXT_MARKER)[2] for turn in turns if KEY_MARKER in turn]
    suffix_length = count_common_prefix(heads[0][::-1], heads[-1][::-1]) if heads else 0
    return heads[0][-suffix_length:] if suffix_length else ""


class CallParser:
    """The parser for one template's tool calls."""

    _opening: re.Pattern[str]

    @staticmethod
    def from_template(render: TurnRenderer) -> CallParser | None:
        """Derive the parser from a template's output, or return None if it omits the name or the arguments."""
        turn = render([make_call(NAME_MARKER, **{KEY_MARKER: VALUE_MARKER})], "")
        if not 0 <= turn.find(NAME_MARKER) < len(turn) or not 0 <= turn.find(KEY_MARKER) < turn.find(VALUE_MARKER):
            return None
        return _JsonCallParser(render) if _find_json_span(turn) else _KeyValueCallParser(render)

    def extract_calls(self, text: str, schemas: list[dict[str, Any]]) -> tuple[str, list[ToolCall]]:
        """Return the text outside the calls, and the calls. A malformed call remains text."""
        parameters = {schema["function"]["name"]: schema["function"].get("parameters") or {} for schema in schemas}
        calls: list[ToolCall] = []
        content = ""
        consumed = position = 0
        while opening := self._opening.search(text, position):
            parsed_calls, end = self._parse_calls(text, opening, parameters)
            position = end if parsed_calls else opening.start() + 1
            if parsed_calls:
                calls += parsed_calls
                content += text[consumed : opening.start()]
                consumed = end
        return content + text[consumed:], calls

    def _parse_calls(self, text: str, opening: re.Match[str], parameters: dict[str, Any]) -> tuple[list[ToolCall], int]:
        """Parse the consecutive calls that start at `opening`, and return them with their end position."""
        raise NotImplementedError


def _find_json_span(turn: str) -> tuple[int, int] | None:
    """Return the span of the outermost JSON object that contains the first call's arguments."""
    position = turn.find(KEY_MARKER)
    for brace in re.finditer(r"\{", turn[:position]):
        with suppress(ValueError):
            end = _JSON_DECODER.raw_decode(turn, brace.start())[1]
            if end > position:
                return brace.start(), end
    return None


class _JsonCallParser(CallParser):
    """The parser for `{"name": "add", "arguments": {"a": 1}}`, or for a name followed by `{"a": 1}`."""

    def __init__(self, render: TurnRenderer) -> None:
        first_call = make_call(NAME_MARKER, **{KEY_MARKER: VALUE_MARKER})
        single_call_turn = render([first_call], "")
        start, end = _find_json_span(single_call_turn) or (0, 0)
        self._has_name_inside = NAME_MARKER in single_call_turn[start:end]
        opening = _find_call_opening(render, self._find_call_start)
        # Without an opening marker, a call differs from other JSON only in having both a name and arguments.
        self._is_unmarked = self._has_name_inside and not opening.strip()
        # Some models, such as gpt-oss, vary the text between the name and the arguments.
        head = r"\s*(?=\{)" if self._has_name_inside else rf"\s*(?P<name>{_IDENTIFIER_PATTERN})[^{{]{{0,80}}(?=\{{)"
        self._opening = re.compile(_build_pattern(opening) + head)

        endings = [single_call_turn[end:]]
        self._next_call: re.Pattern[str] | None = None
        double_call_turn = render([first_call, make_call(NAME_MARKER, **{KEY_MARKER: VALUE_MARKER})], "")
        if double_call_turn.count(KEY_MARKER) == 2:
            rest = double_call_turn[(_find_json_span(double_call_turn) or (0, 0))[1] :]
            self._next_call = re.compile(r"\s*" + _build_pattern(rest[: self._find_call_start(rest)]) + head)
            endings.insert(0, rest[(_find_json_span(rest) or (0, 0))[1] :])
        self._ending = re.compile(r"\s*(?:" + "|".join(map(_build_pattern, endings)) + "|)")

    def _find_call_start(self, turn: str) -> int:
        start = (_find_json_span(turn) or (0, 0))[0]
        return start if self._has_name_inside else turn.rfind(NAME_MARKER, 0, start)

    def _parse_calls(self, text: str, opening: re.Match[str], parameters: dict[str, Any]) -> tuple[list[ToolCall], int]:
        calls = []
        end = 0
        head: re.Match[str] | None = opening
        while head:
            try:
                value, stop = _JSON_DECODER.raw_decode(text, head.end())
                calls.append(self._parse_call(value) if self._has_name_inside else _build_call(head["name"], value))
            except (InvalidFieldError, *_PARSE_ERRORS):
                break
            end = stop
            head = self._next_call.match(text, end) if self._next_call else None
        ending = self._ending.match(text, end)
        return calls, ending.end() if ending else end

    def _parse_call(self, value: dict[str, Any]) -> ToolCall:
        if self._is_unmarked and value.keys().isdisjoint(("arguments", "parameters")):
            raise InvalidFieldError("it has no arguments")
        call: ToolCall = tool_calls.parse_calls(value, "a call")[0]["function"]
        return call


def _build_call(name: str, arguments: dict[str, object]) -> ToolCall:
    return {"name": name, "arguments": arguments}


class _ValueFormat(NamedTuple):
    """The delimiters that a template writes around one type of value."""

    opening: str  # after the key
    closing: str
    terminator: re.Pattern[str]


class _KeyValueCallParser(CallParser):
    """The parser for `<function=add><parameter=a>1</parameter></function>`, `add(a=1)` and similar formats."""

    def __init__(self, render: TurnRenderer) -> None:
        self._render = render
        openings = [
            _extract_between(self._render_turn({KEY_MARKER: value}), KEY_MARKER, str(value))
            for value in (VALUE_MARKER, _NUMBER_MARKER)
        ]
        self._key = rf"\s*(?P<key>{_IDENTIFIER_PATTERN})(?=\s*(?:{'|'.join(map(_build_pattern, openings))}))"
        self._opening = re.compile(
            _build_pattern(_find_call_opening(render, lambda turn: turn.rfind(NAME_MARKER)))
            + rf"\s*(?P<name>{_IDENTIFIER_PATTERN})"
        )
        self._after_name = self._build_terminator_pattern({}, NAME_MARKER)
        self._literal_format = self._build_value_format(_NUMBER_MARKER, openings[1])
        self._string_format = self._build_value_format(VALUE_MARKER, openings[0])
        self._quotes_strings = openings[0] != openings[1]
        self._quote = openings[0].removeprefix(openings[1]) if openings[0].startswith(openings[1]) else ""
        # If the template escapes strings, they are parsed as literals like any other value.
        self._escapes_strings = "a\nb" not in self._render_turn({KEY_MARKER: "a\nb"})

    def _render_turn(self, arguments: dict[str, object], *extra_calls: ToolCall) -> str:
        return self._render([_build_call(NAME_MARKER, arguments), *extra_calls], "")

    def _build_value_format(self, value: object, opening: str) -> _ValueFormat:
        closing = _extract_between(self._render_turn({KEY_MARKER: value}), str(value), "")
        return _ValueFormat(opening, closing, self._build_terminator_pattern({KEY_MARKER: value}, str(value)))

    def _build_terminator_pattern(self, arguments: dict[str, object], last_marker: str) -> re.Pattern[str]:
        """Build a regex for what may follow a name or a value: a key, another call, or the end of the calls."""
        next_key_turn = self._render_turn({**arguments, _SECOND_KEY_MARKER: _TEXT_MARKER})
        terminators = [_build_pattern(_extract_between(next_key_turn, last_marker, _SECOND_KEY_MARKER)) + self._key]
        next_call_turn = self._render_turn(arguments, make_call(SECOND_NAME_MARKER))
        if SECOND_NAME_MARKER in next_call_turn:
            terminators.append(
                _build_pattern(_extract_between(next_call_turn, last_marker, SECOND_NAME_MARKER))
                + rf"\s*(?P<name>{_IDENTIFIER_PATTERN})"
            )
        terminators.append(_build_pattern(_extract_between(self._render_turn(arguments), last_marker, "")) or r"\Z")
        return re.compile("|".join(terminators))

    def _parse_calls(self, text: str, opening: re.Match[str], parameters: dict[str, Any]) -> tuple[list[ToolCall], int]:
        calls: list[ToolCall] = []
        end = 0
        match: re.Match[str] | None = opening
        while match and (name := match.groupdict().get("name")):
            arguments = {}
            properties = parameters.get(name, {}).get("properties") or {}
            match = self._after_name.match(text, _skip_whitespace(text, match.end()))
            while match and (key := match["key"]):
                arguments[key], match = self._parse_value(text, match.end(), properties.get(key) or {})
            if match:
                calls.append(_build_call(name, arguments))
                end = match.end()
        return calls, end

    def _parse_value(self, text: str, position: int, schema: dict[str, Any]) -> tuple[object, re.Match[str] | None]:
        """Parse the value after a key, and return it with the match of its terminator."""
        if not self._escapes_strings and (self._quotes_strings or _allows_string(schema)):
            raw, terminator_match = next(self._iter_candidates(self._string_format, text, position), ("", None))
            if terminator_match:
                is_null = not self._quotes_strings and schema.get("nullable") and raw in ("null", "None")
                return None if is_null else raw, terminator_match
        candidates = []
        for raw, terminator_match in self._iter_candidates(
            self._literal_format, text, position
        ):  # a list or a string may hold a separator
            candidates.append((raw, terminator_match))
            with suppress(*_PARSE_ERRORS):
                return _parse_literal(raw, self._quote), terminator_match
            if not self._quotes_strings:
                break
        return candidates[0] if candidates else (None, None)

    def _iter_candidates(
        self, value_format: _ValueFormat, text: str, position: int
    ) -> Iterator[tuple[str, re.Match[str]]]:
        opening = re.compile(r"\s*" + _build_pattern(value_format.opening)).match(text, position)
        if not opening:
            return
        space_before = value_format.opening[len(value_format.opening.rstrip()) :]
        space_after = value_format.closing[: _skip_whitespace(value_format.closing, 0)]
        for terminator_match in value_format.terminator.finditer(text, opening.end()):
            yield (
                text[opening.end() : terminator_match.start()].removeprefix(space_before).removesuffix(space_after),
                terminator_match,
            )


def _skip_whitespace(text: str, position: int) -> int:
    return len(text) - len(text[position:].lstrip())


def _allows_string(schema: dict[str, Any]) -> bool:
    """Return whether `schema` allows a string. Only the schema separates 7 from "7" if a template writes both alike."""
    declared_type = schema.get("type")
    types = declared_type if isinstance(declared_type, list) else [declared_type]
    return "string" in types or any(map(_allows_string, schema.get("anyOf", ())))


class _JsonConstantTransformer(ast.NodeTransformer):
    """Converts true, false and null to constants, because templates mix JSON and Python literals."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def _parse_literal(text: str, quote: str) -> object:
    """Parse a JSON or Python literal. A template with a custom `quote` token, such as Gemma's, leaves keys unquoted."""
    if len(quote) > 1:
        parts = text.split(quote)
        parts[1::2] = map(json.dumps, parts[1::2])
        parts[::2] = [re.sub(rf"([{{,]\s*)({_IDENTIFIER_PATTERN}):", r'\1"\2":', part) for part in parts[::2]]
        text = "".join(parts)
    with suppress(ValueError):
        return _JSON_DECODER.decode(text)
    value = ast.literal_eval(_JsonConstantTransformer().visit(ast.parse(text.strip(), mode="eval")))
    return json.loads(json.dumps(value))
