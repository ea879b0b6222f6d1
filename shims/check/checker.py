"""The selection of engines and optimizer steps to check, and the reporting of mismatches."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch.optim import Optimizer

from dscompat._support.errors import CompatError, TrainingError
from dscompat._support.log import logger
from dscompat.shims.check.step import CheckedStep, is_readable
from dscompat.shims.patching.options import CheckMode
from dscompat.shims.release import get_installed_version
from dscompat.shims.runtime import master_weights

if TYPE_CHECKING:
    from deepspeed.runtime.engine import DeepSpeedEngine

INITIAL_STEP_COUNT = 3
STEP_INTERVAL = 100

# Keyed by an engine, its module and its optimizers. An attribute would be copied and pickled with those objects.
_checkers: weakref.WeakKeyDictionary[object, weakref.ref[Checker]] = weakref.WeakKeyDictionary()
_CHECKER_ATTRIBUTE = "_dscompat_checker"


class Checker:
    """The state of one engine's gradient check."""

    def __init__(self, engine: DeepSpeedEngine, mode: CheckMode) -> None:
        self._engine, self._mode = weakref.ref(engine), mode
        # Fragments can be located only while the weights are still views of the flat buffers.
        self._fragments = master_weights.list_fragments(engine)
        self._trained_ids = {id(param) for param in master_weights.list_trained_params(engine)}
        self._applied_step_count = 0
        self.step: CheckedStep | None = None
        self.is_in_deepspeed = False
        self.has_stepped_since_backward = False
        self.has_edited_masters = False

    @property
    def engine(self) -> DeepSpeedEngine:
        return self._engine()

    def begin_step(self) -> CheckedStep | None:
        """Return the current step if it is to be checked, else None. The first call in a step starts recording."""
        next_step = self._applied_step_count + 1
        if self.step is None and (next_step <= INITIAL_STEP_COUNT or next_step % STEP_INTERVAL == 0):
            self.step = CheckedStep(self.engine, self._fragments, self._trained_ids, seed=next_step)
        return self.step

    def is_trained(self, param: object) -> bool:
        """Return whether `param` is one of the engine's trained parameters."""
        return id(param) in self._trained_ids

    @contextmanager
    def check_update(self) -> Iterator[None]:
        """Check the optimizer step that runs inside the block, if its gradients were recorded."""
        engine, step, self.step = self.engine, self.step, None
        should_compare_start, self.has_edited_masters = not self.has_edited_masters, False
        mismatches: list[str] = []
        if step is None:
            yield
        else:
            step.close()
            with step.observe_update(engine, mismatches, should_compare_start=should_compare_start):
                yield
        self._applied_step_count += bool(engine.was_step_applied())
        if mismatches:
            self._report_mismatch(
                f"Gradient check failed in optimizer step {engine.global_steps}: {'; '.join(mismatches)}."
            )

    def _report_mismatch(self, summary: str) -> None:
        message = (
            f"{summary} This job trains incorrectly on DeepSpeed {get_installed_version()}. "
            "Try another ZeRO stage or release; `dscompat doctor --verify` tests them on this machine."
        )
        if self._mode == "strict":
            raise TrainingError(message)
        if dist.get_rank() == 0:
            logging.getLogger("dscompat").warning("dscompat: %s", message)


def _find_unsupported_feature(engine: DeepSpeedEngine) -> str | None:
    """Return an enabled feature with which the optimizer's input is unreadable or is not the mean over all ranks."""
    zero_config, optimizer = engine._config.zero_config, engine.basic_optimizer
    offload_sections = [
        section for section in (zero_config.offload_optimizer, zero_config.offload_param) if section is not None
    ]
    features = {
        "model, pipeline or sequence parallelism": engine.mpu is not None
        or engine.dp_world_size != dist.get_world_size(),
        "DeepSpeed's mixture of experts": engine.has_moe_layers,
        "offload to NVMe": any(section.device == "nvme" for section in offload_sections),
        "partial offload": any(getattr(section, "ratio", 1) < 1 for section in offload_sections),
        "quantized gradients or weights": zero_config.zero_quantized_gradients or zero_config.zero_quantized_weights,
        "ZenFlow or ReFlow": any(getattr(zero_config, name, None) for name in ("zenflow", "reflow")),
        "the dtypes of the trained parameters": not any(map(is_readable, master_weights.list_trained_params(engine))),
        "DeepCompile": getattr(engine, "is_deepcompile_enabled", bool)(),
        f"the optimizer {type(optimizer).__name__}": not isinstance(optimizer, Optimizer)
        or type(optimizer).__name__ in ("FusedLamb", "OnebitAdam", "OnebitLamb", "ZeroOneAdam"),
    }
    return next((name for name, is_used in features.items() if is_used), None)


def attach_checker(engine: DeepSpeedEngine, mode: CheckMode) -> None:
    """Check `engine` from its next step on, replacing any previous mode. Call it on all ranks, between steps."""
    vars(engine).pop(_CHECKER_ATTRIBUTE, None)
    for owner in (engine, engine.module, engine.optimizer, master_weights.get_torch_optimizer(engine)):
        if owner is not None:
            _checkers.pop(owner, None)
    if mode == "off" or master_weights.get_torch_optimizer(engine) is None:
        return
    try:
        feature = _find_unsupported_feature(engine)
        checker = None if feature else Checker(engine, mode)
    except (CompatError, AttributeError):  # an unknown optimizer wrapper or release
        feature, checker = type(engine.optimizer).__name__, None
    if checker is None:
        logger.warning_once(f"the gradient check is disabled because it does not support {feature}.")
        return
    vars(engine)[_CHECKER_ATTRIBUTE] = checker
    for owner in (engine, engine.module, engine.optimizer, engine.basic_optimizer):
        _checkers[owner] = weakref.ref(checker)


def find_checker(owner: object) -> Checker | None:
    """Return the checker of an engine, of its module or of one of its optimizers."""
    reference = _checkers.get(owner) if type(owner).__hash__ is not None else None
    return reference() if reference else None


def list_checkers() -> set[Checker]:
    """Return the checkers of all live engines."""
    return {checker for reference in _checkers.values() if (checker := reference())}
