"""Rendering of one assistant turn, such that all of its content and none of its prompt is supervised."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dscompat.data.formats.messages import Messages
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.tokenization.chunked_tokenizer import count_common_prefix
from dscompat.data.tokenization.stop_tokens import TurnEndings
from dscompat.data.tokenization.template import (
    ANSWER_MARKER,
    PROBE_ASSISTANT_TURN,
    PROBE_TOOL_CALL_TURN,
    PROBE_USER_TURN,
    QUESTION_MARKER,
    REASONING_MARKER,
    ChatTemplate,
)
from dscompat.data.tokenization.turn_parts import END_THINK, REASONING_KEYS, THINK, TurnParts, remove_reasoning

_HEADER_CHARACTERS = 64  # searched at the end of a prompt
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")
_OPEN_THINK = re.compile(r"<think>\s*\Z")
_THINK_AT_END = re.compile(r"(<think>\s*(</think>\s*)?|</think>\s*)\Z")
_EMPTY_THINK_AT_START = re.compile(r"\A\s*(<think>)?\s*</think>\s*")


class RenderedAnswer(NamedTuple):
    """A rendered conversation that ends with an assistant turn."""

    text: str
    start: int  # character offset of the assistant turn
    is_restored: bool = False  # whether `text` differs from the chat template's rendering of the row

    @property
    def head(self) -> str:
        return self.text[: self.start]

    @property
    def body(self) -> str:
        return self.text[self.start :]


class AssistantTurnRenderer:
    """Renders assistant turns that follow one conversation history."""

    def __init__(
        self, template: ChatTemplate, turn_endings: TurnEndings, history: Messages, variables: Mapping[str, Any]
    ) -> None:
        self._template = template
        self._turn_endings = turn_endings
        self._history = history
        self._variables = variables
        self._prompt = (
            template.render(history, variables, add_generation_prompt=True)
            if history
            else self._render_initial_prompt()
        )

    def render(self, turn: dict[str, Any]) -> RenderedAnswer:
        """Return the template's rendering if it contains all of `turn`, or else the closest rendering that does."""
        parts = TurnParts.from_turn(turn)
        for variant_index, variant in enumerate(self._iter_turn_variants(turn, parts)):
            try:
                answer = self._render_with_template(variant)
            except InvalidFieldError:
                continue  # if the variant is not the cause, `_restore_turn` raises the same error
            if self._is_faithful(answer, variant, parts):
                return answer._replace(is_restored=True) if variant_index else answer

        answer = self._restore_turn(turn, parts)
        if missing := parts.find_missing_part(answer.body):
            raise InvalidFieldError(f"the chat template omits the answer's {missing}. See chat_template_path")
        return answer

    def get_trailing_prompt_whitespace(self, answer: RenderedAnswer) -> str:
        """Return the whitespace with which the generation prompt continues after the point where `answer` diverges."""
        suffix = self._prompt[answer.start :]
        return suffix[: len(suffix) - len(suffix.lstrip())]

    def _render_initial_prompt(self) -> str:
        """Render the generation prompt for an empty history, which transformers refuses to render."""
        probe_renderer = self._create_probe_renderer()
        answer = probe_renderer._render_with_template(PROBE_ASSISTANT_TURN)
        text = self._template.render([PROBE_ASSISTANT_TURN], self._variables)
        head = text.partition(ANSWER_MARKER)[0].removesuffix(answer.body.partition(ANSWER_MARKER)[0])
        return head + probe_renderer._prompt[answer.start :]

    def _iter_turn_variants(self, turn: dict[str, Any], parts: TurnParts) -> Iterator[dict[str, Any]]:
        yield turn
        if parts.reasoning and parts.inline_block:
            yield {**turn, "content": parts.text, "reasoning_content": parts.reasoning}
        elif parts.reasoning and self._find_native_reasoning_block() is None:
            yield remove_reasoning(turn, parts.think_block + parts.text)

    def _render_with_template(self, turn: dict[str, Any]) -> RenderedAnswer:
        prompt = self._prompt
        text = self._template.render([*self._history, turn], self._variables).removesuffix(
            self._turn_endings.trailing_header
        )
        start = self._find_prompt_end(text)
        if start == len(prompt):
            return RenderedAnswer(text, start)
        history_text = self._template.render(self._history, self._variables).rstrip()
        header = prompt[len(history_text) :] if prompt.startswith(history_text) else ""
        if prompt.startswith(history_text) and text.startswith(
            history_text
        ):  # only the header differs, e.g. by a <think> tag
            return RenderedAnswer(text, max(start, len(history_text)))

        # The template rewrites the prompt when an answer follows. Training must use the same prompt as generation.
        if self._history == [PROBE_USER_TURN]:
            answer = self._splice_after_question(text, header)
        else:
            probe_renderer = self._create_probe_renderer()
            probe_answer = probe_renderer._render_with_template(turn)
            head = prompt.removesuffix(probe_renderer._prompt[probe_answer.start :])
            answer = RenderedAnswer(head + probe_answer.body, len(head))
        return answer._replace(is_restored=answer.text != text)

    def _splice_after_question(self, text: str, header: str) -> RenderedAnswer:
        """Join the generation prompt with the part of `text` that follows the probe question."""
        if QUESTION_MARKER not in self._prompt or QUESTION_MARKER not in text:
            raise InvalidFieldError("the chat template omits the user's message. See chat_template_path")
        suffix = text.partition(QUESTION_MARKER)[2]
        if header.strip() and header in suffix:
            return RenderedAnswer(self._prompt + suffix.partition(header)[2], len(self._prompt))
        joined = self._prompt.partition(QUESTION_MARKER)[0] + QUESTION_MARKER + suffix
        return RenderedAnswer(joined, self._find_prompt_end(joined))

    def _find_prompt_end(self, text: str) -> int:
        start = count_common_prefix(self._prompt, text)
        if start == len(self._prompt):
            return start
        unfinished = _UNFINISHED_TAG.search(text, max(0, start - _HEADER_CHARACTERS), start)
        return unfinished.start() if unfinished else start

    def _create_probe_renderer(self) -> AssistantTurnRenderer:
        return AssistantTurnRenderer(self._template, self._turn_endings, [PROBE_USER_TURN], self._variables)

    def _is_faithful(self, answer: RenderedAnswer, variant: dict[str, Any], parts: TurnParts) -> bool:
        body = answer.body
        if parts.find_missing_part(body):
            return False
        if TurnParts.from_turn(variant).inline_block and not self._has_one_think_block(answer, variant["content"]):
            return False
        # A short text may occur in the rendering by coincidence, so removing it must also change the rendering.
        has_field = parts.reasoning and variant.get("reasoning_content")
        if has_field and self._has_same_rendering(remove_reasoning(variant, variant["content"]), answer):
            return False
        if parts.calls and variant["content"].strip():
            return not self._has_same_rendering({**variant, "content": ""}, answer)
        return True

    def _has_same_rendering(self, turn: dict[str, Any], answer: RenderedAnswer) -> bool:
        try:
            return self._render_with_template(turn).text == answer.text
        except InvalidFieldError:
            return False

    def _has_one_think_block(self, answer: RenderedAnswer, content: str) -> bool:
        """Detect the empty block that a template adds before inline reasoning if it reads only the reasoning field."""
        in_header = _match_suffix(_THINK_AT_END, answer.head)
        if (in_header + answer.body).count(END_THINK) != content.count(END_THINK):
            return False
        return THINK in in_header or not _match_suffix(_OPEN_THINK, self._prompt)

    def _restore_turn(self, turn: dict[str, Any], parts: TurnParts) -> RenderedAnswer:
        """Insert the turn's text and reasoning into the template's rendering of the delimiters and tool calls."""
        answer = self._insert_text(turn, parts)
        if not parts.has_reasoning:
            return answer

        native_block = self._find_native_reasoning_block()
        if native_block is not None:
            text = answer.head + native_block.replace(REASONING_MARKER, parts.reasoning) + answer.body
            return RenderedAnswer(text, max(answer.start, self._find_prompt_end(text)), is_restored=True)

        head = answer.head.removesuffix(_match_suffix(_THINK_AT_END, answer.head))
        body = _EMPTY_THINK_AT_START.sub("", answer.body)
        block = parts.think_block.lstrip()
        opening = _match_suffix(_OPEN_THINK, self._prompt)
        if opening:
            block_body = block.removeprefix(THINK)
            block = opening + (block_body.lstrip() if opening != THINK else block_body)
        elif not block.startswith(THINK):
            block = THINK + block
        return RenderedAnswer(head + block + body, len(head) + len(opening), is_restored=True)

    def _insert_text(self, turn: dict[str, Any], parts: TurnParts) -> RenderedAnswer:
        if not parts.text.strip():
            return self._render_with_template(remove_reasoning(turn, ""))
        answer = self._render_with_template(remove_reasoning(turn, ANSWER_MARKER))
        call_parts = TurnParts("", "", parts.calls)
        if ANSWER_MARKER in answer.body and not call_parts.find_missing_part(answer.body):
            return RenderedAnswer(
                answer.head + answer.body.replace(ANSWER_MARKER, parts.text), answer.start, is_restored=True
            )

        # The template renders either text or calls. One turn can have both if each starts right after the header.
        if parts.calls and self._render_with_template(PROBE_ASSISTANT_TURN).body.lstrip().startswith(ANSWER_MARKER):
            calls = self._render_with_template(remove_reasoning(turn, ""))
            return RenderedAnswer(f"{calls.head}{parts.text.strip()}\n{calls.body}", calls.start, is_restored=True)
        return answer._replace(text=answer.text.replace(ANSWER_MARKER, parts.text), is_restored=True)

    def _find_native_reasoning_block(self) -> str | None:
        """Return the reasoning block that the template renders before an answer, unless it uses <think> tags."""
        if not any(key in self._template.source for key in REASONING_KEYS):
            return None
        for turn in (
            PROBE_ASSISTANT_TURN,
            PROBE_TOOL_CALL_TURN,
        ):  # some templates render reasoning only in a turn with tool calls
            try:
                probe_renderer = self._create_probe_renderer()
                plain_answer = probe_renderer._render_with_template(turn)
                text_with_reasoning = probe_renderer._render_with_template(
                    {**turn, "reasoning_content": REASONING_MARKER}
                ).text
            except InvalidFieldError:
                continue
            is_insertion = text_with_reasoning.startswith(plain_answer.head) and text_with_reasoning.endswith(
                plain_answer.body
            )
            block = text_with_reasoning[plain_answer.start : len(text_with_reasoning) - len(plain_answer.body)]
            if is_insertion and REASONING_MARKER in block and END_THINK not in block:
                return block
        return None


def _match_suffix(pattern: re.Pattern[str], text: str) -> str:
    match = pattern.search(text[-_HEADER_CHARACTERS:])
    return match[0] if match else ""
