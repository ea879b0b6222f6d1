"""The inputs of an export: a checkpoint, adapter or model directory, with its base model and the export settings."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import peft
import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from dscompat._support.errors import CheckpointError, ConfigError, ModelError
from dscompat._support.log import logger
from dscompat._support.precision import DTYPES
from dscompat._support.safe_text import get_first_line
from dscompat.migrations import infer_legacy_dtype, is_legacy_classifier, load_legacy_tokenizer
from dscompat.models.loading.model_class import is_image_text
from dscompat.models.storage.stored_checkpoint import StoredCheckpoint, is_checkpoint
from dscompat.models.storage.stored_zero_checkpoint import StoredZeroCheckpoint, needs_zero_shards
from dscompat.models.storage.weight_files import (
    ADAPTER_WEIGHT_FILES,
    BASE_FINGERPRINT_FILE,
    PROCESSOR_FILES,
    VALUE_HEAD_FILE,
    Repository,
    load_tensors,
    resolve_if_directory,
)

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase

AnyCheckpoint: TypeAlias = StoredCheckpoint | StoredZeroCheckpoint
_ADAPTER_CONFIG_FILE = "adapter_config.json"
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_LORA_FLAGS = "--lora_alpha (with --use_rslora if the run used it), or --adapter_config FILE"


@dataclass(frozen=True)
class ExportSettings:
    """The flags of `dscompat export`."""

    merge: bool = False
    dtype: torch.dtype | None = None
    base: str | None = None  # --model
    max_shard_bytes: int = 10**9
    lora_alpha: float | None = None
    use_rslora: bool = False
    adapter_config: Path | None = None
    options: dict[str, Any] = field(default_factory=dict, repr=False)  # for from_pretrained; may contain a token

    @property
    def trust_remote_code(self) -> bool:
        return bool(self.options.get("trust_remote_code"))


@dataclass
class ExportInputs:
    """Everything that determines an exported model, except the large tensors."""

    directory: Path
    base: Repository | None
    config: PretrainedConfig
    class_name: str  # the model's class name, or only its suffix, such as "ForCausalLM"
    dtype: torch.dtype
    checkpoint: AnyCheckpoint | None = None
    lora_config: peft.LoraConfig | None = None
    adapter_name: str = "default"
    adapter_weights: dict[str, Tensor] = field(default_factory=dict)  # in PEFT's file format
    value_head: dict[str, Tensor] = field(default_factory=dict)
    model_files: list[Path] = field(default_factory=list)  # copied to the output directory of a full model
    tokenizer_directory: Path | None = None
    base_fingerprint: Path | None = None
    unloaded_keys: list[str] | None = None  # of the base model, if the checkpoint lists them
    lora_error_hint: str = ""  # for error messages: the source of LoRA settings that the checkpoint does not store


def read_inputs(directory: Path, settings: ExportSettings, temp_directory: Path) -> ExportInputs:
    """Read the checkpoint, adapter or model in `directory`. `temp_directory` must be empty and outlive the result."""
    if is_checkpoint(directory):
        checkpoint = StoredCheckpoint(directory)
        if checkpoint.has_model_metadata or not checkpoint.has_adapter:
            _check_no_lora_flags(directory, settings)
        checkpoint.verify()
        if checkpoint.has_model_metadata:
            return _read_checkpoint(checkpoint, settings, temp_directory)
        return _read_legacy_checkpoint(checkpoint, settings, temp_directory)
    if needs_zero_shards(directory):
        return _read_zero_checkpoint(StoredZeroCheckpoint(directory), settings, temp_directory)
    _check_no_lora_flags(directory, settings)
    if (directory / _ADAPTER_CONFIG_FILE).is_file():
        return _read_adapter_directory(directory, settings, temp_directory)
    if (directory / "config.json").is_file():
        return _read_model_directory(directory, settings, temp_directory)
    checkpoint_paths = sorted(directory.glob("checkpoint-*"), key=lambda path: (len(path.name), path.name))
    hint = f" Pass one of the checkpoints in it, such as {checkpoint_paths[-1]}." if checkpoint_paths else ""
    raise CheckpointError(
        f"{directory} is not a checkpoint, an adapter or a model: "
        f"it has no manifest.json, {_ADAPTER_CONFIG_FILE} or config.json.{hint}"
    )


def _check_no_lora_flags(directory: Path, settings: ExportSettings) -> None:
    if settings.lora_alpha is not None or settings.adapter_config is not None:
        raise ConfigError(
            "--lora_alpha and --adapter_config are for LoRA checkpoints that do not store their settings. "
            f"{directory} needs neither."
        )


def _read_checkpoint(checkpoint: StoredCheckpoint, settings: ExportSettings, temp_directory: Path) -> ExportInputs:
    metadata = checkpoint.read_model_metadata()
    directories = {}
    for component in ("model", "adapter", "tokenizer"):
        directories[component] = checkpoint.extract_files(metadata["files"][component], temp_directory / component)
    inputs = ExportInputs(
        directory=checkpoint.directory,
        base=_resolve_base(metadata["base"], metadata["revision"], settings),
        config=_load_config(Repository(str(directories["model"])), settings, display_name=str(checkpoint.directory)),
        class_name=metadata["class"],
        dtype=getattr(torch, metadata["dtype"]),
        checkpoint=checkpoint,
        value_head=checkpoint.read_value_head(),
        model_files=[path for path in directories["model"].iterdir() if path.name != "config.json"],
        tokenizer_directory=directories["tokenizer"],
        base_fingerprint=Repository(str(directories["adapter"])).find_file(BASE_FINGERPRINT_FILE),
        unloaded_keys=metadata.get("unloaded_keys"),
    )
    adapter_names = metadata["active_adapters"]
    if len(adapter_names) > 1:
        raise ModelError(
            f"{checkpoint.directory} was trained with several active adapters ({', '.join(adapter_names)}), "
            "so it cannot be exported. "
            "Resume the run in Python, and save trainer.model inside dscompat.gather_params(trainer.model)."
        )
    if adapter_names:
        inputs.adapter_name = adapter_names[0]
        inputs.lora_config = _load_lora_config(directories["adapter"] / _ADAPTER_CONFIG_FILE)
    if metadata["starting_adapter"]:
        # PEFT may store base embeddings with an adapter. Those replaced the base model's embeddings in training.
        path = Repository(metadata["starting_adapter"], settings.options).find_first_file(*ADAPTER_WEIGHT_FILES)
        inputs.adapter_weights = load_tensors(path) if path else {}
    return inputs


def _read_legacy_checkpoint(
    checkpoint: StoredCheckpoint, settings: ExportSettings, temp_directory: Path
) -> ExportInputs:
    """Read a checkpoint without model metadata. The base model and `settings` supply what it does not store."""
    base = _resolve_base(None, None, settings)
    if base is None:
        raise ConfigError(
            f"{checkpoint.directory} does not store the name of its base model. "
            "Pass the model that the run started from as --model."
        )
    config = _load_config(base, settings)
    is_classifier = is_legacy_classifier(checkpoint.trainer, checkpoint.trained)
    tokenizer = load_legacy_tokenizer(
        checkpoint.directory,
        _load_tokenizer(base, settings),
        lambda directory: _load_tokenizer(Repository(str(directory)), settings),
    )
    if is_classifier:
        _configure_classifier(config, tokenizer, label_count=1)
    inputs = ExportInputs(
        directory=checkpoint.directory,
        base=base,
        config=config,
        class_name="ForSequenceClassification" if is_classifier else "ForCausalLM",
        dtype=infer_legacy_dtype(checkpoint.frozen) or torch.float32,  # the stored fp32 is lossless
        checkpoint=checkpoint,
        value_head=checkpoint.read_value_head(),
        model_files=_find_model_files(base),
        tokenizer_directory=_save_tokenizer(tokenizer, temp_directory),
    )
    if checkpoint.has_adapter:
        _resolve_lora_config(inputs, checkpoint, settings, "SEQ_CLS" if is_classifier else "CAUSAL_LM")
    return inputs


def _read_zero_checkpoint(
    checkpoint: StoredZeroCheckpoint, settings: ExportSettings, temp_directory: Path
) -> ExportInputs:
    """Read a DeepSpeed checkpoint. transformers' Trainer may have saved a config and a tokenizer in its parent."""
    candidates = (checkpoint.directory, checkpoint.directory.resolve().parent)
    source = Repository(
        str(next((path for path in candidates if any(path.glob("*config.json"))), checkpoint.directory))
    )
    lora_file = None if settings.lora_alpha else settings.adapter_config or source.find_file(_ADAPTER_CONFIG_FILE)
    if not checkpoint.has_adapter:
        _check_no_lora_flags(checkpoint.directory, settings)
    lora_config = _load_lora_config(lora_file) if lora_file and checkpoint.has_adapter else None
    base = _resolve_base(
        lora_config and lora_config.base_model_name_or_path, lora_config and lora_config.revision, settings
    )
    config_repository = source if source.find_file("config.json") and not checkpoint.has_adapter else base
    if config_repository is None:
        raise ConfigError(
            f"{checkpoint.directory} has no config.json. Pass the model that the run started from as --model."
        )
    config = _load_config(config_repository, settings)
    repositories = [source] if base is None else [source, base]
    tokenizers = (_load_tokenizer(repository, settings) for repository in repositories)
    tokenizer = next((candidate for candidate in tokenizers if candidate is not None), None)
    head_shapes = [
        shape for name, shape in checkpoint.shapes.items() if "score" in name.split(".")[:3] and len(shape) == 2
    ]
    if head_shapes:
        _configure_classifier(config, tokenizer, label_count=head_shapes[0][0])
    generative_class_name = "ForImageTextToText" if is_image_text(config, checkpoint.trained) else "ForCausalLM"
    inputs = ExportInputs(
        directory=checkpoint.directory,
        base=base,
        config=config,
        class_name="ForSequenceClassification" if head_shapes else generative_class_name,
        dtype=DTYPES[checkpoint.precision],
        checkpoint=checkpoint,
        lora_config=lora_config,
        model_files=_find_model_files(*repositories),
        tokenizer_directory=_save_tokenizer(tokenizer, temp_directory),
    )
    if checkpoint.has_adapter and lora_config is None:
        _resolve_lora_config(inputs, checkpoint, settings, "SEQ_CLS" if head_shapes else "CAUSAL_LM")
    return inputs


