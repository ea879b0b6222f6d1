"""The export of a live engine's model for `from_pretrained`, verified by reading the weights back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import peft
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dscompat import Engine
from dscompat._support import collectives
from dscompat._support.atomic_replacement import list_files
from dscompat._support.errors import CheckpointError
from dscompat._support.managed_directory import REPORT_FILES, ManagedDirectory
from dscompat.checkpoints import NodeReplicas
from dscompat.export.auxiliary_files import AuxiliaryFiles
from dscompat.export.shards import finalize_shards, get_block_prefix
from dscompat.models.loading.loader import silence_transformers
from dscompat.models.storage.weight_files import (
    ADAPTER_WEIGHT_FILES,
    BASE_FINGERPRINT_FILE,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    VALUE_HEAD_FILE,
)
from dscompat.parameters import gather_to_cpu, get_full_shape

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from dscompat.models.wrapper import ModelWrapper

# A stale file with one of these names could be loaded instead of the new model, or together with it.
_MODEL_FILE_PATTERNS = (
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    *ADAPTER_WEIGHT_FILES,
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    BASE_FINGERPRINT_FILE,
    VALUE_HEAD_FILE,
)


def is_model_file(name: str, is_managed: bool = False) -> bool:
    """Return whether the file `name` belongs to a saved model.

    Of the files that dscompat wrote (`is_managed`), all do except the run's settings and reports.
    """
    if is_managed:
        return not any(fnmatch(name, pattern) for pattern in ("run_settings.json", *REPORT_FILES))
    return any(fnmatch(name, pattern) for pattern in _MODEL_FILE_PATTERNS)


def _compute_checksum(tensors: Iterable[Tensor]) -> tuple[int, int]:
    """Return the total byte count of `tensors`, and the sum of their elements' bit patterns.

    It ignores names and order, because transformers may rename, split and transpose weights as it saves.
    """
    byte_count = 0
    total = 0
    for tensor in tensors:
        content = tensor.reshape(-1).view(torch.uint8).numpy()
        byte_count += content.size
        total += int(content.view(f"u{min(tensor.element_size(), 4)}").sum(dtype=np.uint64))
    return byte_count, total % 2**64


def _iter_saved_tensors(directory: Path) -> Iterator[Tensor]:
    for path in directory.glob("*.safetensors"):
        with safe_open(path, "pt") as weights:
            yield from map(weights.get_tensor, weights.keys())


def _write_weights(model: PreTrainedModel | peft.PeftModel, state: dict[str, Tensor], directory: Path) -> Path:
    """Write and verify the weights in `state`, and return the directory that contains them."""
    weights = {name.removeprefix("model."): tensor for name, tensor in state.items() if name.startswith("model.")}
    if isinstance(model, peft.PeftModel):
        adapter = model.active_adapter
        adapter_state = peft.get_peft_model_state_dict(model, dict(weights), adapter, save_embedding_layers=False)
        expected = list(adapter_state.values())
        model.save_pretrained(directory, state_dict=weights, selected_adapters=[adapter], save_embedding_layers=False)
        if adapter != "default":
            directory = directory / adapter
        transformers_model = model.get_base_model()
        if transformers_model.can_generate():  # for its stop tokens, which the base model may lack
            transformers_model.generation_config.to_json_file(directory / "generation_config.json")
    else:
        expected = list(set(weights.values()))  # tied weights are saved once
        model.save_pretrained(directory, state_dict=weights, max_shard_size=2**62)

    value_head = {name: tensor for name, tensor in state.items() if name.startswith("v_head.")}
    if value_head:
        save_file(value_head, directory / VALUE_HEAD_FILE, metadata={"format": "pt"})
        expected += value_head.values()
    if not expected or _compute_checksum(_iter_saved_tensors(directory)) != _compute_checksum(expected):
        raise CheckpointError(
            f"The weights in {directory} failed checksum verification after they were written. Check the disk."
        )
    return directory


def _split_into_shards(wrapper: ModelWrapper, max_bytes: int) -> list[dict[str, Tensor]]:
    """Return the ungathered weights of each file. A block is never split: transformers may fuse its weights."""
    state = wrapper.state_dict(keep_vars=True)
    model = wrapper.model
    if isinstance(model, peft.PeftModel):  # an adapter is one file
        return [{name: value for name, value in state.items() if getattr(value, "requires_grad", False)}]
    if hasattr(model, "peft_config"):
        return [state]

    value_head = {name: state.pop(name) for name in list(state) if name.startswith("v_head.")}
    embedding_weights = [getattr(layer, "weight", None) for layer in (model.get_input_embeddings(), wrapper.head)]
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    group_names: dict[int, str] = {}  # by tensor id, so that tied weights are in the same group
    for name, value in state.items():
        group_name = name if any(value is weight for weight in embedding_weights) else get_block_prefix(name)
        groups[group_names.setdefault(id(value), group_name)][name] = value

    shards: list[dict[str, Tensor]] = []
    remaining_bytes = 0
    for group in groups.values():
        group_bytes = sum(get_full_shape(value).numel() * value.element_size() for value in set(group.values()))
        if group_bytes > remaining_bytes or not shards:
            shards.append({})
            remaining_bytes = max_bytes
        shards[-1] |= group
        remaining_bytes -= group_bytes
    shards[-1] |= value_head
    return shards


def _write_shards(wrapper: ModelWrapper, staging_directory: Path, max_bytes: int, operation: str) -> Path:
    """Gather and write the weights, and return the directory that contains them.

    Call this on all ranks. Rank 0 holds one shard in memory at a time.
    """
    shards = _split_into_shards(wrapper, max_bytes)
    model_directory = staging_directory
    paths = []
    for index, shard in enumerate(shards):
        state = gather_to_cpu(shard, keep=collectives.get_rank() == 0)
        with collectives.raise_on_all_ranks(operation):
            if state is not None:
                try:
                    model_directory = _write_weights(wrapper.model, state, staging_directory)
                except SafetensorError as error:
                    raise OSError(error) from None
                if len(shards) > 1:
                    paths.append((staging_directory / "model.safetensors").rename(staging_directory / f"shard-{index}"))
        del state
    with collectives.raise_on_all_ranks(operation):
        if paths:
            finalize_shards(paths)
    return model_directory


def save_pretrained(
    engine: Engine, auxiliary_files: AuxiliaryFiles, path: Path, replicas: NodeReplicas, max_shard_bytes: int
) -> list[str]:
    """Save the engine's model and its auxiliary files to the directory `path`.

    Call this on all ranks. An existing model in the directory is kept until the new one is complete.

    Returns:
        The names of the saved files on rank 0, and an empty list on other ranks.
    """
    operation = f"Saving the model to {path}"
    wrapper = cast("ModelWrapper", engine.module)
    directory = ManagedDirectory(path)
    staging_directory = path
    with ExitStack() as stack, silence_transformers():
        with collectives.raise_on_all_ranks(operation):
            if replicas.is_writer:
                staging_directory = stack.enter_context(directory.create_staging_directory())
        model_directory = _write_shards(wrapper, staging_directory, max_shard_bytes, operation)
        with collectives.raise_on_all_ranks(operation):
            if engine.rank == 0:
                auxiliary_files.write(model_directory, max_shard_bytes)
        files = list_files(model_directory) if engine.rank == 0 else {}
        replicas.exchange(files, model_directory, operation)
        with collectives.raise_on_all_ranks(operation):
            if replicas.is_writer:
                if (path / "README.md").exists():  # PEFT's empty model card must not replace an existing one
                    (model_directory / "README.md").unlink(missing_ok=True)
                directory.install(model_directory, is_model_file)
    return list(files)
