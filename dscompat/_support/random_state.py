"""The state of the random number generators of Python, NumPy and torch."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def get_random_state(device: torch.device) -> dict[str, Any]:
    """Return the state of the generators of Python, NumPy, and torch on the CPU and on `device`."""
    algorithm, keys, *rest = np.random.get_state()
    state: dict[str, Any] = {"python": random.getstate(), "numpy": [algorithm, np.asarray(keys).tolist(), *rest]}
    state["cpu"] = torch.get_rng_state()
    if device.type != "cpu":
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    return state


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    """Restore a result of `get_random_state`. The generator of `device` is skipped if `state` has none of its type."""
    random.setstate(state["python"])
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)


@contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    """Restore the state of all generators when the block exits."""
    state = get_random_state(device)
    try:
        yield
    finally:
        restore_random_state(state, device)
