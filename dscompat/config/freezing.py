"""The settings that select the trainable parameters of a run without an adapter."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from dscompat._support.errors import ConfigError
from dscompat.config.fields import BaseConfig, setting


@dataclass(kw_only=True)
class FreezingSettings(BaseConfig):
    """The settings that freeze parameters, under the names that LLaMA-Factory and ms-swift use."""

    freeze_trainable_layers: int | None = setting(
        None, "Train only the last N layers, or the first N if the value is negative."
    )
    freeze_trainable_modules: list[str] | None = setting(
        None, "Train only these modules of the trainable layers, such as mlp. The default is all."
    )
    freeze_extra_modules: list[str] | None = setting(None, "Train these modules too, such as embed_tokens or lm_head.")
    freeze_parameters: list[str] | None = setting(
        None, "Freeze the parameters whose names start with one of these prefixes."
    )
    freeze_parameters_regex: str | None = setting(
        None, "Freeze the parameters whose names contain a match of this regular expression."
    )
    freeze_parameters_ratio: float = setting(
        0, "Freeze this fraction of all parameters, starting from the first.", ge=0, le=1
    )
    trainable_parameters: list[str] | None = setting(
        None, "Train the parameters whose names start with one of these prefixes, even if another setting freezes them."
    )
    trainable_parameters_regex: str | None = setting(
        None,
        "Train the parameters whose names contain a match of this regular expression, even if another setting "
        "freezes them.",
    )

    def _check_patterns(self) -> None:
        for name in ("freeze_parameters_regex", "trainable_parameters_regex"):
            try:
                re.compile(getattr(self, name) or "")
            except re.error as error:
                raise ConfigError(f"'{name}' is not a regular expression: {error}.") from None

    def _iter_freezing_warnings(self) -> Iterator[str]:
        if self.freeze_trainable_layers is None:
            because = "'freeze_trainable_layers' is not set"
            yield from self._describe_unused("freeze_trainable_modules", "freeze_extra_modules", because=because)
