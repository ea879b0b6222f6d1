"""Collecting the trainer's state for a checkpoint, and restoring it on a resume."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from dscompat._support.errors import CheckpointError
from dscompat._support.log import logger
from dscompat.distributed.metrics import MetricAccumulator
from dscompat.trainers.checkpointing import deepspeed_progress
from dscompat.trainers.checkpointing.best_model import BestModelTracker
from dscompat.trainers.checkpointing.compatibility import STATE_VERSION, ResumeComparison
from dscompat.trainers.checkpointing.divergence import DivergenceMonitor
from dscompat.trainers.checkpointing.manager import CheckpointManager, ResumeRequest, SaveOptions
from dscompat.trainers.output import directory_checks
from dscompat.trainers.reporting import run_settings
from dscompat.trainers.reporting.callbacks import CallbackDispatcher
from dscompat.trainers.reporting.metrics import MetricsLogger
from dscompat.trainers.setup.run import Run
from dscompat.trainers.state import LoopState, PendingUpdates, TrainerState


class Checkpointer:
    """Saves and restores the state of the loop and its components. Call its methods on all ranks.

    Attributes:
        current_checkpoint: The checkpoint that holds the current state. The loop clears it after each update.
        has_started_training: Whether a call of `train` has begun to write to the output directory.
        has_stale_callback_state: Whether the restored callbacks have not seen the evaluation of the restored step.
    """

    def __init__(
        self,
        trainer_name: str,
        run: Run,
        state: TrainerState,
        loop: LoopState,
        checkpoints: CheckpointManager,
        best_model: BestModelTracker,
        divergence: DivergenceMonitor,
        metrics: MetricsLogger,
        callbacks: CallbackDispatcher,
    ) -> None:
        self.current_checkpoint: Path | None = None
        self.has_started_training = False
        self.has_stale_callback_state = False
        self._resumed_from: Path | None = None  # from a resume until training begins
        self._trainer_name = trainer_name
        self._run = run
        self._context = run.context
        self._engine = run.components.policy.engine
        self._state = state
        self._loop = loop
        self._checkpoints = checkpoints
        self._best_model = best_model
        self._divergence = divergence
        self._metrics = metrics
        self._callbacks = callbacks

    @property
    def _checkpoint_number(self) -> int:
        """The N of `checkpoint-N` for the current state. A checkpoint within a step is named after that step."""
        return self._state.global_step + (self._loop.pending is not None)

    def save(self, *, is_provisional: bool, is_regular: bool = False, may_overlap: bool = False) -> None:
        """Save a checkpoint of the current state.

        Args:
            is_provisional: Whether the next checkpoint replaces it, regardless of `save_total_limit`.
            is_regular: Whether the schedule or a callback has requested it.
            may_overlap: Whether the files may be written while training continues.
        """
        pending, skipped = self._loop.pending, self._divergence.skipped
        state = {
            "version": STATE_VERSION,
            "trainer": self._trainer_name,
            "step": self._state.global_step,
            "open_step": None if pending is None else pending.state_dict(self._context),
            "window": dict(self._metrics.window),
            "whole_run": dict(self._metrics.run_totals),
            "skipped": skipped.consecutive_count,
            "method": self._loop.algorithm.state,
            "best": self._best_model.state_dict(),
            "evaluation_series": self._best_model.series,
            "scheduled_rows": self._run.schedule.scheduled_rows,
            "model": self._run.model_description,
            **self._run.batches.state_dict(),
            **self._run.compute_fingerprint(),
        }
        if callback_states := self._callbacks.state_dict():
            is_evaluated = self._state.global_step in self._best_model.find_evaluations()
            state["callbacks"] = {"states": callback_states, "is_evaluated": is_evaluated}
        is_healthy = skipped.reason is None  # otherwise an older checkpoint may be the last usable one
        options = SaveOptions(
            is_provisional,
            should_prune=is_healthy,
            replaces_overwritten_run=is_healthy and is_regular,
            may_overlap=may_overlap,
        )
        self.current_checkpoint = self._checkpoints.save(
            self._checkpoint_number, state, self._run.auxiliary_files, options
        )

    def prepare_training(self, request: ResumeRequest | None) -> None:
        """Resume if `request` asks for it, and check that the run may write to the output directory."""
        args = self._run.args
        if request:
            self._resume(request)
        elif self._resumed_from is not None and not self.has_started_training:
            raise CheckpointError(f"{self._resumed_from} is already loaded. Build a new trainer to start from step 0.")
        if self._resumed_from is None:
            is_new_in_directory = not self.has_started_training
        else:
            is_new_in_directory = not self._checkpoints.is_in_output_directory(self._resumed_from)
        with self._context.raise_on_all_ranks(f"Reading {args.output_dir}"):
            if is_new_in_directory and not args.overwrite_output_dir:
                directory_checks.check_unused(self._run.directory.path)

    def begin_training(self) -> None:
        """Mark the checkpoints that this run supersedes, and write run_settings.json."""
        run = self._run
        if self._resumed_from is not None or not self.has_started_training:
            self._checkpoints.begin_run(self._resumed_from, self._checkpoint_number)
        self._resumed_from = None
        self.has_started_training = True
        with self._context.raise_on_all_ranks(f"Writing to {run.args.output_dir}"):
            if run.replicas.is_writer:
                run_settings.write_settings(
                    run.directory, {"trainer": self._trainer_name, **run.get_resolved_settings()}
                )

    def resume_before_training(self) -> None:
        """Load the setting `resume_from_checkpoint`, for an evaluation or a save that precedes `train`."""
        request = self._run.args.resume_from_checkpoint
        if request and self._resumed_from is None and not self.has_started_training:
            self._resume(request)

    def _resume(self, request: ResumeRequest) -> None:
        path, saved_state = self._checkpoints.read_checkpoint(request)
        path = self._checkpoints.normalize_path(path)
        if path == self._resumed_from:
            return
        if isinstance(saved_state, deepspeed_progress.Progress):
            self._resume_deepspeed_checkpoint(path, saved_state)
            return
        current = {"trainer": self._trainer_name, **self._run.compute_fingerprint()}
        comparison = ResumeComparison(path, saved_state, current, self._run.datasets)
        self._restore_position(comparison.state)  # before the weights, because it rejects a stream that has changed
        keep_hyperparameters = self._engine.global_step == 0 or comparison.changes_optimizer
        with self._context.disable_timeout():
            self._engine.load_checkpoint(path, keep_hyperparameters=keep_hyperparameters)
        self._restore_state(path, comparison.state, comparison.evaluation_changes)
        comparison.log_differences()

    def _resume_deepspeed_checkpoint(self, path: Path, progress: deepspeed_progress.Progress) -> None:
        """Continue from the weights and the optimizer state that DeepSpeed saved, with this run's settings."""
        schedule = self._run.schedule
        if schedule.sampler is None:
            raise CheckpointError(f"{path} records no position in a stream. Resume without 'stream_dataset'.")
        state = deepspeed_progress.build_state(
            progress,
            sample_count=schedule.sampler.size,
            rows_per_step=schedule.sampler.items_per_step,
            updates_per_step=schedule.updates_per_step,
        )
        self._restore_position(state)
        step_count = schedule.get_scheduler_position(state["step"]) * schedule.updates_per_step
        with self._context.disable_timeout():
            self._engine.load_deepspeed_checkpoint(path, keep_hyperparameters=True, scheduler_step_count=step_count)
        self._restore_state(path, state, [])
        logger.warning(
            f"{path} does not record which rows were trained, so the rest of this epoch is in this run's order."
        )

    def _restore_position(self, state: dict[str, Any]) -> None:
        self._run.batches.load_state_dict(state)
        self._run.resume_schedule(state)
        self._run.update_state(self._state)
        self._engine.discard_update()

    def _restore_state(self, path: Path, state: dict[str, Any], evaluation_changes: list[str]) -> None:
        self._loop.reset_algorithm(state["method"])
        self._loop.pending = state["open_step"] and PendingUpdates.from_state_dict(state["open_step"], self._context)
        self._metrics.window = MetricAccumulator(state["window"])
        self._metrics.run_totals = MetricAccumulator(state["whole_run"])
        self._divergence.reset(consecutive_skips=state["skipped"])
        self._best_model.resume(state, path, evaluation_changes)
        if "callbacks" in state:
            self._callbacks.load_state_dict(state["callbacks"]["states"])
            self.has_stale_callback_state = not state["callbacks"]["is_evaluated"]
        if evaluation_changes:
            self._callbacks.reset_early_stopping()
        self._state.global_step = state["step"]
        self._state.epoch = self._run.batches.epoch
        self._resumed_from = self.current_checkpoint = path
        logger.info(f"resuming from {path}, after step {state['step']} of {self._run.schedule.step_count}.")
