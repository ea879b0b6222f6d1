"""The token layout of a micro-batch, packed into one row or padded, and its loss mask."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dscompat.data.batching.collate import build_loss_mask
from dscompat.data.formats.row_images import Image
from dscompat.data.sample import Sample
from dscompat.data.tokenization.chunked_tokenizer import count_common_prefix

# Kernels are planned or compiled for each new shape, so packed rows have few distinct lengths.
LENGTH_MULTIPLE = 128


@dataclass(frozen=True)
class Layout:
    """A micro-batch as model input. An index is an offset into the flattened `ids`."""

    ids: Tensor  # [rows, length]
    positions: Tensor  # [rows, length]
    sequences: list[Tensor]  # for each completion, the indices of its prompt and itself
    mask: Tensor  # [completions, tokens]: true for supervised tokens
    images: tuple[tuple[Image, ...], ...] = ()  # per row, in a padded layout
    dummy_length: int = 0  # the length of a final dummy row that belongs to no sample
    image_inputs: dict[str, Any] | None = None  # the processor's output for `images`, once computed

    @property
    def attention_mask(self) -> Tensor:
        present = torch.zeros(self.ids.numel(), dtype=torch.long)
        rows = present.index_fill(0, torch.cat(self.sequences), 1).view_as(self.ids)
        rows[-1, : self.dummy_length] = 1
        return rows

    def get_nonpadding_positions(self, span: slice) -> Tensor:
        """Return the positions of the tokens in `span`, without padding."""
        return self.positions.flatten()[span][self.attention_mask.flatten()[span].bool()]

    def get_unique_lengths(self) -> list[int]:
        """Return, per sequence, the number of tokens that no preceding sequence contains.

        These tokens are the sequence's suffix. In a packed row they directly follow those of the previous sequence.
        """
        lengths = []
        offset = 0
        for indices in self.sequences:
            lengths.append(int((indices >= offset).sum()))
            offset += lengths[-1]
        return lengths

    def get_prediction_targets(self, samples: list[Sample]) -> tuple[Tensor, Tensor]:
        """Return the index whose output predicts each supervised token, and that token's id, in the order of `mask`."""
        prompt_lengths = [len(sample.prompt) for sample in samples for _ in sample.completions]
        source_indices = []
        target_indices = []
        for indices, prompt_length in zip(self.sequences, prompt_lengths, strict=True):
            source_indices.append(indices[prompt_length - 1 : -1])
            target_indices.append(indices[prompt_length:])
        sources = pad_sequence(source_indices, batch_first=True)[self.mask]
        targets = pad_sequence(target_indices, batch_first=True)[self.mask]
        return sources, self.ids.view(-1)[targets]

    def find_last_indices(self, pad_token_id: int | None) -> Tensor:
        """Return the index of each sequence's last non-padding token, at which transformers' classifiers pool."""
        ids = self.ids.view(-1)
        pooled_indices = []
        for indices in self.sequences:
            token_indices = indices if pad_token_id is None else indices[ids[indices] != pad_token_id]
            pooled_indices.append(token_indices[-1] if len(token_indices) else indices[0])
        return torch.stack(pooled_indices)


def build_packed_layout(samples: list[Sample], multiple: int) -> Layout:
    """Pack `samples` into one row, padded to a multiple of `multiple`.

    A common prefix of adjacent prompts is stored once.
    """
    ids: list[int] = []
    positions: list[int] = []

    def append_tokens(tokens: list[int], first_position: int) -> Tensor:
        start = len(ids)
        ids.extend(tokens)
        positions.extend(range(first_position, first_position + len(tokens)))
        return torch.arange(start, len(ids))

    sequences = []
    previous_prompt: list[int] = []
    prompt_indices = torch.arange(0)
    for sample in samples:
        prefix_length = count_common_prefix(previous_prompt, sample.prompt)
        prompt_indices = torch.cat(
            [prompt_indices[:prefix_length], append_tokens(sample.prompt[prefix_length:], prefix_length)]
        )
        previous_prompt = sample.prompt
        for completion in sample.completions:
            completion_indices = append_tokens(completion.ids, len(sample.prompt))
            sequences.append(torch.cat([prompt_indices, completion_indices]))

    padding_length = -len(ids) % multiple
    ids += [ids[0]] * padding_length
    positions += [0] * padding_length  # a higher position could exceed the model's, or trigger dynamic rotary scaling
    return Layout(torch.tensor([ids]), torch.tensor([positions]), sequences, build_loss_mask(samples))


def build_padded_layout(samples: list[Sample], pad_token_id: int, dummy_sample: Sample | None = None) -> Layout:
    """Build one right-padded row per completion. If no sample has an image, `dummy_sample` is appended as a row."""
    rows = [torch.tensor(sample.prompt + completion.ids) for sample in samples for completion in sample.completions]
    images = [sample.images for sample in samples for _ in sample.completions]
    dummy_samples = [dummy_sample] if dummy_sample is not None and not any(images) else []
    ids = pad_sequence(rows + [torch.tensor(dummy.prompt) for dummy in dummy_samples], True, pad_token_id)
    width = ids.shape[1]
    sequences = [row_index * width + torch.arange(len(row)) for row_index, row in enumerate(rows)]
    images += [dummy.images for dummy in dummy_samples]
    dummy_length = sum(dummy.length for dummy in dummy_samples)
    return Layout(
        ids, torch.arange(width).expand_as(ids), sequences, build_loss_mask(samples), tuple(images), dummy_length
    )
