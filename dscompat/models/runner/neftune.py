"""NEFTune (Jain et al. 2023, arXiv:2310.05914): uniform noise on the embeddings during training."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dscompat.data.batching.collate import move_to_device
from dscompat.models.attention.layout import Layout
from dscompat.models.wrapper import ModelWrapper


@contextmanager
def add_noise(wrapper: ModelWrapper, batch: Layout, span: slice, alpha: float | None) -> Iterator[None]:
    """Add noise of up to alpha / sqrt(length * hidden size) to the embeddings of the tokens in `span`.

    `length` is that of each sequence, whereas transformers uses the length of the padded batch.
    """
    if not alpha:
        yield
        return
    lengths = torch.full((batch.ids.numel(),), torch.inf)
    for indices in batch.sequences:
        lengths[indices] = len(indices)

    def perturb_embeddings(module: nn.Module, inputs: object, embeddings: Tensor) -> Tensor:
        if embeddings.shape[:-1].numel() != len(lengths[span]):  # some models embed the image token separately
            return embeddings
        bounds = move_to_device(alpha * (lengths[span] * embeddings.shape[-1]).rsqrt(), embeddings.device)
        bounds = bounds.view(*embeddings.shape[:-1], 1).to(embeddings.dtype)
        return embeddings + torch.empty_like(embeddings).uniform_(-1, 1) * bounds

    with wrapper.core.get_input_embeddings().register_forward_hook(perturb_embeddings):
        yield
