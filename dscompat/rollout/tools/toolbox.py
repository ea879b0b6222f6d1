"""The user's tools and environments, with TRL's conventions, and their execution under a timeout."""

from __future__ import annotations

import inspect
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import suppress
from functools import partial
from typing import Any

from dscompat._support.errors import ConfigError, DataError, RolloutError
from dscompat._support.log import logger
from dscompat._support.safe_text import get_first_line, quote_value, redact_message
from dscompat.rollout.tools.worker_thread import EventLoop, WorkerThread

ToolSchema = dict[str, Any]  # in the format of transformers' get_json_schema

_RESERVED_METHODS = ("reset", "get_reward")


class ToolTimeoutError(Exception):
    """A call did not finish within `tool_timeout`. The model receives the message as the tool's result."""


class TimedCall:
    """A started call of a user's function. It runs on the event loop if it is async, and otherwise on `worker`."""

    def __init__(self, function: Callable[[], Any], worker: WorkerThread, loop: EventLoop, timeout: float) -> None:
        self._runner: WorkerThread | EventLoop = loop if inspect.iscoroutinefunction(function) else worker
        self._loop = loop
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self.future: Future[Any] = self._runner.submit(function)

    @property
    def is_async(self) -> bool:
        return self._runner is self._loop

    def get_result(self) -> object:
        """Wait for the result. Raise ToolTimeoutError, or an Exception for whatever the function raised."""
        try:
            error = self.future.exception(min(max(0.0, self._deadline - time.monotonic()), threading.TIMEOUT_MAX))
        except (FutureTimeoutError, CancelledError):
            self._runner.cancel_call(self.future)
            raise ToolTimeoutError(f"No result within {self._timeout:g} seconds.") from None
        if error is not None and not isinstance(error, Exception):
            raise RuntimeError(repr(error)).with_traceback(error.__traceback__)
        value = self.future.result()
        if not inspect.isawaitable(value):
            return value
        # A plain wrapper around an async function.
        self._runner = self._loop
        self.future = self._loop.submit(lambda: value)
        return self.get_result()

    def get_required_result(self, description: str) -> object:
        """Wait for a result that the episode cannot continue without. Any failure raises RolloutError."""
        try:
            return self.get_result()
        except ToolTimeoutError:
            raise RolloutError(f"{description} took more than {self._timeout:g} s. See 'tool_timeout'.") from None
        except Exception as error:  # user code can raise anything
            frame = traceback.extract_tb(error.__traceback__)[-1]
            location = f"{frame.filename}, line {frame.lineno}"
            raise RolloutError(f"{description} raised {type(error).__name__}: {error} ({location})") from error


class ToolSession:
    """The tools and the environment instance, if any, that one episode at a time can call.

    It has a dedicated thread, so calls run in the order in which the model wrote them, and can share a connection.
    """

    def __init__(self, toolbox: Toolbox, name: str | None) -> None:
        self.name = name
        self.instance: Any = None
        self._toolbox = toolbox
        self._tools = dict(toolbox.tools)
        self._is_reusable = True
        self._worker: WorkerThread | None = None
        self._factory_call = self._start_call(toolbox.factories[name]) if toolbox.factories else None

    @property
    def schemas(self) -> list[ToolSchema]:
        return self._toolbox.schemas[self.name]

    def wait_for_instance(self) -> None:
        if self._factory_call is None:
            return
        self.instance = self._factory_call.get_required_result("'environment_factory'")
        self._factory_call = None
        if not callable(getattr(self.instance, "reset", None)):
            raise ConfigError(
                f"'environment_factory' returned {quote_value(self.instance)}, which has no method reset."
            )
        self._tools |= {name: getattr(self.instance, name) for name in _get_tool_method_names(type(self.instance))}

    def start_reset(self, row: dict[Any, Any], source: str) -> Callable[[], object]:
        """Start `reset`, and return a function that waits for the observation.

        The factory of a new environment may still be running.
        """
        if self._factory_call is None:
            call = self._start_call(_bind_row(self.instance.reset, row))
        else:
            instance_future = self._factory_call.future
            call = self._start_call(lambda: _bind_row(instance_future.result().reset, row)())

        def wait() -> Any:
            self.wait_for_instance()
            return call.get_required_result(f"{source}: {type(self.instance).__name__}.reset")

        return wait

    def start_tool(self, name: str, arguments: dict[str, object]) -> Callable[[], object]:
        """Start a tool, and return a function that waits for its result or raises its exception."""
        if name not in self._tools:
            return partial(_raise_unknown_tool, name)
        return partial(self._get_tool_result, name, self._start_call(partial(self._tools[name], **arguments)))

    def start_reward(self) -> Future[Any]:
        return self._start_call(self.instance.get_reward).future

    def release(self) -> None:
        if self._is_reusable:
            self._toolbox.release_session(self)

    def _start_call(self, function: Callable[[], object]) -> TimedCall:
        if self._worker is None:
            self._worker = WorkerThread()
            weakref.finalize(self, self._worker.close)
        return TimedCall(function, self._worker, self._toolbox.loop, self._toolbox.timeout)

    def _get_tool_result(self, name: str, call: TimedCall) -> object:
        try:
            return call.get_result()
        except ToolTimeoutError:
            # The call may still modify the environment at any time, and may never release its thread.
            self._is_reusable = False
            if not call.is_async:
                self._worker = None
            self._toolbox.report_failure(name, f"took more than tool_timeout, {self._toolbox.timeout:g} s")
            raise
        except Exception as error:  # user code can raise anything
            self._toolbox.report_failure(
                name, f"raised {type(error).__name__}", f": {quote_value(redact_message(str(error)))}"
            )
            raise


