"""Pretokenized rows, in the format of TRL and transformers."""

from __future__ import annotations

from itertools import compress

from dscompat.data.formats import column_names
from dscompat.data.formats.records import RowFields
from dscompat.data.formats.value_parsing import InvalidFieldError, parse_structure

_IGNORED_LABEL = -100


def _parse_integers(row: RowFields, name: str, use: str, length: int | None = None) -> list[int]:
    values = row.consume(name, use)
    if isinstance(values, str) and "," not in values:  # NumPy's repr separates values with spaces only
        values = "[" + ",".join(values.strip("[] ").split()) + "]"
    values = parse_structure(values)
    if not isinstance(values, list) or not values or not all(isinstance(value, int) for value in values):
        raise InvalidFieldError(f"'{name}' must be a list of {'token ids' if name == 'input_ids' else 'integers'}")
    if length is not None and len(values) != length:
        raise InvalidFieldError(f"'{name}' has {len(values):,} values, but 'input_ids' has {length:,}")
    return values


def _parse_mask(row: RowFields, name: str, use: str, length: int) -> list[bool]:
    values = _parse_integers(row, name, use, length)
    if not set(values) <= {0, 1}:
        raise InvalidFieldError(f"'{name}' must contain only 0 and 1")
    return [bool(value) for value in values]


def has_loss_mask(row: RowFields) -> bool:
    """Return whether the row has a per-token loss mask. A scalar `labels` is a class label, not a mask."""
    return any(name in row and not isinstance(row.peek(name), int | float) for name in column_names.MASKS)


def _parse_loss_mask(row: RowFields, ids: list[int]) -> list[bool]:
    mask = [True] * len(ids)
    if not has_loss_mask(row):
        return mask
    if "labels" in row:
        labels = _parse_integers(row, "labels", "loss mask", len(ids))
        if any(label not in (token, _IGNORED_LABEL) for token, label in zip(ids, labels, strict=True)):
            raise InvalidFieldError(
                f"'labels' must equal 'input_ids' wherever it is not {_IGNORED_LABEL}. Do not shift it"
            )
        return [label != _IGNORED_LABEL for label in labels]
    for name in ("completion_mask", "assistant_masks", "loss_mask"):
        if name in row:
            flags = _parse_mask(row, name, "loss mask", len(ids))
            mask = [is_supervised and flag for is_supervised, flag in zip(mask, flags, strict=True)]
    return mask


def parse_ids_and_mask(row: RowFields) -> tuple[list[int], list[bool]]:
    """Return the token ids and the loss mask, with padding removed."""
    ids = _parse_integers(row, "input_ids", "token ids")
    if not all(type(token) is int and token >= 0 for token in ids):
        raise InvalidFieldError("'input_ids' must be a list of token ids")
    mask = _parse_loss_mask(row, ids)
    if "attention_mask" not in row:
        return ids, mask
    attention_mask = _parse_mask(row, "attention_mask", "padding mask", len(ids))
    if not any(attention_mask):
        raise InvalidFieldError("'attention_mask' masks out every token")
    return list(compress(ids, attention_mask)), list(compress(mask, attention_mask))
