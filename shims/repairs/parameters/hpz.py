"""Repairs to `zero_hpz_partition_size` (hpZ), under which each node keeps a secondary copy of the shards."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import Init
from deepspeed.utils import groups

from dscompat._support.errors import ConfigError
from dscompat.shims.faults.conditions import ConfigView
from dscompat.shims.patching.edits import Original, PatchSet, override_attributes
from dscompat.shims.runtime import training_state

if TYPE_CHECKING:
    from dscompat.shims.runtime.engines import ZeroParameter


def reuse_process_group(edits: PatchSet) -> None:
    """Create the hpZ process group once, and withhold it from engines whose config does not enable hpZ.

    In all releases each `zero.Init` creates the group, and asserts that it does not exist yet.
    """

    @edits.wrap(DeepSpeedZeRoOffload, "_convert_to_zero_parameters")
    def convert(original: Original, self: DeepSpeedZeRoOffload, config: object, *args: Any, **kwargs: Any) -> None:
        if isinstance(config, dict) and not ConfigView(config).uses_hpz:
            self.zero_param_parallel_group = None
        original(self, config, *args, **kwargs)

    @edits.wrap(groups, "_create_zero_param_parallel_group")
    def create_group(original: Original, group_size: int) -> None:
        if (group := groups._get_zero_param_intra_parallel_group()) is None:
            original(group_size)
        elif (existing_size := dist.get_world_size(group)) != min(group_size, dist.get_world_size()):
            raise ConfigError(
                f"'zero_hpz_partition_size' is {group_size}, but an earlier model in this process has {existing_size}. "
                "DeepSpeed keeps one size per process, so use the same value for all models."
            )


def invalidate_secondary_shards_on_write(edits: PatchSet) -> None:
    """Discard the secondary shards of updated parameters, so that partitioning rebuilds them.

    In 0.14.3-0.18.2 a write does not update them, so they keep the values from before the weights were loaded.
    """

    @edits.wrap(Init, "_partition")
    def partition(
        original: Original, self: Init, params: list[ZeroParameter], force: bool = False, **kwargs: Any
    ) -> None:
        if kwargs.get("has_been_updated"):
            for param in params:
                param.ds_secondary_tensor = None
        original(self, params, force, **kwargs)


def invalidate_secondary_shards_on_load(edits: PatchSet) -> None:
    """Discard secondary shards and gathered weights when a checkpoint is loaded.

    Up to 0.18.2 loading writes only the primary shards, and leaves those copies stale.
    """

    @edits.wrap(DeepSpeedEngine, "load_checkpoint")
    def load(original: Original, self: DeepSpeedEngine, *args: Any, **kwargs: Any) -> object:
        training_state.free_gathered_params(self)
        result = original(self, *args, **kwargs)
        training_state.free_gathered_params(self)
        if self._optimizer_has_ckpt_event_epilogue():  # it gathers the persistent weights, as the load had done
            self.optimizer.checkpoint_event_epilogue()
        return result


def disable_pinning_on_cpu(edits: PatchSet) -> None:
    """Create secondary shards on a CPU without pinned memory or streams.

    Up to 0.19.5 they are pinned by torch, which needs a GPU for that, and early releases also wait on a stream.
    """

    def partition(original: Original, self: Init, *args: Any, **kwargs: Any) -> None:
        # The CPU accelerator substitutes for a stream, because its `synchronize` is a no-op.
        with (
            override_attributes(self, pin_memory=False),
            override_attributes(get_accelerator(), current_stream=get_accelerator),
        ):
            original(self, *args, **kwargs)

    if get_accelerator().device_name() == "cpu":
        edits.wrap(Init, "_partition_param_sec")(partition)


def pad_small_weights(edits: PatchSet) -> None:
    """Pad a small parameter to its aligned size while its secondary shard is created.

    Up to 0.19.4 a rank whose secondary shard consists only of padding reads past the parameter's end.
    """

    @edits.wrap(Init, "_partition_param_sec")
    def partition(original: Original, self: Init, param: ZeroParameter, *args: Any, **kwargs: Any) -> None:
        full_data, aligned_size = param.data, self._aligned_size(param)
        if (
            full_data.numel() != param.ds_numel
            or aligned_size - aligned_size // self.num_ranks_in_param_group <= param.ds_numel
        ):
            original(self, param, *args, **kwargs)
            return
        param.data = torch.nn.functional.pad(full_data.flatten(), (0, aligned_size - param.ds_numel))
        with (
            torch.no_grad(),
            override_attributes(param, ds_numel=aligned_size),
        ):  # autograd must not record the padded shape
            original(self, param, *args, **kwargs)
        param.data = full_data
