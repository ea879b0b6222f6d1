"""Rendering of a conversation as one text with supervised spans."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from dscompat.data.formats.messages import Messages
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.tokenization.assistant_turn import AssistantTurnRenderer
from dscompat.data.tokenization.stop_tokens import TurnEndings
from dscompat.data.tokenization.template import ChatTemplate


class Span(NamedTuple):
    """The range of one supervised turn, in characters or in tokens."""

    start: int
    stop: int
    weight: float = 1.0
    prompt_ending: str = ""  # the generation prompt after `start`, which may merge with the previous token


class Rendering(NamedTuple):
    """A rendered conversation and the character spans of its supervised turns."""

    text: str
    spans: list[Span]


def get_turn_weight(turn: dict[str, Any]) -> float:
    """Return the loss weight of `turn`, which is 0 if it is not supervised."""
    if turn["role"] != "assistant" or turn.get("loss", True) in (False, 0):
        return 0.0
    return float(turn.get("weight", 1))


class ConversationRenderer:
    """Renders the conversations of one row."""

    def __init__(
        self, template: ChatTemplate, turn_endings: TurnEndings, variables: Mapping[str, Any], *, adds_end: bool = True
    ) -> None:
        self.has_restored = False
        self._template = template
        self._turn_endings = turn_endings
        self._variables = variables
        self._adds_end = adds_end

    def render(self, turns: Messages, supervised_indices: list[int]) -> Rendering | None:
        """Render `turns` as one text in which the turns at `supervised_indices` are supervised.

        Return None if no single text contains each of them as it is rendered in last position, for example because the
        template removes the reasoning of previous turns.
        """
        if supervised_indices == [len(turns) - 1]:
            return self.render_last_turn(turns)
        if supervised_indices[-1] == len(turns) - 1:
            text = self.render_last_turn(turns).text
        else:
            text = self._template.render(turns, self._variables)
        try:
            spans = self._find_spans(turns, supervised_indices, text, in_excerpts=True)
        except InvalidFieldError:  # the template may reject an excerpt but accept the full conversation
            spans = None
        spans = spans or self._find_spans(turns, supervised_indices, text, in_excerpts=False)
        return Rendering(text, spans) if spans else None

    def render_last_turn(self, turns: Messages) -> Rendering:
        """Render `turns` with only the last turn supervised."""
        turn = turns[-1]
        renderer = AssistantTurnRenderer(self._template, self._turn_endings, turns[:-1], self._variables)
        answer = renderer.render(turn)
        end = (
            self._turn_endings.get_missing_terminator(answer.body, has_calls=bool(turn.get("tool_calls")))
            if self._adds_end
            else ""
        )
        self.has_restored |= answer.is_restored or bool(end) or bool(self._turn_endings.trailing_header)
        text = answer.text + end
        return Rendering(
            text,
            [Span(answer.start, len(text), get_turn_weight(turn), renderer.get_trailing_prompt_whitespace(answer))],
        )

    def _find_spans(
        self, turns: Messages, supervised_indices: list[int], text: str, *, in_excerpts: bool
    ) -> list[Span] | None:
        """Locate each supervised turn from the end of the previous one, and verify the text between them.

        With `in_excerpts`, each turn is rendered after a short excerpt instead of all previous turns, which keeps the
        cost linear.
        """
        system_turns = turns[: next(index for index, turn in enumerate(turns) if turn["role"] != "system")]
        questions = _find_latest_questions(turns)
        spans: list[Span] = []
        for previous, index in zip([None, *supervised_indices], supervised_indices, strict=False):
            if previous is None or not in_excerpts:
                position = 0
                prefix = ""
                current = self.render_last_turn(turns[: index + 1])
            else:
                position = spans[-1].stop
                context = system_turns + questions[previous]
                prefix = self.render_last_turn([*context, turns[previous]]).text
                current = self.render_last_turn(context + turns[previous : index + 1])
            suffix = current.text[len(prefix) :]
            (span,) = current.spans
            if not current.text.startswith(prefix) or span.start < len(prefix) or not text.startswith(suffix, position):
                return None
            shift = position - len(prefix)
            spans.append(span._replace(start=span.start + shift, stop=span.stop + shift))
        return spans


def _find_latest_questions(turns: Messages) -> list[Messages]:
    """Return for each turn the most recent user message, as a list of zero or one messages."""
    questions = []
    latest: Messages = []
    for turn in turns:
        if turn["role"] == "user":
            latest = [turn]
        questions.append(latest)
    return questions
