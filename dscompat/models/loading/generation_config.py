"""The stop tokens of a model's `generate` method."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def get_stop_tokens(model: PreTrainedModel) -> list[int]:
    """Return the `eos_token_id` of the model's generation config as a list."""
    ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    if ids is None:
        return []
    return list(ids) if isinstance(ids, list | tuple) else [ids]


def add_stop_tokens(model: PreTrainedModel, token_ids: Iterable[int]) -> None:
    """Append the missing `token_ids` to the `eos_token_id` of the model's generation config."""
    config = getattr(model, "generation_config", None)
    existing_ids = get_stop_tokens(model)
    new_ids = [token_id for token_id in token_ids if token_id not in existing_ids]
    if config is None or not new_ids:
        return
    config.eos_token_id = existing_ids + new_ids
    config._from_model_config = False  # otherwise transformers may derive it from the model's config again
