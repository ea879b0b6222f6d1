"""Keeping the checkpoint with the best evaluation."""

from __future__ import annotations

import hashlib
import math
from pathlib import Path
from typing import Any, cast

from dscompat import Engine
from dscompat._support.errors import (
    ConfigError,
    TrainingError,
)
from dscompat._support.log import logger
from dscompat.config.common import Settings
from dscompat.distributed.context import DistributedContext
from dscompat.models.storage.saved_weights import load_saved_weights
from dscompat.models.wrapper import ModelWrapper
from dscompat.trainers.checkpointing.manager import CheckpointManager
from dscompat.trainers.reporting.metrics import SERIES_KEY, is_evaluation
from dscompat.trainers.schedule import tracks_best_model
from dscompat.trainers.state import TrainerState


class BestModelTracker:
    """Tracks `metric_for_best_model`, and protects the best checkpoint from pruning."""

    def __init__(self, args: Settings, state: TrainerState, checkpoints: CheckpointManager) -> None:
        self._args = args
        self._state = state
        self._checkpoints = checkpoints
        # It marks the scheduled evaluations in metrics.jsonl, and changes when their data or settings do.
        self.series = "initial"
        self._accepts_unmarked = False
        if args.greater_is_better is not None and not self.is_active:
            logger.warning("'greater_is_better' has no effect without metric_for_best_model or load_best_model_at_end.")

    @property
    def is_active(self) -> bool:
        return tracks_best_model(self._args)

    @property
    def metric(self) -> str:
        return "eval_" + self._args._best_metric.removeprefix("eval_")

    @property
    def greater_is_better(self) -> bool:
        return self._args._is_greater_better

    def check_metric_name(self, names: list[str]) -> None:
        if self.is_active and self.metric not in names:
            raise ConfigError(
                f"'metric_for_best_model' is {self._args._best_metric}, which evaluation does not give. "
                f"It gives {', '.join(names)}."
            )

    def update(self, metrics: dict[str, Any], path: Path) -> bool:
        """Record the checkpoint at `path` if `metrics` is strictly the best so far, and return whether it is."""
        value = metrics.get(self.metric)
        if not self.is_active or value is None or not math.isfinite(value):
            return False
        best = self._state.best_metric
        is_better = best is None or (value > best if self.greater_is_better else value < best)
        if is_better:
            self._state.best_metric = value
            self._state.best_model_checkpoint = str(path)
            suffix = path.name.removeprefix("checkpoint-")
            self._state.best_global_step = int(suffix) if suffix.isdigit() else None
            self._checkpoints.best = path
        return is_better

    def load_into(self, engine: Engine, context: DistributedContext) -> Path:
        """Load the best checkpoint into `engine`, and return its path. Call it on all ranks."""
        path = self._checkpoints.best
        if path is None:
            raise TrainingError(f"No evaluation gave a finite {self.metric}, so there is no best model to load.")
        context.watchdog.begin_activity("start", f"loading {path.name}")
        engine.discard_update()  # the preflight's, if no step has followed it
        if self._args.save_only_model:
            with context.disable_timeout():
                load_saved_weights(cast(ModelWrapper, engine.module), path)
        else:
            self._checkpoints.replicate(path)
            with context.disable_timeout():
                engine.load_checkpoint(path)
        logger.info(f"the model is that of {path}, which had the best {self.metric}: {self._state.best_metric:.4g}.")
        return path

    def state_dict(self) -> dict[str, Any] | None:
        if self._state.best_model_checkpoint is None:
            return None
        return {
            "metric": self.metric,
            "greater_is_better": self.greater_is_better,
            "value": self._state.best_metric,
            "path": str(Path(self._state.best_model_checkpoint).absolute()),
        }

    def resume(self, state: dict[str, Any], resumed_from: Path, evaluation_changes: list[str]) -> None:
        """Restore the best checkpoint from the trainer's `state`, unless its evaluation is no longer comparable."""
        self._state.best_metric = self._state.best_model_checkpoint = self._checkpoints.best = None
        self._state.best_global_step = None
        self.series = state.get("evaluation_series", self.series)
        self._accepts_unmarked = "evaluation_series" not in state and not evaluation_changes
        saved = state["best"]
        if evaluation_changes:
            self.series = hashlib.sha256(repr([self.series, evaluation_changes]).encode()).hexdigest()[:12]
            if self.is_active:
                logger.warning(
                    "the evaluation's data or settings have changed, so only new evaluations rank checkpoints."
                )
            return
        if saved is None or (saved["metric"], saved["greater_is_better"]) != (self.metric, self.greater_is_better):
            return
        # The output directory may have moved since.
        sibling = resumed_from.parent / Path(saved["path"]).name
        path = next(filter(self._checkpoints.is_on_any_node, (sibling, Path(saved["path"]))), None)
        if path is not None:
            self.update({self.metric: saved["value"]}, path)
        elif self.is_active:
            logger.warning(
                f"{saved['path']} was the best checkpoint at that step, but is gone. The best of the rest will count."
            )

    def find_evaluations(self) -> dict[int, dict[str, Any]]:
        """Return by step the logged evaluations that are comparable with the next. Older logs did not mark them."""
        evaluations: dict[int, dict[str, Any]] = {}
        for entry in filter(is_evaluation, self._state.log_history):
            series = entry.get(SERIES_KEY)
            if series == self.series or (series is None and self._accepts_unmarked):
                evaluations[entry["step"]] = entry | evaluations.get(entry["step"], {})
        return evaluations

    def update_from_log(self) -> None:
        """Rank the existing checkpoints by their logged evaluations, which follow each save. Call it on all ranks."""
        if not self.is_active:
            return
        checkpoint_numbers = self._checkpoints.list_current_numbers()
        for step, entry in self.find_evaluations().items():
            if step in checkpoint_numbers:
                self.update(entry, self._checkpoints.get_path(step))