def _read_adapter_directory(directory: Path, settings: ExportSettings, temp_directory: Path) -> ExportInputs:
    source = Repository(str(directory))
    lora_config = _load_lora_config(directory / _ADAPTER_CONFIG_FILE)
    base = _resolve_base(lora_config.base_model_name_or_path, lora_config.revision, settings)
    if base is None:
        raise ConfigError(f"The adapter {directory} has no base_model_name_or_path. Pass its base model as --model.")
    if (path := source.find_first_file(*ADAPTER_WEIGHT_FILES)) is None:
        raise ModelError(f"{directory} has no {ADAPTER_WEIGHT_FILES[0]}.")
    if lora_config.task_type not in (None, "CAUSAL_LM", "SEQ_CLS"):
        raise ModelError(
            f"The adapter {directory} has the unsupported task_type {lora_config.task_type}. "
            "Merge it with PEFT's merge_and_unload."
        )
    weights = load_tensors(path)
    config = _load_config(base, settings)
    tokenizer = _load_tokenizer(source, settings)
    if tokenizer is None:
        tokenizer = _load_tokenizer(base, settings)
    is_classifier = lora_config.task_type == "SEQ_CLS" or (lora_config.task_type is None and _is_classifier(config))
    if is_classifier:
        head = weights.get("base_model.model.score.weight")
        _configure_classifier(config, tokenizer, label_count=config.num_labels if head is None else len(head))
    generative_class_name = "ForImageTextToText" if is_image_text(config, weights) else "ForCausalLM"
    return ExportInputs(
        directory=directory,
        base=base,
        config=config,
        class_name="ForSequenceClassification" if is_classifier else generative_class_name,
        dtype=_get_dtype(config) if settings.merge else next(iter(weights.values())).dtype,
        lora_config=lora_config,
        adapter_weights=weights,
        base_fingerprint=source.find_file(BASE_FINGERPRINT_FILE),
        value_head=_load_value_head(source),
        model_files=_find_model_files(source, base),
        tokenizer_directory=_save_tokenizer(tokenizer, temp_directory),
    )


