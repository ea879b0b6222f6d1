"""Metric reporting to the progress bar, metrics.jsonl, completions.jsonl and the loggers."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NoReturn

from tqdm import tqdm

from dscompat._support.managed_directory import ManagedDirectory
from dscompat._support.safe_text import escape_control_characters, remove_secrets, sanitize_text
from dscompat.checkpoints import NodeReplicas
from dscompat.config.common import Settings
from dscompat.data.batching.step import Step
from dscompat.distributed.context import DistributedContext
from dscompat.distributed.metrics import MetricAccumulator
from dscompat.rewards.inputs import get_columns, to_json_value
from dscompat.trainers.output import jsonl
from dscompat.trainers.reporting import loggers
from dscompat.trainers.reporting.callbacks import CallbackArguments, CallbackDispatcher
from dscompat.trainers.state import TrainerState

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

tqdm.set_lock(threading.RLock())  # the default lock is a semaphore, which a killed rank would leak
SERIES_KEY = "evaluation_series"
_SUMMARY_METRICS = ("loss", "reward", "rewards/accuracies", "accuracy", "tokens_per_second")


def _format_summary(metrics: dict[str, float]) -> str:
    parts = []
    for name, value in metrics.items():
        if name == "tokens_per_second":
            parts.append(f"{value:,.0f} tokens/s")
        elif name == "mfu":
            parts.append(f"MFU {value:.0%}")
        elif name.removeprefix("eval_") in _SUMMARY_METRICS or (name.startswith("eval_") and name.endswith("_loss")):
            parts.append(f"{name} {value:.4g}")
    return sanitize_text(", ".join(parts))


def is_evaluation(entry: dict[str, Any]) -> bool:
    """Return whether the log entry `entry` contains the metrics of an evaluation."""
    return any(name.startswith("eval_") and name.endswith("runtime") for name in entry)


def _format_metric_name(name: str) -> str:
    name = escape_control_characters(name)  # W&B prints metric names
    return name.replace("eval_", "eval/", 1) if name.startswith("eval_") else f"train/{name}"


class MetricsLogger:
    """Averages the steps' metrics, and writes them. Call its methods on all ranks."""

    def __init__(
        self,
        args: Settings,
        context: DistributedContext,
        state: TrainerState,
        directory: ManagedDirectory,
        replicas: NodeReplicas,
        callbacks: CallbackDispatcher,
    ) -> None:
        self._callbacks = callbacks
        self.window = MetricAccumulator()  # since the last log entry
        self.run_totals = MetricAccumulator()
        self._args = args
        self._context = context
        self._state = state
        self._directory = directory
        self._is_writer = replicas.is_writer
        self._loggers: list[loggers.LoggerBackend] = []
        self._progress_bar: tqdm[NoReturn] | None = None
        self._should_write_files = False  # until training starts, existing logs may belong to another run

    @contextmanager
    def open_outputs(self, *, has_pending_updates: bool) -> Iterator[None]:
        """Truncate the logs to the current step, and open the loggers and the progress bar for the block.

        With `has_pending_updates`, the next step's completions are kept, because that step is already generated.
        """
        context = self._context
        step = self._state.global_step
        self._should_write_files = True
        with ExitStack() as stack:
            history = []
            with context.raise_on_all_ranks(f"Writing to {self._directory.path}"):
                if self._is_writer:
                    self._truncate_log(jsonl.METRICS_FILE, step)
                    self._truncate_log(jsonl.COMPLETIONS_FILE, step + 1 if has_pending_updates else step)
                if context.is_main:
                    history = list(jsonl.read_entries(self._directory.path / jsonl.METRICS_FILE, step))
                    self._loggers = loggers.open_loggers(
                        self._args, CallbackArguments(self._args, context), self._state, stack
                    )
            self._state.log_history = context.broadcast("the log", history)

            if context.is_main and not self._args.disable_tqdm:
                redraw_seconds = 0.1 if sys.stderr.isatty() else 10  # a log file keeps every redraw
                total = self._state.max_steps
                progress_bar = tqdm(
                    total=total, initial=step, unit="step", mininterval=redraw_seconds, dynamic_ncols=True
                )
                self._progress_bar = stack.enter_context(progress_bar)
            try:
                yield
            finally:
                self._progress_bar = None
                self._loggers = []

    def _truncate_log(self, name: str, last_step: int) -> None:
        path = self._directory.path / name
        if jsonl.is_run_log(path):
            jsonl.truncate_after_step(path, last_step, self._directory.private_directory)
        else:
            self._directory.move_to_backup(name)

    def record_step(self, metrics: MetricAccumulator) -> None:
        """Accumulate the finite metrics of one step, and advance the progress bar."""
        self.window.merge(metrics.filter_finite())
        self.run_totals.merge(metrics.filter_finite())
        if self._progress_bar is not None:
            self._progress_bar.set_postfix_str(_format_summary(metrics.compute_means()), refresh=False)
            self._progress_bar.update()

    def log_window(self) -> None:
        """Log the means of the metrics since the last call, and reset `window`."""
        # loss and grad_norm are NaN if no step of the window had a finite value.
        metrics = {"loss": math.nan, "grad_norm": math.nan, **self.window.compute_means()}
        self.window = MetricAccumulator()
        self.log(metrics)

    def log(self, metrics: dict[str, float], series: str | None = None) -> None:
        """Log `metrics` at the current step, and dispatch on_log.

        `series` marks a scheduled evaluation, which is comparable with the others of that series.
        """
        state = self._state
        entry = {"step": state.global_step, "epoch": state.epoch, **metrics} | ({SERIES_KEY: series} if series else {})
        state.log_history.append(entry)
        self._write_entry(entry, metrics)
        self._callbacks.dispatch_event("on_log", logs={**metrics, "epoch": state.epoch})

    def _write_entry(self, entry: dict[str, Any], metrics: dict[str, float]) -> None:
        state = self._state
        path = self._directory.path / jsonl.METRICS_FILE
        with self._context.raise_on_all_ranks(f"Writing {path}"):
            if self._is_writer and self._should_write_files:
                path.parent.mkdir(parents=True, exist_ok=True)
                jsonl.append_entries(path, [entry])
            if not self._context.is_main:
                return
            finite_metrics = {
                _format_metric_name(name): value for name, value in metrics.items() if math.isfinite(value)
            }
            for logger in self._loggers:
                logger.log_metrics(state.global_step, finite_metrics)
            if self._progress_bar is None or is_evaluation(metrics):
                with suppress(OSError):  # the terminal may be closed
                    tqdm.write(f"step {state.global_step}/{state.max_steps}: {_format_summary(metrics)}", sys.stderr)

    def log_completions(self, step: Step, tokenizer: PreTrainedTokenizerBase) -> None:
        """Gather the completions of `step` on rank 0, and write them to completions.jsonl and the loggers."""
        entries = []
        for sample, details in step.completions:
            prompt = tokenizer.decode(sample.prompt)
            completion = tokenizer.decode(sample.completions[0].ids)
            entry = {"step": step.index, "prompt": prompt, "completion": completion, **details}
            if "columns" in sample.fields:
                columns = {name: value for name, value in get_columns(sample).items() if name != "prompt"}
                entry["columns"] = remove_secrets(to_json_value(columns))
            entries.append(entry)
        entries = self._context.gather_on_main("completions", entries)
        path = self._directory.path / jsonl.COMPLETIONS_FILE
        with self._context.raise_on_all_ranks(f"Writing {path}"):
            if self._context.is_main and entries:
                jsonl.append_entries(path, entries)
                for logger in self._loggers:
                    logger.log_completions(step.index, entries)

    def save_plots(self) -> None:
        """Save plots of the log history in the output directory."""
        with self._context.raise_on_all_ranks(f"Writing the metric plots to {self._directory.path}"):
            if self._context.is_main:
                with self._directory.create_staging_directory() as staging:
                    loggers.plot_metrics(self._state.log_history, staging)
                    self._directory.install(staging)
