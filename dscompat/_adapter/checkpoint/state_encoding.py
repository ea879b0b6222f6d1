"""The JSON encoding of checkpoint state. Tensors are stored separately, so that nothing is pickled."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dscompat._support.errors import CheckpointError

_TYPE_KEY = "$type"


def encode_state(value: object, location: str, store_tensor: Callable[[Tensor], str]) -> object:
    """Return `value` as JSON values, with each tensor replaced by the key that `store_tensor` returns for it.

    `location` names `value` in error messages.
    """
    if isinstance(value, float) and not math.isfinite(value):
        return {_TYPE_KEY: "float", "value": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return {_TYPE_KEY: "tensor", "value": store_tensor(value)}
    if isinstance(value, list):
        return [encode_state(item, f"{location}[{index}]", store_tensor) for index, item in enumerate(value)]
    if isinstance(value, tuple):
        return {_TYPE_KEY: "tuple", "value": encode_state(list(value), location, store_tensor)}
    if isinstance(value, dict):
        pairs: list[Any] = [
            [encode_state(key, location, store_tensor), encode_state(item, f"{location}[{key!r}]", store_tensor)]
            for key, item in value.items()
        ]
        if isinstance(value, Counter):
            return {_TYPE_KEY: "counter", "value": pairs}
        is_json_object = _TYPE_KEY not in value and all(isinstance(key, str) for key in value)
        return dict(pairs) if is_json_object else {_TYPE_KEY: "dict", "value": pairs}
    raise CheckpointError(
        f"{location} has type {type(value).__name__}; "
        "checkpoint state must contain only tensors and JSON-serializable values."
    )


def decode_state(value: object, read_tensor: Callable[[str], Tensor]) -> Any:
    """Decode a value of a checkpoint's manifest, such as its `state` entry.

    Args:
        value: The encoded value.
        read_tensor: A function that returns the stored tensor for a key, such as `ShardReader.read`.

    Returns:
        The value as it was saved, including tensors, tuples, counters, non-finite floats and non-string dict keys.
    """
    if isinstance(value, list):
        return [decode_state(item, read_tensor) for item in value]
    if not isinstance(value, dict):
        return value
    if _TYPE_KEY not in value:
        return {key: decode_state(item, read_tensor) for key, item in value.items()}
    builders: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "tensor": read_tensor,
        "tuple": tuple,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
    }
    return builders[value[_TYPE_KEY]](decode_state(value["value"], read_tensor))
