"""A loader for DeepSpeed's `.pt` files that never executes the code referenced by a pickle."""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from dscompat._support.errors import CheckpointError


class Placeholder:
    """A substitute for an object whose class is not on torch's allowlist. It only stores arguments and state."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


def load_checkpoint_file(path: Path) -> Any:
    """Load `path` with memory-mapped tensors. Objects of classes not on the allowlist become `Placeholder`s."""
    if torch.__version__ < "2.6":
        raise CheckpointError(f"Reading {path} safely needs torch 2.6 or newer, and {torch.__version__} is installed.")
    try:
        unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        placeholders = [(type(name, (Placeholder,), {}), name) for name in unsafe_globals]
        with torch.serialization.safe_globals(placeholders):  # type: ignore[arg-type]
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise CheckpointError(f"{path} cannot be read as a checkpoint file: {str(error).splitlines()[0]}") from None
