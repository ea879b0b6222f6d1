"""A model on the meta device, whose weights are read and merged with its adapter on demand."""

from __future__ import annotations

import copy
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import peft
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from dscompat._support.errors import CheckpointError, ModelError
from dscompat._support.log import logger
from dscompat._support.safe_text import get_first_line
from dscompat.export.inputs import ExportInputs
from dscompat.models.storage import base_fingerprint
from dscompat.models.storage.stored_checkpoint import get_base_weight_name
from dscompat.models.storage.weight_files import CONVERTS_WEIGHTS, Repository, WeightFiles

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

_ADAPTER_MARKERS = (".lora_", ".modules_to_save.", ".trainable_tokens_delta.")


def build_meta_model(config: PretrainedConfig, class_name: str, trust_remote_code: bool) -> PreTrainedModel:
    """Build an unquantized fp32 model on the meta device.

    `class_name` is a transformers class name, or a suffix such as "ForCausalLM" that selects an auto class.
    """
    config = copy.deepcopy(config)
    config.dtype = torch.float32
    vars(config).pop("quantization_config", None)
    remote_auto_map = trust_remote_code and getattr(config, "auto_map", None)
    model_class: Any = None if remote_auto_map else getattr(transformers, class_name, None)
    with torch.device("meta"):
        if hasattr(model_class, "_from_config"):
            model = model_class._from_config(config)
        elif "SequenceClassification" in class_name:
            auto_class = transformers.AutoModelForSequenceClassification
            model = auto_class.from_config(config, trust_remote_code=trust_remote_code)
        elif "ImageTextToText" in class_name or "AutoModelForImageTextToText" in (remote_auto_map or ()):
            model = transformers.AutoModelForImageTextToText.from_config(config, trust_remote_code=trust_remote_code)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    model.tie_weights()
    return model


def group_names_by_tensor(model: nn.Module) -> list[list[str]]:
    """Return the names of each weight and buffer. Only a tied weight has more than one."""
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return list(names.values())


def _make_untied_config(config: PretrainedConfig) -> PretrainedConfig:
    config = copy.deepcopy(config)
    config.tie_word_embeddings = False
    config.get_text_config().tie_word_embeddings = False
    return config


def _make_replacement(placeholder: Tensor, value: Tensor) -> Tensor:
    """Return a copy of `value` that can replace `placeholder`. Parameters use fp32 to minimize merge rounding."""
    if isinstance(placeholder, nn.Parameter):
        return nn.Parameter(value.to(torch.float32, copy=True), requires_grad=False)
    return value.clone()


