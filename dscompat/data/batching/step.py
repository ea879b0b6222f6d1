"""One training or evaluation step, as passed to algorithms, rollouts and rewards."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from dscompat.data.datasets.preprocessing import DatasetStats
from dscompat.data.sample import Sample
from dscompat.distributed.metrics import MetricAccumulator

MAX_LOOKBACK = 16  # the largest `distance` for `Step.get_previous_sample`


class SampleLookup(Protocol):
    """Samples by index: a dataset, or the part of a stream that a rank holds."""

    stats: DatasetStats

    def __getitem__(self, index: int) -> Sample: ...


@dataclass
class Step:
    """The context of one batch of samples. `seed` depends only on the run's seed and position, not on the ranks."""

    index: int
    seed: tuple[int, ...]
    training: bool
    dataset: SampleLookup
    window: range  # the indices to sample from: all in training, only this step's in evaluation or a stream
    is_streamed: bool = False  # if True, `dataset` has only this rank's samples and their predecessors
    # Each rank adds the metrics of its shard, and the trainer sums them.
    metrics: MetricAccumulator = field(default_factory=MetricAccumulator)
    # Generated samples, each with its columns for completions.jsonl.
    completions: list[tuple[Sample, dict[str, Any]]] = field(default_factory=list)

    def get_previous_sample(self, sample: Sample, distance: int) -> Sample:
        """Return the sample `distance` positions before `sample`, wrapping around within `window`."""
        position = sample.index - self.window.start - distance
        return self.dataset[self.window[position % len(self.window)]]
