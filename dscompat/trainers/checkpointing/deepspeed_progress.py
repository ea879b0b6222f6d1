"""The position of a run that DeepSpeed or transformers' Trainer saved, as a trainer's state."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from dscompat._support.errors import (
    CheckpointError,
)
from dscompat._support.file_reading import read_text
from dscompat.checkpoints import ZeroCheckpoint

_TRAINER_STATE = "trainer_state.json"


class Progress(NamedTuple):
    """The position of a run that another program has saved."""

    optimizer_steps: int
    epoch: float | None  # None if the checkpoint does not record it


def read_progress(path: Path) -> Progress:
    """Read the position from trainer_state.json if the checkpoint has one, and else from DeepSpeed's step count."""
    checkpoint = ZeroCheckpoint(path)
    progress = Progress(checkpoint.global_step, None)
    state_file = checkpoint.directory.parent / _TRAINER_STATE
    if state_file.is_file():
        try:
            state = json.loads(read_text(state_file))
            progress = Progress(int(state["global_step"]), float(state["epoch"]))
        except (ValueError, LookupError, TypeError) as error:
            raise CheckpointError(f"{state_file} is damaged: {error!r}.") from None
    return progress


def build_state(progress: Progress, *, sample_count: int, rows_per_step: int, updates_per_step: int) -> dict[str, Any]:
    """Return a trainer state that holds only the position `progress`."""
    step = progress.optimizer_steps // updates_per_step
    if progress.epoch is None:
        epoch, steps_in_epoch = divmod(step, math.ceil(sample_count / rows_per_step))
        consumed = epoch * sample_count + steps_in_epoch * rows_per_step
    else:
        consumed = round(progress.epoch * sample_count)
    empty: dict[str, Any] = {"method": {}, "window": {}, "whole_run": {}, "settings": {}}
    return {**empty, "open_step": None, "best": None, "skipped": 0, "step": step, "consumed": consumed}
