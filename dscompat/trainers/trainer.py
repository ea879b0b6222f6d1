"""The training loop of all methods. docs/architecture.md follows one update through it."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from dscompat._support import launcher_environment
from dscompat._support.errors import (
    ConfigError,
    TrainingError,
)
from dscompat._support.log import logger
from dscompat.config import accelerate, conversion
from dscompat.config.common import CustomLossSettings, SamplingSettings, Settings
from dscompat.config.compat.key_rules import parse_bool
from dscompat.config.fields import replace_defaults
from dscompat.data.batching.micro_batches import AssignedMicroBatch
from dscompat.data.batching.step import Step
from dscompat.data.sample import Sample
from dscompat.distributed.context import SharedError, StopRequestedError
from dscompat.distributed.metrics import MetricAccumulator
from dscompat.export.resolution import ModelArgument
from dscompat.models.runner import router
from dscompat.objectives.total import Total
from dscompat.optim.factory import CustomOptimizer
from dscompat.trainers.algorithms.base import Algorithm, OnlineAlgorithm
from dscompat.trainers.checkpointing.best_model import BestModelTracker
from dscompat.trainers.checkpointing.checkpointer import Checkpointer
from dscompat.trainers.checkpointing.divergence import DivergenceMonitor, SkippedUpdates
from dscompat.trainers.checkpointing.manager import CheckpointManager, ResumeRequest
from dscompat.trainers.evaluation import ComputeMetrics, Evaluator, PreprocessLogits, join_metric_name
from dscompat.trainers.hf_compat import overrides
from dscompat.trainers.hf_compat.trainer_mixin import TrainerMixin
from dscompat.trainers.preflight import run_preflight
from dscompat.trainers.reporting.callbacks import CallbackDispatcher, is_early_stopping, is_stateful
from dscompat.trainers.reporting.metrics import MetricsLogger
from dscompat.trainers.reporting.throughput import ThroughputMeter
from dscompat.trainers.setup.dataset_sources import (
    DatasetArgument,
    EvalDatasetArgument,
    FormattingFunction,
    parse_datasets,
    parse_eval_datasets,
)
from dscompat.trainers.setup.inputs import AuxiliaryInputs, ModelInputs
from dscompat.trainers.setup.run import Run
from dscompat.trainers.setup.stored_run import apply_stored_defaults
from dscompat.trainers.state import LoopState, PendingUpdates, TrainerState
from dscompat.trainers.stopping import StopHandler

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler
    from transformers import (
        BitsAndBytesConfig,
        PreTrainedModel,
        PreTrainedTokenizerBase,
        ProcessorMixin,
        TrainerCallback,
        TrainingArguments,
    )

ConfigT = TypeVar("ConfigT", bound=Settings)


class TrainOutput(NamedTuple):
    """The result of `train`, with the fields of transformers' TrainOutput."""

    global_step: int
    training_loss: float
    metrics: dict[str, float]


def _apply_trust_remote_code(args: ConfigT) -> ConfigT:
    if parse_bool("trust_remote_code", args._other_keys.get("trust_remote_code") or False):
        return replace_defaults(args, model_init_kwargs=(args.model_init_kwargs or {}) | {"trust_remote_code": True})
    return args


