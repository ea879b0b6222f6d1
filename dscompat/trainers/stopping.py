"""Saving a run that a signal or an error stops."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from dscompat._support.errors import CompatError, get_error_category
from dscompat._support.log import logger
from dscompat._support.random_state import get_random_state, restore_random_state
from dscompat.distributed.context import SharedError, StopRequestedError
from dscompat.trainers.checkpointing.checkpointer import Checkpointer
from dscompat.trainers.checkpointing.manager import CheckpointManager
from dscompat.trainers.setup.run import Run
from dscompat.trainers.state import LoopState, TrainerState


class StopHandler:
    """Saves the state after the last complete update, and ends the run. Call its methods on all ranks."""

    def __init__(
        self, run: Run, state: TrainerState, loop: LoopState, checkpointer: Checkpointer, checkpoints: CheckpointManager
    ) -> None:
        self._run = run
        self._engine = run.components.policy.engine
        self._state = state
        self._loop = loop
        self._checkpointer = checkpointer
        self._checkpoints = checkpoints

    @contextmanager
    def rollback_on_interrupt(self) -> Iterator[None]:
        """Restore the data position, the algorithm's state and the random state if the block is stopped."""
        device = self._run.context.device
        position = self._run.batches.state_dict()
        algorithm_state = dict(self._loop.algorithm.state)
        random_state = get_random_state(device)
        try:
            yield
        except (StopRequestedError, SharedError):
            self._run.batches.load_state_dict(position)
            self._loop.algorithm.state.update(algorithm_state)
            restore_random_state(random_state, device)
            raise

    def handle_signal(self) -> NoReturn:
        """Save a checkpoint, and exit."""
        self.exit_process(self._save_progress())

    def exit_process(self, outcome: str) -> NoReturn:
        """Log the stop signal and `outcome`, and exit with the shell's status for that signal."""
        signal_number = self._run.context.stop_signal
        logger.warning(f"stopped by {signal.Signals(signal_number).name}, and {outcome}")
        raise SystemExit(128 + signal_number)

    def handle_error(self, error: SharedError) -> NoReturn:
        """Save a checkpoint if this run has trained, and raise `error` with the checkpoint's path appended."""
        if self._engine.global_step == 0 or not self._checkpointer.has_started_training:
            self._engine.discard_update()
            raise error
        try:
            outcome = f"The run {self._save_progress()}"
        except CompatError as save_error:
            outcome = "" if str(save_error) == str(error) else f"Saving failed too: {save_error}"
        raise get_error_category(error)(f"{error} {outcome}".strip()) from None

    def _save_progress(self) -> str:
        """Save a checkpoint unless one holds the current state, and return a description for the user."""
        self._engine.discard_update()
        if self._engine.global_step == 0:
            return "had nothing to save yet."
        self._checkpoints.wait()
        is_within_step = self._loop.pending is not None
        if self._checkpointer.current_checkpoint is None:
            self._checkpointer.save(is_provisional=is_within_step)
        progress = f"step {self._state.global_step}" + (" and a part of the next" if is_within_step else "")
        advice = "" if self._run.args.save_only_model else " Resume with resume_from_checkpoint: true."
        return f"saved {progress} in {self._checkpointer.current_checkpoint}.{advice}"
