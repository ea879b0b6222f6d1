"""Truncation of samples that preserves the chat template's tokens around each message."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from dscompat.data.formats.messages import Messages
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.sample import ContentSpan, Sample
from dscompat.data.tokenization.chunked_tokenizer import TokenizedText, count_common_prefix
from dscompat.data.tokenization.template import ChatTemplate

_MARKER = re.compile(r"zqx(\d+)(start|stop)xqz")


def find_contents(
    template: ChatTemplate, history: Messages, variables: Mapping[str, Any], text: str, tokens: TokenizedText
) -> list[ContentSpan]:
    """Return the token range of each message's content in the prompt.

    The prompt is rendered again with markers around each message, because its text may also occur elsewhere.
    """
    try:
        marked = template.render(
            [_add_markers(*item) for item in enumerate(history)], variables, add_generation_prompt=True
        )
    except InvalidFieldError:
        return []
    prefix_length = count_common_prefix(_MARKER.sub("", marked), text)

    contents = []
    starts = {}
    marker_characters = 0
    for marker in _MARKER.finditer(marked):
        position = marker.start() - marker_characters
        marker_characters += len(marker[0])
        index = int(marker[1])
        if position > prefix_length or index >= len(history):
            break
        if marker[2] == "start":
            starts[index] = tokens.find_word_start(position)
        elif index in starts:
            start = starts.pop(index)
            contents.append(
                ContentSpan(history[index]["role"], start, max(start, tokens.count_tokens_before(position)))
            )
    return contents


def _add_markers(index: int, turn: dict[str, Any]) -> dict[str, Any]:
    content = turn["content"]
    stripped = content.strip()
    if turn["role"] == "assistant" or not stripped:  # templates parse the assistant's content
        return turn
    return {**turn, "content": content.replace(stripped, f"zqx{index}startxqz{stripped}zqx{index}stopxqz", 1)}


def count_min_prompt_tokens(prompt_length: int, contents: list[ContentSpan]) -> int:
    """Count the prompt tokens that remain with only the system message and the last exchange's template tokens."""
    users = [content for content in contents if content.role == "user"]
    if not users:
        return 0
    content_tokens = sum(
        content.size for content in contents if content.role != "system" and content.start >= users[-1].start
    )
    return prompt_length - (users[-1].start - users[0].start) - content_tokens


def _truncate_prompt(prompt: list[int], contents: list[ContentSpan], limit: int) -> list[int]:
    """Reduce `prompt` to at most `limit` tokens.

    Previous exchanges are removed first, then the start of the last messages, then the end of the system message.
    """
    if len(prompt) <= limit:
        return prompt
    removed_ranges = sorted(_iter_removed_ranges(contents, len(prompt) - limit, limit))
    if len(prompt) - sum(stop - start for start, stop in removed_ranges) > limit:
        # The template tokens alone exceed `limit`, e.g. with many tools. Keep BOS and the assistant header.
        first_user_start = next((content.start for content in contents if content.role == "user"), 1)
        head = min(first_user_start, limit // 2)
        return prompt[:head] + prompt[head - limit :]

    kept: list[int] = []
    position = 0
    for start, stop in removed_ranges:
        kept += prompt[position:start]
        position = stop
    return kept + prompt[position:]


def _iter_removed_ranges(contents: list[ContentSpan], excess: int, limit: int) -> Iterator[tuple[int, int]]:
    users = [content for content in contents if content.role == "user"]
    if not users:
        return
    # Removing a range from within one user message to within another keeps all headers paired.
    first = users[0].start
    for user in users[:-1]:
        if first + excess < user.stop:
            yield first, max(user.start, first + excess)
            return
    yield first, users[-1].start
    excess -= users[-1].start - first

    texts = [content for content in contents if content.role != "system" and content.start >= users[-1].start]
    systems = [content for content in contents if content.role == "system" and content.stop <= first]
    text_size = sum(content.size for content in texts)
    reserved = min(text_size, max(1, limit // 8))  # keeps part of the question with a long system message
    removed_text_tokens = max(0, min(excess, text_size - reserved))
    yield from _truncate_longest_texts(texts, text_size - removed_text_tokens)

    excess -= removed_text_tokens
    for system in systems:
        count = max(0, min(excess, system.size))
        yield system.stop - count, system.stop
        excess -= count


def _truncate_longest_texts(texts: list[ContentSpan], budget: int) -> Iterator[tuple[int, int]]:
    """Yield the ranges to remove. Each text gets an equal part of `budget`; its unused part goes to longer texts."""
    for index, text in enumerate(sorted(texts, key=lambda content: content.size)):
        kept = min(text.size, budget // (len(texts) - index))
        yield text.start, text.stop - kept
        budget -= kept


def truncate_after_images(sample: Sample, max_length: int | None, image_ids: Collection[int]) -> Sample:
    """Truncate only the text after the last image, keeping at least one supervised token of each completion."""
    if max_length is None or sample.length <= max_length:
        return sample
    budget = max(max_length - len(sample.prompt), 0)
    completions = tuple(completion.truncate(budget) for completion in sample.completions)
    loses_image = any(token in image_ids for completion in sample.completions for token in completion.ids[budget:])
    if loses_image or not completions or not all(any(completion.mask) for completion in completions):
        raise InvalidFieldError(
            f"with its images the row has {sample.length:,} tokens, and cannot be truncated to {max_length:,}. "
            "Raise max_length, lower image_max_pixels, or set truncation_mode to drop"
        )
    return replace(sample, completions=completions)


def truncate_sample(sample: Sample, max_length: int | None, mode: str) -> Sample:
    """Truncate `sample` to `max_length` by removing the start of the prompt and the end of the completions.

    With `keep_start` the completions are truncated first; with `keep_end`, the prompt. The side that is truncated first
    keeps a quarter of `max_length`. BOS and the template tokens are preserved.
    """
    if max_length is None or sample.length <= max_length:
        return sample
    quarter = max(1, max_length // 4)
    prompt = sample.prompt
    answer_length = sample.length - len(prompt)
    prompt_limit = max_length - min(answer_length, quarter)

    if len(prompt) > (quarter if mode == "keep_end" else prompt_limit):
        contents = sample.find_contents() if sample.find_contents else [ContentSpan("user", 0, len(prompt))]
        if mode == "keep_end":
            min_prompt_length = count_min_prompt_tokens(len(prompt), contents) + max(1, quarter // 2)
            prompt_limit = min(prompt_limit, max(max_length - answer_length, quarter, min_prompt_length))
        prompt = _truncate_prompt(prompt, contents, prompt_limit)
    completions = tuple(completion.truncate(max_length - len(prompt)) for completion in sample.completions)
    return replace(sample, prompt=prompt, completions=completions, find_contents=None)
