"""The length of a run, and when it logs, saves and evaluates."""

from __future__ import annotations

import math

from dscompat.config.common import Settings
from dscompat.config.methods import GRPOConfig
from dscompat.data.batching.loader import Sampler
from dscompat.trainers.method_spec import MethodSpec

_MAX_LOOKAHEAD_STEPS = 10**5


def tracks_best_model(args: Settings) -> bool:
    """Return whether the run ranks its checkpoints by an evaluation metric."""
    return bool(args.load_best_model_at_end or args.metric_for_best_model or args.early_stopping_patience)


def counts_optimizer_steps(args: Settings) -> bool:
    """Return whether max_steps and the intervals count optimizer steps, as in TRL's GRPO, instead of rollouts."""
    return isinstance(args, GRPOConfig) and args._dialect in ("trl", "swift") and not args._has_legacy_defaults


class StepSchedule:
    """The length of a run in steps, and what is due after each. `sampler` is None for a stream.

    A run of `num_train_epochs` is measured in data. If it resumes with another batch size, its step count changes,
    and its learning rate follows the original schedule by the position in the data.
    """

    def __init__(self, args: Settings, spec: MethodSpec, sampler: Sampler | None) -> None:
        self._args = args
        self.sampler = sampler
        self.updates_per_step = spec.batches_per_step * spec.passes_per_step
        self._units_per_step = self.updates_per_step if counts_optimizer_steps(args) else 1
        self._steps_per_epoch = sampler.count_steps_per_epoch() if sampler else args.max_steps
        self._step_offset = 0  # steps taken, minus those that this batch size needs for the same data
        # The rows per step for which the learning rate scheduler is built, if the run is measured in data.
        self.scheduled_rows = sampler.items_per_step if sampler and args.max_steps < 0 else None

    def resume_at(self, step: int, scheduled_rows: int | None) -> None:
        """Adjust the schedule to a resumed run, whose sampler is at its position after `step` steps."""
        if self.sampler is not None:
            self._step_offset = step - self.sampler.count_steps_done()
        if self.scheduled_rows and scheduled_rows:
            self.scheduled_rows = scheduled_rows

    @property
    def step_count(self) -> int:
        if self._args.max_steps > 0:
            return math.ceil(self._args.max_steps / self._units_per_step)
        return math.ceil(self._args.num_train_epochs * self._steps_per_epoch) + self._step_offset

    @property
    def epoch_count(self) -> int:
        return math.ceil((self.step_count - self._step_offset) / self._steps_per_epoch)

    def count_scheduler_updates(self) -> tuple[int, int]:
        """Return the total and the warm-up length of the learning rate scheduler, in optimizer steps."""
        args = self._args
        total = args.max_steps
        if self.sampler and self.scheduled_rows:
            steps = math.ceil(args.num_train_epochs * self.sampler.count_steps_per_epoch(self.scheduled_rows))
            total = steps * self._units_per_step
        warmup = _resolve_interval(args.warmup_steps, total) or math.ceil(args.warmup_ratio * total)
        updates_per_unit = self.updates_per_step // self._units_per_step
        return total * updates_per_unit, warmup * updates_per_unit

    def get_scheduler_position(self, step: int) -> int:
        """Return the step of the original schedule that trains the next row. `step` counts the draws so far."""
        if self.sampler and self.scheduled_rows:
            return self.sampler.locate_step(self.scheduled_rows)
        return step

    def get_update_limit(self, step: int) -> int | None:
        """Return how many optimizer steps the rollout of `step` may make, if max_steps counts those."""
        if self._units_per_step == 1 or self._args.max_steps < 0:
            return None
        return self._args.max_steps - (step - 1) * self._units_per_step

    @property
    def saves_before_eval(self) -> bool:
        args = self._args
        return tracks_best_model(args) or (args.save_before_eval and args.save_strategy != "no")

    def should_log(self, step: int) -> bool:
        args = self._args
        if step == self.step_count or (step == 1 and args.logging_first_step):
            return True
        return self._is_due(step, args.logging_strategy, args.logging_steps)

    def should_save(self, step: int) -> bool:
        return self._is_due(step, self._args.save_strategy, self._args.save_steps)

    def should_evaluate(self, step: int) -> bool:
        args = self._args
        interval = args.eval_steps
        if interval is None and args.eval_strategy == "steps":
            interval = args.logging_steps
        return self._is_due(step, args._eval_strategy, interval)

    def count_peak_checkpoints(self, step: int, *, has_evaluation: bool) -> int:
        """Return the largest number of checkpoints after `step` that will exist at the same time."""
        args = self._args
        regular_count = provisional_count = 0
        for future_step in range(step + 1, min(self.step_count, step + _MAX_LOOKAHEAD_STEPS) + 1):
            if self.should_save(future_step):
                regular_count += 1
            elif has_evaluation and self.saves_before_eval and self.should_evaluate(future_step):
                provisional_count += 1

        # An old checkpoint is deleted only after the next one is complete.
        limit = args.save_total_limit
        peak_count = regular_count if limit is None else min(regular_count, limit + 1)
        peak_count += min(provisional_count, 1) + tracks_best_model(args)
        return max(min(peak_count, regular_count + provisional_count), min(provisional_count, 2))

    def _is_due(self, step: int, strategy: str | None, interval: float | None) -> bool:
        if strategy == "no":
            return False
        if step == self.step_count:
            return True
        if strategy == "epoch":
            return (step - self._step_offset) % self._steps_per_epoch == 0
        units = self._units_per_step
        return interval is not None and step * units % _resolve_interval(interval, self.step_count * units) < units

    def convert_to_steps(self, interval: float) -> int:
        """Return the length in steps of a logging, saving or evaluation interval."""
        units = self._units_per_step
        return math.ceil(_resolve_interval(interval, self.step_count * units) / units)


def _resolve_interval(value: float, total: int) -> int:
    """Return `value` as a count. A value below 1 is a fraction of `total`."""
    return math.ceil(value * total) if value < 1 else int(value)
