"""The time, tokens, all-gathers and memory that are measured for each side."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from statistics import mean
from typing import Any

import torch

from benchmarks import harness
from tests.counting import count_forward_tokens, count_gathers


@dataclass(frozen=True)
class Measurement:
    updates: list[dict[str, float]]  # without the first, which warms up, unless it is the only one
    losses: list[float]
    peak_mib: float

    def get_mean(self, name: str) -> float:
        return mean(update[name] for update in self.updates)


class Meter:
    def __init__(self) -> None:
        self.updates: list[dict[str, float]] = []

    @contextmanager
    def track_models(self, *models: Any) -> Iterator[None]:
        with count_gathers() as self._gathers, count_forward_tokens(*filter(None, models)) as self._tokens:
            self.start_update()
            yield

    def start_update(self) -> None:
        self._gathers.clear()
        self._tokens.clear()
        self._start_time = time.perf_counter()

    def end_update(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        counts = {"tokens": harness.reduce_over_ranks(sum, sum(self._tokens)), "gathers": len(self._gathers)}
        self.updates.append(
            {"seconds": time.perf_counter() - self._start_time, "GB": sum(self._gathers) / 1e9, **counts}
        )
        self.start_update()

    def build_measurement(self, history: list[dict[str, Any]], precompute_meter: Meter | None = None) -> Measurement:
        """Return the measurement. `precompute_meter` holds the work done for each update before training began."""
        pairs = zip_longest(self.updates, precompute_meter.updates if precompute_meter else (), fillvalue={})
        updates = [
            {name: training[name] + precomputed.get(name, 0) for name in training} for training, precomputed in pairs
        ]
        losses = [float(entry["loss"]) for entry in history if "loss" in entry]
        return Measurement(updates[1:] or updates, losses, harness.reduce_over_ranks(max, harness.get_memory_mib()))
