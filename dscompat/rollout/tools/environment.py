"""The environment in which the model calls tools until it replies without a call."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from dscompat._support.errors import RolloutError
from dscompat._support.safe_text import quote_value, redact_message
from dscompat.data.formats.messages import Messages
from dscompat.data.sample import Sample
from dscompat.rollout.tools.chat import ToolChat
from dscompat.rollout.tools.prompts import ToolPrompts
from dscompat.rollout.tools.toolbox import Toolbox


class ToolEnvironment:
    """An Environment that parses the generated tokens but never re-encodes them. `chat` is None without tools."""

    def __init__(
        self,
        toolbox: Toolbox,
        prompts: ToolPrompts,
        chat: ToolChat | None,
        max_turns: int | None,
        get_columns: Callable[[Sample], dict[Any, Any]],
    ) -> None:
        self._toolbox = toolbox
        self._prompts = prompts
        self._chat = chat
        self._remaining_turns = max_turns
        self._get_columns = get_columns
        self._turns: Messages = []
        self._ids: list[int] = []  # the tokens of `_turns`
        self._call_count = 0
        self._failure_count = 0

    def reset(self, sample: Sample) -> Callable[[], list[int]]:
        row = self._get_columns(sample)
        self._session = self._toolbox.acquire_session(row, sample.source)
        observation = self._session.start_reset(row, sample.source) if self._toolbox.factories else None
        return partial(self._wait_for_prompt, sample, observation)

    def _wait_for_prompt(self, sample: Sample, wait: Callable[[], object] | None) -> list[int]:
        observation = wait() if wait else None
        caller_name = f"{sample.source}: {type(self._session.instance).__name__}.reset"
        reset_text = "" if observation is None else _convert_to_text(observation, caller_name)
        if reset_text is None:
            raise RolloutError(f"{caller_name} must return text or None, not {quote_value(observation)}.")
        self._prompt = self._prompts.render(sample, self._get_columns(sample), self._session.schemas, reset_text)
        return self._prompt.ids

    def step(self, reply: list[int]) -> Callable[[], list[int]] | None:
        if self._chat is None or not self._session.schemas:
            return None
        calls = self._record_reply(reply).get("tool_calls")
        if not calls or self._remaining_turns == 0:
            return None
        if self._remaining_turns is not None:
            self._remaining_turns -= 1
        functions = [deepcopy(call["function"]) for call in calls]
        waiters = [self._session.start_tool(function["name"], function["arguments"]) for function in functions]
        return partial(self._wait_for_results, reply, [function["name"] for function in functions], waiters)

    def _record_reply(self, reply: list[int]) -> dict[str, Any]:
        assert self._chat is not None
        message = self._chat.parse_reply(reply, self._prompt.ids + self._ids, self._session.schemas)
        self._turns.append(message)
        self._ids += reply
        return message

    def _wait_for_results(self, reply: list[int], names: list[str], waiters: list[Callable[[], object]]) -> list[int]:
        assert self._chat is not None
        results = [
            {"role": "tool", "name": name, "content": self._get_result_text(name, wait)}
            for name, wait in zip(names, waiters, strict=True)
        ]
        observation = self._chat.encode_results(reply, results, self._prompt.variables)
        self._turns += results
        self._ids += observation
        return observation

    def _get_result_text(self, name: str, wait: Callable[[], object]) -> str:
        self._call_count += 1
        try:
            value = wait()
            fallback_text = str(value)
        except Exception as error:  # the model receives the error as the tool's result
            self._failure_count += 1
            value = fallback_text = str({"error": redact_message(str(error)) or type(error).__name__})
        text = _convert_to_text(value, f"The tool {name}")
        return _replace_surrogates(fallback_text) if text is None else text

    def finish(self, sample: Sample) -> Sample:
        fields: dict[str, object] = {"prompt": self._prompt.content}
        metrics = {"prompts/clipped_ratio": [int(self._prompt.is_truncated), 1]}
        if self._chat is not None:
            metrics["tools/call_frequency"] = [self._call_count, 1]
            metrics["tools/failure_frequency"] = [self._failure_count, self._call_count]
        if self._session.schemas:
            fields["turns"] = self._get_final_turns(sample.completions[0].ids)
        if self._toolbox.factories:
            fields["environment"] = self._session
        return sample.merge_fields(**fields, episode_metrics=metrics)

    def _get_final_turns(self, ids: list[int]) -> Messages:
        if len(ids) > len(self._ids):  # the last reply was truncated, so `step` has not seen it
            self._record_reply(ids[len(self._ids) :])
        turns = list(self._turns)
        while turns and turns[-1]["role"] == "tool":  # results that exceeded the token limit
            turns.pop()
        return turns


def _convert_to_text(value: object, caller_name: str) -> str | None:
    """Convert a string, or a list of content blocks as TRL accepts it, to text. Return None for any other value."""
    if isinstance(value, str):
        return _replace_surrogates(value)
    if not (isinstance(value, list) and value and all(isinstance(block, dict) for block in value)):
        return None
    for block in value:
        if block.get("type") in ("image", "audio", "video") and block["type"] in block:
            raise RolloutError(f"{caller_name} returned {block['type']} content, but dscompat trains on text only.")
    if all(block.keys() == {"type", "text"} and block["type"] == "text" for block in value):
        return _replace_surrogates("".join(str(block["text"]) for block in value))
    return None


def _replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which a file name or a program's output may contain, and which tokenizers reject."""
    return text.encode(errors="replace").decode()
