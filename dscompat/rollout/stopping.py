"""The stop criteria of completions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dscompat.data.tokenization.stop_tokens import StopSequences
from dscompat.models.loading.generation_config import get_stop_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


class StopCriteria:
    """The stop tokens and stop strings of the chat template, the user and the model's generation config."""

    def __init__(self, stops: StopSequences, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.token_ids = {*stops.token_ids, *get_stop_tokens(model)}
        self.texts = stops.texts
        self._tokenizer = tokenizer
        # A token has at least one byte, and decoding may strip the first token's leading space.
        self._window = max((len(text.encode()) for text in stops.texts), default=0) + 1

    def is_met(self, ids: list[int], length: int) -> bool:
        """Return whether the completion `ids` ends after its first `length` tokens."""
        if ids[length - 1] in self.token_ids:
            return True
        if not self.texts:
            return False
        suffix_ids = ids[max(0, length - self._window) : length]
        suffix = self._tokenizer.decode(suffix_ids, clean_up_tokenization_spaces=False)
        return any(text in suffix for text in self.texts)