class Trainer(TrainerMixin, Generic[ConfigT]):
    """The base class of all trainers. Call the constructor and the methods on all ranks.

    Args:
        model: A transformers or PEFT model; the name or directory of a model, an adapter or a checkpoint; or a
            (base, adapter) pair of names.
        args: The method's config, from dscompat or from TRL. None selects the defaults.
        train_dataset: A path, a Hub name, a `datasets.Dataset`, a list of rows or an iterable, or a list of these.
        eval_dataset: As `train_dataset`, or a dict of such datasets by name.
        processing_class: The tokenizer or processor. The default is the model's.
        peft_config: The config of a new adapter to train.
        quantization_config: The bitsandbytes config with which a named model is loaded.
        callbacks: transformers' TrainerCallback instances or classes.
        compute_metrics: A function from an EvalPrediction to a dict of numbers.
        preprocess_logits_for_metrics: A function from a batch's logits and labels to the predictions to keep.
        optimizers: An optimizer and a scheduler. Either may be None.
        optimizer_cls_and_kwargs: An optimizer class and its keyword arguments.

    Raises:
        CompatError: An argument, the data or a model is invalid. The subclass gives the category.
    """

    _config_class: ClassVar[type[Settings]]
    _algorithm_class: ClassVar[type[Algorithm]]
    _custom_loss_class: ClassVar[type[Algorithm]]  # replaces _algorithm_class if loss_func is set
    _auxiliary_inputs = AuxiliaryInputs()
    _formatting_func: FormattingFunction | None = None
    _is_constructed = False

    def __init__(
        self,
        model: ModelArgument,
        args: ConfigT | TrainingArguments | None = None,
        *,
        train_dataset: DatasetArgument | None = None,
        eval_dataset: EvalDatasetArgument | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        peft_config: PeftConfig | None = None,
        quantization_config: BitsAndBytesConfig | None = None,
        callbacks: Sequence[TrainerCallback | type[TrainerCallback]] | None = None,
        compute_metrics: ComputeMetrics | None = None,
        preprocess_logits_for_metrics: PreprocessLogits | None = None,
        optimizers: tuple[Optimizer | None, LRScheduler | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, Any]] | None = None,
        **unsupported: object,
    ) -> None:
        overrides.check_unsupported_arguments(self, unsupported)
        user_config = self._convert_config(args)
        config = accelerate.apply_accelerate_environment(_apply_trust_remote_code(apply_stored_defaults(user_config)))
        self.state = TrainerState()
        algorithm_class = self._get_algorithm_class(config)
        spec = algorithm_class.get_spec(config)
        if compute_metrics and spec.needs_rewards:
            raise ConfigError("'compute_metrics' needs rows with their answers. A reward can log with log_metric.")
        inputs = ModelInputs(
            model,
            self._auxiliary_inputs,
            config,
            spec,
            self.state,
            processing_class,
            peft_config,
            quantization_config,
            CustomOptimizer(*optimizers, optimizer_cls_and_kwargs),
        )
        run = Run(config, spec, inputs, parse_datasets(train_dataset, eval_dataset, config, self._formatting_func))
        run.update_state(self.state)

        self.args: ConfigT = cast(ConfigT, run.args)
        self.processing_class = inputs.tokenizer
        self._run = run
        self._context = run.context
        self._schedule = run.schedule
        self._engine = run.components.policy.engine
        self._loop = LoopState(partial(algorithm_class, self.args, run.components))
        self._evaluator = Evaluator(run, self.state, compute_metrics, preprocess_logits_for_metrics)
        self._callbacks = CallbackDispatcher(self.args, self.state, run.context, self._engine, inputs.tokenizer)
        self._logger = MetricsLogger(self.args, run.context, self.state, run.directory, run.replicas, self._callbacks)
        self._checkpoints = CheckpointManager(self.args, run.context, self._engine, run.directory, run.replicas)
        self._best = BestModelTracker(self.args, self.state, self._checkpoints)
        self._throughput = ThroughputMeter(run.builder.runners, run.context, run.builder.precision)
        skipped = SkippedUpdates(self.args, is_fp16=run.builder.precision == "fp16")
        self._divergence = DivergenceMonitor(run, self.state, self._loop, skipped, self._evaluator, self._checkpoints)
        self._checkpointer = Checkpointer(
            type(self).__name__,
            run,
            self.state,
            self._loop,
            self._checkpoints,
            self._best,
            self._divergence,
            self._logger,
            self._callbacks,
        )
        self._stop_handler = StopHandler(run, self.state, self._loop, self._checkpointer, self._checkpoints)
        self._settings_guard = overrides.SettingsGuard(user_config, self.args, algorithm_class.get_spec)
        self._is_evaluation_scheduled = False  # True during an evaluation that the training loop has started
        self._is_constructed = True

        for callback in callbacks or ():
            self._callbacks.add(callback)
        self._callbacks.sync_events()
        self._callbacks.dispatch_event("on_init_end")

    @classmethod
    def _convert_config(cls, args: ConfigT | TrainingArguments | None) -> ConfigT:
        launcher_environment.export_rank_variables()
        # transformers' TrainingArguments register this globally, which would shard every model that is loaded.
        if getattr(args, "hf_deepspeed_config", None) is not None:
            unset_hf_deepspeed_config()
        return cast(
            ConfigT, cls._config_class() if args is None else conversion.convert_config(args, cls._config_class)
        )

    @classmethod
    def _get_algorithm_class(cls, args: Settings) -> type[Algorithm]:
        return (
            cls._custom_loss_class if isinstance(args, CustomLossSettings) and args.loss_func else cls._algorithm_class
        )

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        overrides.check_overrides(cls)

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_constructed:
            overrides.check_attribute_assignment(self, name)
        super().__setattr__(name, value)

    # Public API.

    @property
    def model(self) -> PreTrainedModel | PeftModel:
        """The transformers or PEFT model that is trained."""
        return self._run.components.policy.wrapper.model

    def train(self, resume_from_checkpoint: ResumeRequest | None = None) -> TrainOutput:
        """Train until the end of the schedule, or until a callback stops the run.

        Args:
            resume_from_checkpoint: A checkpoint's path, or True for the latest valid one in `output_dir`. None uses
                the setting of that name.

        Returns:
            A named tuple of `global_step`, the mean loss `training_loss`, and `metrics`, the mean of each metric.

        Raises:
            SystemExit: The process received SIGTERM, SIGHUP or SIGINT. A checkpoint is saved first.
        """
        start_time = time.monotonic()
        self._run.builder.ownership.check_attached()
        with (
            self._guard_output(self._run.directory.path),
            self._run.enable_generation(),
            self._checkpoints.wait_on_exit(),
        ):
            self._start(self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint)
            try:
                self._run_loop()
            except StopRequestedError:
                self._stop_handler.handle_signal()
            except SharedError as error:
                self._stop_handler.handle_error(error)
        metrics = self._logger.run_totals.compute_means()
        loss = metrics.get("loss", math.nan)
        totals = {"train_loss": loss, "train_runtime": time.monotonic() - start_time}
        return TrainOutput(self.state.global_step, loss, metrics | totals)

    def evaluate(
        self, eval_dataset: EvalDatasetArgument | None = None, *, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Compute and log the method's metrics.

        Args:
            eval_dataset: A dataset, a dict of datasets, or a key of the constructor's `eval_dataset`. None selects
                all of the trainer's evaluation sets.
            metric_key_prefix: The prefix of each metric's name.

        Returns:
            The metrics by name.
        """
        self._settings_guard.check()
        self._run.builder.ownership.check_attached()
        with self._run.enable_watchdog(), self._run.enable_generation():
            self._checkpointer.resume_before_training()
            self._callbacks.sync_events()
            datasets = self._run.datasets
            eval_sets = datasets.eval_sets
            if isinstance(eval_dataset, str) and eval_dataset in eval_sets:
                eval_sets = {"": eval_sets[eval_dataset]}
            elif eval_dataset is not None:
                eval_sets = datasets.tokenize_eval_sets(
                    parse_eval_datasets(eval_dataset, self.args, self._formatting_func)
                )
            if not eval_sets:
                raise ConfigError("There is nothing to evaluate on: give eval_dataset or val_size.")
            metrics = {
                join_metric_name(metric_key_prefix, set_name, key): value
                for set_name, dataset in eval_sets.items()
                for key, value in self._evaluator.evaluate_dataset(self._loop.algorithm, dataset).items()
            }
            is_scheduled = self._is_evaluation_scheduled
            self._logger.log(metrics, self._best.series if is_scheduled and eval_dataset is None else None)
            self._callbacks.dispatch_event(
                "on_evaluate", include=lambda callback: is_scheduled or not is_early_stopping(callback), metrics=metrics
            )
            return metrics

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Write the model or adapter, with its tokenizer, for `from_pretrained`.

        Args:
            output_dir: The destination. None uses the setting of that name.
        """
        self._save_model(output_dir)
        if self.args.push_to_hub and self._run.is_output_directory(output_dir):
            self.push_to_hub("Model save")

    def _save_model(self, output_dir: str | os.PathLike[str] | None) -> None:
        if self._divergence.has_diverged:
            raise TrainingError("The run has diverged, so its model is not saved. Resume from a checkpoint.")
        run = self._run
        run.builder.ownership.check_unchanged()
        directory = Path(output_dir or self.args.output_dir).expanduser()
        run.check_no_input_overlap(directory)
        with self._guard_output(directory):
            self._checkpointer.resume_before_training()
            file_names = self._checkpoints.save_model(directory, run.auxiliary_files, run.get_replicas(directory))
            if run.is_output_directory(directory):
                self._saved_files = self.state.global_step, file_names
            if self._checkpointer.has_started_training and self._is_finished:
                self._checkpoints.delete_overwritten_run(replaced_in=directory, base_name=run.model_description["base"])
            if self._context.stop_signal:
                self._stop_handler.exit_process(f"saved the model in {directory}.")

    @contextmanager
    def _guard_output(self, directory: Path) -> Iterator[None]:
        """Lock `directory` against other runs, enable the watchdog, and defer stop signals to a safe point."""
        self._settings_guard.check()
        with self._run.enable_watchdog(), self._run.lock_directory(directory), self._context.signals.catch_signals():
            yield

    # The loop.

    @property
    def _is_finished(self) -> bool:
        return self._loop.is_stopped_early or self.state.global_step >= self._schedule.step_count

    def _start(self, resume_request: ResumeRequest | None) -> None:
        self._run.check_shared_directory()
        self._callbacks.sync_events()
        self._loop.is_stopped_early = False
        self._saved_files = self._loaded_best_step = None
        if self.args.push_to_hub:
            self._create_repository()
        self._checkpointer.prepare_training(resume_request)

    def _run_loop(self) -> None:
        if self.state.global_step < self._schedule.step_count:
            run_preflight(self._run, self.state, self._loop.algorithm, self._evaluator, self._checkpoints, self._best)
        self._checkpointer.begin_training()
        with self._logger.open_outputs(has_pending_updates=self._loop.pending is not None):
            self._callbacks.begin_training()
            self._evaluate_before_training()
            while not self._is_finished:
                self._callbacks.begin_step()
                epoch = int(self.state.epoch)
                self._train_step()
                self._end_step(ends_epoch=int(self.state.epoch) > epoch or self._is_finished)
            self._end_training()

    def _train_step(self) -> None:
        """Draw one batch of samples, and apply all updates that the algorithm builds from it."""
        step_index = self.state.global_step + 1
        start_time = time.monotonic()
        self._context.watchdog.begin_activity("step", f"step {step_index}")
        stopwatch = self._context.stopwatch
        stopwatch.seconds.clear()
        self._throughput.begin_step()
        token_count = 0
        while True:
            with self._stop_handler.rollback_on_interrupt():
                pending = self._loop.pending or self._prepare_step(step_index)
                if not pending.updates:  # the rewards returned None for every completion
                    self._engine.discard_update()  # drops the preflight's backward
                    break
                self._engine.scheduler_steps_per_update = pending.scheduler_steps
                with stopwatch.measure_phase("training"):
                    token_count += self._apply_update(pending.updates[0], pending.metrics, step_index)
            del pending.updates[0]
            self._loop.pending = pending if pending.updates else None
            if self._loop.pending is None:
                break
            self._checkpointer.current_checkpoint = None
        self._checkpointer.current_checkpoint = None

        seconds = time.monotonic() - start_time
        pending.metrics.add("step_time", seconds)
        pending.metrics.add("tokens_per_second", token_count, seconds)
        self._throughput.record_metrics(pending.metrics, seconds)
        if self._run.components.rollouts is not None:
            for phase in ("generation", "rewards", "sync", "training"):
                pending.metrics.add(f"time/{phase}", stopwatch.seconds[phase])
        self.state.global_step = step_index
        self.state.epoch = self._run.batches.epoch
        self._logger.record_step(pending.metrics)

    def _prepare_step(self, step_index: int) -> PendingUpdates:
        self._engine.eval()
        self._prefetch_rollouts(step_index)
        scheduler_position = self._schedule.get_scheduler_position(step_index - 1)
        samples, step = self._draw_samples(step_index)
        scheduler_steps = self._schedule.get_scheduler_position(step_index) - scheduler_position
        updates = self._loop.algorithm.prepare(samples, step)[: self._schedule.get_update_limit(step_index)]
        if (
            isinstance(self.args, SamplingSettings)
            and self.args.log_completions
            and self._schedule.should_log(step_index)
        ):
            self._logger.log_completions(step, self.processing_class)
        return PendingUpdates(updates, self._reduce_metrics(step.metrics), scheduler_steps)

    def _draw_samples(self, step_index: int) -> tuple[list[Sample], Step]:
        samples, dataset, window, is_streamed = self._run.batches.load_next_batch()
        seed = (self.args.seed, step_index)
        return samples, Step(step_index, seed, training=True, dataset=dataset, window=window, is_streamed=is_streamed)

    def _prefetch_rollouts(self, step_index: int) -> None:
        """Start the rollouts of the next `max_staleness` steps.

        The data position is restored, so that a checkpoint counts only trained rows and a resume generates the rest.
        """
        rollouts = self._run.components.rollouts
        if rollouts is None or not rollouts.max_staleness:
            return
        algorithm = cast(OnlineAlgorithm, self._loop.algorithm)
        batches = self._run.batches
        position = batches.state_dict()
        for future_index in range(step_index, min(step_index + rollouts.max_staleness, self._schedule.step_count) + 1):
            samples, step = self._draw_samples(future_index)
            if not rollouts.has_started(step):
                rollouts.start(algorithm.build_prompts(samples, step), step)
        batches.load_state_dict(position)

    def _apply_update(self, samples: list[Sample], step_metrics: MetricAccumulator, step_index: int) -> int:
        """Run one optimizer step on this rank's `samples`, and return the token count of all ranks."""
        context = self._context
        algorithm = self._loop.algorithm
        engine = self._engine.train()
        learning_rate = engine.learning_rate

        # Each term is divided by its count in the entire update, so the split into ranks and micro-batches is free.
        denominators: Counter[str] = Counter()
        for rank_denominators in context.gather_dp("the loss's denominators", algorithm.compute_denominators(samples)):
            denominators += rank_denominators
        policy = self._run.components.policy
        if policy.router_loss:
            denominators[router.METRIC_NAME] = sum(context.gather_dp("the number of samples", len(samples)))
        # The engine averages over ranks and micro-batches, which the denominators already do.
        scale = float(context.world_size * self.args.gradient_accumulation_steps)

        # This loop neither reads a value from the device nor waits for another rank, so the GPU stays busy.
        results: list[tuple[AssignedMicroBatch, Tensor, dict[str, Total]]] = []
        for batch_count, batch in enumerate(self._run.components.batcher.iter_update_batches(samples), 1):
            totals = policy.add_router_loss(partial(algorithm.compute_loss, batch.samples))
            loss = torch.stack([totals[name].sum / count for name, count in denominators.items()]).sum()
            # An infinite loss can have a finite gradient. A NaN weight makes the engine skip the update.
            weight = torch.where(loss.isfinite(), 0.0 if batch.is_filler else scale, math.nan)
            context.verify_pass("the backward")
            engine.backward(loss * weight)
            is_last = batch_count == self.args.gradient_accumulation_steps
            self._callbacks.dispatch_micro_batch_event("on_pre_optimizer_step" if is_last else "on_substep_end")
            if is_last:
                self._callbacks.raise_deferred_error()
            is_applied = engine.step()
            if is_last:
                self._callbacks.dispatch_micro_batch_event("on_optimizer_step")
            if not batch.is_filler:
                results.append((batch, loss.detach(), {name: total._detach() for name, total in totals.items()}))

        local_metrics = MetricAccumulator()
        local_metrics.add_totals(*(totals for _, _, totals in results))
        metrics = self._reduce_metrics(local_metrics)
        step_metrics.add("learning_rate", learning_rate)
        step_metrics.add("loss", metrics.sum_loss_terms())
        step_metrics.add("grad_norm", engine.grad_norm or 0.0)
        step_metrics.add("skipped_updates", not is_applied)
        step_metrics.merge(metrics)
        if is_applied:
            self._divergence.record_applied(step_index, samples)
        else:
            nonfinite = [sample for batch, loss, _ in results if not loss.isfinite() for sample in batch.samples]
            self._divergence.record_skipped(step_index, samples, nonfinite)
        return sum(context.gather_dp("the number of tokens", sum(sample.token_count for sample in samples)))

    def _reduce_metrics(self, local_metrics: MetricAccumulator) -> MetricAccumulator:
        return MetricAccumulator.from_accumulators(self._context.gather_dp("metrics", local_metrics))

    def _end_step(self, *, ends_epoch: bool) -> None:
        """Log, save and evaluate, as the schedule and the callbacks request."""
        step_index = self.state.global_step
        self._checkpoints.raise_if_failed()
        has_eval_data = self._run.datasets.eval is not None
        callbacks = self._callbacks
        callbacks.end_step(
            ends_epoch=ends_epoch,
            should_log=self._schedule.should_log(step_index),
            should_save=self._schedule.should_save(step_index),
            should_evaluate=has_eval_data and self._schedule.should_evaluate(step_index),
        )
        if callbacks.control.should_log:
            self._logger.log_window()
        callbacks.raise_deferred_error()
        self._loop.is_stopped_early = callbacks.control.should_training_stop

        should_evaluate = has_eval_data and callbacks.control.should_evaluate
        is_regular_save = callbacks.control.should_save
        if is_regular_save or (should_evaluate and self._schedule.saves_before_eval):
            self._save_checkpoint(is_regular=is_regular_save, precedes_evaluation=should_evaluate)
        elif self._is_finished:
            self._divergence.check(is_finished=True)

        if should_evaluate:
            if self._context.stop_signal:
                raise StopRequestedError
            self._run_scheduled_evaluation()
            if callbacks.control.should_save and not is_regular_save:  # requested in on_evaluate
                self._save_checkpoint(is_regular=True, precedes_evaluation=False)
        self._loop.is_stopped_early = callbacks.control.should_training_stop
        if self._context.stop_signal and not self._is_finished:
            raise StopRequestedError

    def _save_checkpoint(self, *, is_regular: bool, precedes_evaluation: bool) -> None:
        self._divergence.check(is_finished=self._is_finished)
        # An on_save callback, or a subclass that overrides evaluate, may read the checkpoint.
        is_read_next = precedes_evaluation and getattr(self.evaluate, "__func__", None) is not Trainer.evaluate
        may_overlap = not (self._is_finished or is_read_next or self._callbacks.has_handler("on_save"))
        self._checkpointer.save(is_provisional=not is_regular, is_regular=is_regular, may_overlap=may_overlap)
        if is_regular:
            self._callbacks.dispatch_event("on_save")

    def _end_training(self) -> None:
        if self.state.global_step < self._schedule.step_count:
            logger.info(f"training stops early, after step {self.state.global_step} of {self._schedule.step_count}.")
            self._divergence.check(is_finished=self._is_finished)
            if self._logger.window:
                self._logger.log_window()
        skipped_count, update_count = self._logger.run_totals.get("skipped_updates", (0, 0))
        self._divergence.skipped.report_total(int(skipped_count), int(update_count))
        self._run.log_stream_totals()
        if self.args.plot_loss:
            self._logger.save_plots()
        if self.args.load_best_model_at_end:
            self._checkpointer.current_checkpoint = self._best.load_into(self._engine, self._context)
            self._loaded_best_step = self.state.best_global_step
        self._callbacks.dispatch_event("on_train_end")
        if self._context.stop_signal:  # _save_model exits the process, so the caller's save_model does not run
            if self._checkpointer.current_checkpoint is None and not self.args.save_only_model:
                self._checkpointer.save(is_provisional=False)
            self._save_model(None)

    def _evaluate_before_training(self) -> None:
        """Run the evaluation that `eval_on_start` requests, or that a stop has prevented at the resumed step."""
        step_index = self.state.global_step
        logged_metrics = self._best.find_evaluations().get(step_index)
        if logged_metrics and self._checkpointer.has_stale_callback_state:
            self._callbacks.dispatch_event("on_evaluate", include=is_stateful, metrics=logged_metrics)
        self._checkpointer.has_stale_callback_state = False
        self._best.update_from_log()
        if self._run.datasets.eval is not None and self._loop.pending is None:
            if step_index == 0 and self.args.eval_on_start:
                self.evaluate()
            if step_index > 0 and self._schedule.should_evaluate(step_index) and not logged_metrics:
                self._run_scheduled_evaluation()
        is_exhausted = self._callbacks.should_stop_early()
        self._loop.is_stopped_early = self._callbacks.control.should_training_stop or is_exhausted

    def _run_scheduled_evaluation(self) -> None:
        self._is_evaluation_scheduled = True
        try:
            metrics = self.evaluate() or {}  # a subclass may return None
        finally:
            self._is_evaluation_scheduled = False
        if self._evaluator.compute_metrics and metrics:  # the preflight does not know the names that it returns
            with self._context.raise_on_all_ranks("Evaluating"):
                self._best.check_metric_name(list(metrics))
        checkpoint = self._checkpointer.current_checkpoint
        if checkpoint is not None and self._best.update(metrics, checkpoint):
            self._checkpoints.prune()
