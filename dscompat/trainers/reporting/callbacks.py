"""Event dispatch to transformers' TrainerCallback, with control flags that are synchronized across ranks."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterable
from dataclasses import MISSING, asdict
from typing import TYPE_CHECKING, Any, TypeGuard

import transformers
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl
from transformers.trainer_callback import ExportableState

from dscompat import Engine
from dscompat._support.errors import CompatError, ConfigError, TrainingError
from dscompat._support.json_values import convert_to_json
from dscompat._support.log import logger
from dscompat.config.common import Settings
from dscompat.distributed.context import DistributedContext
from dscompat.rewards.user_code import describe_error
from dscompat.trainers.schedule import tracks_best_model
from dscompat.trainers.state import TrainerState

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
_UNSUPPORTED_EVENTS = ("on_predict", "on_prediction_step", "on_push_begin")
_MICRO_BATCH_EVENTS = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")
_CONTROL_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class CallbackArguments:
    """The `args` of a callback: the config, the rank's attributes, and TrainingArguments' defaults for other names."""

    def __init__(self, args: Settings, context: DistributedContext) -> None:
        overrides = {
            "metric_for_best_model": args._best_metric if tracks_best_model(args) else None,
            "greater_is_better": args._is_greater_better if tracks_best_model(args) else args.greater_is_better,
            "eval_strategy": args._eval_strategy or "steps",
            "report_to": args.report_to or [],
            "device": context.device,
            "world_size": context.world_size,
            "process_index": context.rank,
            "should_save": context.is_main,
            "should_log": context.is_main,
            "train_batch_size": args.per_device_train_batch_size,
            "eval_batch_size": args.per_device_eval_batch_size,
        }
        vars(self).update(overrides, _args=args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        field = transformers.TrainingArguments.__dataclass_fields__.get(name)
        if field is None or hasattr(self._args, name):
            return getattr(self._args, name)
        return field.default_factory() if field.default is MISSING else field.default

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._args, name, value)

    def to_dict(self) -> dict[str, Any]:
        settings: dict[str, Any] = convert_to_json(asdict(self._args))
        return settings

    to_sanitized_dict = to_dict

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)


def _has_handler(callback: object, event: str) -> bool:
    method = getattr(callback, event, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(TrainerCallback, event)


def is_early_stopping(callback: object) -> TypeGuard[EarlyStoppingCallback]:
    """Return whether `callback` is an EarlyStoppingCallback."""
    return isinstance(callback, EarlyStoppingCallback)


def is_stateful(callback: object) -> TypeGuard[ExportableState]:
    """Return whether checkpoints store the state of `callback`."""
    return isinstance(callback, ExportableState)


class EarlyStopping(EarlyStoppingCallback):
    """The callback that implements the setting `early_stopping_patience`."""

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        """Skip transformers' validation, which would warn on each rank. The trainer validates the settings."""


