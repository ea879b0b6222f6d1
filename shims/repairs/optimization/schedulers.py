"""Repairs to learning-rate schedules."""

from __future__ import annotations

import gc
import inspect
import math
from typing import TYPE_CHECKING, Any

from deepspeed.runtime import lr_schedules
from deepspeed.runtime.engine import DeepSpeedEngine
from torch.optim import Optimizer

from dscompat.shims.patching.edits import Original, PatchSet, override_attributes

if TYPE_CHECKING:
    from deepspeed.runtime.base_optimizer import ZeROOptimizer

_PER_GROUP_ATTRIBUTES = (
    "base_lrs",
    "lr_lambdas",
    "_last_lr",
    "min_lrs",
    "max_lrs",
    "delta_lrs",
    "org_lrs",
    "base_momentums",
)


def _find_scheduler_states(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the `__dict__` of each scheduler of `optimizer`.

    The garbage collector is queried because an optimizer has no reference to its schedulers, and trainers do not pass
    them to DeepSpeed.
    """
    referrers = gc.get_referrers(optimizer)
    states = (referrer if isinstance(referrer, dict) else getattr(referrer, "__dict__", {}) for referrer in referrers)
    return [state for state in states if state.get("optimizer") is optimizer and "_last_lr" in state]


def drop_empty_groups_from_schedulers(edits: PatchSet) -> None:
    """Remove empty parameter groups from the per-group lists of existing schedulers.

    All releases drop those groups from the optimizer, so such a scheduler pairs its rates with the wrong groups.
    """

    @edits.wrap(DeepSpeedEngine, "_configure_optimizer")
    def configure(original: Original, self: DeepSpeedEngine, optimizer: Any, *args: Any, **kwargs: Any) -> object:
        keep_mask = (
            [bool(group["params"]) for group in optimizer.param_groups] if isinstance(optimizer, Optimizer) else []
        )
        if not all(keep_mask):
            for state in _find_scheduler_states(optimizer):
                for name in _PER_GROUP_ATTRIBUTES:
                    if len(state.get(name, ())) == len(keep_mask):
                        state[name] = [value for value, keep in zip(state[name], keep_mask, strict=True) if keep]
        return original(self, optimizer, *args, **kwargs)


def start_warmup_at_minimum(edits: PatchSet) -> None:
    """Set each group's learning rate to its minimum when a warm-up scheduler is created, as later releases do.

    Up to 0.15.2 the first step uses the optimizer's initial rate. Up to 0.18.9 `WarmupCosineLR` sets only the first
    group's rate.
    """

    def init(
        original: Original, self: lr_schedules.WarmupLR | lr_schedules.WarmupCosineLR, *args: Any, **kwargs: Any
    ) -> None:
        original(self, *args, **kwargs)
        if self.last_batch_iteration == -1:
            groups = self.optimizer.param_groups
            self._last_lr = list(getattr(self, "min_lrs", [0.0] * len(groups)))
            for group, rate in zip(groups, self._last_lr, strict=True):
                group["lr"] = rate

    edits.wrap(lr_schedules.WarmupLR, "__init__")(init)
    edits.wrap(lr_schedules.WarmupCosineLR, "__init__")(init)


def default_peak_to_group_rates(edits: PatchSet) -> None:
    """Default `warmup_max_lr` to each parameter group's learning rate.

    `WarmupDecayLR` in all releases, and `WarmupLR` up to 0.19.3, use 0.001 or the first group's rate for all groups.
    """

    def wrap_constructor(scheduler_class: type) -> None:
        signature = inspect.signature(scheduler_class.__init__)  # type: ignore[misc]

        @edits.wrap(scheduler_class, "__init__")
        def init(original: Original, *args: Any, **kwargs: Any) -> None:
            bound = signature.bind(*args, **kwargs)
            if bound.arguments.get("warmup_max_lr") is None:
                optimizer = lr_schedules.get_torch_optimizer(bound.arguments["optimizer"])
                bound.arguments["warmup_max_lr"] = [group["lr"] for group in optimizer.param_groups]
            original(*bound.args, **bound.kwargs)

    wrap_constructor(lr_schedules.WarmupLR)
    wrap_constructor(lr_schedules.WarmupDecayLR)


def end_cosine_at_minimum(edits: PatchSet) -> None:
    """Keep the cosine schedule at `cos_min_ratio` after `total_num_steps`.

    Up to 0.19.2 the rate rises again after that step, and the schedule divides by zero if the warm-up ends there.
    """

    @edits.wrap(lr_schedules.WarmupCosineLR, "get_lr_ratio")
    def get_ratio(original: Original, self: lr_schedules.WarmupCosineLR) -> object:
        has_ended = self.last_batch_iteration >= max(self.total_num_steps - 1, self.warmup_num_steps)
        return self.cos_min_ratio if has_ended else original(self)


def report_resumed_rate(edits: PatchSet) -> None:
    """Recompute `get_last_lr()` after the cosine schedule's state is loaded.

    Up to 0.20.3 it returns the rate of step 0 until the next step.
    """

    @edits.wrap(lr_schedules.WarmupCosineLR, "load_state_dict")
    def load(original: Original, self: lr_schedules.WarmupCosineLR, state: dict[str, object]) -> None:
        original(self, state)
        if self.last_batch_iteration >= 0:
            self._last_lr = self.get_lr()


def apply_stair_counts(edits: PatchSet) -> None:
    """Quantize OneCycle's scale factor to its stair counts.

    Up to 0.19.3 OneCycle stores the counts but changes the rate at every step.
    """

    @edits.wrap(lr_schedules.OneCycle, "_get_scale_factor")
    def get_factor(original: Original, self: lr_schedules.OneCycle) -> object:
        factor = original(self)
        is_rising = (self.last_batch_iteration + 1) % self.total_size <= self.step_ratio * self.total_size + 1e-9
        stair_count = self.first_stair_count if is_rising else self.second_stair_count
        return math.floor(factor * stair_count + 1e-9) / stair_count if stair_count > 0 else factor


def schedule_torch_optimizer(edits: PatchSet) -> None:
    """Pass the torch optimizer to a scheduler that the config names.

    Up to 0.20.3 the scheduler receives DeepSpeed's wrapper, which torch's schedulers reject.
    """

    @edits.wrap(DeepSpeedEngine, "_scheduler_from_config")
    def build(original: Original, self: DeepSpeedEngine, optimizer: Optimizer | ZeROOptimizer) -> object:
        return original(self, optimizer if isinstance(optimizer, Optimizer) else optimizer.optimizer)


def prefer_user_scheduler(edits: PatchSet) -> None:
    """Use the scheduler that is passed to `initialize` instead of the config's.

    Up to 0.14.4 the config's scheduler silently replaces it.
    """

    @edits.wrap(DeepSpeedEngine, "_configure_lr_scheduler")
    def configure(original: Original, self: DeepSpeedEngine, client_lr_scheduler: object) -> object:
        with override_attributes(self, **({"scheduler_name": lambda: None} if client_lr_scheduler else {})):
            return original(self, client_lr_scheduler)
