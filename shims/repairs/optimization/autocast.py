"""Repairs to the `torch_autocast` config section, and to `torch.autocast` around an engine."""

from __future__ import annotations

from typing import Any

import torch
from deepspeed.runtime import engine as engine_module
from deepspeed.runtime import torch_autocast
from deepspeed.runtime.engine import DeepSpeedEngine

from dscompat._support.errors import DeepSpeedError
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.release import get_installed_version, is_in_range

_INITIAL_STATE = {"TORCH_AUTOCAST_INITIALIZED": False, "TORCH_AUTOCAST_DTYPE": None}


def allow_outer_autocast(edits: PatchSet) -> None:
    """Allow `torch.autocast` around an engine's forward.

    0.17.2-0.17.5 reject it to protect their communication dtype. Without the `torch_autocast` section, that dtype is
    the dtype of the weights.
    """
    edits.set(engine_module, "validate_nested_autocast", lambda engine: None)


def reject_faulty_autocast(edits: PatchSet) -> None:
    """Reject the `torch_autocast` configs that train incorrectly.

    In 0.17.2-0.17.6 fp16 is scaled incorrectly or not at all, and up to 0.17.5 stage 3 gathers in the wrong dtype.
    """

    @edits.wrap(engine_module, "init_autocast_params")
    def initialize(
        original: Original, engine: DeepSpeedEngine, dtype: torch.dtype | None, *args: Any, **kwargs: Any
    ) -> None:
        stage, is_before_0_17_6 = engine.zero_optimization_stage(), is_in_range("0-0.17.5", get_installed_version())
        if (dtype == torch.float16 and (is_before_0_17_6 or stage == 0)) or (is_before_0_17_6 and stage == 3):
            raise DeepSpeedError(
                f"'torch_autocast' trains incorrectly on DeepSpeed {get_installed_version()} with {dtype} "
                f"at ZeRO stage {stage}. "
                "Use the 'bf16' or 'fp16' section, or install DeepSpeed 0.18.0 or newer."
            )
        original(engine, dtype, *args, **kwargs)


def isolate_autocast_state(edits: PatchSet) -> None:
    """Store the `torch_autocast` state per engine, and activate it during that engine's calls.

    In 0.17.2-0.20.2 it is global, so a later engine without the section skips its loss scale, for example. The state
    stays active after a forward with gradients.
    """

    @edits.wrap(DeepSpeedEngine, "__init__")
    def init(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> None:
        with override_attributes(torch_autocast, **_INITIAL_STATE):
            original(self, *args, **kwargs)
            state = self._dscompat_autocast = {name: getattr(torch_autocast, name) for name in _INITIAL_STATE}
        if state != _INITIAL_STATE:
            vars(torch_autocast).update(state)

    def call_with_engine_state(original: Original, self: DeepSpeedEngine, /, *args: Any, **kwargs: Any) -> object:
        with override_attributes(torch_autocast, **vars(self).get("_dscompat_autocast", {})):
            return original(self, *args, **kwargs)

    for name in ("forward", "backward", "step"):
        edits.wrap(DeepSpeedEngine, name)(call_with_engine_state)

    @edits.wrap(DeepSpeedEngine, "forward")
    def forward(original: Original, self: DeepSpeedEngine, /, *args: Any, **kwargs: Any) -> object:
        if torch.is_grad_enabled():  # a plain `loss.backward()` may follow
            vars(torch_autocast).update(vars(self).get("_dscompat_autocast", {}))
        return original(self, *args, **kwargs)