class CallbackDispatcher:
    """Dispatches events to the callbacks. Call its methods on all ranks.

    An event that has no handler on any rank causes no communication.
    """

    def __init__(
        self,
        args: Settings,
        state: TrainerState,
        context: DistributedContext,
        engine: Engine,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        self.control = TrainerControl()
        self._callbacks: list[TrainerCallback] = []
        self._args = args
        self._state = state
        self._context = context
        self._handled_events: set[str] = set()
        self._is_in_epoch = False
        self._engine = engine
        self._deferred_error: CompatError | None = None
        self._common_kwargs = {
            "model": engine.module.model,
            "processing_class": tokenizer,
            "optimizer": engine.torch_optimizer,
            "train_dataloader": None,
            "eval_dataloader": None,
        }
        if args.early_stopping_patience:
            self.add(EarlyStopping(args.early_stopping_patience))

    def add(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        """Register `callback`, an instance or a class. Raise ConfigError if it has no event method."""
        callback = callback() if isinstance(callback, type) else callback
        if not any(hasattr(callback, event) for event in _EVENTS):
            raise ConfigError(f"A callback must be a TrainerCallback of transformers, not {type(callback).__name__}.")
        if unsupported_events := [event for event in _UNSUPPORTED_EVENTS if _has_handler(callback, event)]:
            logger.warning(
                f"{type(callback).__name__} defines {', '.join(unsupported_events)}, which dscompat never calls."
            )
        self._callbacks.append(callback)

    def pop(self, target: TrainerCallback | type[TrainerCallback]) -> TrainerCallback | None:
        """Remove and return `target`, or the first instance of that class. Return None if there is none."""
        for callback in self._callbacks:
            if callback is target or (isinstance(target, type) and isinstance(callback, target)):
                self._callbacks.remove(callback)
                return callback
        return None

    def sync_events(self) -> None:
        """Collect the events that have a handler on any rank, because a script may add a callback on one rank only."""
        local_events = [
            event for event in _EVENTS if any(_has_handler(callback, event) for callback in self._callbacks)
        ]
        self._handled_events = set().union(*self._context.all_gather("the callbacks' events", local_events))

    def has_handler(self, event: str) -> bool:
        """Return whether any rank had a handler for `event` at the last `sync_events`."""
        return event in self._handled_events

    def _call_handlers(self, event: str, callbacks: Iterable[TrainerCallback], **event_kwargs: object) -> None:
        args = CallbackArguments(self._args, self._context)
        event_kwargs["lr_scheduler"] = self._engine.lr_scheduler  # a resume may replace it
        for callback in callbacks:
            if not _has_handler(callback, event):
                continue
            try:
                returned_control = getattr(callback, event)(
                    args, self._state, self.control, **self._common_kwargs, **event_kwargs
                )
            except CompatError:
                raise
            except Exception as error:  # user code can raise any exception
                raise TrainingError(f"{type(callback).__name__}.{event} raised {describe_error(error)}") from error
            self.control = returned_control or self.control

    def dispatch_event(
        self, event: str, *, include: Callable[[TrainerCallback], bool] = lambda callback: True, **event_kwargs: object
    ) -> None:
        """Dispatch `event` to the callbacks that `include` selects. A flag changed on any rank changes on all."""
        if event not in self._handled_events:
            return
        previous_control = copy.copy(self.control)
        self._context.watchdog.phase = f"the callbacks' {event}"
        with self._context.raise_on_all_ranks(f"A callback's {event}"):
            self._call_handlers(event, list(filter(include, self._callbacks)), **event_kwargs)
        changed_flags = [
            flag for flag in _CONTROL_FLAGS if getattr(self.control, flag) != getattr(previous_control, flag)
        ]
        for flag in set().union(*self._context.all_gather("the callbacks' control flags", changed_flags)):
            setattr(self.control, flag, not getattr(previous_control, flag))

    def dispatch_micro_batch_event(self, event: str) -> None:
        """Dispatch `event` without communication, and defer any error to `raise_deferred_error`.

        Changes to `control` are ignored, as in transformers.
        """
        if event not in self._handled_events or self._deferred_error:
            return
        previous_control = copy.copy(self.control)
        try:
            self._call_handlers(event, self._callbacks)
        except CompatError as error:
            self._deferred_error = error
        self.control = previous_control

    def raise_deferred_error(self) -> None:
        """Raise a callback's error from a micro-batch event on all ranks, so that the run can save a checkpoint."""
        if self._handled_events.isdisjoint(_MICRO_BATCH_EVENTS):
            return
        error, self._deferred_error = self._deferred_error, None
        with self._context.raise_on_all_ranks("A callback"):
            if error:
                raise error

    def should_stop_early(self) -> bool:
        """Return whether early stopping has ended the run. A checkpoint stores its counter, but not `control`."""
        callbacks = filter(is_early_stopping, self._callbacks)
        should_stop = any(
            callback.early_stopping_patience_counter >= callback.early_stopping_patience for callback in callbacks
        )
        return any(self._context.all_gather("early stopping", should_stop))

    def reset_early_stopping(self) -> None:
        """Reset the early stopping callbacks' count of evaluations without improvement."""
        for callback in filter(is_early_stopping, self._callbacks):
            callback.early_stopping_patience_counter = 0

    def begin_training(self) -> None:
        """Reset `control`, and dispatch on_train_begin."""
        self.control = TrainerControl()
        self._is_in_epoch = False
        self.dispatch_event("on_train_begin")

    def begin_step(self) -> None:
        """Dispatch on_step_begin, preceded by on_epoch_begin for the first step of an epoch."""
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self.dispatch_event("on_epoch_begin")
        self.dispatch_event("on_step_begin")

    def end_step(self, *, ends_epoch: bool, should_log: bool, should_save: bool, should_evaluate: bool) -> None:
        """Set the scheduled actions in `control`, and dispatch on_step_end and, if the epoch ends, on_epoch_end.

        Callbacks may change the flags, so read them from `control` afterwards.
        """
        self.control.should_log, self.control.should_save, self.control.should_evaluate = (
            should_log,
            should_save,
            should_evaluate,
        )
        self.dispatch_event("on_step_end")
        if self.control.should_epoch_stop and not (ends_epoch or self.control.should_training_stop):
            with self._context.raise_on_all_ranks("A callback"):
                raise TrainingError(
                    "A callback set should_epoch_stop, but dscompat cannot end an epoch early. "
                    "Set should_training_stop instead."
                )
        self.control.should_epoch_stop = False
        if ends_epoch or self.control.should_training_stop:
            self._is_in_epoch = False
            self.dispatch_event("on_epoch_end")

    def _get_stateful_callbacks(self) -> list[ExportableState]:
        return list(filter(is_stateful, self._callbacks))

    def state_dict(self) -> list[dict[str, Any]]:
        """Return the class name and the attributes of each stateful callback."""
        return [
            {"class": type(callback).__name__, "attributes": callback.state()["attributes"]}
            for callback in self._get_stateful_callbacks()
        ]

    def load_state_dict(self, saved_entries: list[dict[str, Any]]) -> None:
        """Restore each stateful callback from the first unused entry that has its class name."""
        remaining_entries = list(saved_entries)
        for callback in self._get_stateful_callbacks():
            if match := next((entry for entry in remaining_entries if entry["class"] == type(callback).__name__), None):
                remaining_entries.remove(match)
                vars(callback).update(match["attributes"])
