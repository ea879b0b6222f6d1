"""Repairs for ranks that run different modules, although every ZeRO gather and reduction needs all ranks."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import traceback
from functools import cache
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero import partitioned_param_coordinator
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from dscompat._support.errors import DistributedError
from dscompat._support.log import logger
from dscompat.shims.patching.edits import Original, PatchSet
from dscompat.shims.runtime import training_state
from dscompat.shims.zero3 import experts, leaf_modules

if TYPE_CHECKING:
    from torch import nn

GATHER_TIMEOUT_SECONDS = 60.0
_MIN_BLOCK_BUDGET = 10**9  # DeepSpeed's default for `stage3_max_live_parameters`
_BLOCKING_FUNCTION_NAMES = ("fetch_sub_module", "reset_step")
_module_call_count = 0
_DIVERGENCE_HINT = (
    "At ZeRO stage 3 all ranks must run the same modules equally often. Generate with `synced_gpus=True` or inside "
    "`dscompat.unwrap_for_generation`, give all ranks the same batch count, and pass any block with data-dependent "
    "branches to `deepspeed.utils.set_z3_leaf_modules`."
)


def _mark_as_leaf(model: nn.Module, block: Any, max_elements: int) -> None:
    element_count = sum(training_state.get_full_shape(param).numel() for param in block.parameters())
    if element_count <= max_elements and not leaf_modules.is_tied_outside(model, block):
        block._z3_leaf = True
    else:
        logger.warning_once(
            f"{type(block).__name__} is larger than 'stage3_max_live_parameters' or shares a weight, so its experts "
            "are gathered individually. If ranks may use different experts, pass it to `set_z3_leaf_modules`."
        )


def group_routed_experts(edits: PatchSet) -> None:
    """Gather and reduce each block of routed experts as a unit.

    All releases gather and reduce an expert when it is used, so the collectives of ranks that use different experts do
    not match.
    """

    @edits.wrap(DeepSpeedEngine, "_configure_distributed_model")
    def configure(original: Original, self: DeepSpeedEngine, model: nn.Module) -> None:
        original(self, model)
        for block in experts.find_routed_blocks(model):
            if self.zero_optimization_stage() in (1, 2):
                experts.ensure_gradients(block)
            elif self.zero_optimization_stage() == 3 and not leaf_modules.has_leaf_overlap(model, block):
                _mark_as_leaf(model, block, max(self.zero_max_live_parameters(), _MIN_BLOCK_BUDGET))


def _is_waiting(thread_id: int) -> bool:
    top_frame = sys._current_frames().get(thread_id)
    return top_frame is not None and any(
        frame.f_code.co_name in _BLOCKING_FUNCTION_NAMES for frame, _ in traceback.walk_stack(top_frame)
    )


def _run_watchdog(thread_id: int) -> None:
    last_count, wait_start_time = _module_call_count, time.monotonic()
    while True:
        time.sleep(1)
        if last_count != _module_call_count or not _is_waiting(thread_id):
            last_count, wait_start_time = _module_call_count, time.monotonic()
        elif time.monotonic() - wait_start_time > GATHER_TIMEOUT_SECONDS:
            message = "dscompat: rank %s has waited %d s for weights from the other ranks. %s"
            logging.getLogger("dscompat").warning(
                message, os.environ.get("RANK", "0"), GATHER_TIMEOUT_SECONDS, _DIVERGENCE_HINT
            )
            wait_start_time = float("inf")


@cache
def _start_watchdog(thread_id: int) -> None:
    threading.Thread(target=_run_watchdog, args=(thread_id,), name="dscompat-watch", daemon=True).start()


def explain_rank_divergence(edits: PatchSet) -> None:
    """Report the cause and the remedy if ranks run different modules at stage 3.

    All releases hang or raise a "disagreement" error. A long wait is logged but not aborted, because the other ranks
    may only be slow.
    """

    @edits.wrap(DeepSpeedZeRoOffload, "setup_zero_stage3_hooks")
    def setup(original: Original, self: DeepSpeedZeRoOffload) -> object:
        if dist.get_world_size() > 1:
            _start_watchdog(threading.get_ident())
        return original(self)

    def count_module_call(original: Original, self: DeepSpeedZeRoOffload, module: nn.Module) -> object:
        global _module_call_count
        _module_call_count += 1
        return original(self, module)

    edits.wrap(DeepSpeedZeRoOffload, "pre_sub_module_forward_function")(count_module_call)
    edits.wrap(DeepSpeedZeRoOffload, "pre_sub_module_backward_function")(count_module_call)

    @edits.wrap(partitioned_param_coordinator, "assert_ints_same_as_other_ranks")
    def compare(original: Original, ints: list[int]) -> None:
        try:
            original(ints)
        except RuntimeError as error:
            if "disagreement" not in str(error):
                raise
            raise DistributedError(f"The ranks have run different modules. {_DIVERGENCE_HINT}") from error