def _read_model_directory(directory: Path, settings: ExportSettings, temp_directory: Path) -> ExportInputs:
    if settings.base is not None:
        raise ConfigError(f"{directory} is a full model and needs no base model. Remove --model.")
    source = Repository(str(directory))
    config = _load_config(source, settings)
    return ExportInputs(
        directory=directory,
        base=source,
        config=config,
        class_name=(config.architectures or ["ForCausalLM"])[0],
        dtype=_get_dtype(config),
        value_head=_load_value_head(source),
        model_files=_find_model_files(source),
        tokenizer_directory=_save_tokenizer(_load_tokenizer(source, settings), temp_directory),
    )


def _resolve_base(name: str | None, revision: str | None, settings: ExportSettings) -> Repository | None:
    """Return the base model. `settings` overrides the stored `name` and `revision`."""
    if settings.base is not None and settings.base != name:
        base = Repository(resolve_if_directory(settings.base), settings.options)
        if base.is_missing_directory:
            raise ModelError(f"{base.name}: no such directory.")
        return base
    if not name:
        return None
    revision = settings.options.get("revision") or revision
    return Repository(resolve_if_directory(name), {**settings.options, "revision": revision})


def _load_config(repository: Repository, settings: ExportSettings, display_name: str | None = None) -> PretrainedConfig:
    display_name = display_name or repository.name
    if repository.is_missing_directory:
        raise ModelError(f"The base model {display_name} does not exist. Pass its new path as --model.")
    try:
        return AutoConfig.from_pretrained(
            repository.name, trust_remote_code=settings.trust_remote_code, **repository.hub_options
        )
    except Exception as error:  # the loaders have no common exception class
        if "trust_remote_code" in str(error):
            raise ModelError(f"{display_name} has custom model code. To run it, pass --trust_remote_code.") from None
        raise ModelError(f"The config of {display_name} cannot be loaded: {get_first_line(error)}") from None


