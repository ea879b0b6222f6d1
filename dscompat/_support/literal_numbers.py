"""Numbers from users' files that keep their source text, such as 3.10 or 0123, when they are converted to strings."""

from __future__ import annotations


class _SourceTextMixin:
    """A mixin whose `str` is the number's source text."""

    source_text: str

    def __str__(self) -> str:
        return self.source_text

    def __reduce__(self) -> tuple[type[_SourceTextMixin], tuple[str]]:
        return type(self), (self.source_text,)


class LiteralFloat(_SourceTextMixin, float):
    """A float whose `str` is the text that it was parsed from."""

    def __init__(self, source_text: str) -> None:
        self.source_text = source_text


class LiteralInt(_SourceTextMixin, int):
    """An integer whose `str` is the text that it was parsed from."""

    def __init__(self, source_text: str) -> None:
        self.source_text = source_text
