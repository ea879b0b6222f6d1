"""Chunked tokenization, which bounds memory use and lets texts with a common prefix reuse the work."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.tokenization.control_tokens import encode_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHUNK_CHARACTERS = 2048
_MAX_CHUNK_CHARACTERS = 65_536  # for text without spaces
_CONTEXT_CHARACTERS = 48  # longer than any token
_MAX_SPLIT_ATTEMPTS = 64
_MIN_INTERNED_LENGTH = 1_000_000
_WORD_SEPARATOR = re.compile(r"(?<=\S) (?=\S)")


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the common prefix. Comparing slices is much faster than a loop over the items."""
    low = 0
    high = min(len(first), len(second))
    if first[:high] == second[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle
    return low


def convert_to_list(ids: array[int]) -> list[int]:
    """Convert `ids` to a list. In a long list, equal ids reuse one int object, which saves 32 bytes per token."""
    if len(ids) < _MIN_INTERNED_LENGTH:
        return ids.tolist()
    interned_ids = {token_id: token_id for token_id in set(ids)}
    return list(map(interned_ids.__getitem__, ids))


class ChunkCache:
    """The token ids of each text chunk that was encoded for one row."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._ids: dict[str, array[int]] = {}

    def encode(self, text: str) -> array[int]:
        if text not in self._ids:
            try:
                ids = encode_text(self._tokenizer, text) if text else []
            except (TypeError, UnicodeError):
                raise InvalidFieldError("the text contains an invalid character (half of a surrogate pair)") from None
            self._ids[text] = array("i", ids)
        return self._ids[text]

    def is_whitespace(self, token_id: int) -> bool:
        return bool(self._tokenizer.decode([token_id]).isspace())


class TokenizedText:
    """A text's token ids, equal to those of a single tokenizer call, with a character-to-token mapping."""

    def __init__(self, text: str, cache: ChunkCache) -> None:
        self.ids = array("i")
        self._text = text
        self._cache = cache
        self._character_starts: list[int] = []
        self._token_starts: list[int] = []

        start = 0
        while start < len(text) or not self._character_starts:
            stop = self._find_chunk_end(start)
            self._character_starts.append(start)
            self._token_starts.append(len(self.ids))
            self.ids += self._encode_chunk(start, stop)
            start = stop

    def count_tokens_before(self, position: int, alternative_suffix: str = "") -> int:
        """Count the tokens that end by character `position` and do not change if `alternative_suffix` follows."""
        count = self._locate(position)[0]
        return min(count, self._locate(position, alternative_suffix)[0]) if alternative_suffix else count

    def find_word_start(self, position: int) -> int:
        """Return the index of the first token of the word that starts at character `position`.

        Preceding whitespace is skipped, because it may be tokenized differently without the word.
        """
        index, is_exact = self._locate(position)
        while not is_exact and index < len(self.ids) and self._cache.is_whitespace(self.ids[index]):
            index += 1
        return index

    def is_token_boundary(self, position: int) -> bool:
        return self._locate(position)[1]

    def _locate(self, position: int, suffix: str = "") -> tuple[int, bool]:
        if position == len(self._text):
            return len(self.ids), True
        chunk_index = bisect_right(self._character_starts, position) - 1
        first_token = self._token_starts[chunk_index]
        partial_ids = self._encode_chunk(self._character_starts[chunk_index], position, suffix)
        prefix_length = count_common_prefix(partial_ids, self.ids[first_token : first_token + len(partial_ids)])
        return first_token + prefix_length, prefix_length == len(partial_ids)

    def _encode_chunk(self, start: int, stop: int, suffix: str = "") -> array[int]:
        # Include left context, because many tokenizers prepend a space to their input.
        context_start = max(0, start - _CONTEXT_CHARACTERS)
        context = self._cache.encode(self._text[context_start:start])
        return self._cache.encode(self._text[context_start:stop] + suffix)[len(context) :]

    def _find_chunk_end(self, start: int) -> int:
        text = self._text
        earliest = start + _CHUNK_CHARACTERS
        while earliest + _CONTEXT_CHARACTERS < len(text):
            latest = earliest + _MAX_CHUNK_CHARACTERS
            spaces = _WORD_SEPARATOR.finditer(text, earliest, latest)
            for _, space in zip(range(_MAX_SPLIT_ATTEMPTS), spaces, strict=False):
                if self._can_split_at(space.start()):
                    return space.start()
            for position in range(latest, min(latest + _MAX_SPLIT_ATTEMPTS, len(text))):
                if self._can_split_at(position):
                    return position
            earliest = latest
        return len(text)

    def _can_split_at(self, position: int) -> bool:
        context_start = position - _CONTEXT_CHARACTERS
        left_ids = self._cache.encode(self._text[context_start:position])
        window_ids = self._cache.encode(self._text[context_start : position + _CONTEXT_CHARACTERS])
        return window_ids[: len(left_ids)] == left_ids
