"""Repairs for modules that are added, and weights that are unfrozen, after the engine is created."""

from __future__ import annotations

import gc
from collections import OrderedDict
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero import partitioned_param_coordinator

from dscompat._support.errors import ModelError
from dscompat.shims.patching.edits import Original, PatchSet
from dscompat.shims.release import get_installed_version, is_in_range
from dscompat.shims.runtime import master_weights
from dscompat.shims.runtime.engines import is_sharded


def support_late_modules(edits: PatchSet) -> None:
    """Let stage 3 run modules that were added after the engine was created, such as a second adapter.

    Up to 0.19.0 it sets an attribute on each module's `_parameters`, which a plain dict rejects. All releases also
    assume that every parameter of the model is sharded.
    """

    needs_attribute = is_in_range("0-0.19.0", get_installed_version())

    @edits.wrap(partitioned_param_coordinator, "get_all_parameters")
    def filter_sharded(original: Original, *args: Any, **kwargs: Any) -> object:
        return (named_param for named_param in original(*args, **kwargs) if is_sharded(named_param[1]))

    @edits.wrap(DeepSpeedEngine, "forward")
    def forward(original: Original, self: DeepSpeedEngine, /, *args: Any, **kwargs: Any) -> object:
        if needs_attribute and self.zero_optimization_stage() == 3:
            for module in self.module.modules():
                if type(module._parameters) is dict:
                    module._parameters = OrderedDict(module._parameters)
        return original(self, *args, **kwargs)


def _find_optimized_parameter_ids() -> set[int]:
    optimizers = (obj for obj in gc.get_objects() if issubclass(type(obj), torch.optim.Optimizer))
    return {
        id(param)
        for optimizer in optimizers
        for group in vars(optimizer).get("param_groups", ())
        for param in group["params"]
    }


def reject_unoptimized_parameters(edits: PatchSet) -> None:
    """Raise an error at the step if a parameter added or unfrozen after initialization has a gradient but no optimizer.

    In all releases the engine's optimizer does not contain such a parameter, so it never changes.
    """

    @edits.wrap(DeepSpeedEngine, "_configure_optimizer")
    def record_parameters(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        trainable = (param for param in self.module.parameters() if param.requires_grad)
        self._dscompat_known_ids = {id(param) for param in (*trainable, *master_weights.list_trained_params(self))}

    @edits.wrap(DeepSpeedEngine, "_take_model_step")
    def step(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        known_ids = vars(self).get("_dscompat_known_ids")
        late_params = known_ids and {
            name: param
            for name, param in self.module.named_parameters()
            if id(param) not in known_ids and param.grad is not None
        }
        if known_ids and late_params:
            known_ids |= _find_optimized_parameter_ids()
            for name, param in late_params.items():
                if id(param) not in known_ids:
                    raise ModelError(
                        f"Parameter '{name}' was added or unfrozen after the engine was created, so no optimizer "
                        "trains it. Make it trainable before creating the engine, and freeze it afterwards until it "
                        "should train."
                    )
        return original(self, *args, **kwargs)
