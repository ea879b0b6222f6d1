"""Checks before the first step, for failures that would otherwise occur hours into a run."""

from __future__ import annotations

import torch

from dscompat._support.random_state import get_random_state, restore_random_state
from dscompat.data.batching.packing import select_largest_batch
from dscompat.data.datasets.token_cache import TokenizedDataset
from dscompat.objectives.total import Total
from dscompat.trainers.algorithms.base import Algorithm
from dscompat.trainers.checkpointing.best_model import BestModelTracker
from dscompat.trainers.checkpointing.manager import CheckpointManager
from dscompat.trainers.evaluation import Evaluator, join_metric_name
from dscompat.trainers.setup.run import Run
from dscompat.trainers.state import TrainerState


def run_preflight(
    run: Run,
    state: TrainerState,
    algorithm: Algorithm,
    evaluator: Evaluator,
    checkpoints: CheckpointManager,
    best_model: BestModelTracker,
) -> None:
    """Check the disk space, one evaluation batch and the largest training batch, without changing the results."""
    eval_set = run.datasets.eval
    checkpoint_count = run.schedule.count_peak_checkpoints(state.global_step, has_evaluation=eval_set is not None)
    checkpoints.check_disk_space(checkpoint_count, *run.estimate_saved_bytes())
    if eval_set is not None:
        _check_evaluation(run, eval_set, algorithm, evaluator, best_model)
    _check_largest_batch(run, algorithm)


def _check_evaluation(
    run: Run, eval_set: TokenizedDataset, algorithm: Algorithm, evaluator: Evaluator, best_model: BestModelTracker
) -> None:
    run.context.watchdog.begin_activity("start", "trying an evaluation batch")
    row_count = run.args.per_device_eval_batch_size * run.context.dp_size
    keys = ["loss", *evaluator.evaluate_rows(algorithm, eval_set, 0, row_count), "runtime"]
    if not evaluator.compute_metrics:
        best_model.check_metric_name(
            [join_metric_name("eval", name, key) for name in run.datasets.eval_sets for key in keys]
        )


def _check_largest_batch(run: Run, algorithm: Algorithm) -> None:
    context, policy, train_set = run.context, run.components.policy, run.datasets.train
    context.watchdog.begin_activity("start", "trying the longest batch")
    random_state = get_random_state(context.device)
    policy.engine.train()
    samples = [train_set[index] for index in select_largest_batch(train_set.lengths, run.args)]
    # The router loss is included, so that ZeRO-3 records the module order of a real update.
    totals = policy.add_router_loss(lambda: {"output": Total.of(algorithm.run_preflight(samples))})
    context.checked_barrier("the backward")
    output = torch.stack([total.sum for total in totals.values()]).sum()
    policy.engine.backward(output * 0)  # adds zeros to the gradients of the first update
    restore_random_state(random_state, context.device)
