"""The weight files of a pretrained model, read one tensor at a time by in-memory parameter name."""

from __future__ import annotations

import copy
import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from dscompat._support.errors import ModelError

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightConverter

try:
    from transformers import conversion_mapping, core_model_loading
except ImportError:  # transformers 4, which only renames weights as it loads them
    conversion_mapping = core_model_loading = None

CONVERTS_WEIGHTS = core_model_loading is not None
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
TOKENIZER_FILES = tuple(
    """tokenizer_config.json tokenizer.json tokenizer.model spiece.model sentencepiece.bpe.model vocab.json merges.txt
    vocab.txt special_tokens_map.json added_tokens.json chat_template.jinja tekken.json""".split()
)
VALUE_HEAD_FILE = "value_head.safetensors"
BASE_FINGERPRINT_FILE = "adapter_base.json"
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")


@dataclass(frozen=True)
class Repository:
    """A local directory or a repository on the Hugging Face Hub."""

    name: str
    options: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def hub_options(self) -> dict[str, Any]:
        return {key: self.options[key] for key in _HUB_OPTIONS if self.options.get(key) is not None}

    @property
    def is_missing_directory(self) -> bool:
        looks_like_path = self.name.startswith((".", "/")) or self.name.count("/") > 1
        return looks_like_path and not Path(self.name).is_dir()

    def find_file(self, filename: str) -> Path | None:
        """Return the local path of `filename`, downloading it if necessary, or None if it does not exist."""
        if Path(self.name).is_dir() or self.is_missing_directory:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        cached_path = cached_file(self.name, filename, _raise_exceptions_for_missing_entries=False, **self.hub_options)
        return Path(cached_path) if cached_path else None

    def find_directory(self) -> Path | None:
        """Return the directory of its files, which may be in the Hub's cache. It downloads nothing."""
        try:
            config_file = Repository(self.name, self.options | {"local_files_only": True}).find_file("config.json")
        except (OSError, ValueError):
            return None
        return config_file.parent if config_file else None

    def find_first_file(self, *filenames: str) -> Path | None:
        """Return the local path of the first of `filenames` that exists, or None."""
        return next(filter(None, map(self.find_file, filenames)), None)


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Load all tensors of a small file."""
    return {key: load_tensor(path, key) for key in read_tensor_shapes(path)}


def _load_pickled(path: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return tensors


def load_tensor(path: Path, key: str) -> Tensor:
    """Load the tensor `key` from a safetensors or pickle file."""
    # The file is mapped again for each tensor, because pages that were read stay resident until it is unmapped.
    if path.suffix != ".safetensors":
        return _load_pickled(path)[key]
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor


def read_tensor_shapes(name: str | Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor in the file `name`."""
    path = Path(name)
    try:
        if path.suffix != ".safetensors":
            return {key: tuple(tensor.shape) for key, tensor in _load_pickled(path).items()}
        with safe_open(path, "pt") as file:
            keys = file.keys()
            return {key: tuple(file.get_slice(key).get_shape()) for key in keys}
    except Exception as error:  # the two readers have no common error class
        raise ModelError(f"{path} is damaged, or is not a weight file ({type(error).__name__}).") from None


def list_weight_paths(repository: Repository) -> list[Path]:
    """Return the paths of the model's weight files, downloading them if necessary."""
    for filename in ("model.safetensors", "pytorch_model.bin"):
        if path := repository.find_file(filename):
            return [path]
        if index := repository.find_file(f"{filename}.index.json"):
            paths = []
            for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
                if (path := repository.find_file(shard)) is None:
                    raise ModelError(f"{repository.name} lacks its file {shard}.")
                paths.append(path)
            return paths
    raise ModelError(f"{repository.name} has no weights: neither model.safetensors nor pytorch_model.bin.")


@dataclass
class _Conversion:
    """The stored tensors from which transformers makes one weight, or a few that belong together."""

    first_name: str
    converter: WeightConverter | None = None  # None where the weight is only renamed
    patterns: dict[str, str | None] = field(default_factory=dict)  # by stored key, the converter's pattern for it


