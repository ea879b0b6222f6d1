"""The parts of an assistant turn, and a check that a rendering contains them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
THINK = "<think>"
END_THINK = "</think>"
_WORD = re.compile(r"[A-Za-z0-9]+")
_WHITESPACE = re.compile(r"\s+")


@dataclass(frozen=True)
class TurnParts:
    """A turn's reasoning, text and tool calls, independent of how the row represents them."""

    reasoning: str
    text: str
    calls: list[dict[str, Any]]
    inline_block: str = ""  # the prefix of the content, if it is the reasoning with its tags

    @classmethod
    def from_turn(cls, turn: dict[str, Any]) -> TurnParts:
        """Parse `turn`, whose reasoning is in `reasoning_content` or in a leading think block."""
        content = turn["content"]
        calls = turn.get("tool_calls") or []
        reasoning = turn.get("reasoning_content") or ""
        if reasoning.strip() or END_THINK not in content:
            return cls(reasoning.strip(), content, calls)
        before, _, after = content.partition(END_THINK)
        # The opening tag may be missing, because many templates put it in the prompt.
        reasoning = before.strip().removeprefix(THINK)
        if THINK in reasoning:
            return cls("", content, calls)
        text = after.lstrip()
        return cls(reasoning.strip(), text, calls, content[: len(content) - len(text)])

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning or self.inline_block)

    @property
    def think_block(self) -> str:
        return self.inline_block or f"{THINK}\n{self.reasoning}\n{END_THINK}\n\n"

    def find_missing_part(self, rendered: str) -> str | None:
        """Return the name of the first part that `rendered` lacks, or None."""
        text = self.text.strip().removeprefix(THINK).lstrip()
        missing = _find_missing_text(self.reasoning, text, rendered)
        if missing:  # a template may normalize whitespace
            missing = _find_missing_text(*(_WHITESPACE.sub("", part) for part in (self.reasoning, text, rendered)))
        if missing:
            return missing
        reasoning_end = max(0, rendered.find(self.reasoning)) + len(self.reasoning)
        words = Counter(word for call in self.calls for word in _iter_distinctive_words(call["function"]))
        if any(rendered.count(word, reasoning_end) < count for word, count in words.items()):
            return "tool calls"
        return None


def remove_reasoning(turn: dict[str, Any], content: str) -> dict[str, Any]:
    """Return a copy of `turn` without reasoning keys and with the new `content`."""
    return {key: value for key, value in turn.items() if key not in REASONING_KEYS} | {"content": content}


def _find_missing_text(reasoning: str, text: str, rendered: str) -> str | None:
    position = rendered.find(reasoning)
    if position < 0:
        return "reasoning"
    return "text" if rendered.find(text, position + len(reasoning)) < 0 else None


def _iter_distinctive_words(function: dict[str, Any]) -> Iterator[str]:
    """Yield the longest word of the name and of each argument. Quoting and escaping vary between templates."""
    values = [function["name"], function["arguments"]]
    while values:
        value = values.pop()
        if isinstance(value, dict):
            values += value.values()
        elif isinstance(value, list):
            values += value
        elif value is not None and not isinstance(value, bool) and (words := _WORD.findall(str(value))):
            yield max(words, key=len)
