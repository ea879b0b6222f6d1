"""The DeepSpeed calls of third-party training loops, for reproducing faults and verifying repairs."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from dscompat.shims.patching.registry import load_deepspeed
from dscompat.shims.release import get_installed_version, is_in_range

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def initialize_engine(
    model: nn.Module, config: dict[str, Any], *, optimizer: Optimizer | None = None
) -> DeepSpeedEngine:
    """Return the engine from `deepspeed.initialize`, with `config` passed unchanged."""
    return load_deepspeed().initialize(model=model, config=config, optimizer=optimizer)[0]


def get_no_sync_context(engine: DeepSpeedEngine) -> AbstractContextManager[None]:
    """Return the engine's `no_sync` context, or a null context on releases that lack it."""
    return getattr(engine, "no_sync", nullcontext)()


def run_trainer_backward(engine: DeepSpeedEngine, divided_loss: Tensor, is_boundary: bool) -> None:
    """Run a backward as transformers' Trainer does, on a loss already divided by the accumulation steps."""
    engine.set_gradient_accumulation_boundary(is_boundary)
    engine.backward(divided_loss, scale_wrt_gas=False)


def run_plain_backward(engine: DeepSpeedEngine, loss: Tensor) -> None:
    """Call `loss.backward()` on releases that support it (from 0.18.3), or else `engine.backward`."""
    if is_in_range("0.18.3+", get_installed_version()):
        loss.backward()
    else:
        engine.backward(loss)
