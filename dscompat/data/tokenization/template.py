"""A tokenizer's chat template and the message format that it accepts.

Templates declare no capabilities, so these are detected by rendering short probe conversations of marker words.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import chain, product
from typing import TYPE_CHECKING, Any, NamedTuple

from dscompat.data.formats.messages import Messages
from dscompat.data.formats.row_images import TAG, collect_images
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.tokenization.control_tokens import list_added_tokens
from dscompat.data.tokenization.image_encoder import ImageEncoder
from dscompat.data.tokenization.turn_parts import END_THINK, REASONING_KEYS, THINK

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# For a base model whose tokenizer has no template.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
# Letters only, so that no template escapes or trims them.
QUESTION_MARKER = "zqxquestionxqz"
ANSWER_MARKER = "zqxanswerxqz"
FOLLOW_UP_MARKER = "zqxfollowupxqz"
REASONING_MARKER = "zqxreasoningxqz"
_FUNCTION_MARKER = "zqxfunctionxqz"
_ARGUMENT_MARKER = "zqxargumentxqz"

PROBE_USER_TURN = {"role": "user", "content": QUESTION_MARKER}
PROBE_ASSISTANT_TURN = {"role": "assistant", "content": ANSWER_MARKER}
PROBE_TOOL_CALL_TURN: dict[str, Any] = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"type": "function", "function": {"name": _FUNCTION_MARKER, "arguments": {"key": _ARGUMENT_MARKER}}}
    ],
}
PROBE_TOOL_RESULT_TURN = {"role": "tool", "content": FOLLOW_UP_MARKER}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}},
}


class MessageFormat(NamedTuple):
    """The deviations from transformers' standard message format that a template requires."""

    content_as_blocks: bool = False
    links_calls: bool = False  # whether a tool result must have the id and name of its call
    arguments_as_text: bool = False
    empty_as_none: bool = False  # whether the empty content of a turn with tool calls must be None


