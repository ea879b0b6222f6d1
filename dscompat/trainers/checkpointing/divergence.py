"""Detecting skipped updates and diverged weights, so that they neither replace a checkpoint nor become the result."""

from __future__ import annotations

import math
from typing import NoReturn

from dscompat._support.errors import (
    TrainingError,
)
from dscompat._support.log import logger
from dscompat.config.common import Settings
from dscompat.data.batching.step import Step
from dscompat.data.sample import Sample
from dscompat.models.runner.model_runner import ModelRunner
from dscompat.trainers.checkpointing.manager import CheckpointManager
from dscompat.trainers.evaluation import Evaluator
from dscompat.trainers.setup.run import Run
from dscompat.trainers.state import LoopState, TrainerState

_MAX_FP16_SCALE_SKIPS = 40  # consecutive updates that fp16 may skip while its loss scale decreases
_MAX_WEIGHT_MAGNITUDE = 1e6  # the weights of real models stay below a few thousand
_MAX_ROWS_LISTED = 8


def _format_rows(sources: list[str]) -> str:
    distinct = list(dict.fromkeys(sources))
    listing = "; ".join(distinct[:_MAX_ROWS_LISTED])
    return listing if len(distinct) <= _MAX_ROWS_LISTED else f"{listing} and {len(distinct) - _MAX_ROWS_LISTED} more"


def find_diverged_parameter(policy: ModelRunner) -> str | None:
    """Describe the first trained parameter that is huge or not finite. Call it on all ranks.

    Such weights can still give a finite loss, because a norm layer turns an overflow into zeros.
    """
    descriptions = []
    for name, weight in policy.iter_trainable_parameters():  # a collective, so the loop must not end early
        magnitude = float(weight.abs().max()) if weight.numel() else 0.0
        if not magnitude <= _MAX_WEIGHT_MAGNITUDE:
            descriptions.append(f"the weight '{name}' holds {magnitude:.3g}")
    return descriptions[0] if descriptions else None


class SkippedUpdates:
    """Counts and logs the updates that the engine did not apply."""

    def __init__(self, args: Settings, *, is_fp16: bool) -> None:
        self.consecutive_count = 0
        self.reason: str | None = None  # why the last update was skipped; None if only fp16's loss scale was too high
        self.last_applied_step: int | None = None
        self._args = args
        self._is_fp16 = is_fp16
        self._has_logged_overflow = False

    @property
    def exceeds_limit(self) -> bool:
        return self.reason is not None and self.consecutive_count >= self._args.max_nonfinite_steps

    def record_applied(self, step: int) -> None:
        self.consecutive_count = 0
        self.reason = None
        self.last_applied_step = step

    def record_skipped(self, step: int, *, nonfinite_rows: list[str], all_rows: list[str]) -> None:
        self.consecutive_count += 1
        if self._is_fp16 and not nonfinite_rows and self.consecutive_count < _MAX_FP16_SCALE_SKIPS:
            self.reason = None
            if not self._has_logged_overflow:
                logger.warning(
                    f"an update of step {step} was skipped, as its fp16 gradient overflowed. The loss scale decreases."
                )
            self._has_logged_overflow = True
            return
        quantity = "loss" if nonfinite_rows else "gradient"
        self.reason = f"the {quantity} of step {step} is not finite, on {_format_rows(nonfinite_rows or all_rows)}"
        if not self.exceeds_limit:
            logger.warning(f"an update was skipped: {self.reason}.")

    def report_total(self, skipped_count: int, update_count: int) -> None:
        """Log how many updates of the run were skipped, and raise TrainingError if all were."""
        if skipped_count and skipped_count == update_count:
            hint = " Lower fp16.initial_scale_power in the DeepSpeed config, or use bf16." if self._is_fp16 else ""
            raise TrainingError(f"All {update_count} updates were skipped, so the model has not been trained.{hint}")
        if skipped_count:
            logger.warning(
                f"{skipped_count} of {update_count} updates were skipped, as their gradients were not finite."
            )


class DivergenceMonitor:
    """Raises TrainingError when a run has diverged. Call its methods on all ranks."""

    def __init__(
        self,
        run: Run,
        state: TrainerState,
        loop: LoopState,
        skipped: SkippedUpdates,
        evaluator: Evaluator,
        checkpoints: CheckpointManager,
    ) -> None:
        self.skipped = skipped
        self.has_diverged = False
        self._last_applied_samples: list[Sample] | None = None  # this rank's samples of the last applied update
        self._run = run
        self._state = state
        self._loop = loop
        self._evaluator = evaluator
        self._checkpoints = checkpoints

    def reset(self, *, consecutive_skips: int) -> None:
        """Clear the history after a checkpoint was loaded."""
        self.skipped.consecutive_count = consecutive_skips
        self._last_applied_samples = None
        self.has_diverged = False

    def record_applied(self, step_index: int, samples: list[Sample]) -> None:
        self._last_applied_samples = samples
        self.skipped.record_applied(step_index)

    def record_skipped(self, step_index: int, samples: list[Sample], nonfinite_samples: list[Sample]) -> None:
        """Count a skipped update, and raise if `max_nonfinite_steps` consecutive ones were skipped."""
        context = self._run.context
        nonfinite_rows = context.gather_local_batches("rows", [sample.source for sample in nonfinite_samples])
        all_rows = context.gather_local_batches("rows", [sample.source for sample in samples])
        self.skipped.record_skipped(step_index, nonfinite_rows=nonfinite_rows, all_rows=all_rows)
        if self.skipped.exceeds_limit:
            self._raise_divergence(self._find_symptom())

    def check(self, *, is_finished: bool) -> None:
        """Raise if the weights have diverged, or if a finished run has ended with consecutive skipped updates."""
        symptom = self._find_symptom()
        count = self.skipped.consecutive_count
        ends_with_skips = self.skipped.reason and (count > 1 or count == self._run.components.policy.engine.global_step)
        if symptom or (ends_with_skips and is_finished):
            self._raise_divergence(symptom)

    def _find_symptom(self) -> str | None:
        """Describe the evidence that the last applied update has made the weights diverge."""
        if self._last_applied_samples is None:
            return None
        run = self._run
        run.context.watchdog.begin_activity("start", "checking the weights")
        if description := find_diverged_parameter(run.components.policy):
            return description
        dataset = run.datasets.train
        step = Step(self._state.global_step, (), training=True, dataset=dataset, window=range(len(dataset)))
        run.components.policy.engine.eval()
        samples = self._last_applied_samples[: run.args.per_device_train_batch_size]
        loss = self._evaluator.measure_loss(self._loop.algorithm, samples, step).sum_loss_terms()
        if math.isfinite(loss):
            return None
        return f"the loss is {loss} on the batch of that step, and was finite before the optimizer step"

    def _raise_divergence(self, symptom: str | None) -> NoReturn:
        self.has_diverged = True
        skipped = self.skipped
        sentences = []
        if skipped.reason:
            sentences.append(f"{skipped.consecutive_count} updates in a row were skipped: {skipped.reason}.")
        if symptom is None or skipped.last_applied_step is None:
            advice = "The weights are as they were before. Check those rows, lower learning_rate, or use bf16."
        else:
            sentences.append(f"The run diverged in step {skipped.last_applied_step}: {symptom}.")
            last_usable = self._checkpoints.abandon_from(skipped.last_applied_step)
            advice = "Lower learning_rate, and " + (f"resume from {last_usable}." if last_usable else "start again.")
        raise TrainingError(" ".join([*sentences, advice]))
