"""The export of a checkpoint for `from_pretrained`, without DeepSpeed, a GPU or ranks. See docs/export.md."""

from __future__ import annotations

import copy
import os
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from transformers.dynamic_module_utils import custom_object_save

from dscompat._support.errors import CheckpointError, CompatError, get_error_category
from dscompat._support.log import logger
from dscompat._support.managed_directory import fsync_path
from dscompat._support.safe_text import escape_control_characters, get_first_line, remove_secrets
from dscompat.export.auxiliary_files import list_unloaded_keys
from dscompat.export.base_format import restore_base_format
from dscompat.export.inputs import ExportInputs, ExportSettings, read_inputs
from dscompat.export.lazy_model import LazyModel
from dscompat.export.shards import append_tensors, cast_weight, save_tensors, write_shards
from dscompat.models.loading.model_class import format_load_expression
from dscompat.models.storage.stored_checkpoint import is_checkpoint
from dscompat.models.storage.weight_files import (
    ADAPTER_WEIGHT_FILES,
    BASE_FINGERPRINT_FILE,
    PROCESSOR_FILES,
    VALUE_HEAD_FILE,
)


class ExportResult(NamedTuple):
    """The type and dtype of an export, and the Python code that loads it."""

    is_adapter: bool
    loading_code: str
    dtype: torch.dtype


def export_checkpoint(source: Path, output: Path, settings: ExportSettings) -> ExportResult:
    """Export a checkpoint, an adapter or a model to a directory that `from_pretrained` can load.

    Args:
        source: The directory of the checkpoint, adapter or model.
        output: The output directory, which must be new or empty. It is created atomically.
        settings: The flags of `dscompat export`.

    Raises:
        CompatError: The export failed. Exceptions of other libraries are converted to CheckpointError.
    """
    try:
        if not source.is_dir():
            raise CheckpointError(
                f"{source} is not a directory." if source.exists() else f"{source}: no such directory."
            )
        _check_output_directory(source, output)
        with (
            tempfile.TemporaryDirectory(prefix="dscompat-") as temp_directory,
            torch.random.fork_rng(devices=[]),  # a seeded run must not depend on whether its export was cached
            warnings.catch_warnings(),
        ):
            # PEFT warns about tied weights and meta tensors. LazyModel handles both.
            warnings.simplefilter("ignore", UserWarning)
            return _write_export(read_inputs(source, settings, Path(temp_directory)), output, settings)
    except CompatError as error:
        error_class, message = get_error_category(error), str(error)
    except Exception as error:  # four libraries read the files, and damaged files can raise any exception
        error_class = CheckpointError
        message = f"Exporting {source} to {output} failed: {type(error).__name__}: {get_first_line(error)}"
    raise error_class(escape_control_characters(remove_secrets(message)))


def _check_output_directory(source: Path, output: Path) -> None:
    target = output.resolve()
    if target == source.resolve():
        raise CheckpointError(f"{output} is the input itself. Choose a new output directory.")
    if is_checkpoint(source) and target.is_relative_to(source.resolve()):
        raise CheckpointError(f"{output} is inside the checkpoint, which its run may delete. Choose another directory.")
    if not target.exists():
        return
    if not target.is_dir() or any(target.iterdir()):
        raise CheckpointError(
            f"{output} exists and is not an empty directory. Nothing is overwritten: choose a new directory."
        )
    if target == Path.cwd() or os.path.ismount(target):
        raise CheckpointError(
            f"{output} is the working directory or a mount point, so it cannot be replaced. "
            f"Choose a new directory, such as {output}/model."
        )


