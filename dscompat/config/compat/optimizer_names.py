"""The optimizer names of transformers."""

from __future__ import annotations

import ast
import re

from dscompat._support.errors import ConfigError
from dscompat._support.safe_text import quote_value
from dscompat.config.compat.transformers_keys import FULL_MATRIX_REASON

OPTIMIZER_TYPES = ("adamw", "sgd", "adagrad", "rmsprop", "lion", "ademamix")
STATE_BYTES_PER_PARAMETER = dict(zip(OPTIMIZER_TYPES, (8, 0, 4, 4, 4, 12), strict=True))  # per parameter
# The prefix and suffixes select only the state's location, its precision, or the kernel.
_NAME_PATTERN = re.compile(
    f"(?:paged_)?({'|'.join(OPTIMIZER_TYPES)})(?:_(?:torch|hf|bnb|apex|npu|xla|fused|anyprecision|(?:4|8|32)bit))*"
)
_FULL_MATRIX_PATTERN = re.compile("adafactor|galore|apollo|lomo|grokadamw|stable_adamw|muon")


def get_optimizer_type(optim: str) -> str:
    """Return the member of OPTIMIZER_TYPES that the name `optim` selects."""
    if match := _NAME_PATTERN.fullmatch(optim):
        return match[1]
    if _FULL_MATRIX_PATTERN.search(optim):
        raise ConfigError(f"'optim' is {quote_value(optim)}, but {FULL_MATRIX_REASON}.")
    raise ConfigError(
        f"'optim' must be one of {', '.join(OPTIMIZER_TYPES)}, as transformers spells them, not {quote_value(optim)}."
    )


def parse_optimizer_args(optim_args: str | None) -> dict[str, object]:
    """Parse `optim_args`, a comma-separated list of name=value pairs."""
    try:
        pairs = [pair.split("=") for pair in (optim_args or "").replace(" ", "").split(",") if pair]
        return {name: ast.literal_eval(value.capitalize()) for name, value in pairs}
    except (ValueError, SyntaxError):
        raise ConfigError(
            f"'optim_args' must have the form momentum=0.9,nesterov=true, not {quote_value(optim_args)}."
        ) from None
