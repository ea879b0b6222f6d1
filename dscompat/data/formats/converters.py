"""Converters from each row format to a prompt, a prompt with an answer, or a preference pair."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

from dscompat._support.safe_text import quote_value
from dscompat.data.formats import column_names, messages
from dscompat.data.formats.messages import Messages
from dscompat.data.formats.records import RowFields
from dscompat.data.formats.value_parsing import InvalidFieldError, parse_structure, parse_text

Text: TypeAlias = "str | Messages"

_ANSWERS = (*column_names.ANSWERS, *column_names.CHOSEN)
_PROMPT_SUBSTITUTES = (*column_names.SYSTEMS, *column_names.IMAGES, "history")
_TRANSCRIPT = re.compile(r"\s*(#+ *)?((human|user|question|instruction|q) *:|<\||<s>|\[INST\])", re.IGNORECASE)
_METADATA_NAME = re.compile(
    r"(.*_)?(u?u?id|index|origin|dataset|subset|split|category|domain|type|tags?|lang(uage)?|model|"
    r"score|rating|rank|date|time|timestamp|url|license|author|annotator|notes?|comment|reason|rationale)(_.*)?"
)
# These columns name the row's origin in some datasets and contain the prompt in others.
_ORIGIN_NAME = re.compile(r"(.*_)?(source|topic)(_.*)?")
_MAX_ORIGIN_NAME_WORDS = 2
_SINGLE_WORD = re.compile(r"[\w./:@#-]*", re.ASCII)
_LONG_PREFIX_LENGTH = 200  # characters; independent answers are unlikely to have a common prefix this long
_LONG_TEXT_LENGTH = 20  # characters; a substring this long is unlikely to match by chance
_MAX_TURN_SUFFIX_LENGTH = 30  # characters that may follow the answer in a formatted text


def _check_ends_in_answer(turns: Messages, field: str) -> None:
    if turns[-1]["role"] != "assistant":
        raise InvalidFieldError(f"'{field}' must end in the assistant's answer")


def _split_last_answer(turns: Messages, field: str) -> tuple[Messages, Messages]:
    _check_ends_in_answer(turns, field)
    return turns[:-1], turns[-1:]


def _get_user_contents(turns: Messages) -> list[str]:
    return [turn["content"] for turn in turns if turn["role"] == "user"]


def _compute_common_prefix_length(chosen: Sequence[object], rejected: Sequence[object]) -> int:
    """Return the common prefix length of two non-empty sequences. The prefix excludes the last item of each."""
    last = min(len(chosen), len(rejected)) - 1
    return next((index for index in range(last) if chosen[index] != rejected[index]), last)


def _contains_phrase(text: str, part: str) -> bool:
    """Return whether `part` occurs in `text`, other than as a fragment of a longer word."""
    before, match, after = text.partition(part.strip() or part)
    adjacent_characters = before[-1:] + after[:1]
    is_inside_word = any(character.isascii() and character.isalnum() for character in adjacent_characters)
    return bool(match) and (len(part) >= _LONG_TEXT_LENGTH or not is_inside_word)


class Format:
    """The base class of the converters. A direct instance represents a row in no known format."""

    has_prompt_column = False

    def __init__(self, row: RowFields, tags: Mapping[str, str]) -> None:
        self.row = row
        self.tags = tags

    def has_answer(self) -> bool:
        return self.row.find_first(_ANSWERS) is not None

    def has_answer_in_messages(self) -> bool:
        return False

    def is_plain(self) -> bool:
        """Return whether the row is tokenized without a chat template."""
        return False

    def get_prompt(self) -> Text:
        """Return the prompt, without any answer."""
        raise self.row.make_missing_error("prompt")

    def get_prompt_and_answer(self, every_turn: bool) -> tuple[Text, Text]:
        """Return the prompt and its answer. With `every_turn`, the answer starts at the first assistant turn."""
        raise self.row.make_missing_error("prompt")

    def get_pair(self, rejected_name: str) -> tuple[Text, Text, Text]:
        """Return the prompt, the chosen answer, and the rejected answer from the column `rejected_name`."""
        raise self.row.make_missing_error("chosen")

    def _select_column(self, names: tuple[str, ...]) -> str | None:
        """Return the first non-empty column of `names`. Raise rather than fall back from an empty preferred column."""
        name = self.row.find_first(names)
        if name and (skipped := self.row.find_skipped(name, names)):
            raise InvalidFieldError(
                f"'{skipped}' is empty, and '{name}' is not used as a fallback. "
                f"Fill it or remove the row. To read '{name}' in all rows, set columns to {{\"{skipped}\": null}}"
            )
        return name

    def _read_conversation(self, name: str, use: str) -> Messages:
        turns = messages.parse_conversation(self.row.consume(name, use), name, self.tags)
        self._check_not_blank(turns, name)
        return turns

    def _check_not_blank(self, turns: Messages, name: str) -> None:
        contents = [turn["content"] for turn in turns if turn["role"] != "assistant"]
        if contents and not any(map(str.strip, contents)) and not self.row.find_first(_PROMPT_SUBSTITUTES):
            raise InvalidFieldError(f"'{name}' has no prompt: all non-assistant messages are empty")

    def _read_text_or_conversation(self, name: str, use: str) -> Text:
        value = self.row.consume(name, use)
        if isinstance(value, str):
            return messages.parse_serialized_conversation(value, name, self.tags) or parse_text(value, name)
        if isinstance(parse_structure(value), list | dict):
            return messages.parse_conversation(value, name, self.tags)
        return parse_text(value, name)

    def _prepend_system_and_history(self, turns: Messages) -> Messages:
        """Prepend the `system` and `history` columns. A leading system message in `turns` overrides `system`."""
        history = []
        if "history" in self.row:
            history = messages.parse_history(self.row.consume("history", "earlier turns"), self.tags)
        if turns and turns[0]["role"] == "system":
            return turns[:1] + history + turns[1:]
        name = self.row.find_first(column_names.SYSTEMS)
        if name is None or (history and history[0]["role"] == "system"):
            return history + turns
        return messages.make_role_messages("system", self.row.consume(name, "system message"), name) + history + turns


class TextFormat(Format):
    """A document in the `text` column, without a prompt."""

    def has_answer(self) -> bool:
        return True

    def is_plain(self) -> bool:
        return True

    def get_prompt_and_answer(self, every_turn: bool) -> tuple[Text, Text]:
        for name in column_names.ANSWERS:
            # In other rows, `text` is the prompt for this answer column.
            if (
                name not in self.row
                and self.row.is_filled_in_other_rows(name, "text")
                and not self.row.is_mapped("text")
            ):
                raise self.row.make_missing_error(name)
        text = self._read_text_or_conversation("text", "text")
        if isinstance(text, str):
            return "", text
        raise InvalidFieldError(
            """'text' contains a conversation. To read it as one, set columns to {"text": "messages"}"""
        )


class PromptedFormat(Format):
    """The base class of formats with a prompt column and optional answer columns."""

    has_prompt_column = True

    def _remove_last_answer(self, turns: Messages, name: str) -> Messages:
        if turns[-1]["role"] != "assistant":
            return turns
        self.row.consume(name, "prompt, without its last answer")
        return turns[:-1]

    def _may_be_serialized_conversation(self, name: str) -> bool:
        """Return whether text in the answer column `name` may be a serialized conversation."""
        return True

    def _read_answer(self, name: str, use: str, prompt: Text) -> Text:
        """Read the answer. Serialized messages count as a conversation only if they match `prompt`."""
        value = self.row.peek(name)
        if isinstance(value, list) and all(isinstance(parse_structure(item), str) for item in value):
            if len(value) > 1 and not messages.is_swift(self.tags):
                raise InvalidFieldError(f"'{name}' must be one answer, not a list of {len(value)}")
            return parse_text(self.row.consume(name, use)[0], name)  # ms-swift takes the first of several
        if isinstance(value, str) and not self._may_be_serialized_conversation(name):
            return parse_text(self.row.consume(name, use), name)

        answer = self._read_text_or_conversation(name, use)
        if isinstance(answer, str) or not isinstance(value, str):
            return answer
        questions = [prompt] if isinstance(prompt, str) else _get_user_contents(prompt)
        repeats_prompt = not set(map(str.strip, questions)).isdisjoint(map(str.strip, _get_user_contents(answer)))
        is_consistent = answer[-1]["role"] == "assistant" and (repeats_prompt or not _get_user_contents(answer))
        return answer if is_consistent else parse_text(value, name)

    def _read_prompt_and_answer(self, prompt: Text, name: str, use: str) -> tuple[Text, Text]:
        """Return the prompt and the answer in the same form: if either is a conversation, both are."""
        answer = self._read_answer(name, use, prompt)
        if isinstance(answer, str):
            if isinstance(prompt, str):
                return prompt, answer
            return prompt, messages.make_role_messages("assistant", answer, name)

        if isinstance(prompt, str):
            prompt = messages.make_role_messages("user", prompt, "prompt")
        _check_ends_in_answer(answer, name)
        if answer[0]["role"] == "assistant":
            return prompt, answer
        restarts_conversation = (
            answer[0]["role"] == "system" or _get_user_contents(answer)[:1] == _get_user_contents(prompt)[:1]
        )
        if not _get_user_contents(answer) or (prompt[-1]["role"] == "assistant" and not restarts_conversation):
            return _split_last_answer(prompt + answer, name)
        # Many datasets repeat the full conversation in each answer.
        if not set(_get_user_contents(prompt)) <= set(_get_user_contents(answer)):
            self.row.unmark_use("prompt")
        if prompt[0]["role"] == "system" and answer[0]["role"] != "system":
            answer = prompt[:1] + answer
        return _split_last_answer(answer, name)

    def _build_pair(self, prompt: Text, chosen: Text, name: str) -> tuple[Text, Text, Text]:
        other_prompt, rejected = self._read_prompt_and_answer(prompt, name, "rejected")
        if other_prompt == prompt:
            return prompt, chosen, rejected
        if not any(isinstance(part, str) for part in (prompt, other_prompt)):
            # The answers may be several turns long, as when they call tools.
            chosen_turns = _expect_messages(prompt) + _expect_messages(chosen)
            rejected_turns = _expect_messages(other_prompt) + _expect_messages(rejected)
            split_index = _compute_common_prefix_length(chosen_turns, rejected_turns)
            if (
                _get_user_contents(chosen_turns[:split_index])
                and chosen_turns[split_index]["role"] == rejected_turns[split_index]["role"] == "assistant"
            ):
                return chosen_turns[:split_index], chosen_turns[split_index:], rejected_turns[split_index:]
        raise InvalidFieldError(f"'{name}' does not answer the same prompt as the chosen answer")


def _expect_messages(text: Text) -> Messages:
    assert not isinstance(text, str)
    return text


def split_at_first_answer(prompt: Text, answer: Text) -> tuple[Text, Text]:
    """Split the conversation `prompt + answer` before its first assistant turn."""
    turns = _expect_messages(prompt) + _expect_messages(answer)
    answer_start = next(index for index, turn in enumerate(turns) if turn["role"] == "assistant")
    return turns[:answer_start], turns[answer_start:]


class QueryFormat(PromptedFormat):
    """A query and its answers: TRL's prompt and completion, Alpaca, and ms-swift's query and response."""

    def __init__(self, row: RowFields, tags: Mapping[str, str], name: str) -> None:
        super().__init__(row, tags)
        self._name = name

    def _get_answer_names(self) -> tuple[str, ...]:
        if self._name == "text":
            return _ANSWERS
        if messages.is_swift(self.tags) or self.row.is_mapped("content"):
            return (*_ANSWERS, "text", "content")
        return (*_ANSWERS, "text")

    def has_answer(self) -> bool:
        return self.row.find_first(self._get_answer_names()) is not None

    @cached_property
    def _is_text(self) -> bool:
        """Whether the query is text, as opposed to a conversation in any form."""
        value = self.row.peek(self._name)
        if not isinstance(value, str):
            return not isinstance(parse_structure(value), list | dict)
        turns = messages.parse_serialized_conversation(value, self._name, self.tags)
        if turns is None:
            return True
        # A complete conversation with a separate plain-text answer is text to be judged or summarized.
        answer = self.row.peek(self.row.find_first(self._get_answer_names()) or "completion")
        return turns[-1]["role"] == "assistant" and isinstance(parse_structure(answer), str)

    def _may_be_serialized_conversation(self, name: str) -> bool:
        if not self._is_text:
            return True
        value = parse_structure(self.row.peek(name))
        return isinstance(value, list) and messages.is_conversation(value, self.tags)

    def is_plain(self) -> bool:
        """Return True for TRL's plain strings. Other tools' rows become conversations, as they do in those tools."""
        if self._name not in ("prompt", "text") or messages.is_swift(self.tags) or not self._is_text:
            return False
        if self.row.find_first(column_names.IMAGES):  # images require a chat template
            return False
        for name in (*column_names.SYSTEMS, "history"):
            is_empty_here = self.row.has_column(name) and self.row.is_filled_in_other_rows(name, self._name)
            if name in self.row or is_empty_here:
                return False
        return self.row.find_first(column_names.ANSWERS) != "response"

    def _check_not_skipped(self) -> None:
        names: tuple[str, ...] = (*column_names.QUERIES, "text")
        if self._name in column_names.SUPPLEMENTS:  # Alpaca rows may have an input and no instruction
            names = ("prompt", *column_names.QUESTIONS, self._name)
        self._select_column(names)

    def _append_supplements(self, query: str) -> str:
        names: tuple[str, ...] = column_names.SUPPLEMENTS
        if self._name == "instruction" and not self.row.is_mapped("instruction"):
            names += column_names.QUESTIONS
        for name in names:
            is_alpaca = (self._name, name) == ("instruction", "input")
            value = self.row.peek(name)
            if name == "context" and isinstance(value, list) and all(isinstance(item, str) for item in value):
                value = "\n".join(value)  # retrieved passages
            is_text = isinstance(value, str | int | float)
            if name == self._name or name not in self.row or not (is_alpaca or is_text):
                continue
            self.row.consume(name, "part of the prompt")
            supplement = parse_text(value, name)
            if is_alpaca or not _contains_phrase(query, supplement):
                query += "\n" + supplement
        return query

    def _read_context(self) -> Text:
        self._check_not_skipped()
        if not self._is_text:
            return self._prepend_system_and_history(self._read_conversation(self._name, "prompt"))
        query = self._append_supplements(parse_text(self.row.consume(self._name, "prompt"), self._name))
        if not query.strip():
            raise self.row.make_missing_error(self._name)
        if self.is_plain():
            return query
        return self._prepend_system_and_history([{"role": "user", "content": query}])

    def get_prompt(self) -> Text:
        context = self._read_context()
        return context if isinstance(context, str) else self._remove_last_answer(context, self._name)

    def _check_text_is_not_preformatted(self, answer_name: str) -> None:
        """Raise if the `text` column may contain both the prompt and the answer, as preformatted datasets do."""
        if "text" not in (self._name, answer_name) or messages.is_swift(self.tags):
            return
        query = str(self.row.peek(self._name)).strip()
        answer = str(self.row.peek(answer_name)).strip()
        if answer_name == "text" and _contains_phrase(answer, query):
            raise self.row.make_missing_error("output" if self._name == "instruction" else "completion")
        if self._name == "text" and query.endswith(f" {answer}"):
            raise InvalidFieldError(
                f"'text' ends in '{answer_name}', so it may be the prompt or the full text. "
                f'Set columns to {{"text": "prompt"}}, or to {{"{answer_name}": null}} to train on the text alone'
            )

    def _read_context_and_answer(self, name: str | None, use: str) -> tuple[Text, Text]:
        context = self._read_context()
        if name is None:
            empty_column = next(filter(self.row.has_column, column_names.ANSWERS), None)
            raise self.row.make_missing_error(
                empty_column or ("output" if self._name == "instruction" else "completion")
            )
        self._check_text_is_not_preformatted(name)
        return self._read_prompt_and_answer(context, name, use)

    def get_prompt_and_answer(self, every_turn: bool) -> tuple[Text, Text]:
        prompt, answer = self._read_context_and_answer(self._select_column(self._get_answer_names()), "answer")
        if every_turn and "history" in self.row:
            return split_at_first_answer(prompt, answer)
        return prompt, answer

    def get_pair(self, rejected_name: str) -> tuple[Text, Text, Text]:
        name = self._select_column((*column_names.CHOSEN, *self._get_answer_names()))
        if name is None:
            raise self.row.make_missing_error("chosen")
        prompt, chosen = self._read_context_and_answer(name, "chosen")
        return self._build_pair(prompt, chosen, rejected_name)


class ConversationFormat(PromptedFormat):
    """A list of messages, which may end in its answer: TRL, ShareGPT, ms-swift and OpenAI."""

    def __init__(self, row: RowFields, tags: Mapping[str, str], name: str) -> None:
        super().__init__(row, tags)
        self._name = name

    def _read_turns(self) -> Messages:
        turns = self._read_conversation(self._name, "conversation")
        query_name = self.row.find_first(column_names.QUERIES)
        if query_name and not _get_user_contents(turns):  # the list has only the answer
            query = self._read_text_or_conversation(query_name, "prompt")
            query_turns = messages.make_role_messages("user", query, query_name) if isinstance(query, str) else query
            start = 1 if turns[0]["role"] == "system" else 0
            turns = turns[:start] + query_turns + turns[start:]
        return self._prepend_system_and_history(turns)

    def has_answer(self) -> bool:
        return self._read_turns()[-1]["role"] == "assistant" or super().has_answer()

    def has_answer_in_messages(self) -> bool:
        return self._read_turns()[-1]["role"] == "assistant"

    def get_prompt(self) -> Text:
        return self._remove_last_answer(self._read_turns(), self._name)

    def get_prompt_and_answer(self, every_turn: bool) -> tuple[Text, Text]:
        turns = self._read_turns()
        name = None if turns[-1]["role"] == "assistant" else self._select_column(_ANSWERS)
        prompt: Text
        answer: Text
        if name is None:
            prompt, answer = _split_last_answer(turns, self._name)
        else:
            prompt, answer = self._read_prompt_and_answer(turns, name, "answer")
        return split_at_first_answer(prompt, answer) if every_turn else (prompt, answer)

    def get_pair(self, rejected_name: str) -> tuple[Text, Text, Text]:
        prompt: Text
        chosen: Text
        if name := self.row.find_first(column_names.CHOSEN):
            context = self.get_prompt()
            if not context:
                raise self.row.make_missing_error("prompt")
            prompt, chosen = self._read_prompt_and_answer(context, name, "chosen")
        elif self.has_answer():
            prompt, chosen = self.get_prompt_and_answer(every_turn=False)
        else:
            raise self.row.make_missing_error("chosen")

        turns = _expect_messages(prompt) + _expect_messages(chosen)
        if not prompt:
            raise self.row.make_missing_error("prompt")
        if rejected_name == "rejected_response" and _get_user_contents(turns):
            # In ms-swift it replaces all that follows the last question, tool calls too.
            split_index = 1 + max(index for index, turn in enumerate(turns) if turn["role"] == "user")
            prompt, chosen = turns[:split_index], turns[split_index:]
        return self._build_pair(prompt, chosen, rejected_name)


class OpenAIPreferenceFormat(ConversationFormat):
    """OpenAI's preference format: messages and tools in `input`, `preferred_output` and `non_preferred_output`."""

    def _read_turns(self) -> Messages:
        request = self.row.consume("input", "conversation")
        return self._prepend_system_and_history(
            messages.parse_conversation(request["messages"], "input.messages", self.tags)
        )