class WeightFiles:
    """Reads the tensors that `from_pretrained` would load into `model`, which may be on the meta device."""

    def __init__(self, repository: Repository, model: PreTrainedModel) -> None:
        self._model = model
        self._paths: dict[str, Path] = {}
        self._stored_shapes: dict[str, tuple[int, ...]] = {}
        for path in list_weight_paths(repository):
            shapes = read_tensor_shapes(path)
            self._stored_shapes |= shapes
            self._paths |= dict.fromkeys(shapes, path)
        self._all_conversions = self._list_conversions() if CONVERTS_WEIGHTS else self._list_renamings()

    @cached_property
    def _outputs(self) -> dict[str, tuple[_Conversion, tuple[int, ...]]]:
        """The conversion and the shape of each weight, by name."""
        placeholders = {key: torch.empty(shape, device="meta") for key, shape in self._stored_shapes.items()}
        return {
            name: (conversion, tuple(tensor.shape))
            for conversion in self._all_conversions
            for name, tensor in self._apply_conversion(conversion, placeholders).items()
        }

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (_, shape) in self._outputs.items()}

    def list_unloaded_keys(self) -> list[str]:
        """Return the stored tensors that become no weight of the model."""
        return sorted(set(self._paths).difference(*(conversion.patterns for conversion in self._all_conversions)))

    def read(self, name: str) -> Tensor:
        """Load and convert the weight `name`."""
        conversion, _ = self._outputs[name]
        stored = {key: load_tensor(self._paths[key], key) for key in conversion.patterns}
        return self._apply_conversion(conversion, stored)[name]

    def _list_renamings(self) -> list[_Conversion]:
        names = self._model.state_dict(keep_vars=True).keys()
        prefix = f"{self._model.base_model_prefix}."
        conversions = []
        for key in self._paths:
            renamed = key
            for pattern, replacement in self._model._checkpoint_conversion_mapping.items():
                renamed, count = re.subn(pattern, replacement, key)
                if count:
                    break
            candidates = [name for name in (renamed, key, prefix + renamed) if name in names]
            if candidates:
                conversions.append(_Conversion(candidates[0], patterns={key: None}))
        return conversions

    def _list_conversions(self) -> list[_Conversion]:
        state = self._model.state_dict(keep_vars=True)
        prefix = self._model.base_model_prefix
        transforms = conversion_mapping.get_model_conversion_mapping(self._model)
        renamings = [transform for transform in transforms if isinstance(transform, core_model_loading.WeightRenaming)]
        converters = [
            transform for transform in transforms if isinstance(transform, core_model_loading.WeightConverter)
        ]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        conversions: dict[str, _Conversion] = {}
        # In this order expert 10 follows expert 9, which decides how they are stacked.
        for key in sorted(self._paths, key=core_model_loading.dot_natural_key):
            name, pattern = core_model_loading.rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                conversion = conversions.setdefault(name, _Conversion(name, by_pattern.get(pattern)))
                conversion.patterns[key] = pattern
        return list(conversions.values())

    def _apply_conversion(self, conversion: _Conversion, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        name = conversion.first_name
        if conversion.converter is None:
            return {name: stored[next(iter(conversion.patterns))]}
        converter = copy.deepcopy(conversion.converter)  # a converter accumulates its inputs
        for key, pattern in conversion.patterns.items():
            converter.add_tensor(name, key, pattern, stored[key])
        converted = converter.convert(name, model=self._model, config=self._model.config)
        if isinstance(converted, tuple):  # early releases of transformers 5 also return their errors
            converted = converted[0]
        return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}


def convert_to_saved_format(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert `weights` to the names and layout that `save_pretrained` writes."""
    if not CONVERTS_WEIGHTS:
        return weights
    stored: dict[str, Tensor] = core_model_loading.revert_weight_conversion(model, weights)
    return stored


def resolve_if_directory(name: str) -> str:
    """Return the absolute path of `name` if it is a directory, otherwise `name` unchanged."""
    return str(Path(name).resolve()) if Path(name).is_dir() else str(name)
