"""Logger backends (TensorBoard, W&B, SwanLab and transformers' integrations), and plots of the metrics."""

from __future__ import annotations

import html
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dscompat._support.errors import ConfigError
from dscompat._support.json_values import convert_to_json
from dscompat._support.safe_text import escape_control_characters, get_first_line, remove_secrets
from dscompat.config.common import Settings
from dscompat.trainers.state import TrainerState

if TYPE_CHECKING:
    from dscompat.trainers.reporting.callbacks import CallbackArguments

_PLOTTED_METRICS = ("loss", "reward", "rewards/accuracies")


class LoggerBackend(NamedTuple):
    """An open logger. The first argument of each function is the step."""

    log_metrics: Callable[[int, dict[str, float]], None]
    log_completions: Callable[[int, list[dict[str, Any]]], None]  # entries of completions.jsonl


def _build_table(entries: list[dict[str, Any]]) -> tuple[list[str], list[list[object]]]:
    """Return column names and rows. Non-numeric columns become text, because W&B requires one type per column."""
    flat_rows: list[dict[str, Any]] = [{} for _ in entries]
    for row, entry in zip(flat_rows, entries, strict=True):
        for key, value in entry.items():
            row.update({f"{key}/{name}": item for name, item in value.items()} if type(value) is dict else {key: value})
    column_names = list(dict.fromkeys(name for row in flat_rows for name in row))
    for name in column_names:
        if any(type(row.get(name)) not in (int, float, type(None)) for row in flat_rows):
            for row in flat_rows:
                if not isinstance(row.get(name), str | None):
                    row[name] = json.dumps(row[name], ensure_ascii=False)
    return column_names, [[row.get(name) for name in column_names] for row in flat_rows]


def _format_markdown_table(column_names: list[str], rows: list[list[object]]) -> str:
    def format_row(values: Sequence[object]) -> str:
        return "| " + " | ".join(map(_format_markdown_cell, values)) + " |"

    return "\n".join([format_row(column_names), "|" + "---|" * len(column_names), *map(format_row, rows)])


def _format_markdown_cell(value: object) -> str:
    """Escape `value`, because a chat template's tokens would be parsed as HTML tags and column separators."""
    text = html.escape(escape_control_characters("" if value is None else str(value)), quote=False)
    for character in "|*`[\\":
        text = text.replace(character, f"&#{ord(character)};")
    return text.replace("\n", "<br>").encode(errors="replace").decode()


def check_packages_installed(args: Settings) -> None:
    """Raise ConfigError if a package that `report_to` or `plot_loss` requires is not installed."""
    setting_by_package = {name: "report_to" for name in args.report_to or () if name != "none"}
    if args.plot_loss:
        setting_by_package["matplotlib"] = "plot_loss"
    for package, key in setting_by_package.items():
        if not find_spec(package):
            raise ConfigError(f"'{key}' needs {package}. Run `pip install {package}`, or unset '{key}'.")


