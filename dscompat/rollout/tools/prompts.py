"""Prompts that are extended after tokenization, with the tool schemas and the text that `reset` returns."""

from __future__ import annotations

from typing import Any, NamedTuple

from dscompat._support.errors import ConfigError, DataError
from dscompat._support.log import logger
from dscompat.data.formats.messages import Messages
from dscompat.data.formats.records import RowFields
from dscompat.data.formats.rows import EMPTY_QUESTION, Row
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.sample import Sample
from dscompat.data.tokenization.encoder import Encoder
from dscompat.data.tokenization.truncation import count_min_prompt_tokens, truncate_sample
from dscompat.rollout.tools.toolbox import ToolSchema


class Prompt(NamedTuple):
    """A rendered prompt."""

    ids: list[int]
    content: str | Messages  # as the rewards receive it
    variables: dict[str, Any]  # of the chat template
    is_truncated: bool


class ToolPrompts:
    """Renders prompts again, and truncates them like the dataset's. The tool schemas are never truncated.

    If `truncation_mode` is None, a prompt with more than `limit` tokens is an error.
    """

    def __init__(self, encoder: Encoder, limit: int, truncation_mode: str | None) -> None:
        self._encoder = encoder
        self._limit = limit
        self._truncation_mode = truncation_mode
        self._logged_warnings: set[str] = set()

    def check_schema_length(self, schemas: list[ToolSchema]) -> None:
        """Check that the tool schemas alone fit within the prompt limit. This runs before the weights load."""
        if not schemas:
            return
        # The prompt names all tools, because the check for tools that the template omits runs later, for each row.
        question = [{"role": "user", "content": " ".join(schema["function"]["name"] for schema in schemas)}]
        try:
            full_sample = self._encoder.encode_prompt(question, Row({"prompt": question, "tools": schemas}))
            if len(full_sample.prompt) > self._limit:
                raise self._make_length_error(full_sample, "the tools")
        except InvalidFieldError as error:
            raise ConfigError(f"The tools cannot be added to the prompt: {error}.") from None

    def render(self, sample: Sample, row: dict[Any, Any], schemas: list[ToolSchema], reset_text: str) -> Prompt:
        """Render the prompt of `sample` with the tool `schemas`, and with `reset_text` appended."""
        prompt = sample.fields["prompt"]
        if prompt == EMPTY_QUESTION and not reset_text:
            raise DataError(f"{sample.source} has no prompt, and no environment's reset has returned one.")
        if not schemas and not reset_text:
            return Prompt(sample.prompt, prompt, {}, is_truncated=False)
        try:
            return self._render_prompt(prompt, RowFields(row), schemas, reset_text)
        except InvalidFieldError as error:
            raise DataError(f"{sample.source}: {error}.") from None

    def _render_prompt(
        self, prompt: str | Messages, columns: RowFields, schemas: list[ToolSchema], reset_text: str
    ) -> Prompt:
        if isinstance(prompt, str):
            if schemas:
                raise InvalidFieldError("with tools a prompt must be a list of messages, not plain text")
            prompt += reset_text
        else:
            prompt = [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + reset_text}]
        if schemas and "tools" in columns:
            self._warn_once("the column 'tools' is not shown to the model, which gets the tools that it can call.")

        tools = schemas or columns.peek("tools")
        row = Row({"prompt": prompt, "tools": tools, "chat_template_kwargs": columns.peek("chat_template_kwargs")})
        full_sample = self._encoder.encode_prompt(prompt, row)
        variables = self._encoder.template.resolve_variables({**row.get_chat_template_kwargs(), "tools": schemas})
        if len(full_sample.prompt) <= self._limit:
            return Prompt(full_sample.prompt, prompt, variables, is_truncated=False)

        if self._truncation_mode is None or not self._can_truncate(full_sample):
            causes = ["the tools"] * bool(schemas) + ["the text from reset"] * bool(reset_text)
            raise self._make_length_error(full_sample, " and ".join(causes))
        self._warn_once(
            f"with the tools or the text from reset some prompts exceed {self._limit} tokens, and their messages are "
            "truncated. The metric prompts/clipped_ratio counts them. See max_prompt_length."
        )
        return Prompt(
            truncate_sample(full_sample, self._limit, self._truncation_mode).prompt,
            prompt,
            variables,
            is_truncated=True,
        )

    def _can_truncate(self, full_sample: Sample) -> bool:
        """Return whether truncating the message contents is sufficient, and leaves part of the user's message."""
        contents = full_sample.find_contents() if full_sample.find_contents else []
        system_length = sum(content.size for content in contents[:1] if content.role == "system")
        template_length = count_min_prompt_tokens(len(full_sample.prompt), contents) - system_length
        has_question = any(content.role == "user" for content in contents)
        return has_question and template_length + max(1, self._limit // 8) <= self._limit

    def _make_length_error(self, full_sample: Sample, cause: str) -> InvalidFieldError:
        return InvalidFieldError(
            f"with {cause} the prompt has {len(full_sample.prompt)} tokens, above the limit of {self._limit}. "
            "Raise 'max_prompt_length'"
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning(message)
