"""Running means of metrics, stored as sums and counts so that they can be merged exactly across ranks and steps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from dscompat.objectives.total import Total


class MetricAccumulator(dict[str, list[float]]):
    """A mapping from each metric's name to its `[sum, count]`."""

    @classmethod
    def from_accumulators(cls, accumulators: Iterable[Mapping[str, list[float]]]) -> MetricAccumulator:
        """Return a new accumulator with the sums and counts of all `accumulators`."""
        result = cls()
        for accumulator in accumulators:
            result.merge(accumulator)
        return result

    def add(self, name: str, total: float, count: float = 1) -> None:
        entry = self.setdefault(name, [0.0, 0.0])
        entry[0] += total
        entry[1] += count

    def add_totals(self, *batches: Mapping[str, Total]) -> None:
        """Add the totals of `batches`, with one device synchronization for all of them."""
        entries = [(name, total) for totals in batches for name, total in totals.items()]
        tensors = [value.detach().float() for _, total in entries for value in total if isinstance(value, Tensor)]
        host_values = iter(torch.stack(tensors).tolist() if tensors else ())
        for name, total in entries:
            self.add(name, next(host_values), next(host_values) if isinstance(total.size, Tensor) else total.size)

    def add_values(self, name: str, values: Tensor) -> None:
        self.add_totals({name: Total.of(values)})

    def merge(self, other: Mapping[str, list[float]]) -> None:
        for name, (total, count) in other.items():
            self.add(name, total, count)

    def compute_means(self) -> dict[str, float]:
        """Return the mean of each metric whose count is not zero."""
        return {name: total / count for name, (total, count) in self.items() if count}

    def sum_loss_terms(self) -> float:
        """Return the sum of the means of the loss terms, which are the metrics named `loss/...`."""
        return sum(mean for name, mean in self.compute_means().items() if name.startswith("loss/"))

    def filter_finite(self) -> MetricAccumulator:
        """Return an accumulator with only the metrics whose sum is finite."""
        return MetricAccumulator({name: entry for name, entry in self.items() if math.isfinite(entry[0])})
