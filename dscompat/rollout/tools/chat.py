"""Conversion of generated tokens to tool calls, and of tool results to tokens."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from dscompat._support.errors import ModelError, RolloutError
from dscompat._support.safe_text import get_first_line
from dscompat.data.formats import tool_calls
from dscompat.data.formats.messages import Messages
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.tokenization.assistant_turn import AssistantTurnRenderer
from dscompat.data.tokenization.control_tokens import encode_text, escape_tokens
from dscompat.data.tokenization.encoder import Encoder
from dscompat.data.tokenization.template import (
    ANSWER_MARKER,
    FOLLOW_UP_MARKER,
    PROBE_ASSISTANT_TURN,
    PROBE_USER_TURN,
    REASONING_MARKER,
)
from dscompat.data.tokenization.turn_parts import END_THINK, REASONING_KEYS, TurnParts
from dscompat.rollout.tools.call_syntax import (
    KEY_MARKER,
    NAME_MARKER,
    SECOND_NAME_MARKER,
    VALUE_MARKER,
    CallParser,
    ToolCall,
    make_call,
)

_LAST_VALUE_MARKER = "zqxlastxqz"
# A call with each type of value. Rendering and parsing it must reproduce it.
_PROBE_CALL = make_call("look_up", city="New York", code="75001", days=3, exact=True, hours=[9, 12])
_PROBE_TYPES = {"city": "string", "code": "string", "days": "integer", "exact": "boolean", "hours": "array"}
_PROBE_PROPERTIES = {key: {"type": type_name, "description": "A value."} for key, type_name in _PROBE_TYPES.items()}
_PROBE_PARAMETERS = {"type": "object", "properties": _PROBE_PROPERTIES, "required": list(_PROBE_TYPES)}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": "look_up", "description": "A tool.", "parameters": _PROBE_PARAMETERS}}
]


def _make_template_error(reason: str) -> ModelError:
    return ModelError(
        f"Tools cannot be used, because {reason}. "
        "Set 'chat_template_path' to a template with tool calls, such as Qwen's, or use a model that has one."
    )


def _build_call_message(functions: list[ToolCall], text: str = "") -> dict[str, Any]:
    calls = [{"type": "function", "function": call} for call in functions]
    return {"role": "assistant", "content": text, "tool_calls": calls}


class ToolChat:
    """Parses calls and encodes results in the chat template's format. Rejects a template that it cannot parse."""

    def __init__(self, encoder: Encoder) -> None:
        self._tokenizer = encoder.tokenizer
        self._template = template = encoder.template
        if not template.supports_tool_calls:
            raise _make_template_error("the chat template does not write tool calls")
        if not template.supports_tool_results:
            raise _make_template_error("the chat template does not render tool results")
        self._ends = encoder.turn_endings
        self._control_tokens = template.control_tokens
        self._end_of_calls = self._ends.stop_words[-1] if self._ends.stop_words else self._tokenizer.eos_token
        self._variables = template.resolve_variables({"tools": _PROBE_TOOLS})
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._control_words = {*special, *self._ends.stop_words} - {""}
        sorted_control_words = sorted(self._control_words, key=len, reverse=True)
        self._control_word_pattern = re.compile("|".join(map(re.escape, sorted_control_words)) or "(?!)")

        self._parser = CallParser.from_template(self._render_calls)
        self._supports_parallel_calls = SECOND_NAME_MARKER in self._render_calls(
            [make_call(NAME_MARKER), make_call(SECOND_NAME_MARKER)], ""
        )
        self._answer_opening = (
            self._render_turn(PROBE_ASSISTANT_TURN).partition(ANSWER_MARKER)[0].rpartition(END_THINK)[2].strip()
        )
        self._reasoning_markers = self._find_reasoning_markers()
        # transformers can parse with the tokenizer's response_template, which may not match a replaced chat template.
        self._uses_response_template = getattr(self._tokenizer, "response_template", None) is not None
        if self._uses_response_template and not self._can_parse_probe():
            self._uses_response_template = False
        if not self._uses_response_template and not self._can_parse_probe():
            raise _make_template_error(
                "the chat template's tool calls cannot be parsed, and no response_template parses them"
            )
        self._check_result_rendering()

    def parse_reply(self, reply: list[int], prefix_ids: list[int], schemas: list[dict[str, Any]]) -> dict[str, Any]:
        """Parse `reply` into a message. `prefix_ids` is the model's entire input. A malformed call remains text."""
        parsed = (
            self._parse_with_response_template(reply, prefix_ids, schemas) if self._uses_response_template else None
        )
        reasoning, text, functions = parsed or self._parse_with_chat_template(reply, schemas)
        message: dict[str, Any] = {"role": "assistant", "content": self._control_word_pattern.sub("", text).strip()}
        if reasoning.strip():
            message["reasoning_content"] = self._control_word_pattern.sub("", reasoning).strip()
        if functions:
            message["tool_calls"] = _build_call_message(functions if self._supports_parallel_calls else functions[:1])[
                "tool_calls"
            ]
        return message

    def encode_results(self, reply: list[int], results: Messages, variables: dict[str, Any]) -> list[int]:
        """Encode all tokens between a `reply` that has tool calls and the model's next turn."""
        try:
            return self._encode_continuation(
                reply, self._render_results(escape_tokens(results, self._control_tokens), variables)
            )
        except InvalidFieldError as error:
            raise RolloutError(f"A tool's result cannot be encoded for the model: {error}.") from None

    def _encode_continuation(self, reply: list[int], text: str) -> list[int]:
        # The model has written the end of its turn, unless another stop word came first.
        for end in (self._end_of_calls, self._decode(reply[-1:])):
            was_sampled = self._decode(reply[-len(end.encode()) - 1 :]).endswith(end)
            if was_sampled and end in self._control_words and text.lstrip().startswith(end):
                # Encoded after that token, since some tokenizers add a space at the start of a text.
                ids = self._encode(text.lstrip())
                return ids[1:] if ids[0] == reply[-1] else self._encode(text.partition(end)[2])
        return self._encode(text)

    def _parse_with_response_template(
        self, reply: list[int], prefix_ids: list[int], schemas: list[dict[str, Any]]
    ) -> tuple[str, str, list[ToolCall]]:
        try:
            message = self._tokenizer.parse_response(reply, prefix=prefix_ids, tools=schemas)
            calls = tool_calls.parse_calls(message.get("tool_calls") or [], "a call")
            functions = json.loads(json.dumps([call["function"] for call in calls]))
        except Exception:  # transformers' parsers raise arbitrary exceptions on malformed output
            return "", self._decode(reply), []
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
        return str(reasoning), str(message.get("content") or ""), functions

    def _parse_with_chat_template(
        self, reply: list[int], schemas: list[dict[str, Any]]
    ) -> tuple[str, str, list[ToolCall]]:
        reasoning, text = self._split_reasoning(self._strip_end_of_turn(self._decode(reply)))
        text, functions = self._parser.extract_calls(text, schemas) if self._parser else (text, [])
        return reasoning, text.lstrip().removeprefix(self._answer_opening), functions

    def _split_reasoning(self, text: str) -> tuple[str, str]:
        """Split `text` into reasoning and content, so that a call inside the reasoning is not executed."""
        if END_THINK in text:
            parts = TurnParts.from_turn({"content": text})
            return parts.reasoning, parts.text
        opening, closing, needs_opening = self._reasoning_markers
        if closing and closing in text and (not needs_opening or text.lstrip().startswith(opening)):
            reasoning, _, rest = text.lstrip().removeprefix(opening).partition(closing)
            return reasoning, rest
        return "", text

    def _find_reasoning_markers(self) -> tuple[str, str, bool]:
        """Return the reasoning's opening and closing markers, and whether the latter also closes other parts of a turn.

        The opening marker may be part of the prompt.
        """
        turn = self._render_turn({**PROBE_ASSISTANT_TURN, "reasoning_content": REASONING_MARKER}, enable_thinking=True)
        opening, _, rest = turn.partition(REASONING_MARKER)
        closing = rest.partition(ANSWER_MARKER)[0].strip().removesuffix(self._answer_opening).strip()
        after_text = self._render_calls([make_call(NAME_MARKER)], ANSWER_MARKER).partition(ANSWER_MARKER)[2]
        after_call = self._render_calls([make_call(NAME_MARKER), make_call(SECOND_NAME_MARKER)], "").partition(
            NAME_MARKER
        )[2]
        return opening.strip(), closing, closing in after_text + after_call

    def _render_turn(self, turn: dict[str, Any], **variables: object) -> str:
        """Render `turn` as the model would write it, without the end-of-turn token. Return "" if that fails."""
        with suppress(InvalidFieldError):
            answer = AssistantTurnRenderer(
                self._template, self._ends, [PROBE_USER_TURN], self._variables | variables
            ).render(turn)
            return self._strip_end_of_turn(answer.body)
        return ""

    def _render_calls(self, functions: list[ToolCall], text: str) -> str:
        return self._render_turn(_build_call_message(functions, text))

    def _strip_end_of_turn(self, text: str) -> str:
        for word in (*self._ends.stop_words, self._tokenizer.eos_token):
            if word and text.rstrip().endswith(word):
                return self._strip_end_of_turn(text.rstrip().removesuffix(word))
        return text

    def _render_results(self, results: Messages, variables: dict[str, Any]) -> str:
        """Render from the end of the calling turn. Its calls are placeholders, because templates rewrite past turns."""
        values = [VALUE_MARKER] * (len(results) - 1) + [_LAST_VALUE_MARKER]
        names = [result["name"] for result in results]
        turn = _build_call_message(
            [make_call(name, **{KEY_MARKER: value}) for name, value in zip(names, values, strict=True)]
        )
        ids = [f"call{index:05}" for index in range(len(results))]  # Mistral's templates require nine characters
        turn["tool_calls"] = [{"id": id_, **call} for id_, call in zip(ids, turn["tool_calls"], strict=True)]
        linked_results = [{"tool_call_id": id_, **result} for id_, result in zip(ids, results, strict=True)]

        call_text = self._template.render([PROBE_USER_TURN, turn], variables).removesuffix(self._ends.trailing_header)
        result_text = self._template.render(
            [PROBE_USER_TURN, turn, *linked_results], variables, add_generation_prompt=True
        )
        closing = call_text.partition(_LAST_VALUE_MARKER)[2].partition(self._end_of_calls)[0].rstrip()
        rest = result_text.partition(_LAST_VALUE_MARKER)[2]
        if not rest or not rest.startswith(closing):
            raise InvalidFieldError("the chat template ends a call differently when a result follows")
        return rest.removeprefix(closing)

    def _can_parse_probe(self) -> bool:
        prefix_ids = self._encode(self._template.render_probe(PROBE_USER_TURN, add_generation_prompt=True))
        reply = self._encode(self._render_calls([_PROBE_CALL], "") + self._end_of_calls)
        return bool(
            self.parse_reply(reply, prefix_ids, _PROBE_TOOLS).get("tool_calls")
            == _build_call_message([_PROBE_CALL])["tool_calls"]
        )

    def _check_result_rendering(self) -> None:
        try:
            text = self._render_results(
                [{"role": "tool", "name": "look_up", "content": FOLLOW_UP_MARKER}], self._variables
            )
        except InvalidFieldError as error:
            raise _make_template_error(get_first_line(error)) from None
        if FOLLOW_UP_MARKER not in text:
            raise _make_template_error("the chat template does not put a tool's result after its call")

    def _encode(self, text: str) -> list[int]:
        return encode_text(self._tokenizer, text)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