def _open_tensorboard(args: Settings, start_step: int, stack: ExitStack) -> LoggerBackend:
    from torch.utils.tensorboard import SummaryWriter

    directory = args.logging_dir or Path(args.output_dir, "runs")
    writer = SummaryWriter(directory, purge_step=start_step + 1 if start_step else None)
    stack.callback(writer.close)

    def log_metrics(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    def log_completions(step: int, entries: list[dict[str, Any]]) -> None:
        writer.add_text("completions", _format_markdown_table(*_build_table(entries)), step)

    return LoggerBackend(log_metrics, log_completions)


@contextmanager
def _hide_command_line_arguments() -> Iterator[None]:
    """Truncate sys.argv, which loggers record and which may contain secrets. The logged config has the settings."""
    original_argv = sys.argv
    sys.argv = original_argv[:1]
    try:
        yield
    finally:
        sys.argv = original_argv


def _open_wandb(args: Settings, start_step: int, stack: ExitStack) -> LoggerBackend:
    import wandb

    run = wandb.run
    if run is None:
        options: dict[str, Any] = {
            "name": args.run_name,
            "config": remove_secrets(asdict(args)),
            "project": os.environ.get("WANDB_PROJECT", "dscompat"),
            "dir": os.environ.get("WANDB_DIR", args.output_dir),
        }
        printed_text = f"{options['dir']} {options['name']}"
        if escape_control_characters(printed_text) != printed_text:  # wandb prints both without escaping
            options["settings"] = wandb.Settings(silent=True)
        try:
            with _hide_command_line_arguments():
                run = stack.enter_context(wandb.init(**options))
        except wandb.Error as error:
            raise ConfigError(
                f"wandb did not start: {get_first_line(error)} Log in, or set WANDB_MODE=offline."
            ) from None
    run.define_metric("*", step_metric="train/global_step")

    def log_values(step: int, values: Mapping[str, object]) -> None:
        run.log({**values, "train/global_step": step})

    def log_completions(step: int, entries: list[dict[str, Any]]) -> None:
        column_names, rows = _build_table(entries)
        log_values(step, {"completions": wandb.Table(columns=column_names, data=rows)})

    return LoggerBackend(log_values, log_completions)


def _open_swanlab(args: Settings, start_step: int, stack: ExitStack) -> LoggerBackend:
    """Start SwanLab directly, because transformers' callback cannot start its newer releases."""
    project = os.environ.pop("SWANLAB_PROJECT", "dscompat")  # newer releases parse this variable as JSON
    import swanlab

    stack.enter_context(_hide_command_line_arguments())  # SwanLab reads sys.argv later, in a thread
    try:
        swanlab.init(project=project, experiment_name=args.run_name, config=convert_to_json(asdict(args)))
    except Exception as error:  # SwanLab has no common error class
        raise ConfigError(
            f"swanlab did not start: {get_first_line(error)} Log in, or set SWANLAB_MODE=offline."
        ) from None
    stack.callback(swanlab.finish)
    return LoggerBackend(lambda step, metrics: swanlab.log(metrics, step=step), lambda step, entries: None)


def _open_transformers_integration(
    name: str, args: CallbackArguments, state: TrainerState, stack: ExitStack
) -> LoggerBackend:
    from transformers import TrainerControl
    from transformers.integrations import INTEGRATION_TO_CALLBACK

    control = TrainerControl()
    try:
        with _hide_command_line_arguments():
            callback = INTEGRATION_TO_CALLBACK[name]()
            callback.on_init_end(args, state, control, model=None)
            callback.on_train_begin(args, state, control, model=None)
    except Exception as error:  # the loggers have no common error class
        raise ConfigError(f"{name} did not start: {get_first_line(error)}") from None
    stack.callback(callback.on_train_end, args, state, control, model=None)

    def log_metrics(step: int, metrics: dict[str, float]) -> None:
        logs = {key.removeprefix("train/").replace("eval/", "eval_", 1): value for key, value in metrics.items()}
        callback.on_log(args, state, control, model=None, logs=logs)

    return LoggerBackend(log_metrics, lambda step, entries: None)


def open_loggers(
    args: Settings, callback_args: CallbackArguments, state: TrainerState, stack: ExitStack
) -> list[LoggerBackend]:
    """Open the loggers of `report_to`, which `stack` closes. transformers' integrations receive `callback_args`."""
    native_openers = {"tensorboard": _open_tensorboard, "wandb": _open_wandb, "swanlab": _open_swanlab}
    return [
        native_openers[name](args, state.global_step, stack)
        if name in native_openers
        else _open_transformers_integration(name, callback_args, state, stack)
        for name in args.report_to or ()
        if name != "none"
    ]


def plot_metrics(history: list[dict[str, Any]], directory: Path) -> None:
    """Save `training_<metric>.png` in `directory` for each plotted metric that `history` contains."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    for name in _PLOTTED_METRICS:
        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        axes = figure.subplots()
        for key, label in ((name, "training"), (f"eval_{name}", "evaluation")):
            entries = [entry for entry in history if entry.get(key) is not None]
            if entries:
                steps = [entry["step"] for entry in entries]
                values = [entry[key] for entry in entries]
                axes.plot(steps, values, label=label, marker="o" if len(steps) < 40 else "", markersize=4)
        if axes.lines:
            axes.set(xlabel="step", ylabel=name)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
            axes.legend()
            figure.savefig(directory / f"training_{name.replace('/', '_')}.png", dpi=110)
