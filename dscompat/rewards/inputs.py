"""The views of a generated sample that rewards receive."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from dscompat.data.formats.messages import Messages
from dscompat.data.formats.rows import Row
from dscompat.data.formats.typed_json import dump_fields, load_fields
from dscompat.data.sample import Sample
from dscompat.data.tokenization.encoder import Encoder
from dscompat.data.tokenization.image_encoder import decode_stored_images

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TextOrMessages = str | Messages
RewardFunction = Callable[..., Any]  # returns the rewards, or an awaitable of them

_MAX_LOGGED_BYTES = 64  # for a longer bytes value, such as an image, only the size is logged


def encode_prompt(row: Row, encoder: Encoder) -> list[Sample]:
    """Encode `row` as a generation prompt, and attach the prompt and columns that rewards receive."""
    return _encode_row(row.get_prompt(), row, encoder)


def encode_optional_prompt(row: Row, encoder: Encoder) -> list[Sample]:
    """Encode `row` like `encode_prompt`, but allow a missing prompt, which an environment's `reset` can supply."""
    return _encode_row(row.get_optional_prompt(), row, encoder)


def _encode_row(prompt: Any, row: Row, encoder: Encoder) -> list[Sample]:
    sample = encoder.encode_prompt(prompt, row)
    if prompt == sample.prompt:  # the row's prompt is token ids
        prompt = encoder.tokenizer.decode(prompt)
    elif sample.images:  # the sample stores the images, and the text keeps their tags
        prompt = [{key: value for key, value in turn.items() if key != "images"} for turn in prompt]
    # A date or a set stays in its JSON form, since a checkpoint may have to store the sample.
    return [sample.merge_fields(prompt=prompt, columns=json.loads(dump_fields(row.columns)))]


def get_columns(sample: Sample) -> dict[Any, Any]:
    """Return a new copy of the columns of the sample's row, with their original types."""
    columns: dict[Any, Any] = load_fields(json.dumps(sample.fields["columns"]))
    return columns


def to_json_value(value: object) -> Any:
    """Convert `value` for a JSON log. Unsupported types become strings, and non-finite floats become None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, bytes) and len(value) > _MAX_LOGGED_BYTES:
        return f"{len(value):,} bytes"
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


class LiveEnvironment(Protocol):
    """The user's environment object of an episode. It is the sample field `environment`, and is local to its rank."""

    instance: object

    def start_reward(self) -> Future[Any]:
        """Start the instance's `get_reward`, and return a future for its result."""

    def release(self) -> None:
        """Make the instance available to another episode."""


@dataclass(frozen=True)
class RewardInput:
    """A sample from `encode_prompt`, with its completion. The properties are copies, which a reward may modify."""

    sample: Sample
    tokenizer: PreTrainedTokenizerBase

    @property
    def prompt(self) -> Any:
        """The prompt as in the row: text or messages."""
        return deepcopy(self.sample.fields["prompt"])

    @property
    def columns(self) -> dict[str, Any]:
        """The row's columns. Embedded images are Pillow images, as in `datasets`."""
        columns = get_columns(self.sample)
        return {name: decode_stored_images(value) for name, value in columns.items()} if self.sample.images else columns

    @property
    def environment(self) -> LiveEnvironment | None:
        return self.sample.fields.get("environment")

    @property
    def ids(self) -> list[int]:
        return list(self.sample.completions[0].ids)

    @property
    def completion(self) -> Any:
        """The completion in the prompt's format. With tools, it contains all turns and tool results."""
        if "turns" in self.sample.fields:
            return deepcopy(self.sample.fields["turns"])
        text = self.tokenizer.decode(self.ids, skip_special_tokens=True)
        if isinstance(self.sample.fields["prompt"], str):
            return text
        return [{"role": "assistant", "content": text}]

    @property
    def raw_prompt(self) -> str:
        return str(self.tokenizer.decode(self.sample.prompt))

    @property
    def raw_text(self) -> str:
        """The prompt and completion as the model saw them, including special tokens."""
        return str(self.tokenizer.decode(self.sample.prompt + self.ids))
