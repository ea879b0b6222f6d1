"""A reader for DeepSpeed checkpoints of any release, stage and rank count.

It does not import DeepSpeed. The files are memory-mapped, so only the requested elements are read.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dscompat._support.errors import CheckpointError
from dscompat.shims.checkpoint import safe_unpickling

_MODEL_FILES = "*mp_rank_*_model_states.pt"
_OPTIMIZER_FILES = "*zero_pp_rank_*_optim_states.pt"
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# The keys that DeepSpeed stores in the same dict as the `client_state` of its caller.
_DEEPSPEED_KEYS = re.compile(
    "module|buffer_names|optimizer|param_shapes|frozen_param_.*|shared_params|lr_scheduler|data_sampler|random_ltd"
    "|sparse_tensor_module_names|skipped_steps|global_steps|global_samples|[dm]p_world_size|ds_.*"
    "|universal_checkpoint_info|checkpoint_parallel_dimensions"
)


@dataclass
class StoredTensor:
    """A lazily read tensor whose flattened elements are the concatenation of `parts`."""

    shape: torch.Size
    parts: list[Tensor]

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def read_into(self, target: Tensor, start: int = 0) -> None:
        """Fill the flat tensor `target` with the elements from index `start`."""
        position = 0
        for part in _slice_parts(self.parts, start, target.numel()):
            target[position : position + part.numel()] = part
            position += part.numel()

    def read(self) -> Tensor:
        """Return the full tensor in newly allocated CPU memory."""
        tensor = torch.empty(self.shape, dtype=self.dtype)
        self.read_into(tensor.view(-1))
        return tensor


@dataclass
class TrainedWeight:
    """A trained parameter with its optimizer state."""

    value: StoredTensor  # the master weight, normally in fp32
    state: dict[str, StoredTensor] = field(default_factory=dict)  # elementwise optimizer state
    step: float | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)  # of its parameter group


def _slice_parts(parts: Iterable[Tensor], start: int, length: int) -> list[Tensor]:
    sliced: list[Tensor] = []
    position = 0
    for part in parts:
        low, high = max(start - position, 0), min(start + length - position, part.numel())
        if low < high or not (length or sliced):
            sliced.append(part.detach().reshape(-1)[low:high])
        position += part.numel()
    if sum(part.numel() for part in sliced) != length:
        raise ValueError("a tensor has too few elements, as after offload to NVMe")
    return sliced


def _wrap_full_tensor(tensor: Tensor) -> StoredTensor:
    return StoredTensor(tensor.shape, [tensor.detach().reshape(-1)])


def find_tag_directory(path: Path) -> Path | None:
    """Return the directory that contains the DeepSpeed checkpoint files for `path`, or None if there are none."""
    if (path / "latest").is_file():
        tag = (path / "latest").read_text(errors="replace").strip()
        candidates = [path / Path(tag).name]
    else:
        candidates = [path, *sorted(path.glob("global_step*"), key=lambda candidate: -len(candidate.name))[:1]]
    return next((candidate for candidate in candidates if any(candidate.glob(_MODEL_FILES))), None)


def _list_files_by_rank(directory: Path, pattern: str) -> list[Path]:
    paths = list(directory.glob(pattern))
    if any("mp_rank_00_" not in path.name for path in paths) or any(directory.glob("layer_*")):
        raise CheckpointError(
            f"{directory} was saved with model, pipeline or expert parallelism, which is not supported."
        )
    return sorted(paths, key=lambda path: [*map(int, re.findall(r"pp_rank_(\d+)", path.name))])


def _select_elementwise_keys(state: Mapping[str, Any]) -> list[str]:
    return [key for key, value in state.items() if key != "step" and isinstance(value, Tensor) and value.dim()]


def _get_state_metadata(state: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    step = state.get("step", group.get("step"))
    return {"step": None if step is None else float(step), "hyperparameters": dict(group)}


def _find_group(optimizer: Mapping[str, Any], index: int) -> Mapping[str, Any]:
    return next(group for group in optimizer["param_groups"] if index in group["params"])


class ZeroCheckpoint:
    """A read-only view of a checkpoint that DeepSpeed wrote, of any release, ZeRO stage and rank count.

    Tensors are memory-mapped and read on demand, with their `read` and `read_into` methods.

    Args:
        path: The directory that was passed to `save_checkpoint`, a checkpoint of transformers' Trainer, or a tag
            directory inside either.

    Attributes:
        directory: The tag directory that contains the files.
        global_step: The number of optimizer steps, including skipped ones.
        applied_step_count: The number of optimizer steps that were not skipped.
        scheduler_state: The state dict of the learning-rate scheduler, or None.
        client_state: The entries that the caller of `save_checkpoint` added.
        trained: The master weights with their optimizer state, by parameter name.
        other_weights: The weights without optimizer state, by name: the frozen ones, or at stage 0 all of them.
        buffers: The module buffers, by name.
        has_named_state: Whether `trained` is populated. False at stage 0 until `assign_state_names` is called.

    Raises:
        CheckpointError: If the checkpoint is missing, incomplete or damaged, or uses model, pipeline or expert
            parallelism.
    """

    def __init__(self, path: Path) -> None:
        directory = find_tag_directory(path)
        if directory is None:
            raise CheckpointError(f"{path} contains no DeepSpeed checkpoint.")
        self.directory = directory
        self._model_files = _list_files_by_rank(directory, _MODEL_FILES)
        self._model_state = safe_unpickling.load_checkpoint_file(self._model_files[0])
        self._optimizer_files = _list_files_by_rank(directory, _OPTIMIZER_FILES)
        try:
            self.global_step = int(self._model_state["global_steps"])
            self.applied_step_count = self.global_step - int(self._model_state["skipped_steps"])
            self.scheduler_state: dict[str, Any] | None = self._model_state["lr_scheduler"]
            self.client_state = {
                key: value for key, value in self._model_state.items() if not _DEEPSPEED_KEYS.fullmatch(key)
            }
            self._read_tensors()
        except (LookupError, TypeError, AttributeError, ValueError, StopIteration) as error:
            raise CheckpointError(f"{directory} is damaged, or in an unknown layout: {error!r}.") from None

    def _read_tensors(self) -> None:
        self._is_stage3 = self._model_files[0].name.startswith("zero_pp_rank")
        rank_count = self._model_state["dp_world_size"]
        is_sharded = bool(self._optimizer_files or self._model_state["param_shapes"])
        for paths, is_per_rank in ((self._optimizer_files, is_sharded), (self._model_files, self._is_stage3)):
            if is_per_rank and len(paths) != rank_count:
                state_type = "optimizer" if paths is self._optimizer_files else "model"
                raise CheckpointError(
                    f"{self.directory} was saved by {rank_count} ranks, but has {len(paths)} {state_type} state files. "
                    "Copy the files of all nodes into that directory."
                )
        self._optimizer_shards = [
            safe_unpickling.load_checkpoint_file(path)["optimizer_state_dict"] for path in self._optimizer_files
        ]
        module = {name: value for name, value in self._model_state["module"].items() if isinstance(value, Tensor)}
        self.buffers = {
            name: _wrap_full_tensor(module[name]) for name in self._model_state["buffer_names"] if name in module
        }
        # Stage 0 stores its optimizer state without parameter names. `assign_state_names` adds that state.
        self.has_named_state = is_sharded
        self.trained: dict[str, TrainedWeight] = {}
        if self._is_stage3:
            self.trained, self.other_weights = dict(self._read_stage3()), self._read_stage3_frozen()
            return
        if is_sharded:
            self.trained = dict(self._read_stages_1_and_2())
        first_names = {(tensor.data_ptr(), tensor.shape): name for name, tensor in reversed(module.items())}
        # The weights without optimizer state: the frozen ones, or at stage 0 all of them.
        self.other_weights = {
            name: _wrap_full_tensor(module[name])
            for name in module
            if name in first_names.values() and name not in self.trained and name not in self.buffers
        }

    def _read_stages_1_and_2(self) -> Iterator[tuple[str, TrainedWeight]]:
        """Yield the trained weights. Each group's weights are concatenated, then split into one partition per rank."""
        paddings = self._optimizer_shards[0].get("param_alignment_paddings")
        for index, shapes in enumerate(self._model_state["param_shapes"]):
            saved = [shard["base_optimizer_state"] for shard in self._optimizer_shards]
            if isinstance(saved[0], list):  # `elastic_checkpoint`
                states = [rank_state[index] for rank_state in saved]
                metadata = _get_state_metadata(
                    states[0], {"step": self._optimizer_shards[0].get("base_optimizer_state_step")}
                )
            else:
                states = [rank_state["state"].get(index, {}) for rank_state in saved]
                metadata = _get_state_metadata(states[0], _find_group(saved[0], index))
            flat_states = {key: [state[key] for state in states] for key in _select_elementwise_keys(states[0])}
            values = [shard["single_partition_of_fp32_groups"][index] for shard in self._optimizer_shards]
            start = 0
            for param_index, (name, shape) in enumerate(shapes.items()):
                size, shape = math.prod(shape), torch.Size(shape)
                state = {
                    key: StoredTensor(shape, _slice_parts(parts, start, size))
                    for key, parts in flat_states.items()
                    if parts[0].numel() >= values[0].numel()
                }
                yield name, TrainedWeight(StoredTensor(shape, _slice_parts(values, start, size)), state, **metadata)
                start += size + (paddings[index][param_index] if paddings else 0)

    def _read_stage3(self) -> Iterator[tuple[str, TrainedWeight]]:
        """Yield the trained weights. Each is split into one shard per rank, and shards are joined by sub-group."""
        for index, shapes in enumerate(self._model_state["param_shapes"] or ()):
            saved = [shard["optimizer_state_dict"] for shard in self._optimizer_shards]
            states = [rank_state["state"].get(index, {}) for rank_state in saved]
            metadata = _get_state_metadata(states[0], _find_group(saved[0], index))
            flat_states = {key: [state[key] for state in states] for key in _select_elementwise_keys(states[0])}
            values = [shard["fp32_flat_groups"][index] for shard in self._optimizer_shards]
            flat_states = {key: parts for key, parts in flat_states.items() if parts[0].numel() == values[0].numel()}
            offset = 0
            for name, shape in shapes.items():
                size = math.prod(shape)
                shard_size = math.ceil(size / len(self._optimizer_shards))
                stored = {
                    key: StoredTensor(
                        torch.Size(shape), _slice_parts([flat[offset : offset + shard_size] for flat in parts], 0, size)
                    )
                    for key, parts in {"": values, **flat_states}.items()
                }
                yield name, TrainedWeight(stored.pop(""), stored, **metadata)
                offset += shard_size

    def _read_stage3_frozen(self) -> dict[str, StoredTensor]:
        shapes = self._model_state.get("frozen_param_shapes") or {}
        shards = (
            [safe_unpickling.load_checkpoint_file(path)["frozen_param_fragments"] for path in self._model_files]
            if shapes
            else []
        )
        return {
            name: StoredTensor(
                torch.Size(shape), _slice_parts([fragments[name] for fragments in shards], 0, math.prod(shape))
            )
            for name, shape in shapes.items()
        }

    def assign_state_names(self, names: Sequence[str]) -> None:
        """Assign parameter names to the unnamed optimizer state of a stage 0 checkpoint, and populate `trained`.

        Args:
            names: The names of the trained parameters, in the order of the saved optimizer's parameter groups.

        Raises:
            CheckpointError: If the count or the shapes of those parameters do not match the saved state.
        """
        saved = self._model_state["optimizer"]
        try:
            entries = list(self._list_stage0_entries(saved.get("optimizer_state_dict", saved), saved))
            position = 0
            for flat, state, group in entries:
                size, start = (next(iter(state.values())) if flat is None else flat).numel(), 0
                while start < size:
                    name = names[position]
                    shape, position = self.other_weights[name].shape, position + 1
                    if any(tensor.dim() > 1 and tensor.shape != shape for tensor in state.values()):
                        raise ValueError(name)
                    stored = {
                        key: StoredTensor(shape, _slice_parts([tensor], start, shape.numel()))
                        for key, tensor in {"": flat, **state}.items()
                        if tensor is not None
                    }
                    self.trained[name] = TrainedWeight(stored.pop("", self.other_weights[name]), stored, **group)
                    start += shape.numel()
            if position != len(names):
                raise ValueError(names[position])
        except (LookupError, TypeError, AttributeError, ValueError, StopIteration):
            raise CheckpointError(
                f"{self.directory} was saved at stage 0, whose optimizer state has no names, and its order is not that "
                "of this optimizer's parameters. Build the optimizer with the same parameter groups."
            ) from None
        self.other_weights = {name: stored for name, stored in self.other_weights.items() if name not in self.trained}
        self.has_named_state = True

    def _list_stage0_entries(
        self, optimizer: Mapping[str, Any], wrapper: Mapping[str, Any]
    ) -> Iterator[tuple[Tensor | None, dict[str, Tensor], dict[str, Any]]]:
        masters = wrapper.get("fp32_groups_flat") or [
            master for group in wrapper.get("fp32_groups", ()) for master in group
        ]
        for group in optimizer["param_groups"]:
            for index in group["params"]:
                state = optimizer["state"].get(index, {})
                elementwise_state = {key: state[key] for key in _select_elementwise_keys(state)}
                if masters or elementwise_state:
                    yield masters[index] if masters else None, elementwise_state, _get_state_metadata(state, group)

    @cached_property
    def precision(self) -> str:
        """The training precision: "bf16", "fp16" or "fp32"."""
        config = self._model_state.get("ds_config")
        sections = {name: config.get(name) or {} for name in ("bf16", "fp16")} if isinstance(config, dict) else {}
        return next((name for name, section in sections.items() if section.get("enabled") is True), "fp32")

    @property
    def loss_scale(self) -> dict[str, float] | None:
        """The state of the loss scaler, or None unless the precision is fp16."""
        if self.precision != "fp16":
            return None
        saved = self._optimizer_shards[0] if self._optimizer_shards else self._model_state["optimizer"] or {}
        fields = vars(saved["loss_scaler"]) if "loss_scaler" in saved else saved
        return {name: fields[name] for name in _SCALER_FIELDS if name in fields}