class Toolbox:
    """A run's tools, and a pool of environments that are created on demand. An unnamed factory has the key None."""

    def __init__(
        self,
        tools: list[Callable[..., object]],
        factories: dict[str | None, Callable[[], object]],
        loop: EventLoop,
        timeout: float,
    ) -> None:
        self.factories = factories
        self.loop = loop
        self.timeout = timeout
        common_schemas = [_build_schema(tool) for tool in tools]
        self.tools = {_get_tool_name(schema): tool for schema, tool in zip(common_schemas, tools, strict=True)}
        self.schemas: dict[str | None, list[ToolSchema]] = {} if factories else {None: common_schemas}
        self.environment_classes: list[type] = []
        self._reported_failures: set[tuple[str, str]] = set()
        self._idle_sessions: dict[str | None, list[ToolSession]] = {name: [] for name in factories or [None]}

        for name, factory in factories.items():
            if not callable(factory):
                raise ConfigError(f"'environment_factory' must be a class or a function, not {quote_value(factory)}.")
            session = ToolSession(self, name)
            session.wait_for_instance()
            cls = type(session.instance)
            self.schemas[name] = common_schemas + [
                _build_schema(getattr(session.instance, method)) for method in _get_tool_method_names(cls)
            ]
            if cls not in self.environment_classes:
                self.environment_classes.append(cls)
            session.release()
        for schemas in self.schemas.values():
            for tool_name, count in Counter(map(_get_tool_name, schemas)).items():
                if count > 1:
                    raise ConfigError(f"{count} tools are named {tool_name}. Tool names must be unique.")

    @property
    def tool_names(self) -> list[str]:
        return list(dict.fromkeys(_get_tool_name(schema) for schemas in self.schemas.values() for schema in schemas))

    def acquire_session(self, row: dict[Any, Any], source: str) -> ToolSession:
        """Return an idle or new session for `row`. With named factories, remove the column `environment` from `row`."""
        name = None
        if None not in self._idle_sessions:
            name = row.pop("environment", None)
            if not isinstance(name, str) or name not in self._idle_sessions:
                valid_names = ", ".join(map(str, self._idle_sessions))
                raise DataError(
                    f"{source}: the column 'environment' must be one of {valid_names}, not {quote_value(name)}."
                )
        with suppress(IndexError):
            return self._idle_sessions[name].pop()
        return ToolSession(self, name)

    def release_session(self, session: ToolSession) -> None:
        self._idle_sessions[session.name].append(session)

    def report_failure(self, name: str, failure_type: str, detail: str = "") -> None:
        """Warn once per tool and failure type. Otherwise only the model would see that a faulty tool always fails."""
        if (name, failure_type) not in self._reported_failures:
            self._reported_failures.add((name, failure_type))
            logger.warning(
                f"the tool {name} {failure_type}{detail}. The model gets the error as its result, and "
                "tools/failure_frequency counts such calls."
            )


def _get_tool_method_names(environment_class: type) -> list[str]:
    """List the methods that are tools. It inspects the class, because inspecting an instance runs its properties."""
    methods = inspect.getmembers(environment_class, inspect.isfunction)
    return [name for name, _ in methods if not name.startswith("_") and name not in _RESERVED_METHODS]


def _bind_row(reset: Callable[..., object], row: dict[Any, Any]) -> Callable[[], object]:
    parameters = inspect.signature(reset).parameters
    accepts_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    columns = {name: value for name, value in row.items() if isinstance(name, str)}
    return partial(reset, **{name: value for name, value in columns.items() if accepts_kwargs or name in parameters})


def _raise_unknown_tool(name: str) -> None:
    raise LookupError(f"Tool {name} not found.")


def _get_tool_name(schema: ToolSchema) -> str:
    return str(schema["function"]["name"])


def _build_schema(tool: object) -> ToolSchema:
    from transformers.utils import get_json_schema

    if not inspect.isroutine(tool):
        raise ConfigError(f"A tool must be a function or a method, not {quote_value(tool)}.")
    try:
        schema: ToolSchema = get_json_schema(tool)
    except Exception as error:  # transformers has several classes for these
        raise ConfigError(
            f"The tool {tool.__qualname__} cannot be described to the model: {get_first_line(error).rstrip('.!')}. "
            "Add type hints, and a docstring with each argument under 'Args:'. "
            "An environment's method is not a tool if its name starts with _."
        ) from None
    return schema
