"""Rewards from Python functions, with TRL's calling convention."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dscompat._support.errors import CompatError, ConfigError, RolloutError, get_error_category
from dscompat._support.safe_text import suggest_name
from dscompat.rewards import user_code
from dscompat.rewards.event_loop import EVENT_LOOP
from dscompat.rewards.inputs import RewardFunction, RewardInput
from dscompat.rewards.log import RewardLog


@contextmanager
def add_error_context(name: str) -> Iterator[None]:
    """Add the reward's `name` to any exception that the user's code raises."""
    try:
        yield
    except CompatError as error:
        raise get_error_category(error)(f"The reward {name}: {error}") from error
    except CancelledError:
        raise RolloutError(
            f"The reward {name} was cancelled, possibly because an async tool blocked the event loop."
        ) from None
    except Exception as error:
        raise RolloutError(f"The reward {name} raised {user_code.describe_error(error)}") from error


class FunctionReward:
    """A reward that a user's function computes. `trainer_state` is passed to the function."""

    def __init__(self, function: RewardFunction, trainer_state: object, file: Path | None = None) -> None:
        unwrapped = getattr(function, "func", function)  # a partial has no name
        self.name: str = getattr(unwrapped, "__name__", type(function).__name__)
        self.file = file
        self.is_async = any(map(inspect.iscoroutinefunction, (unwrapped, type(unwrapped).__call__)))
        self._function = function
        self._trainer_state = trainer_state

    @classmethod
    def from_file(cls, location: str, trainer_state: object) -> FunctionReward:
        """Load the function at `location`, which has the form `file.py:function`."""
        function, path = user_code.load_object(location, "reward")
        if not callable(function):
            file, _, name = location.rpartition(":")
            raise ConfigError(f"The reward {location}: {file} has no function '{name}'.")
        return cls(function, trainer_state, path)

    def check_columns(self, item: RewardInput, sparse_columns: Collection[str]) -> None:
        """Check that every required parameter can be supplied, without calling the function."""
        if "environments" not in inspect.signature(self._function).parameters:
            self._build_arguments([item], RewardLog(self.name, 1), sparse_columns)

    def start_call(self, inputs: list[RewardInput], log: RewardLog, sparse_columns: Collection[str]) -> Future[object]:
        """Call the function, and return a future for its rewards, which is pending only for an async function.

        `sparse_columns` are the columns that some rows lack.
        """
        call = partial(self._function, **self._build_arguments(inputs, log, sparse_columns))
        if self.is_async:
            return EVENT_LOOP.submit(call)
        with add_error_context(self.name):
            rewards = call()
        if inspect.isawaitable(rewards):
            return EVENT_LOOP.submit(lambda: rewards)
        future: Future[object] = Future()
        future.set_result(rewards)
        return future

    def _build_arguments(
        self, inputs: list[RewardInput], log: RewardLog, sparse_columns: Collection[str]
    ) -> dict[str, object]:
        parameters = inspect.signature(self._function).parameters
        rows = [item.columns for item in inputs]
        names = {name for row in rows for name in row if isinstance(name, str)}.union(sparse_columns)
        names -= {"prompt", "completion"} - parameters.keys()  # TRL omits these two from **kwargs
        arguments: dict[str, object] = {name: [row.get(name) for row in rows] for name in sorted(names)}
        arguments["prompts"] = [item.prompt for item in inputs]
        arguments["completions"] = [item.completion for item in inputs]
        arguments["completion_ids"] = [item.ids for item in inputs]
        arguments["trainer_state"] = self._trainer_state
        arguments["log_metric"] = log.log_metric
        arguments["log_extra"] = log.log_extra
        if environments := [item.environment.instance for item in inputs if item.environment]:
            arguments["environments"] = environments

        accepts_kwargs = False
        for name, parameter in parameters.items():
            accepts_kwargs |= parameter.kind is parameter.VAR_KEYWORD
            is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if is_named and parameter.default is parameter.empty and name not in arguments:
                raise self._make_missing_argument_error(name, inputs[0], arguments.keys())
        return arguments if accepts_kwargs else {name: value for name, value in arguments.items() if name in parameters}

    def _make_missing_argument_error(
        self, name: str, item: RewardInput, available_names: Collection[str]
    ) -> ConfigError:
        if name == "environments":
            return ConfigError(f"The reward {self.name} takes 'environments', which needs 'environment_factory'.")
        hint = suggest_name(name, available_names, default=f"Available arguments: {', '.join(available_names)}.")
        return ConfigError(
            f"The reward {self.name} takes '{name}', which is not a column of {item.sample.source}. {hint}"
        )
