"""The metrics of a dataset: those of the method, and those of the user's `compute_metrics`."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import EvalPrediction
from transformers.trainer_pt_utils import nested_numpify

from dscompat._support.errors import (
    TrainingError,
)
from dscompat.data.batching.step import Step
from dscompat.data.datasets.token_cache import TokenizedDataset
from dscompat.data.sample import Sample
from dscompat.distributed.metrics import MetricAccumulator
from dscompat.rewards.user_code import describe_error
from dscompat.trainers.algorithms.base import Algorithm
from dscompat.trainers.setup.run import Run
from dscompat.trainers.state import TrainerState

ComputeMetrics: TypeAlias = Callable[[EvalPrediction], Mapping[str, float]]
PreprocessLogits: TypeAlias = Callable[[Tensor, Tensor], Tensor | tuple[Tensor, ...]]

_IGNORE_INDEX = -100


def join_metric_name(prefix: str, set_name: str, key: str) -> str:
    """Return a metric's logged name, such as eval_math_loss. Empty parts are omitted."""
    return "_".join(filter(None, (prefix, set_name, key)))


def _build_labels(samples: list[Sample]) -> Tensor:
    rows = []
    for sample in samples:
        for completion in sample.completions:
            trained = torch.tensor(completion.ids).where(torch.tensor(completion.mask), _IGNORE_INDEX)
            rows.append(torch.cat([torch.full((len(sample.prompt),), _IGNORE_INDEX), trained]))
    return pad_sequence(rows, batch_first=True, padding_value=_IGNORE_INDEX)


def _concatenate_padded(batches: list[Any]) -> Any:
    """Concatenate arrays, or tuples of arrays, padded to one length as in transformers."""
    if isinstance(batches[0], tuple | list):
        return tuple(map(_concatenate_padded, map(list, zip(*batches, strict=True))))
    if batches[0].ndim == 1:
        return np.concatenate(batches)
    rows = [torch.from_numpy(row) for batch in batches for row in batch]
    return pad_sequence(rows, batch_first=True, padding_value=_IGNORE_INDEX).numpy()


def _call_user_function(name: str, function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception as error:  # user code may raise anything
        raise TrainingError(f"'{name}' raised {describe_error(error)}") from error


class Evaluator:
    """Computes evaluation metrics. Call its methods on all ranks."""

    def __init__(
        self,
        run: Run,
        state: TrainerState,
        compute_metrics: ComputeMetrics | None,
        preprocess_logits: PreprocessLogits | None,
    ) -> None:
        self.compute_metrics = compute_metrics
        self._preprocess_logits = preprocess_logits
        self._run = run
        self._context = run.context
        self._state = state

    def evaluate_dataset(self, algorithm: Algorithm, dataset: TokenizedDataset) -> dict[str, float]:
        start_time = time.monotonic()
        totals = MetricAccumulator()
        for start in range(0, len(dataset), self._run.rows_per_step):
            self._context.watchdog.begin_activity("evaluation", f"evaluation after step {self._state.global_step}")
            totals.merge(self.evaluate_rows(algorithm, dataset, start, self._run.rows_per_step))
        user_metrics = self._compute_user_metrics(self.compute_metrics, dataset) if self.compute_metrics else {}
        return {
            "loss": totals.sum_loss_terms(),
            **totals.compute_means(),
            **user_metrics,
            "runtime": time.monotonic() - start_time,
        }

    def evaluate_rows(
        self, algorithm: Algorithm, dataset: TokenizedDataset, start: int, row_count: int
    ) -> MetricAccumulator:
        window = range(start, min(start + row_count, len(dataset)))
        seed = (self._run.args.seed, 0, start)
        step = Step(self._state.global_step, seed, training=False, dataset=dataset, window=window)
        self._run.components.policy.engine.eval()
        (samples,) = algorithm.prepare([dataset[index] for index in self._context.select_local_batch(window)], step)
        return self.measure_loss(algorithm, samples, step)

    def measure_loss(self, algorithm: Algorithm, samples: list[Sample], step: Step) -> MetricAccumulator:
        step.metrics.add_totals(
            *self._run.components.batcher.run_no_grad("the loss", samples, step, algorithm.compute_loss)
        )
        return MetricAccumulator.from_accumulators(self._context.gather_dp("metrics", step.metrics))

    def _predict(self, samples: list[Sample]) -> tuple[Tensor, Tensor]:
        policy = self._run.components.policy
        with torch.no_grad():
            if self._run.spec.head == "classifier":
                rewards = policy.classify(samples).view(-1, 2)
                return rewards, rewards.new_zeros(len(rewards))
            labels = _build_labels(samples)
            logits = policy.compute_full_logits(samples)[:, : labels.shape[1]]
            return logits.float(), labels.to(logits.device)

    def _compute_user_metrics(self, compute_metrics: ComputeMetrics, dataset: TokenizedDataset) -> dict[str, float]:
        context = self._context
        batch_size = self._run.args.per_device_eval_batch_size
        batches: list[tuple[Any, Any]] = []
        for round_index in range(math.ceil(len(dataset) / (batch_size * context.dp_size))):
            start = (round_index * context.dp_size + context.dp_rank) * batch_size
            indices = range(len(dataset))[start : start + batch_size]
            logits, labels = self._predict([dataset[index] for index in indices or [0]])
            with context.raise_on_all_ranks("preprocess_logits_for_metrics"):
                if self._preprocess_logits:
                    logits = _call_user_function(
                        "preprocess_logits_for_metrics", self._preprocess_logits, logits, labels
                    )
            local_batches = [(nested_numpify(logits), nested_numpify(labels))] if indices else []
            batches += context.gather_on_main("predictions", local_batches)

        metrics = {}
        with context.disable_timeout(), context.raise_on_all_ranks("compute_metrics"):
            if context.is_main:
                result = _call_user_function(
                    "compute_metrics", compute_metrics, EvalPrediction(*_concatenate_padded(batches))
                )
                try:
                    metrics = {name.removeprefix("eval_"): float(value) for name, value in result.items()}
                except (AttributeError, TypeError, ValueError):
                    raise TrainingError(
                        f"'compute_metrics' must return a dict of numbers, not {result!r:.80}."
                    ) from None
        return context.broadcast("the metrics", metrics)
