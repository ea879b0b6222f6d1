"""Tokenized training samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from dscompat.data.formats.row_images import Image

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Completion:
    """The tokens that follow a prompt.

    `ids`, `mask`, `weights` and the tensors in `per_token` have the same length. `mask` is True for supervised tokens.
    They need not be contiguous: user turns and tool outputs are masked out.
    """

    ids: list[int]
    mask: list[bool]
    per_token: dict[str, Tensor] = field(default_factory=dict)  # such as old log-probs and advantages
    finish_reason: str | None = None  # "stop" or "length", for generated completions
    policy_version: int | None = None  # the generating policy's update count, for generated completions
    weights: list[float] | None = None  # per-token loss weights, if the row has turn weights

    @classmethod
    def create_supervised(cls, ids: list[int]) -> Completion:
        """Create a completion in which every token is supervised."""
        return cls(ids, [True] * len(ids))

    def truncate(self, length: int) -> Completion:
        """Return a copy with only the first `length` tokens."""
        per_token = {name: values[:length] for name, values in self.per_token.items()}
        weights = None if self.weights is None else self.weights[:length]
        return replace(self, ids=self.ids[:length], mask=self.mask[:length], per_token=per_token, weights=weights)


@dataclass(frozen=True)
class Sample:
    """A prompt and its completions. The prompt has at least one token and is never supervised.

    Both answers of a preference pair are in one sample, so that they stay in one micro-batch with a common prompt.
    """

    prompt: list[int]
    completions: tuple[Completion, ...] = ()
    fields: dict[str, Any] = field(default_factory=dict)  # algorithm-specific values, such as a label
    source: str = ""  # the file and row, for error messages
    index: int = -1  # the index in its dataset
    group: int | None = None  # equal for completions that are compared with each other
    images: tuple[Image, ...] = ()  # in token order; images of the same size have the same tokens
    # Locates the message contents in the prompt, for truncation. None in samples that are loaded from the cache.
    find_contents: Callable[[], list[ContentSpan]] | None = field(default=None, compare=False, repr=False)

    @property
    def length(self) -> int:
        """The token count of the longest sequence: the prompt and its longest completion."""
        return len(self.prompt) + max((len(completion.ids) for completion in self.completions), default=0)

    @property
    def token_count(self) -> int:
        """The total token count, with the prompt counted once."""
        return len(self.prompt) + sum(len(completion.ids) for completion in self.completions)

    @property
    def supervised_token_count(self) -> int:
        """The number of tokens that contribute to the loss."""
        return sum(sum(completion.mask) for completion in self.completions)

    def merge_fields(self, **fields: object) -> Sample:
        """Return a copy with `fields` added or overwritten."""
        return replace(self, fields=self.fields | fields)

    def replace_completions(self, *completions: Completion) -> Sample:
        """Return a copy with the same prompt and these `completions`."""
        return replace(self, completions=completions)

    def merge_per_token_values(self, **values: Tensor) -> Sample:
        """Return a copy with `values` added to `per_token` of the only completion.

        Each tensor is stripped of any padding beyond the completion's length, detached and copied to the CPU.
        """
        (completion,) = self.completions
        unpadded = {name: row[: len(completion.ids)].detach().to("cpu", copy=True) for name, row in values.items()}
        return self.replace_completions(replace(completion, per_token=completion.per_token | unpadded))


class ContentSpan(NamedTuple):
    """The token range of one message's content in a prompt. Tokens outside all ranges belong to the chat template."""

    role: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start
