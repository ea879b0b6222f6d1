"""A seeded sample of each parameter's elements, and a reader of that sample from full tensors and shards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dscompat.shims.runtime import training_state

ELEMENTS_PER_PARAMETER = 64


class Span(NamedTuple):
    """The location of elements `start` to `start + length` of a flattened parameter: `offset` in another tensor."""

    start: int
    length: int
    offset: int = 0


class Sample:
    """The sampled indexes. A matrix over the sample has one row per parameter and one column per sampled element."""

    def __init__(self, parameters: Mapping[str, Tensor], seed: int) -> None:
        self.names = list(parameters)
        self.parameters = list(parameters.values())
        self.sizes = torch.tensor(
            [training_state.get_full_shape(param).numel() for param in self.parameters], device="cpu"
        )
        self.shape = (len(self.names), ELEMENTS_PER_PARAMETER)
        # Stratified sampling, one element per equal interval, covers the shards of all ranks.
        generator = torch.Generator().manual_seed(seed)
        jitter = torch.rand(self.shape, generator=generator, dtype=torch.float32, device="cpu").double()
        positions = (torch.arange(ELEMENTS_PER_PARAMETER, device="cpu") + jitter) / ELEMENTS_PER_PARAMETER
        self.indexes = (positions * self.sizes[:, None]).long()

    def create_matrix(self, device: torch.device | str = "cpu") -> Tensor:
        return torch.zeros(self.shape, dtype=torch.float32, device=device)


class SampleReader:
    """Reads the sampled elements within `spans`, which is keyed by row. `mask` selects those elements."""

    def __init__(self, sample: Sample, spans: Mapping[int, Span]) -> None:
        row_spans = [spans.get(row, Span(0, 0)) for row in range(len(sample.names))]
        start, length, offset = torch.tensor(row_spans, device="cpu").T[..., None]
        local_indexes = sample.indexes - start
        self.mask = (local_indexes >= 0) & (local_indexes < length)
        self._indexes = {torch.device("cpu"): torch.where(self.mask, local_indexes, 0) + offset}

    def get_indexes(self, device: torch.device) -> Tensor:
        if device not in self._indexes:
            self._indexes[device] = self._indexes[torch.device("cpu")].to(device)
        return self._indexes[device]

    def read(self, row: int, tensor: Tensor) -> Tensor:
        """Return row `row` of the sample, on the device of `tensor`. Elements outside `mask` are undefined."""
        return torch.take(tensor.detach(), self.get_indexes(tensor.device)[row])