class ImplicitPairFormat(Format):
    """`chosen` and `rejected` without a prompt column. The prompt is their common prefix."""

    def is_plain(self) -> bool:
        chosen = parse_structure(self.row.peek(self.row.find_first(column_names.CHOSEN) or "chosen"))
        return not messages.is_conversation(chosen, self.tags)

    def _get_chosen_name(self) -> str:
        name = self.row.find_first(column_names.CHOSEN)
        if name is None:
            raise self.row.make_missing_error("chosen")
        return name

    def get_prompt(self) -> Text:
        rejected_name = self.row.find_first(column_names.REJECTED)
        if rejected_name is None:
            return self.get_prompt_and_answer(every_turn=False)[0]
        return self.get_pair(rejected_name)[0]

    def get_prompt_and_answer(self, every_turn: bool) -> tuple[Text, Text]:
        name = self._get_chosen_name()
        turns = self._read_text_or_conversation(name, "conversation")
        if isinstance(turns, str) or not _get_user_contents(turns):
            raise self.row.make_missing_error("prompt")
        prompt, answer = _split_last_answer(self._prepend_system_and_history(turns), name)
        return split_at_first_answer(prompt, answer) if every_turn else (prompt, answer)

    def get_pair(self, rejected_name: str) -> tuple[Text, Text, Text]:
        chosen_name = self._get_chosen_name()
        chosen = self._read_text_or_conversation(chosen_name, "prompt and chosen")
        rejected = self._read_text_or_conversation(rejected_name, "prompt and rejected")
        if isinstance(chosen, str) and isinstance(rejected, str):
            return self._split_texts(chosen, rejected)
        if isinstance(chosen, str) or isinstance(rejected, str):
            raise InvalidFieldError(
                f"one of '{chosen_name}' and '{rejected_name}' is text and the other a conversation"
            )

        self._check_not_blank(chosen, chosen_name)
        _check_ends_in_answer(chosen, chosen_name)
        _check_ends_in_answer(rejected, rejected_name)
        split_index = _compute_common_prefix_length(chosen, rejected)
        prompt = self._prepend_system_and_history(chosen[:split_index])
        if not _get_user_contents(prompt + chosen):
            if not prompt:
                raise self.row.make_missing_error("prompt")
            self._check_has_no_other_prompt("")
        return prompt, chosen[split_index:], rejected[split_index:]

    def _split_texts(self, chosen: str, rejected: str) -> tuple[Text, Text, Text]:
        split_index = _compute_common_prefix_length(chosen, rejected)
        if chosen[split_index - 1 : split_index] == " ":
            split_index -= 1  # tokenizers attach a space to the word after it
        if not _TRANSCRIPT.match(chosen[:split_index]):
            if len(chosen[:split_index]) < _LONG_PREFIX_LENGTH and self.row.find_first(
                (*column_names.SYSTEMS, "history")
            ):
                raise self.row.make_missing_error("prompt")
            self._check_has_no_other_prompt(chosen[:split_index])
        return chosen[:split_index], chosen[split_index:], rejected[split_index:]

    def _check_has_no_other_prompt(self, common_prefix: str) -> None:
        """Raise if the prompt column is empty or may have an unknown name. The common prefix may then be accidental."""
        for name in column_names.QUERIES:
            if self.row.has_column(name) or self.row.is_filled_in_other_rows(name, self._get_chosen_name()):
                raise self.row.make_missing_error(name)
        if len(common_prefix) >= _LONG_PREFIX_LENGTH:
            return
        for column, value in self.row.get_unknown_columns().items():
            if _may_be_prompt(column, value, common_prefix):
                raise InvalidFieldError(
                    f"the row has no 'prompt', and {quote_value(column)} would not be read. "
                    f'Set columns to {{"{column}": "prompt"}}, or to {{"{column}": null}} if it is not the prompt'
                )


