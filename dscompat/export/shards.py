"""A writer of safetensors shards that holds one shard in memory at a time."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from dscompat._support.errors import CheckpointError, ConfigError, ModelError
from dscompat.export.lazy_model import group_names_by_tensor
from dscompat.models.storage.weight_files import (
    Repository,
    WeightFiles,
    convert_to_saved_format,
    list_weight_paths,
    load_tensor,
    read_tensor_shapes,
)
from dscompat.parameters import find_fp32_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_BLOCK_PREFIX_PATTERN = re.compile(r".*?\.\d+\.")


def cast_weight(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a floating-point `tensor` as a copy in `dtype`, and raise if the result is not finite."""
    if not tensor.is_floating_point():
        return tensor
    result = tensor.detach().to(dtype, copy=True)  # the tensor may keep an entire file memory-mapped
    if not _is_finite(result):
        if _is_finite(tensor):
            raise ConfigError(f"'{name}' has values too large for {dtype}. Use --dtype bfloat16 or float32.")
        raise CheckpointError(f"'{name}' has values that are not finite. Export an earlier checkpoint.")
    return result


def _is_finite(tensor: Tensor) -> bool:
    # The minimum and maximum reveal any NaN or infinity, without allocating a mask.
    return not tensor.numel() or all(bool(extreme.isfinite()) for extreme in torch.aminmax(tensor.detach()))


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write `tensors`, which may share storage, to the safetensors file `path`."""
    unshared_tensors = {}
    storage_pointers = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().contiguous()
        storage = tensor.untyped_storage()
        # safetensors rejects tensors that share storage, such as those of tied adapter layers.
        if storage.data_ptr() in storage_pointers:
            tensor = tensor.clone()
        storage_pointers.add(storage.data_ptr())
        unshared_tensors[name] = tensor
    save_file(unshared_tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, so a server could not read it


def write_shards(
    model: PreTrainedModel, read_weight: Callable[[str], Tensor], dtype: torch.dtype, directory: Path, max_bytes: int
) -> None:
    """Write the weights of `model` to `directory`, in shards of up to `max_bytes` unless one weight group is larger.

    `model` may be on the meta device, because `read_weight` returns each weight by name.
    """
    state = model.state_dict()
    placeholders = {name: state[name] for name in _list_saved_names(model)}
    dtypes = _get_parameter_dtypes(model, dtype)
    paths: list[Path] = []
    shard: dict[str, Tensor] = {}
    shard_bytes = 0

    def flush_shard() -> None:
        paths.append(directory / f"shard-{len(paths)}")
        save_tensors(shard, paths[-1])
        shard.clear()

    for names in _group_fused_weights(model, placeholders):
        group_bytes = sum(state[name].numel() * dtypes.get(name, state[name].dtype).itemsize for name in names)
        if shard and shard_bytes + group_bytes > max_bytes:
            flush_shard()
            shard_bytes = 0
        weights = {}
        for name in names:
            weights[name] = cast_weight(name, read_weight(name), dtypes[name]) if name in dtypes else read_weight(name)
        shard_bytes += group_bytes
        shard.update(convert_to_saved_format(model, weights))
    flush_shard()
    finalize_shards(paths)

    saved_shapes = WeightFiles(Repository(str(directory)), model).shapes
    for name, placeholder in placeholders.items():
        if saved_shapes.get(name) != tuple(placeholder.shape):
            raise ModelError(
                f"transformers would not find '{name}' of a {type(model).__name__} in the exported files. "
                "Resume the run, and call trainer.save_model()."
            )


def append_tensors(directory: Path, base: Repository, keys: Sequence[str], max_bytes: int) -> None:
    """Copy the tensors `keys` from the files of `base` into additional shards of the model in `directory`."""
    sources = {key: path for path in list_weight_paths(base) for key in read_tensor_shapes(path)}
    if missing := [key for key in keys if key not in sources]:
        raise ModelError(f"{base.name} no longer contains the tensor '{missing[0]}'.")
    paths = list_weight_paths(Repository(str(directory)))
    shard: dict[str, Tensor] = {}
    for key in keys:
        shard[key] = load_tensor(sources[key], key).clone()
        if key == keys[-1] or sum(tensor.nbytes for tensor in shard.values()) >= max_bytes:
            paths.append(directory / f"shard-{len(paths)}")
            save_tensors(shard, paths[-1])
            shard.clear()
    finalize_shards(paths)


def _list_saved_names(model: PreTrainedModel) -> list[str]:
    """Return the weight names to save. For a tied weight, that is the name from which transformers ties the rest."""
    tied_names = getattr(model, "all_tied_weights_keys", None) or model._tied_weights_keys or ()
    ignored_names = model._keys_to_ignore_on_save or ()
    primary_names = [min(names, key=lambda name: name in tied_names) for names in group_names_by_tensor(model)]
    return [name for name in primary_names if name not in ignored_names]


def _get_parameter_dtypes(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the dtype of each parameter: `dtype`, or fp32 if transformers requires it. Buffers keep their dtype."""
    fp32_tensors = find_fp32_tensors(model, dtype)
    return {
        name: torch.float32 if param in fp32_tensors else dtype
        for name, param in model.named_parameters(remove_duplicate=False)
    }


def _group_fused_weights(model: PreTrainedModel, placeholders: dict[str, Tensor]) -> list[list[str]]:
    """Group by block the weights that transformers fuses into one tensor. Every other weight is a separate group."""
    expected = {key: tensor.shape for key, tensor in convert_to_saved_format(model, dict(placeholders)).items()}
    groups = defaultdict(list)
    for name, placeholder in placeholders.items():
        try:
            stored = convert_to_saved_format(model, {name: placeholder})
            is_independent = all(expected.get(key) == tensor.shape for key, tensor in stored.items())
        except Exception:  # conversions raise different exceptions for a missing input
            is_independent = False
        groups[name if is_independent else get_block_prefix(name)].append(name)
    return list(groups.values())


def get_block_prefix(name: str) -> str:
    """Return the prefix of `name` through its block index, such as "model.layers.0.", or "" if it has none."""
    block = _BLOCK_PREFIX_PATTERN.match(name)
    return block[0] if block else ""


def finalize_shards(paths: list[Path]) -> None:
    """Rename `paths` to the file names that transformers expects, and write an index if there are several."""
    directory = paths[0].parent
    if len(paths) == 1:
        paths[0].rename(directory / "model.safetensors")
        return
    filenames = [f"model-{shard_id:05d}-of-{len(paths):05d}.safetensors" for shard_id in range(1, len(paths) + 1)]
    weight_map: dict[str, str] = {}
    total_bytes = 0
    for path, filename in zip(paths, filenames, strict=True):
        with safe_open(path.rename(directory / filename), "pt") as shard:
            keys = shard.keys()
            weight_map |= dict.fromkeys(keys, filename)
            total_bytes += sum(shard.get_tensor(key).nbytes for key in keys)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
