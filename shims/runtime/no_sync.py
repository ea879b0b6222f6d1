"""A no-op replacement for the engine's `no_sync`.

From 0.16.0 DeepSpeed's `no_sync` asserts at stages 2 and 3, forbids `step` inside it, and up to 0.18.2 skips the
division by the accumulation steps. It is redundant: stages 0 and 1 reduce only at the accumulation boundary.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def skip_no_sync(*_: object) -> nullcontext[None]:
    """Return a context manager that does nothing."""
    return nullcontext()


def disable_no_sync(engine: DeepSpeedEngine) -> None:
    """Replace `engine.no_sync` with a no-op."""
    engine.no_sync = skip_no_sync