class ChatTemplate:
    """Renders conversations as text. `variables` are the template's inputs other than the messages, such as tools."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        default_variables: Mapping[str, Any],
        images: ImageEncoder | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._images = images
        self._default_variables = default_variables

    @property
    def source(self) -> str:
        return str(self.tokenizer.chat_template or PLAIN_TEMPLATE)

    def render(self, turns: Messages, variables: Mapping[str, Any], *, add_generation_prompt: bool = False) -> str:
        """Render `turns`, with each image expanded to its tokens."""
        if not turns:
            return ""
        if collect_images(turns):
            return self._render_with_images(turns, variables, add_generation_prompt)
        return self._apply_template(turns, self._message_format, variables, add_generation_prompt)

    def _render_with_images(self, turns: Messages, variables: Mapping[str, Any], add_generation_prompt: bool) -> str:
        if self._images is None:
            raise InvalidFieldError("the row has images, but the model accepts text only")
        placeholder = self._images.placeholder
        expansions = self._images.get_expansions(collect_images(turns))
        if not self._supports_images:
            turns = [_insert_placeholders(turn, placeholder) for turn in turns]
        first, *segments = self._apply_template(turns, self._message_format, variables, add_generation_prompt).split(
            placeholder
        )
        if len(segments) != len(expansions):
            raise InvalidFieldError(
                f"the row has {len(expansions)} images, but its text has {placeholder} {len(segments)} times"
            )
        return first + "".join(chain.from_iterable(zip(expansions, segments, strict=True)))

    @cached_property
    def _supports_images(self) -> bool:
        assert self._images is not None
        return self._images.placeholder in self.render_probe(
            {"role": "user", "content": TAG + QUESTION_MARKER, "images": [b""]}
        )

    def render_probe(self, *turns: dict[str, Any], add_generation_prompt: bool = False) -> str:
        """Render `turns` with the default variables. Return "" if the template rejects them."""
        return self._try_render(list(turns), self._message_format, add_generation_prompt)

    def resolve_variables(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the default template variables, updated with `overrides`."""
        variables = {**self._default_variables, **overrides}
        if "enable_thinking" in variables and self._uses_thinking_variable:
            variables.setdefault("thinking", variables["enable_thinking"])
        return variables

    def uses_variable(self, variable: str) -> bool:
        """Return whether the template's source refers to `variable`."""
        if variable == "enable_thinking" and self._uses_thinking_variable:
            return True
        return variable in self._identifiers

    @cached_property
    def _identifiers(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.source))

    @cached_property
    def multi_turn_probe(self) -> str:
        return self.render_probe(
            PROBE_USER_TURN,
            PROBE_ASSISTANT_TURN,
            {"role": "user", "content": FOLLOW_UP_MARKER},
            add_generation_prompt=True,
        )

    @cached_property
    def turn_tokens(self) -> frozenset[str]:
        """The added tokens that open or close a turn or a text."""
        with_system = self.render_probe(
            {"role": "system", "content": FOLLOW_UP_MARKER}, PROBE_USER_TURN, PROBE_ASSISTANT_TURN
        )
        boundary_tokens = filter(None, (self.tokenizer.bos_token, self.tokenizer.eos_token))
        tokens = list_added_tokens(self.tokenizer, [self.multi_turn_probe, with_system, *boundary_tokens])
        return frozenset(tokens - {THINK, END_THINK})

    @cached_property
    def control_tokens(self) -> frozenset[str]:
        """The tokens to escape in a tool result: special tokens, and the delimiters of turns, calls and results."""
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        tool_tokens = list_added_tokens(
            self.tokenizer,
            [
                self.render_probe(
                    PROBE_USER_TURN, PROBE_TOOL_CALL_TURN, PROBE_TOOL_RESULT_TURN, add_generation_prompt=True
                )
            ],
        )
        return self.turn_tokens | special | tool_tokens

    @cached_property
    def supports_tool_calls(self) -> bool:
        return _ARGUMENT_MARKER in self.render_probe(PROBE_USER_TURN, PROBE_TOOL_CALL_TURN)

    @cached_property
    def supports_tool_results(self) -> bool:
        call = PROBE_TOOL_CALL_TURN if self.supports_tool_calls else PROBE_ASSISTANT_TURN
        return FOLLOW_UP_MARKER in self.render_probe(
            PROBE_USER_TURN, call, PROBE_TOOL_RESULT_TURN, add_generation_prompt=True
        )

    @cached_property
    def supports_tools(self) -> bool:
        return self.uses_variable("tools") or isinstance(self.tokenizer.chat_template, dict)

    @cached_property
    def supports_system_message(self) -> bool:
        return FOLLOW_UP_MARKER in self.render_probe(
            {"role": "system", "content": FOLLOW_UP_MARKER}, PROBE_USER_TURN, add_generation_prompt=True
        )

    @cached_property
    def supports_mid_conversation_system_message(self) -> bool:
        turns = [
            PROBE_USER_TURN,
            PROBE_ASSISTANT_TURN,
            {"role": "system", "content": FOLLOW_UP_MARKER},
            PROBE_USER_TURN,
        ]
        return FOLLOW_UP_MARKER in self.render_probe(*turns, add_generation_prompt=True)

    @cached_property
    def _uses_thinking_variable(self) -> bool:
        """Whether the template uses `thinking` instead of `enable_thinking`, as DeepSeek-V3.1 does."""
        return "enable_thinking" not in self.source and re.search(r"(?<![\w.])thinking is ", self.source) is not None

    @cached_property
    def _message_format(self) -> MessageFormat:
        exchange = [PROBE_USER_TURN, PROBE_ASSISTANT_TURN]
        reads_text = QUESTION_MARKER in self._try_render(exchange, MessageFormat())
        as_blocks = not reads_text and QUESTION_MARKER in self._try_render(
            exchange, MessageFormat(content_as_blocks=True)
        )
        for needs_result in (True, False):
            for choices in product((False, True), repeat=3):
                message_format = MessageFormat(as_blocks, *choices)
                turns: Messages = (
                    [PROBE_USER_TURN, PROBE_TOOL_CALL_TURN, PROBE_TOOL_RESULT_TURN]
                    if needs_result
                    else [PROBE_USER_TURN, PROBE_TOOL_CALL_TURN]
                )
                if _ARGUMENT_MARKER in self._try_render(turns, message_format):
                    return message_format
        return MessageFormat(as_blocks)

    def _try_render(self, turns: Messages, message_format: MessageFormat, add_generation_prompt: bool = False) -> str:
        variables = self.resolve_variables({})
        if any("tool_calls" in turn for turn in turns):
            variables["tools"] = [_PROBE_TOOL]  # a tokenizer may have another template for conversations with tools
        for system_turns in ([], [{"role": "system", "content": "Help."}]):  # some templates require a system message
            try:
                return self._apply_template(system_turns + turns, message_format, variables, add_generation_prompt)
            except InvalidFieldError:
                if turns[0]["role"] == "system":
                    break
        return ""

    def _apply_template(
        self, turns: Messages, message_format: MessageFormat, variables: Mapping[str, Any], add_generation_prompt: bool
    ) -> str:
        if message_format.links_calls:
            turns = _link_tool_calls(turns)
        try:
            text: str = self.tokenizer.apply_chat_template(
                [_format_turn(turn, message_format) for turn in turns],
                chat_template=None if self.tokenizer.chat_template else PLAIN_TEMPLATE,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is third-party code
            raise InvalidFieldError(f"the chat template rejected the conversation: {error}") from None
        return text


def _format_turn(turn: dict[str, Any], message_format: MessageFormat) -> dict[str, Any]:
    turn = dict(turn)
    if turn.get("reasoning_content"):
        turn.update(dict.fromkeys(REASONING_KEYS, turn["reasoning_content"]))
    if turn.get("tool_calls") and message_format.arguments_as_text:
        turn["tool_calls"] = [_serialize_arguments(call) for call in turn["tool_calls"]]
    if turn.get("tool_calls") and message_format.empty_as_none and not turn["content"]:
        turn["content"] = None
    elif turn.pop("images", None):
        parts = filter(None, re.split(f"({TAG})", turn["content"]))
        turn["content"] = [{"type": "image"} if part == TAG else {"type": "text", "text": part} for part in parts]
    elif message_format.content_as_blocks:
        turn["content"] = [{"type": "text", "text": turn["content"]}]
    return turn


def _insert_placeholders(turn: dict[str, Any], placeholder: str) -> dict[str, Any]:
    """Replace the image tags in `turn` with `placeholder`, for a template that supports only text."""
    turn = dict(turn)
    return turn | {"content": turn["content"].replace(TAG, placeholder)} if turn.pop("images", None) else turn


def _serialize_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _link_tool_calls(turns: Messages) -> Messages:
    """Add the missing id of each tool call, and the missing call id and name of each tool result."""
    linked = []
    unanswered: list[dict[str, Any]] = []
    call_count = 0
    for turn in turns:
        if turn.get("tool_calls"):
            # Mistral's templates require ids of nine characters.
            unanswered = [
                {"id": f"call{call_count + offset:05}", **call} for offset, call in enumerate(turn["tool_calls"])
            ]
            call_count += len(unanswered)
            turn = {**turn, "tool_calls": list(unanswered)}
        elif turn["role"] == "tool" and unanswered:
            matching_calls = [call for call in unanswered if call["id"] == turn.get("tool_call_id")]
            call = (matching_calls or unanswered)[0]
            unanswered.remove(call)
            turn = {"tool_call_id": call["id"], "name": call["function"]["name"], **turn}
        linked.append(turn)
    return linked
