"""The requirements of a training method, which are known before any model is loaded."""

from __future__ import annotations

from dataclasses import dataclass

from dscompat.data.datasets.preprocessing import Encode
from dscompat.models.builder import HeadType


@dataclass(frozen=True)
class MethodSpec:
    """The encoding, models and batch structure that a training method requires."""

    encode: Encode  # runs once per row; the result is cached
    max_length: int | None  # of the encoded samples
    head: HeadType = "lm"
    needs_reference: bool = False
    needs_rewards: bool = False
    generates: bool = False
    mixes_rows: bool = False  # whether a row's prompt may be paired with another row's answer
    completions_per_row: int = 1
    batches_per_step: int = 1  # a step loads the samples of this many updates
    passes_per_step: int = 1  # passes over a step's samples
    encode_eval: Encode | None = None  # if evaluation needs more of a row than training does
