"""The auxiliary methods that scripts for transformers and TRL call on a trainer."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from dscompat._support.errors import (
    ConfigError,
)
from dscompat._support.json_values import convert_to_json
from dscompat._support.safe_text import sanitize_text
from dscompat.config.common import Settings
from dscompat.distributed.context import DistributedContext
from dscompat.trainers.reporting import hub
from dscompat.trainers.reporting.callbacks import CallbackDispatcher
from dscompat.trainers.reporting.metrics import SERIES_KEY, MetricsLogger, is_evaluation
from dscompat.trainers.reporting.model_card import is_hub_name, render_card
from dscompat.trainers.setup.run import Run
from dscompat.trainers.state import TrainerState

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo
    from torch import nn
    from transformers import TrainerCallback


class Accelerator:
    """The part of accelerate's Accelerator that tells a script where it runs."""

    def __init__(self, context: DistributedContext) -> None:
        self._context = context
        self.device = context.device
        self.process_index = context.rank
        self.num_processes = context.world_size
        self.is_main_process = context.is_main
        self.local_process_index = int(os.environ.get("LOCAL_RANK", "0"))
        self.is_local_main_process = self.local_process_index == 0

    def print(self, *values: object, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        with self._context.disable_timeout():
            self._context.checked_barrier("wait_for_everyone")

    def unwrap_model(self, model: nn.Module) -> nn.Module:
        return model

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"dscompat does not run on accelerate, so trainer.accelerator has no '{name}'. "
            "Use torch.distributed for collectives, and trainer.save_model for the weights."
        )


class TrainerMixin:
    """The auxiliary methods of Trainer. `log`, `create_model_card` and `push_to_hub` must be called on all ranks."""

    args: Settings
    state: TrainerState
    _run: Run
    _context: DistributedContext
    _callbacks: CallbackDispatcher
    _logger: MetricsLogger
    _loaded_best_step: int | None = None  # if the model has the best checkpoint's weights
    _saved_files: tuple[int, list[str]] | None = None  # the step of the model in output_dir, and on rank 0 its files

    def _save_model(self, output_dir: str | os.PathLike[str] | None) -> None:
        raise NotImplementedError

    @cached_property
    def accelerator(self) -> Accelerator:
        """The rank and device attributes of accelerate's Accelerator."""
        return Accelerator(self._context)

    @cached_property
    def hub_model_id(self) -> str:
        """The Hub repository's name, which includes its owner once the repository is created."""
        return hub.get_repository_name(self.args)

    def is_world_process_zero(self) -> bool:
        """Return whether this is rank 0."""
        return self._context.is_main

    def is_local_process_zero(self) -> bool:
        """Return whether this is the first rank of its node."""
        return self.accelerator.is_local_main_process

    def add_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        """Add `callback`, an instance or a class."""
        self._callbacks.add(callback)

    def pop_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> TrainerCallback | None:
        """Remove and return `callback`, or the first instance of that class."""
        return self._callbacks.pop(callback)

    def remove_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        """Remove `callback`, or the first instance of that class."""
        self._callbacks.pop(callback)

    def log(self, logs: dict[str, float]) -> None:
        """Write `logs` to metrics.jsonl and the loggers, at the current step."""
        self._logger.log(logs)

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        """Print `metrics` on rank 0, under the heading `split`."""
        if self._context.is_main:
            print(
                sanitize_text(
                    "\n".join([f"{split} metrics", *(f"  {name} = {metrics[name]}" for name in sorted(metrics))])
                )
            )

    def save_metrics(self, split: str, metrics: dict[str, float]) -> None:
        """Write `metrics` to the output directory, in a file named `split` + "_results.json"."""
        self._write_json(f"{split}_results.json", metrics)

    def save_state(self) -> None:
        """Write `state` to trainer_state.json in the output directory."""
        self._write_json("trainer_state.json", asdict(self.state))

    def end(self) -> None:
        """Do nothing. `train` closes all loggers that it opens."""

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        if self._context.is_main:
            with self._run.directory.create_staging_directory() as staging:
                (staging / name).write_text(json.dumps(convert_to_json(content), indent=2) + "\n", encoding="utf-8")
                self._run.directory.install(staging)

    def create_model_card(
        self,
        model_name: str | None = None,
        dataset_name: str | list[str] | None = None,
        tags: str | list[str] | None = None,
    ) -> None:
        """Write README.md to the output directory.

        Args:
            model_name: The card's title. The default is the repository's name.
            dataset_name: The Hub names of the datasets. The default is those that the run has read.
            tags: Additional tags.
        """
        with self._run_on_main("Writing the model card") as is_main:
            if is_main:
                base = self._run.model_description["base"]
                dataset_names = (
                    [dataset_name] if isinstance(dataset_name, str) else dataset_name or self._run.hub_datasets
                )
                run_description = self._run.get_resolved_settings() | {
                    "method": self.args._method,
                    "base": base if is_hub_name(base) else None,
                    "hub_datasets": [name for name in dataset_names if is_hub_name(name) and not os.path.exists(name)],
                }
                options = {"model_name": model_name or self.hub_model_id.rpartition("/")[2], "tags": tags}
                # An evaluation that the script has called may be of other data, or of the best checkpoint's weights.
                history = [entry for entry in self.state.log_history if SERIES_KEY in entry or not is_evaluation(entry)]
                step = self._loaded_best_step or self.state.global_step
                hub.write_card(self._run.directory, render_card(run_description, history, step, options))

    def push_to_hub(
        self,
        commit_message: str = "End of training",
        *,
        token: str | None = None,
        revision: str | None = None,
        model_name: str | None = None,
        dataset_name: str | list[str] | None = None,
        tags: str | list[str] | None = None,
    ) -> CommitInfo | None:
        """Save the model to the output directory unless it is already there, and upload it with a model card.

        Args:
            commit_message: The message of the commit.
            token: The Hub token. The default is the setting `hub_token`.
            revision: The branch to commit to.
            model_name: As for `create_model_card`.
            dataset_name: As for `create_model_card`.
            tags: As for `create_model_card`.

        Returns:
            The commit on rank 0, and None on the other ranks.
        """
        if self._saved_files is None or self._saved_files[0] != self.state.global_step:
            self._save_model(None)
        assert self._saved_files is not None
        self._create_repository(token)
        self.create_model_card(model_name, dataset_name, tags)
        commit = None
        with self._run_on_main("Uploading the model") as is_main:
            if is_main:
                commit = hub.upload_model(self.args, self._saved_files[1], commit_message, token, revision)
        return commit

    def _create_repository(self, token: str | None = None) -> None:
        if self._run.base_directory is not None:
            raise ConfigError(
                f"The adapter's base model is only in {self._run.base_directory}, so the adapter cannot be uploaded "
                "alone. Leave 'push_to_hub' out, and upload the result of `dscompat export --merge`."
            )
        name = ""
        with self._run_on_main("Creating the repository") as is_main:
            if is_main:
                name = hub.create_repository(self.args, token)
        vars(self)["hub_model_id"] = self._context.broadcast("the repository's name", name)

    @contextmanager
    def _run_on_main(self, action: str) -> Iterator[bool]:
        with self._context.disable_timeout(), self._context.raise_on_all_ranks(action):
            yield self._context.is_main