def _get_dtype(config: PretrainedConfig) -> torch.dtype:
    return config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32


def _is_classifier(config: PretrainedConfig) -> bool:
    return any("SequenceClassification" in name for name in config.architectures or ())


def _configure_classifier(
    config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase | None, label_count: int
) -> None:
    """Set the label count and the pad token as RewardTrainer does. A classifier finds a row's end by `pad_token_id`."""
    if config.num_labels != label_count:
        config.num_labels = label_count
    if tokenizer is not None:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        config.pad_token_id = tokenizer.pad_token_id


def _find_model_files(*repositories: Repository) -> list[Path]:
    """Return the generation config and the processor files, each from the first repository that has it."""
    names = ["generation_config.json", *PROCESSOR_FILES]
    if not any(repository.find_file("chat_template.jinja") for repository in repositories):
        names.append("chat_template.json")
    paths = (next(filter(None, (repository.find_file(name) for repository in repositories)), None) for name in names)
    return list(filter(None, paths))


def _load_value_head(repository: Repository) -> dict[str, Tensor]:
    path = repository.find_first_file(VALUE_HEAD_FILE, "value_head.bin")
    return load_tensors(path) if path else {}


def _load_tokenizer(repository: Repository, settings: ExportSettings) -> PreTrainedTokenizerBase | None:
    # transformers 5 would create an empty tokenizer for a directory without tokenizer files.
    if repository.find_first_file(*_TOKENIZER_FILES) is None:
        return None
    try:
        return AutoTokenizer.from_pretrained(
            repository.name, trust_remote_code=settings.trust_remote_code, **repository.hub_options
        )
    except Exception as error:
        raise ModelError(f"The tokenizer of {repository.name} cannot be loaded: {get_first_line(error)}") from None


