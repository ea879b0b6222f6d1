"""Rewards from a sequence classifier, or from a language model with LLaMA-Factory's value head."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dscompat._support.errors import ConfigError, DataError, ModelError
from dscompat._support.log import logger
from dscompat.data.formats import row_images
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.sample import Completion, Sample
from dscompat.data.tokenization.encoder import Encoder
from dscompat.data.tokenization.image_encoder import ImageEncoder
from dscompat.models.builder import HeadType, ModelBuilder
from dscompat.models.image_inputs import ImageInputs
from dscompat.models.loading import loader
from dscompat.models.loading.source import ModelSource, check_same_vocabulary
from dscompat.rewards.inputs import RewardInput

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def _is_classifier(source: ModelSource) -> bool:
    if adapter_config := source.find_file("adapter_config.json"):
        return "SEQ_CLS" in Path(adapter_config).read_text()
    return loader.is_classifier(source)


def _get_class_index(source: ModelSource, label: str | None) -> int:
    has_labels = loader.is_classifier(source) and not loader.is_openrlhf_reward(source)
    labels = list(source.config.id2label.values()) if has_labels else [""]
    if label is not None and label in labels:
        return labels.index(label)
    if label is not None and len(labels) > 1:
        raise ConfigError(f"'reward_label' is {label}, but {source.label} has the classes {', '.join(labels)}.")
    if label is not None:
        logger.warning(f"'reward_label' has no effect on {source.label}, which has one output.")
    if len(labels) > 2:
        raise ConfigError(f"{source.label} has the classes {', '.join(labels)}. Name one as 'reward_label'.")
    return len(labels) - 1


class ModelReward:
    """A reward that a frozen model computes. Its weights may be sharded, so all ranks must run its forwards."""

    def __init__(
        self,
        source: ModelSource,
        policy_tokenizer: PreTrainedTokenizerBase,
        label: str | None,
        reward_tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        self.source = source
        self.name = Path(source.label).name
        self._has_value_head = not _is_classifier(source)
        self._has_truncated = False
        if self._has_value_head:
            if not loader.find_value_head_file(source):
                raise ModelError(
                    f"The reward {source.label} is not a sequence classifier, and has no {loader.VALUE_HEAD_FILE}."
                )
            check_same_vocabulary("reward model", source, policy_tokenizer)
            self._encoder = Encoder(policy_tokenizer)
        else:
            if reward_tokenizer is None:
                reward_tokenizer = source.load_tokenizer() if source.has_name else policy_tokenizer
            self._encoder = Encoder(getattr(reward_tokenizer, "tokenizer", reward_tokenizer))
            self._class_index = _get_class_index(source, label)

    @property
    def accepts_images(self) -> bool:
        return self._encoder.images is not None

    def load(self, builder: ModelBuilder, role: str, images: ImageEncoder | None) -> None:
        """Load the model on all ranks. `images` is its image encoder, if both it and the dataset use images."""
        self._encoder = Encoder(self._encoder.tokenizer, images=images)
        head: HeadType = "value" if self._has_value_head else "classifier"
        inputs = ImageInputs(self._encoder, self.name) if images else None
        wrapper = builder.load_model(role, self.source, head=head, images=inputs)
        if not self._has_value_head and wrapper.pad_token_id is None:
            tokenizer = self._encoder.tokenizer
            has_pad_token = tokenizer.pad_token is not None
            wrapper.pad_token_id = tokenizer.pad_token_id if has_pad_token else tokenizer.eos_token_id
        self._runner = builder.build_engine("reward model", wrapper, sequence_parallel=False)

    def encode_input(self, item: RewardInput) -> Sample:
        """Tokenize the prompt and completion for this model."""
        images = item.sample.images
        if self._has_value_head:
            if images and not self.accepts_images:
                raise ModelError(f"The rows have images, but the reward {self.name} accepts only text tokens.")
            return item.sample
        try:
            prompt = item.prompt
            if images and self.accepts_images:
                ids = self._encoder.encode_full_text(
                    row_images.assign_images(prompt, list(images), ()) + item.completion
                )
                return Sample(ids, (Completion([], []),), images=images)
            if images:
                prompt = [turn | {"content": turn["content"].replace(row_images.TAG, "")} for turn in prompt]
            ids = self._encoder.encode_full_text(prompt + item.completion)
        except InvalidFieldError as error:
            raise DataError(f"{item.sample.source}: for the reward {self.name}, {error}.") from None

        max_positions = getattr(self._runner.wrapper.text_config, "max_position_embeddings", math.inf)
        limit = int(min(max_positions, self._encoder.tokenizer.model_max_length))
        if len(ids) > limit:
            if not self._has_truncated:
                logger.warning(
                    f"the reward {self.name} reads at most {limit} tokens, so it sees only the end of longer texts."
                )
            self._has_truncated = True
            ids = ids[:1] + ids[1 - limit :]
        return Sample(ids, (Completion([], []),))

    def compute_scores(self, samples: list[Sample]) -> Tensor:
        """Run one forward on samples from `encode_input`, and return the scores, [samples]."""
        logits = self._runner.classify(samples)
        if logits.shape[1] > 1:
            logits = self._compute_log_odds(logits)
        config = self.source.config
        if loader.is_openrlhf_reward(self.source) and getattr(config, "normalize_reward", False):
            logits = (logits - getattr(config, "mean", 0.0)) / getattr(config, "std", 1.0)
        return logits.view(-1)

    def _compute_log_odds(self, logits: Tensor) -> Tensor:
        is_rewarded = torch.arange(logits.shape[1], device=logits.device) == self._class_index
        other_logits = logits.masked_fill(is_rewarded, -math.inf)
        return logits[:, self._class_index] - other_logits.logsumexp(1)