def _may_be_prompt(column: object, value: object, common_prefix: str) -> bool:
    if messages.is_conversation(value, {}):
        return True
    if (
        not isinstance(value, str)
        or value.strip() in common_prefix
        or _METADATA_NAME.fullmatch(column_names.normalize_name(column))
    ):
        return False
    if _ORIGIN_NAME.fullmatch(column_names.normalize_name(column)):
        return len(value.split()) > _MAX_ORIGIN_NAME_WORDS
    return " " not in common_prefix.strip() or not _SINGLE_WORD.fullmatch(value)


def _is_openai_request(value: object) -> bool:
    return isinstance(value, dict) and "messages" in value


def _is_text_column_prompt(row: RowFields) -> bool:
    """Return whether `text` is the prompt for an answer in another column, and does not overlap with that answer."""
    name = row.find_first(_ANSWERS)
    if name is None:
        return False
    text = str(row.peek("text"))
    answer = str(row.peek(name)).strip()
    if name in column_names.CHOSEN:
        return not answer.startswith(text.strip())
    text_end = text[-len(answer) - _MAX_TURN_SUFFIX_LENGTH :]
    return len(answer) < _LONG_TEXT_LENGTH or answer not in text_end


def detect_format(row: RowFields, tags: Mapping[str, str]) -> Format:
    """Select the converter for `row`. Mapped columns take precedence, then a conversation, then a query."""
    conversation = row.find_first(column_names.CONVERSATIONS)
    query = row.find_first(column_names.QUERIES)
    has_answer = row.find_first(_ANSWERS) is not None
    is_pair = row.find_first((*column_names.CHOSEN, *column_names.REJECTED)) is not None
    is_query_mapped = query is not None and row.is_mapped(query)

    if conversation and row.is_mapped(conversation):
        return ConversationFormat(row, tags, conversation)
    if "text" in row and row.is_mapped("text") and not is_query_mapped and not any(map(row.is_mapped, _ANSWERS)):
        return TextFormat(row, tags)
    if conversation and not (is_query_mapped and has_answer):
        return ConversationFormat(row, tags, conversation)
    if query == "input" and _is_openai_request(row.peek(query)):
        return OpenAIPreferenceFormat(row, tags, query)
    is_context_metadata = query == "context" and "text" in row and not has_answer
    if query and not is_context_metadata:
        return QueryFormat(row, tags, query)
    if "text" in row and _is_text_column_prompt(row):
        return QueryFormat(row, tags, "text")
    if is_pair:
        return ImplicitPairFormat(row, tags)
    if "text" in row:
        return TextFormat(row, tags)
    return Format(row, tags)
