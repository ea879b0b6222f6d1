"""Escaping of control tokens in message text, so that they cannot open or close a turn.

A marker is inserted into the token's text before the chat template runs. The tokenizer then matches no token there, and
its normalizer removes the marker.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from dscompat.data.formats.value_parsing import InvalidFieldError

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

MARKER = "zqxescapexqz"
_marker_removing_backends: WeakKeyDictionary[PreTrainedTokenizerBase, Tokenizer] = WeakKeyDictionary()


@lru_cache(maxsize=16)
def _compile_token_pattern(tokens: frozenset[str]) -> re.Pattern[str]:
    alternatives = "|".join(re.escape(token) for token in sorted(tokens) if len(token) > 1)
    return re.compile(f"(?={alternatives or '(?!)'}).", re.DOTALL)


def escape_tokens(value: Any, tokens: frozenset[str]) -> Any:
    """Return a copy of a string, list or dict with `MARKER` inserted into each occurrence of `tokens`."""
    if isinstance(value, str):
        return _compile_token_pattern(tokens).sub(rf"\g<0>{MARKER}", value)
    if isinstance(value, list):
        return [escape_tokens(item, tokens) for item in value]
    if isinstance(value, dict):
        return {escape_tokens(key, tokens): escape_tokens(item, tokens) for key, item in value.items()}
    return value


def list_added_tokens(tokenizer: PreTrainedTokenizerBase, texts: Iterable[str]) -> set[str]:
    """Return the added tokens that occur in `texts`."""
    joined = "\n".join(texts)
    return {token for token in tokenizer.get_added_vocab() if token.strip() and token in joined}


def _build_backend(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise InvalidFieldError(
            "a message contains a control token, which this tokenizer cannot encode as text. Remove it"
        )
    backend_config = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    removal = {"type": "Replace", "pattern": {"String": MARKER}, "content": ""}
    backend_config["normalizer"] = {
        "type": "Sequence",
        "normalizers": [removal, *filter(None, [backend_config["normalizer"]])],
    }
    for token in backend_config["added_tokens"]:
        token["normalized"] = False  # otherwise it would be matched after the marker is removed
    if backend_config["model"]["type"] == "Unigram":  # its vocabulary can also match a complete control token
        for token in backend_config["added_tokens"]:
            if token["id"] < len(backend_config["model"]["vocab"]):
                backend_config["model"]["vocab"][token["id"]][1] = -1e6
    return type(backend).from_str(json.dumps(backend_config))


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Return the ids of a rendered `text`, without added BOS or EOS."""
    if MARKER not in text:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    if tokenizer not in _marker_removing_backends:
        _marker_removing_backends[tokenizer] = _build_backend(tokenizer)
    return list(_marker_removing_backends[tokenizer].encode(text, add_special_tokens=False).ids)
