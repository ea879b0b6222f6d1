"""Timing of the phases of a step."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """The seconds that this rank's main thread has spent in each phase, working or waiting."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def measure_phase(self, phase: str) -> Iterator[None]:
        """Add the wall-clock duration of the block to `seconds[phase]`."""
        start_time = time.monotonic()
        try:
            yield
        finally:
            self.seconds[phase] += time.monotonic() - start_time