def _save_tokenizer(tokenizer: PreTrainedTokenizerBase | None, temp_directory: Path) -> Path | None:
    if tokenizer is None:
        logger.warning("no tokenizer was found, so none is written.")
        return None
    tokenizer.save_pretrained(temp_directory / "tokenizer")
    return temp_directory / "tokenizer"


def _load_lora_config(path: Path) -> peft.LoraConfig:
    try:
        values = json.loads(path.read_bytes())
        peft_type = values["peft_type"]
        config = peft.LoraConfig.from_peft_type(**values) if peft_type == "LORA" else None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ModelError(f"{path} cannot be read as an adapter config: {get_first_line(error)}") from None
    if config is None:
        raise ModelError(
            f"{path} configures a {peft_type} adapter, and only LoRA is supported. Use PEFT's merge_and_unload."
        )
    init_method = config.init_lora_weights
    if not isinstance(init_method, bool) and init_method not in ("gaussian", "orthogonal", "eva"):
        raise ModelError(
            f"{path} has init_lora_weights '{init_method}', which changes the base model. Use PEFT's merge_and_unload."
        )
    return config


def _resolve_lora_config(
    inputs: ExportInputs, checkpoint: AnyCheckpoint, settings: ExportSettings, task_type: str
) -> None:
    """Set the adapter name and the LoRA config of `inputs`, for a checkpoint that stores neither.

    The tensors determine the target modules and the ranks, but not the scale.
    """
    lora_ranks = {}
    for name in checkpoint.trained:
        for marker in (".lora_A.", ".lora_embedding_A."):
            module_name, separator, suffix = name.removeprefix("base_model.model.").partition(marker)
            if separator:
                lora_ranks[module_name] = checkpoint.shapes[name][0]
                inputs.adapter_name = suffix.split(".")[0]

    if settings.lora_alpha is not None:
        inputs.lora_config = _infer_lora_config(checkpoint, lora_ranks, settings, task_type)
        inputs.lora_error_hint = "--lora_alpha alone does not describe this adapter. Pass --adapter_config FILE."
        return
    path = settings.adapter_config or checkpoint.directory.resolve().parent / _ADAPTER_CONFIG_FILE
    if settings.adapter_config is None and not path.is_file():
        raise ConfigError(
            f"{checkpoint.directory} does not store its LoRA settings, and lora_alpha cannot be inferred from the "
            f"weights. Pass {_LORA_FLAGS}. The default lora_alpha of `dscompat train` is twice the rank, "
            f"which is {2 * max(lora_ranks.values())} here."
        )
    inputs.lora_config = _load_lora_config(path)
    inputs.lora_error_hint = f"The LoRA settings were read from {path}. Pass the run's settings: {_LORA_FLAGS}."
    if settings.adapter_config is None:
        logger.warning(
            f"the checkpoint stores no LoRA settings, so they are read from {path}: "
            f"lora_alpha is {inputs.lora_config.lora_alpha}."
        )


def _infer_lora_config(
    checkpoint: AnyCheckpoint, lora_ranks: dict[str, int], settings: ExportSettings, task_type: str
) -> peft.LoraConfig:
    modules_to_save = set()
    for name in checkpoint.trained:
        module_name, separator, _ = name.removeprefix("base_model.model.").partition(".modules_to_save.")
        if separator:
            modules_to_save.add(module_name)
    default_rank = max(lora_ranks.values(), key=list(lora_ranks.values()).count)
    return peft.LoraConfig(
        r=default_rank,
        rank_pattern={module_name: rank for module_name, rank in lora_ranks.items() if rank != default_rank},
        lora_alpha=settings.lora_alpha,
        use_rslora=settings.use_rslora,
        use_dora=any(".lora_magnitude_vector." in name for name in checkpoint.trained),
        target_modules=sorted(lora_ranks),
        modules_to_save=sorted(modules_to_save) or None,
        task_type=task_type,
    )
