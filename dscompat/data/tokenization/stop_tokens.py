"""End-of-turn tokens of a chat template, and stop criteria for generation."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dscompat.data.tokenization.chunked_tokenizer import count_common_prefix
from dscompat.data.tokenization.template import (
    ANSWER_MARKER,
    FOLLOW_UP_MARKER,
    PROBE_ASSISTANT_TURN,
    PROBE_TOOL_CALL_TURN,
    PROBE_TOOL_RESULT_TURN,
    PROBE_USER_TURN,
    ChatTemplate,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FIRST_TAG = re.compile(r"\s*<[^<>]+>\s*")


@dataclass(frozen=True)
class StopSequences:
    """The token ids, and the strings that are not a single token, that end a completion."""

    token_ids: tuple[int, ...] = ()
    texts: tuple[str, ...] = ()

    @classmethod
    def from_words(cls, words: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> StopSequences:
        """Divide `words` into single tokens and strings."""
        ids = {word: _get_single_token_id(word, tokenizer) for word in words}
        token_ids = dict.fromkeys(token_id for token_id in ids.values() if token_id is not None)
        return cls(tuple(token_ids), tuple(word for word, token_id in ids.items() if token_id is None))


def _get_single_token_id(word: str, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the id of the EOS or added token `word`, or None for text whose tokens depend on the context."""
    if word == tokenizer.eos_token:
        return int(tokenizer.eos_token_id)
    token_id: int | None = tokenizer.get_added_vocab().get(word)
    return token_id if token_id in tokenizer.encode(word, add_special_tokens=False) else None


class TurnEndings:
    """The text that a template renders after an assistant turn, and the text to append if it renders none."""

    def __init__(self, template: ChatTemplate) -> None:
        self.stop_words: list[str] = []
        # Some templates open the next turn regardless of `add_generation_prompt`.
        self.trailing_header = ""
        self._tokenizer = template.tokenizer
        self._endings: tuple[str, ...] = ("",)  # matches any text if the template rejects the probes
        self._text_terminator = ""
        self._call_terminator = ""

        exchange = template.render_probe(PROBE_USER_TURN, PROBE_ASSISTANT_TURN)
        if ANSWER_MARKER not in exchange:
            return
        closing = exchange.rpartition(ANSWER_MARKER)[2]
        self.trailing_header = _find_trailing_header(template, closing)
        closing = closing.removesuffix(self.trailing_header)
        separator = template.multi_turn_probe.rpartition(ANSWER_MARKER)[2].partition(FOLLOW_UP_MARKER)[0]

        if closing.strip():
            self._text_terminator = self._find_end_token(closing, separator)
        else:
            self._text_terminator = self._find_opening_token(separator)
        self._call_terminator = self._text_terminator
        if template.supports_tool_calls:
            self._call_terminator = self._find_call_terminator(template, has_closing=bool(closing.strip()))
        self.stop_words = list(dict.fromkeys([self._text_terminator, self._call_terminator]))
        self._endings = (*self.stop_words, self._tokenizer.eos_token or self._text_terminator, *closing.split()[-1:])

    def get_missing_terminator(self, answer: str, *, has_calls: bool) -> str:
        """Return the suffix that the rendered `answer` needs to end its turn."""
        if answer.rstrip().endswith(self._endings):
            return ""
        return self._call_terminator if has_calls else self._text_terminator

    def _find_end_token(self, closing: str, separator: str) -> str:
        """Return the last token that closes every turn. Those before it close a part, those after the conversation."""
        pieces = self._split_at_added_tokens(closing)
        common_pieces = pieces[: count_common_prefix(pieces, self._split_at_added_tokens(separator))]
        tokens = list(filter(self._is_token, common_pieces)) or list(filter(self._is_token, pieces))
        return tokens[-1] if tokens else closing.strip()

    def _find_opening_token(self, separator: str) -> str:
        """Return the token that opens the next turn, which stops a model whose turns have no end token (GLM)."""
        first = self._split_at_added_tokens(separator)[:1]
        return first[0] if first and self._is_token(first[0]) else self._tokenizer.eos_token or ""

    def _find_call_terminator(self, template: ChatTemplate, *, has_closing: bool) -> str:
        call = template.render_probe(PROBE_USER_TURN, PROBE_TOOL_CALL_TURN)
        if not has_closing:
            with_result = template.render_probe(PROBE_USER_TURN, PROBE_TOOL_CALL_TURN, PROBE_TOOL_RESULT_TURN)
            return (
                self._find_opening_token(with_result[len(call) :])
                if with_result.startswith(call)
                else self._text_terminator
            )
        # DeepSeek's templates end the turn only after a second call. A stop after the first would prevent that one.
        calls = (
            template.render_probe(
                PROBE_USER_TURN, {**PROBE_TOOL_CALL_TURN, "tool_calls": [*PROBE_TOOL_CALL_TURN["tool_calls"]] * 2}
            )
            or call
        )
        last = self._split_at_added_tokens(calls.removesuffix(self.trailing_header))[-2:]
        return last[-1] if self._text_terminator not in last and self._is_token(last[-1]) else self._text_terminator

    def _split_at_added_tokens(self, text: str) -> list[str]:
        """Split `text` at added tokens, and drop whitespace-only pieces."""
        tokens = [token for token in self._tokenizer.get_added_vocab() if token.strip() and token in text]
        pattern = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
        pieces = re.split(f"({pattern})", text) if tokens else [text]
        return [piece for piece in pieces if piece.strip()]

    def _is_token(self, piece: str) -> bool:
        return _get_single_token_id(piece, self._tokenizer) is not None


def _find_trailing_header(template: ChatTemplate, closing: str) -> str:
    end = _FIRST_TAG.match(closing)
    header = closing[end.end() :] if end else ""
    prompt = template.render_probe(PROBE_USER_TURN, add_generation_prompt=True)
    always_adds_generation_prompt = prompt == template.render_probe(PROBE_USER_TURN)
    return header if always_adds_generation_prompt and prompt.endswith(header) else ""
