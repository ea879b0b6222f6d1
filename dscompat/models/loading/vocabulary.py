"""The embedding rows that `new_special_tokens` requires."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from dscompat._support.errors import ConfigError
from dscompat.models.loading.source import ModelSource

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedModel


def extend_vocab_size(source: ModelSource, token_count: int, fixed_size_reason: str | None) -> ModelSource:
    """Return `source` with at least `token_count` embedding rows. Many models already have unused rows.

    `fixed_size_reason` explains why this model cannot be resized, and is None if it can.
    """
    row_count = source.config.get_text_config().vocab_size
    if token_count <= row_count:
        return source
    if fixed_size_reason := "it is already loaded" if source.module is not None else fixed_size_reason:
        raise ConfigError(
            f"With 'new_special_tokens' the tokenizer has {token_count:,} tokens, but {source.name} has "
            f"{row_count:,} embeddings and cannot be resized, because {fixed_size_reason}. Call "
            "resize_token_embeddings and save that model first."
        )
    return replace(source, vocab_size=token_count)


def resize_embeddings(model: PreTrainedModel, token_count: int) -> list[str]:
    """Resize the embeddings, and return the names of the resized weights. New rows are the mean of the old rows."""
    old_shapes = {name: param.shape for name, param in model.named_parameters()}
    model.resize_token_embeddings(token_count, mean_resizing=False)
    resized = {name: param for name, param in model.named_parameters() if param.shape != old_shapes.get(name)}
    with torch.no_grad():
        for name, param in resized.items():
            old_row_count = old_shapes[name][0]
            param[old_row_count:] = param[:old_row_count].mean(0, dtype=torch.float32)
    return list(resized)


def add_trainable_tokens(config: PeftConfig, model: PreTrainedModel, token_ids: list[int]) -> PeftConfig:
    """Return a copy of the PEFT `config` that also trains the rows `token_ids` of the embeddings and the head."""
    config = copy.deepcopy(config)
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if any(module is embedding for embedding in embeddings)]
    if config.peft_type != "LORA":
        config.modules_to_save = [*(config.modules_to_save or ()), *names]
        return config

    targets = () if isinstance(config.target_modules, str) else config.target_modules or ()
    adapted = (*(config.modules_to_save or ()), *targets)
    unadapted_names = [name for name in names if not name.endswith(adapted)]
    if len(names) > 1 and embeddings[0].weight is embeddings[1].weight and unadapted_names:
        if unadapted_names != names:  # PEFT cannot train some rows of a weight whose tied use is adapted
            config.modules_to_save = [*(config.modules_to_save or ()), *unadapted_names]
            return config
        unadapted_names = [
            name for name in names if model.get_submodule(name) is embeddings[0]
        ]  # PEFT ties the head's rows
    token_indices = config.trainable_token_indices or {}
    if not isinstance(token_indices, dict):
        token_indices = {name: token_indices for name in names if model.get_submodule(name) is embeddings[0]}
    for name in unadapted_names:
        key = next((key for key in token_indices if name.endswith(key)), name)
        token_indices[key] = sorted({*token_indices.get(key, ()), *token_ids})
    config.trainable_token_indices = token_indices or None
    return config


def has_trainable_embeddings(model: PreTrainedModel) -> bool:
    """Return whether both the input and the output embeddings have trainable parameters."""
    embeddings = [
        embedding
        for embedding in (model.get_input_embeddings(), model.get_output_embeddings())
        if embedding is not None
    ]
    return all(any(param.requires_grad for param in embedding.parameters()) for embedding in embeddings)
