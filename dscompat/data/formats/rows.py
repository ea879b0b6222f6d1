"""The format-independent interface through which algorithms read a row."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from dscompat._support.safe_text import quote_value
from dscompat.data.formats import column_names, pretokenized, row_images, tool_calls
from dscompat.data.formats.converters import Format, OpenAIPreferenceFormat, Text, detect_format
from dscompat.data.formats.messages import is_swift
from dscompat.data.formats.records import FOR_REWARDS, UNUSED, Record, RowFields
from dscompat.data.formats.value_parsing import (
    UNSUPPORTED_MEDIA_REASON,
    InvalidFieldError,
    is_empty,
    parse_bool,
    parse_number,
    parse_structure,
)

__all__ = ["Row", "Text"]

_MEDIA_COLUMN = re.compile("image|audio|video")

EMPTY_QUESTION = [{"role": "user", "content": ""}]


class Row:
    """A record whose parts are returned as plain text or standard messages.

    The getters raise InvalidFieldError if the requested part is missing or invalid.
    """

    def __init__(self, record: object, tags: Mapping[str, str] | None = None) -> None:
        if not isinstance(record, Mapping):
            raise InvalidFieldError(f"a row must be an object with named fields, not {quote_value(record)}")
        self._record = record
        self._fields = RowFields(record)
        self._default_use = UNUSED
        self._is_swift = is_swift(tags or {})
        self._check_supported_media()
        self._format = detect_format(self._fields, tags or {})

    def _check_supported_media(self) -> None:
        if name := self._fields.find_first(column_names.OTHER_MEDIA):
            raise InvalidFieldError(f"'{name}' is set, but {UNSUPPORTED_MEDIA_REASON}")
        if "rejected_images" in self._fields:
            raise InvalidFieldError("'rejected_images' is set, but the two answers of a pair must have the same prompt")
        # A column with such a name may be only metadata. It is a model input if the text has a placeholder for it.
        for column, value in self._fields.get_unknown_columns().items():
            media_type = _MEDIA_COLUMN.match(column_names.normalize_name(column))
            if media_type and not is_empty(value) and f"<{media_type[0]}>" in str(self._record):
                if media_type[0] != "image":
                    raise InvalidFieldError(f"'{column}' is set, but {UNSUPPORTED_MEDIA_REASON}")
                if not self._fields.find_first(column_names.IMAGES):
                    raise InvalidFieldError(
                        f''''{column}' may contain the images. Set columns to {{"{column}": "images"}}'''
                    )

    def _attach_images(self, *texts: Text) -> list[Text]:
        """Assign the row's images to the messages of `texts`, which are consecutive parts of one conversation."""
        name = self._fields.find_first(column_names.IMAGES)
        column = row_images.parse_image_list(self._fields.consume(name, "images")) if name else []
        conversations = [text for text in texts if not isinstance(text, str)]
        if len(conversations) < len(texts):
            if column or any(row_images.has_file_tag(str(text)) for text in texts):
                raise InvalidFieldError("the row has an image, which needs a conversation, not plain text")
            return list(texts)
        turns = [turn for conversation in conversations for turn in conversation]
        directories = self._record.media_directories if isinstance(self._record, Record) else ()
        turns_with_images = iter(
            row_images.assign_images(turns, column, directories, allow_missing_tags=self._is_swift)
        )
        return [list(islice(turns_with_images, len(conversation))) for conversation in conversations]

    def _check_no_images_with_ids(self) -> None:
        if name := self._fields.find_first(column_names.IMAGES):
            raise InvalidFieldError(f"'{name}' cannot be combined with 'input_ids'. Use messages instead of token ids")

    @property
    def columns(self) -> dict[str, Any]:
        """All columns, for the reward functions. Reading this marks the otherwise unused columns as passed to them."""
        self._default_use = FOR_REWARDS
        return dict(self._record)

    @property
    def is_pair(self) -> bool:
        return self._fields.find_first((*column_names.CHOSEN, *column_names.REJECTED)) is not None

    @property
    def has_answer(self) -> bool:
        return self._format.has_answer()

    def get_pair(self) -> tuple[Text, Text, Text]:
        """Return the prompt, the chosen answer and the rejected answer."""
        rejected_name = self._fields.find_first(column_names.REJECTED)
        if rejected_name is None:
            raise self._fields.make_missing_error("rejected")
        prompt, chosen, rejected = self._attach_images(*self._format.get_pair(rejected_name))
        return prompt, chosen, rejected

    def get_prompt_and_answer(self, *, every_turn: bool = False) -> tuple[Text, Text]:
        """Return the prompt and its answer. With `every_turn`, the answer starts at the first assistant turn."""
        prompt, answer = self._attach_images(*self._format.get_prompt_and_answer(every_turn))
        return prompt, answer

    def get_prompt(self) -> Text | list[int]:
        """Return the prompt for generation, without any answer that the row has."""
        if "input_ids" in self._fields and not self._format.has_prompt_column:
            self._check_no_images_with_ids()
            ids, mask = pretokenized.parse_ids_and_mask(self._fields)
            answer_start = mask.index(True) if True in mask else 0
            return ids[:answer_start] or ids
        prompt = self._format.get_prompt()
        if not prompt:
            raise self._fields.make_missing_error("prompt")
        return self._attach_images(prompt)[0]

    def get_optional_prompt(self) -> Text | list[int]:
        """Return the prompt, or an empty user message if the row has no prompt or has exactly that prompt."""
        if self._fields.peek("prompt") == EMPTY_QUESTION:
            self._fields.consume("prompt", "prompt")
        elif type(self._format) is not Format or "input_ids" in self._fields:
            return self.get_prompt()
        return self._attach_images([dict(message) for message in EMPTY_QUESTION])[0]

    def get_ids_and_mask(self) -> tuple[list[int], list[bool]] | None:
        """Return the token ids and loss mask of a pretokenized row, or None.

        If the row also has text with an answer, its ids are used only if they have a loss mask.
        """
        if "input_ids" not in self._fields:
            return None
        has_text = type(self._format) is not Format and self.has_answer
        if has_text and not pretokenized.has_loss_mask(self._fields):
            return None
        self._check_no_images_with_ids()
        return pretokenized.parse_ids_and_mask(self._fields)

    def get_label(self) -> bool:
        """Return the binary label of an unpaired preference row."""
        name = self._fields.find_first(column_names.LABELS)
        if name is None:
            raise self._fields.make_missing_error("label")
        return self._parse_bool_column(name, "label")

    def _parse_bool_column(self, name: str, use: str) -> bool:
        value = self._fields.consume(name, use)
        flag = parse_bool(value)
        if flag is None:
            raise InvalidFieldError(f"'{name}' must be true or false, not {quote_value(value)}")
        return flag

    @property
    def has_answer_in_messages(self) -> bool:
        """Whether the answer is the last message of the conversation, as opposed to a separate column."""
        return self._format.has_answer_in_messages()

    def get_number(self, name: str) -> float:
        """Return the numeric column `name`, for a custom loss."""
        value = self._fields.consume_exact(name, "a number for the loss")
        if is_empty(value):
            raise InvalidFieldError(f"the loss requires the column '{name}', which is missing or empty in this row")
        return float(value) if isinstance(value, bool) else parse_number(value, name)

    def get_margin(self) -> float:
        """Return the preference margin, or 0 if the row has none."""
        if self._fields.peek("margin") in (None, ""):
            return 0.0
        return parse_number(self._fields.consume("margin", "margin"), "margin")

    def get_tools(self) -> list[Any] | None:
        """Return the tools as JSON schemas, or None. Plain text has no chat template, so its tools are ignored."""
        if isinstance(self._format, OpenAIPreferenceFormat):
            request = self._fields.consume("input", "conversation")
            return tool_calls.parse_schemas(request.get("tools"), "input.tools") or None
        name = self._fields.find_first(("tools", "functions"))
        if name is None or self._format.is_plain():
            return None
        if name == "functions" and not tool_calls.is_schema_list(self._fields.peek(name)):
            return None
        return tool_calls.parse_schemas(self._fields.consume(name, "tools"), name) or None

    def get_chat_template_kwargs(self) -> dict[str, Any]:
        """Return the row's keyword arguments for the chat template."""
        if self._format.is_plain():
            return {}
        name = "chat_template_kwargs"
        raw_kwargs = (
            parse_structure(self._fields.consume(name, "chat template arguments")) if name in self._fields else {}
        )
        if not isinstance(raw_kwargs, dict):
            raise InvalidFieldError(
                f"'{name}' must be an object, such as {{\"enable_thinking\": false}}, not {quote_value(raw_kwargs)}"
            )
        kwargs = {str(key): value for key, value in raw_kwargs.items() if value is not None}
        if "enable_thinking" in self._fields and "enable_thinking" not in kwargs:
            kwargs["enable_thinking"] = self._parse_bool_column("enable_thinking", "chat template argument")
        return kwargs

    def get_column_uses(self) -> dict[str, str]:
        """Return the use of each column so far, by its name in the file."""
        return self._fields.get_uses(default_use=self._default_use)