def _write_export(inputs: ExportInputs, output: Path, settings: ExportSettings) -> ExportResult:
    if settings.merge and inputs.lora_config is None:
        logger.warning(f"{inputs.directory} has no adapter, so there is nothing to merge.")
    is_adapter = inputs.lora_config is not None and not settings.merge
    dtype = settings.dtype or inputs.dtype
    model = LazyModel(inputs, settings.trust_remote_code)

    # An adapter is written without its base, so the base is checked only if it is explicit or needs no download.
    is_local = inputs.base is not None and Path(inputs.base.name).is_dir()
    if not is_adapter or settings.base is not None or is_local:
        model.check_base()
    elif inputs.base is None or inputs.base.is_missing_directory:
        logger.warning("the adapter's base model is not at the path used in training. Pass its new path as --model.")

    with _stage_directory(output) as directory:
        if inputs.tokenizer_directory is not None:
            shutil.copytree(inputs.tokenizer_directory, directory, dirs_exist_ok=True)
        if is_adapter:
            _write_adapter(model, inputs, dtype, directory)
        else:
            _write_model(model, inputs, dtype, directory, settings.max_shard_bytes)
        if inputs.value_head:
            value_head = {name: cast_weight(name, tensor, dtype) for name, tensor in inputs.value_head.items()}
            save_tensors(value_head, directory / VALUE_HEAD_FILE)
        if inputs.base is not None and (base_directory := inputs.base.find_directory()):
            restore_base_format(directory, base_directory, trust_remote_code=settings.trust_remote_code)
    base = (inputs.base.name if inputs.base else "BASE") if is_adapter else None
    return ExportResult(
        is_adapter, format_load_expression(str(output), inputs.class_name, base, inputs.config.num_labels), dtype
    )


def _write_adapter(model: LazyModel, inputs: ExportInputs, dtype: torch.dtype, directory: Path) -> None:
    weights = {name: cast_weight(name, tensor, dtype) for name, tensor in model.get_adapter_weights().items()}
    save_tensors(weights, directory / ADAPTER_WEIGHT_FILES[0])
    assert inputs.lora_config is not None
    lora_config = copy.deepcopy(inputs.lora_config)
    lora_config.inference_mode = True
    if inputs.base is not None:
        lora_config.base_model_name_or_path = inputs.base.name
        lora_config.revision = None if Path(inputs.base.name).is_dir() else inputs.base.options.get("revision")
    if lora_config.task_type is None and "CausalLM" in inputs.class_name:
        lora_config.task_type = "CAUSAL_LM"  # AutoPeftModel selects the model class by it
    lora_config.save_pretrained(directory)
    if inputs.base_fingerprint is not None:
        shutil.copyfile(inputs.base_fingerprint, directory / BASE_FINGERPRINT_FILE)
    for path in inputs.model_files:
        is_generation_config = path.name == "generation_config.json"
        if path.name in PROCESSOR_FILES or (is_generation_config and "SequenceClassification" not in inputs.class_name):
            shutil.copyfile(path, directory / path.name)


def _write_model(model: LazyModel, inputs: ExportInputs, dtype: torch.dtype, directory: Path, max_bytes: int) -> None:
    merged = model.build_merged_model()
    write_shards(merged, model.read_merged_weight, dtype, directory, max_bytes)
    keys = list_unloaded_keys(inputs.base, merged) if inputs.unloaded_keys is None else inputs.unloaded_keys
    if keys:
        append_tensors(directory, model.get_base(), keys, max_bytes)
    for path in inputs.model_files:
        if path.name != "generation_config.json" or merged.can_generate():
            shutil.copyfile(path, directory / path.name)
    config = merged.config
    config.architectures = [type(merged).__name__]
    for sub_config in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if sub_config is not None:
            sub_config.dtype = dtype
    for instance in (config, merged):
        if getattr(instance, "_auto_class", None):  # loaded with trust_remote_code
            custom_object_save(instance, directory, config=config)
    config.to_json_file(directory / "config.json")


@contextmanager
def _stage_directory(output: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `output`. If the block succeeds, fsync its files and rename it to `output`."""
    target = output.resolve()
    staging_directory = target.with_name(f".{target.name}.partial-{uuid.uuid4().hex[:8]}")
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        for path in staging_directory.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        fsync_path(staging_directory)
        staging_directory.rename(target)  # fails if the target is no longer empty
        fsync_path(target.parent)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