class LazyModel:
    """A model that reads each weight from the checkpoint, else from the base. Only adapter weights stay in memory."""

    def __init__(self, inputs: ExportInputs, trust_remote_code: bool) -> None:
        self._inputs = inputs
        self._checkpoint = inputs.checkpoint
        self._build_model = partial(build_meta_model, class_name=inputs.class_name, trust_remote_code=trust_remote_code)
        self._model = self._build_model(inputs.config)
        if any(self._was_untied(names) for names in group_names_by_tensor(self._model) if len(names) > 1):
            self._model = self._build_model(_make_untied_config(self._model.config))
        self._unwrapped_model = self._build_model(self._model.config)  # PEFT modifies `_model` in place
        self._placeholders: dict[str, Tensor] = self._model.state_dict(keep_vars=True)
        self._tied_names = {name: names for names in group_names_by_tensor(self._model) for name in names}
        self._base_names = {id(tensor): name for name, tensor in self._placeholders.items()}

        # Readers of the base weights that the checkpoint or the adapter file overrides, by name in the base model.
        self._override_readers: dict[str, Callable[[], Tensor]] = {}
        self._wrappers: dict[str, BaseTunerLayer | AuxiliaryTrainingWrapper] = {}
        self._merged_layer_weights: dict[str, Tensor] = {}
        self._peft_model = None if inputs.lora_config is None else self._attach_adapter(inputs.lora_config)
        self._load_adapter_base_weights()
        if self._checkpoint is not None:
            self._load_checkpoint()
        elif self._peft_model is not None:
            self._load_adapter_file()

    def _was_untied(self, names: list[str]) -> bool:
        """Return whether the weights `names`, which the config ties, were separate in training."""
        if self._checkpoint is not None:
            run_weight_names = {
                get_base_weight_name(name) for name in (*self._checkpoint.trained, *self._checkpoint.frozen)
            }
            return len(run_weight_names.intersection(names)) > 1
        # transformers 5 does not tie them if their stored values differ. transformers 4 always ties them.
        assert self._inputs.base is not None
        files = WeightFiles(self._inputs.base, self._model)
        tensors = [files.read(name) for name in names if name in files.shapes]
        return CONVERTS_WEIGHTS and any(not torch.equal(tensors[0], other) for other in tensors[1:])

    def _make_mismatch_error(self, reason: str) -> ModelError:
        inputs = self._inputs
        base_name = inputs.base.name if inputs.base else "its config"
        hint = f"Pass the model that the run started from as --model. {inputs.lora_error_hint}".strip()
        if ".experts." in reason:
            hint += " Use the run's release of transformers, because versions 4 and 5 store experts differently."
        return ModelError(f"{inputs.directory} does not match {base_name}: {reason}. {hint}")

    def _check_shape(self, name: str, shape: Iterable[int], expected: Tensor) -> None:
        if list(shape) != list(expected.shape):
            raise self._make_mismatch_error(f"'{name}' has shape {list(shape)}; expected {list(expected.shape)}")

    def _attach_adapter(self, lora_config: peft.LoraConfig) -> peft.PeftModel:
        lora_config = copy.deepcopy(lora_config)
        lora_config.init_lora_weights = True  # other methods need weight values, and their result would be overwritten
        try:
            model = peft.get_peft_model(self._model, lora_config, self._inputs.adapter_name, low_cpu_mem_usage=True)
        except ValueError as error:
            raise self._make_mismatch_error(get_first_line(error).rstrip(".")) from None
        for name, module in self._model.named_modules():
            is_wrapper = isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
            if is_wrapper and self._find_wrapper_name(name) is None:
                self._wrappers[name] = module
        self._tie_saved_modules(model.peft_config[self._inputs.adapter_name])
        return model

    def _tie_saved_modules(self, lora_config: peft.LoraConfig) -> None:
        """Tie the modules of PEFT's `ensure_weight_tying`, which get separate parameters on the meta device."""
        for name in getattr(lora_config, "modules_to_tie", None) or ():
            embeddings, tied = (
                module.modules_to_save[self._inputs.adapter_name]
                for module in (self._model.get_input_embeddings(), self._model.get_submodule(name))
            )
            tied.weight = embeddings.weight

    def _find_wrapper_name(self, name: str) -> str | None:
        """Return the name of the PEFT wrapper that contains `name`, or None."""
        while name := name.rpartition(".")[0]:
            if name in self._wrappers:
                return name
        return None

    def _get_training_state(self) -> dict[str, Tensor]:
        """Return the state dict, with the names that its tensors had in training."""
        model = self._model if self._peft_model is None else self._peft_model
        state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        return state

    def _get_adapter_state(self) -> dict[str, Tensor]:
        return {
            name: tensor for name, tensor in self._get_training_state().items() if id(tensor) not in self._base_names
        }

    def _replace_placeholders(self, values: dict[int, Tensor]) -> None:
        """Replace placeholders in every module that references them. `values` is keyed by placeholder id."""
        for module in self._model.modules():
            for tensors in (module._parameters, module._buffers):
                for name, tensor in tensors.items():
                    tensors[name] = values.get(id(tensor), tensor)

    def _load_adapter_base_weights(self) -> None:
        state = self._get_training_state()
        self._adapter_base_weights = {}
        for name, tensor in self._inputs.adapter_weights.items():
            if name in state and id(state[name]) in self._base_names:
                self._check_shape(name, tensor.shape, state[name])
                self._adapter_base_weights[name] = tensor
                self._override_readers[get_base_weight_name(name)] = tensor.clone

    def _load_checkpoint(self) -> None:
        checkpoint = self._checkpoint
        assert checkpoint is not None
        state = self._get_training_state()
        values = {}
        for name, shape in checkpoint.shapes.items():
            if name not in state:
                if name in checkpoint.trained:
                    raise self._make_mismatch_error(f"the model has no weight '{name}'")
                continue  # a buffer of the reference adapter, or of another release of transformers
            self._check_shape(name, shape, state[name])
            if id(state[name]) in self._base_names:
                self._override_readers[get_base_weight_name(name)] = partial(checkpoint.read, name)
            else:
                values[id(state[name])] = _make_replacement(state[name], checkpoint.read(name))
        for name, placeholder in self._get_adapter_state().items():
            if id(placeholder) in values:
                continue
            if name in checkpoint.frozen:
                raise CheckpointError(
                    f"{checkpoint.directory} does not contain the adapter weight '{name}', because it was frozen. "
                    "Resume the run in Python, and save trainer.model inside dscompat.gather_params(trainer.model)."
                )
            raise self._make_mismatch_error(f"the checkpoint has no '{name}'")
        self._replace_placeholders(values)

        # Without this check, a base with more layers than the run's model would supply the extra layers.
        run_weight_names = {get_base_weight_name(name) for name in (*checkpoint.trained, *checkpoint.frozen)}
        for name, param in self._unwrapped_model.named_parameters() if checkpoint.lists_all_weights else ():
            if param.numel() and run_weight_names.isdisjoint(self._tied_names[name]):
                raise self._make_mismatch_error(f"the run's model had no weight '{name}'")

    def _load_adapter_file(self) -> None:
        # PEFT maps the file's names and layout to the model. A weight that is still NaN is missing from the file.
        sentinels = {}
        for placeholder in self._get_adapter_state().values():
            fill_value = math.nan if placeholder.is_floating_point() else 0
            sentinels[id(placeholder)] = _make_replacement(
                placeholder, torch.full_like(placeholder, fill_value, device="cpu")
            )
        self._replace_placeholders(sentinels)
        try:
            result = peft.set_peft_model_state_dict(self._peft_model, dict(self._inputs.adapter_weights))
        except KeyError as error:
            raise self._make_mismatch_error(f"the adapter has no {error}") from None
        except RuntimeError as error:
            raise self._make_mismatch_error(get_first_line(error).rstrip(".")) from None
        if result.unexpected_keys:
            raise self._make_mismatch_error(f"the model has no weight '{result.unexpected_keys[0]}'")
        for name, tensor in self._get_adapter_state().items():
            if tensor.isnan().any():
                raise ModelError(f"{self._inputs.directory} is damaged: '{name}' is missing, or contains NaN.")

    @cached_property
    def _base_files(self) -> WeightFiles:
        return WeightFiles(self.get_base(), self._unwrapped_model)

    def get_base(self) -> Repository:
        """Return the base model's repository. Raise ModelError if it is unknown or does not exist."""
        base = self._inputs.base
        if base is None:
            raise ModelError(
                f"{self._inputs.directory} contains only the trained weights, and its base model has no name or path. "
                "Save that model as it was before training, and pass its directory as --model."
            )
        if base.is_missing_directory:
            raise ModelError(f"The base model {base.name} does not exist. Pass its new path as --model.")
        return base

    def _find_reader(self, name: str) -> Callable[[], Tensor] | None:
        """Return a function that reads the base weight `name` as it was in training, unmerged, or None."""
        for tied_name in self._tied_names[name]:
            if tied_name in self._override_readers:
                return self._override_readers[tied_name]
        for tied_name in self._tied_names[name]:
            if tied_name in self._base_files.shapes:
                self._check_shape(name, self._base_files.shapes[tied_name], self._placeholders[name])
                return partial(self._base_files.read, tied_name)
        return None

    def check_base(self) -> None:
        """Compare the base model with the checkpoint's and the adapter's samples of its weights."""
        self._check_frozen_weights()
        if self._inputs.base_fingerprint is not None:
            weights = base_fingerprint.read_fingerprint(self._inputs.base_fingerprint)["weights"]
            if name := base_fingerprint.find_changed_weight(weights, self._base_files):
                raise base_fingerprint.build_mismatch_error(self._inputs.directory, self.get_base().name, name)

    def _check_frozen_weights(self) -> None:
        if self._checkpoint is None:
            return
        state = self._get_training_state()
        for name, (value, dtype) in self._checkpoint.frozen.items():
            if not dtype.is_floating_point:  # it was quantized
                continue
            if name not in state:
                if any(marker in name for marker in _ADAPTER_MARKERS):  # of another adapter, such as the reference
                    continue
                raise self._make_mismatch_error(f"the model has no weight '{name}'")
            read = self._find_reader(get_base_weight_name(name))
            if read is None:
                if ".original_module." in name:  # a new classifier's head, whose trained copy is in the adapter
                    continue
                raise self._make_mismatch_error(f"the base model has no '{get_base_weight_name(name)}'")
            first_element = read().reshape(-1)[0]
            # The model may have been loaded in one precision and trained in another.
            rounded = [
                float(first_element.to(load_dtype).to(dtype)) for load_dtype in (dtype, torch.bfloat16, torch.float16)
            ]
            if value not in rounded:
                raise self._make_mismatch_error(f"the frozen weight '{get_base_weight_name(name)}' differs")

    def get_adapter_weights(self) -> dict[str, Tensor]:
        """Return the adapter's weights in PEFT's file format."""
        if self._checkpoint is None:
            return self._inputs.adapter_weights
        state = self._get_training_state()
        for name in self._checkpoint.trained:
            if id(state[name]) in self._base_names:
                raise ModelError(
                    f"{self._checkpoint.directory} also trained '{get_base_weight_name(name)}' of the base model, "
                    "which an adapter cannot store. Export it with --merge."
                )
        name = self._inputs.adapter_name
        adapter_state = peft.get_peft_model_state_dict(self._peft_model, state, name, save_embedding_layers=False)
        return {**adapter_state, **self._adapter_base_weights}

    def build_merged_model(self) -> PreTrainedModel:
        """Build a model on the meta device with the structure of the merged model."""
        self._check_mergeable()
        config = self._model.config
        if self._find_adapted_tied_weight(self._unwrapped_model):
            # In training the adapter updated each use of the weight separately, so one matrix cannot represent both.
            config = _make_untied_config(config)
        model = self._build_model(config)
        if name := self._find_adapted_tied_weight(model):
            raise ModelError(f"The adapter changes '{name}', which this model always ties. Export it without --merge.")
        return model

    def _check_mergeable(self) -> None:
        if getattr(self._inputs.config, "quantization_config", None):
            config_file = self._inputs.base and self._inputs.base.find_file("config.json")
            if not config_file or "quantization_config" in json.loads(config_file.read_bytes()):
                raise ModelError(
                    f"The model of {self._inputs.directory} is quantized on disk, so a full model cannot be exported. "
                    "Pass the unquantized model as --model, or export the adapter without --merge."
                )
            logger.warning("the run trained on a quantized model. The adapter is merged into the unquantized weights.")
        for setting in ("layer_replication", "alora_invocation_tokens"):
            if getattr(self._inputs.lora_config, setting, None):
                raise ModelError(f"An adapter with '{setting}' cannot be merged. Export it without --merge.")

    def _find_adapted_tied_weight(self, model: nn.Module) -> str | None:
        tied = [name for names in group_names_by_tensor(model) if len(names) > 1 for name in names]
        return next((name for name in tied if self._find_wrapper_name(name)), None)

    def read_merged_weight(self, name: str) -> Tensor:
        """Read the weight `name`, with the adapter merged into it."""
        wrapper_name = self._find_wrapper_name(name)
        if wrapper_name is None:
            read = self._find_reader(name)
            tensor = read() if read else None
        else:
            if name not in self._merged_layer_weights:
                self._merged_layer_weights = self._merge_layer(wrapper_name)
            tensor = self._merged_layer_weights.pop(name, None)
        if tensor is None or tensor.is_meta:
            raise self._make_mismatch_error(f"the weight '{name}' is in neither the trained weights nor the base model")
        return tensor

    def _merge_layer(self, wrapper_name: str) -> dict[str, Tensor]:
        """Merge a copy of one layer with PEFT and return its weights. No other base weights are loaded."""
        wrapper = self._wrappers[wrapper_name]
        values: dict[int, Tensor] = {}
        for placeholder in wrapper.state_dict(keep_vars=True).values():
            name = self._base_names.get(id(placeholder))
            if name is not None and (read := self._find_reader(name)):
                values[id(placeholder)] = _make_replacement(placeholder, read())
        layer = copy.deepcopy(wrapper, memo=values)
        with torch.no_grad():
            if hasattr(layer, "unload_and_optionally_merge_module"):
                merged = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            else:
                layer.merge()
                merged = layer.get_base_layer()
        return {f"{wrapper_name}.{name}": tensor for name, tensor in merged.state_dict().items()}
