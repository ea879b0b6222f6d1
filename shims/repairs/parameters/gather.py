"""Repairs to parameter gathering."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.partition_parameters import AllGatherHandle, GatheredParameters, Init
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3

from dscompat._support.log import logger
from dscompat.shims.parameters import gather
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.runtime import master_weights, training_state

if TYPE_CHECKING:
    from dscompat.shims.runtime.engines import ZeroParameter


def gather_sequentially_on_cpu(edits: PatchSet) -> None:
    """Gather one parameter at a time on a CPU.

    Up to 0.19.7 a coalesced gather waits only for its last parameter. A GPU stream preserves order; gloo does not.
    """

    @edits.wrap(Init, "_allgather_params_coalesced")
    def gather_sequentially(
        original: Original, self: Init, param_list: list[ZeroParameter], *args: Any, **kwargs: Any
    ) -> None:
        is_cpu = get_accelerator().device_name() == "cpu"
        for group in [[param] for param in param_list] if is_cpu else [param_list]:
            original(self, group, *args, **kwargs)


def group_by_dtype(edits: PatchSet) -> None:
    """Gather the parameters of each dtype separately.

    Up to 0.19.2 all buffers of one gather have the first parameter's dtype.
    """

    @edits.wrap(Init, "_allgather_params_coalesced")
    def gather_by_dtype(
        original: Original, self: Init, param_list: list[ZeroParameter], *args: Any, **kwargs: Any
    ) -> None:
        for dtype in dict.fromkeys(param.ds_tensor.dtype for param in param_list):
            original(self, [param for param in param_list if param.ds_tensor.dtype == dtype], *args, **kwargs)


def wait_for_prefetches(edits: PatchSet) -> None:
    """Wait for in-flight prefetches when `GatheredParameters` is entered and exited.

    In all releases it yields a prefetched parameter before its gather completes, and asserts on that parameter at exit.
    """

    def call_after_prefetches(original: Original, self: GatheredParameters, *exc_info: object) -> object:
        if self.enabled:
            gather.wait_for_prefetches(self.params)
        return original(self, *exc_info)

    edits.wrap(GatheredParameters, "__enter__")(call_after_prefetches)
    edits.wrap(GatheredParameters, "__exit__")(call_after_prefetches)


def keep_active_parameters(edits: PatchSet) -> None:
    """Keep the parameters of active modules gathered when `GatheredParameters` exits.

    Up to 0.19.2 it frees all of its parameters, and asserts on those that a module still marks as active. Until the
    step, that is any module whose input needs no gradient, such as the embedding.
    """

    @edits.wrap(GatheredParameters, "__exit__")
    def exit_context(original: Original, self: GatheredParameters, *exc_info: object) -> object:
        if not self.enabled:
            return original(self, *exc_info)
        active_states = [
            (p, p.data, p.ds_status, p.ds_active_sub_modules) for p in self.params if p.ds_active_sub_modules
        ]
        for param, *_ in active_states:
            param.ds_active_sub_modules = set()
        try:
            return original(self, *exc_info)
        finally:
            for param, *state in active_states:
                param.data, param.ds_status, param.ds_active_sub_modules = state


def copy_writes_to_master_weights(edits: PatchSet) -> None:
    """Copy writes under `modifier_rank` to the fp32 master weights before those are next used.

    In all releases a write reaches only the shards, which the next step overwrites from the master weights. The copy is
    deferred so that weights that are swapped in and out again keep their fp32 precision.
    """

    @edits.wrap(GatheredParameters, "__exit__")
    def record_writes(original: Original, self: GatheredParameters, *exc_info: object) -> object:
        for param in self.params if self.enabled and self.src_rank is not None else ():
            if (optimizer := getattr(param, "_z3_optimizer", None)) is not None and param.requires_grad:
                vars(optimizer).setdefault("_dscompat_written", {})[param.ds_id] = param
        return original(self, *exc_info)

    def call_after_copying(original: Original, self: Zero3, *args: Any, **kwargs: Any) -> object:
        for param in vars(self).pop("_dscompat_written", {}).values():
            if not self.swap_optimizer and param.ds_tensor.final_location != "nvme":
                gather.write_master_weights(
                    master_weights.get_stage3_fragment(self, param), training_state.get_working_slice(param)[0]
                )
        return original(self, *args, **kwargs)

    for name in ("step", "state_dict", "set_full_hp_param", "set_local_hp_param"):
        edits.wrap(Zero3, name)(call_after_copying)


def keep_shared_block_weights(edits: PatchSet) -> None:
    """Restore the data of a released block's parameters that are still in use, and empty the others.

    From 0.16.3 releasing a block empties all of its parameters, even those that another module marks as gathered. The
    others are left with one fp32 element, so their checkpoint does not fit a new model.
    """

    @edits.wrap(Coordinator, "release_sub_module")
    def release(original: Original, self: Coordinator, module: Any, *args: Any, **kwargs: Any) -> None:
        is_block = self.fast_sharding_for_leaf_module and vars(module).get("_z3_leaf")
        saved_data = [(param, param.data) for param in module.parameters()] if is_block else []
        original(self, module, *args, **kwargs)
        for param, data in saved_data:
            param.data = data.new_empty(0) if gather.get_status(param) == "NOT_AVAILABLE" else data


def make_wait_idempotent(edits: PatchSet) -> None:
    """Make `AllGatherHandle.wait` idempotent.

    0.18.5-0.19.6 wait again for each parameter of a prefetch, which marks already freed parameters as available.
    """

    @edits.wrap(AllGatherHandle, "wait")
    def wait(original: Original, self: AllGatherHandle, *args: Any, **kwargs: Any) -> None:
        if not hasattr(self, "_dscompat_done"):
            original(self, *args, **kwargs)
            self._dscompat_done = True


def disable_all_reduce_fetch(edits: PatchSet) -> None:
    """Disable `stage3_use_all_reduce_for_fetch_params`.

    In 0.14.3-0.19.3 it fetches padded parameters at wrong offsets. The default all-gather returns the same weights.
    """

    @edits.wrap(Init, "__init__")
    def init(original: Original, self: Init, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.use_all_reduce_for_fetch_params:
            logger.warning_once(
                "'stage3_use_all_reduce_for_fetch_params' is disabled: this release fetches wrong weights with it."
            )
            self.use_all_reduce_for_fetch_params = False


def detach_bf16_buffers(edits: PatchSet) -> None:
    """Gather the bf16 optimizer's weights into detached flat buffers.

    In all releases the buffers are in the autograd graph, which forbids older gloo's in-place writes to their views.
    """

    @edits.wrap(BF16_Optimizer, "update_lp_params")
    def update(original: Original, self: BF16_Optimizer) -> None:
        with override_attributes(self, bf16_groups_flat=[flat.detach() for flat in self.bf16_groups_flat]):
            original(self)
