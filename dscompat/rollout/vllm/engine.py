"""The startup of an in-process vLLM engine."""

from __future__ import annotations

import copy
import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from filelock import FileLock

from dscompat._support.errors import ConfigError, RolloutError
from dscompat._support.safe_text import get_first_line
from dscompat.export.cache import get_cache_directory
from dscompat.export.model_metadata import SECRET_ARGUMENTS
from dscompat.models.loading.source import ModelSource, find_model_file
from dscompat.models.runner.model_runner import ModelRunner
from dscompat.rollout.vllm import adapter
from dscompat.rollout.vllm.sampling import changes_distribution

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase
    from vllm import LLM

    from dscompat.rollout.generator import RolloutConfig

_FIT_TO_MEMORY = -1
_MAX_BATCHED_TOKENS = 4096  # vLLM's default reserves memory for activations that the trainer needs


def prepare_import() -> None:
    """Set the environment variables that vLLM reads. Call before importing it."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that no vLLM subprocess can outlive the run
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


def accepts_partial_updates(reload_mode: str | None) -> bool:
    """Return whether an update may omit weights.

    `reload_mode` is VLLM_RELOAD_MODE, which vLLM 0.35 added. In its default mode, an update must contain every weight.
    """
    return reload_mode in (None, "layerwise")


def _save_config(core: PreTrainedModel) -> Path:
    """Save the config of `core`, and return its directory.

    The directory is named by a hash of the config, because the path is part of the key of vLLM's compile cache.
    """
    config = copy.deepcopy(core.config)
    config.architectures = [type(core).__name__]
    for name in ("quantization_config", *SECRET_ARGUMENTS):  # the trainer sends its weights dequantized
        vars(config).pop(name, None)
    text = config.to_json_string()
    directory = get_cache_directory() / f"vllm-config-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    file = directory / "config.json"
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        if not file.exists() or file.read_bytes() != text.encode():  # another rank may be reading a valid file
            config.save_pretrained(directory)
    return directory


def get_adapter_unsupported_reason(
    runner: ModelRunner, source: ModelSource, rank: int, args: RolloutConfig
) -> str | None:
    """Return why vLLM cannot load the adapter separately, or None if it can.

    An engine with an adapter reads the base model from its files, and must keep it loaded.
    """
    from vllm.model_executor.models import ModelRegistry, supports_lora

    core = runner.wrapper.core
    architecture = type(core).__name__
    if source.module is not None or architecture not in (source.config.architectures or ()):
        return "vLLM cannot read the same base model from files"
    if args.sleep_level == 2:
        return "'sleep_level' 2 drops the base model"
    if rank > adapter.SUPPORTED_RANKS[-1]:
        return f"vLLM supports adapters up to rank {adapter.SUPPORTED_RANKS[-1]}"
    if runner.engine.device.type != "cpu" and core.dtype.itemsize > 2:
        return "vLLM computes adapters only in 16 bits"
    registered = ModelRegistry.models.get(architecture)
    if registered is None or not supports_lora(registered.load_model_cls()):
        return f"vLLM does not support adapters on {architecture}"
    return None


def prepare_model_options(
    runner: ModelRunner,
    source: ModelSource,
    tokenizer: PreTrainedTokenizerBase,
    directory: Path,
    adapter_rank: int | None,
) -> dict[str, Any]:
    """Save the training config, save the tokenizer to `directory`, and return the model arguments of `vllm.LLM`.

    If `adapter_rank` is None, all weights come from the trainer.
    """
    core = runner.wrapper.core
    config_directory = _save_config(core)
    tokenizer.save_pretrained(directory)
    options = {
        "model": str(config_directory),
        "tokenizer": str(directory),
        "load_format": "dummy",
        "dtype": core.dtype,
        "trust_remote_code": source.options.get("trust_remote_code", False),
    }
    if hasattr(core.config, "vision_config"):
        options["language_model_only"] = True
    if adapter_rank is None:
        return options
    config_file = find_model_file(source.name, "config.json", source.options)
    assert config_file is not None
    return options | {
        "model": str(Path(config_file).parent),
        "hf_config_path": str(config_directory),
        "load_format": "auto",
        "enable_lora": True,
        "max_lora_rank": min(rank for rank in adapter.SUPPORTED_RANKS if rank >= adapter_rank),
    }


def start_engine(
    options: dict[str, Any], args: RolloutConfig, runner: ModelRunner, required_length: int, *, enable_sleep: bool
) -> LLM:
    """Start the engine on all ranks. `required_length` is the maximum token count of a prompt and its completion."""
    from vllm import LLM, EngineArgs
    from vllm.platforms import current_platform

    max_positions = getattr(runner.wrapper.config.get_text_config(), "max_position_embeddings", None)
    max_length = args.vllm_max_model_length or min(required_length, max_positions or required_length)
    fixed_options = options | {
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": args.vllm_tensor_parallel_size,
        "logprobs_mode": "raw_logprobs" if changes_distribution(args) else "processed_logprobs",
        "generation_config": "vllm",
        "enable_sleep_mode": enable_sleep and current_platform.is_sleep_mode_available(),
    }
    defaults: dict[str, Any] = {
        "gpu_memory_utilization": args.vllm_gpu_memory_utilization,
        "max_model_len": max_length or _FIT_TO_MEMORY,
        "max_num_seqs": args.vllm_max_num_seqs or args.rollout_batch_size or 256,
        "enforce_eager": args.vllm_enforce_eager,
        "enable_prefix_caching": args.vllm_enable_prefix_caching,
        "model_impl": args.vllm_model_impl,
        "seed": args.seed,
    }
    # Below 0.35 vLLM's warm-up fails if all sequences together cannot fill a batch.
    max_total_tokens = defaults["max_num_seqs"] * (max_length or _MAX_BATCHED_TOKENS)
    defaults["max_num_batched_tokens"] = max(min(_MAX_BATCHED_TOKENS, max_total_tokens), defaults["max_num_seqs"])
    if current_platform.is_cpu():  # on a CPU, chunked prefill of a seeded request crashes vLLM
        defaults["enable_chunked_prefill"] = False
        defaults["max_num_batched_tokens"] = max(defaults["max_num_batched_tokens"], max_length or max_positions or 0)
    if hasattr(EngineArgs, "enable_extensible_kv_cache"):  # it caps the memory of the entire process
        defaults["enable_extensible_kv_cache"] = False
    user_options = args.vllm_engine_kwargs or {}
    if reserved_keys := user_options.keys() & fixed_options.keys():
        raise ConfigError(f"'vllm_engine_kwargs' has '{min(reserved_keys)}', which dscompat sets itself. Remove it.")

    os.environ.setdefault("RANK", str(dist.get_rank()))  # vLLM reads it, and only a launcher sets it
    try:
        llm = LLM(**defaults | user_options | fixed_options)
    except Exception as error:  # vLLM has no common exception class
        raise RolloutError(
            f"vLLM could not start: {get_first_line(error)} Set VLLM_LOGGING_LEVEL=INFO to see its log."
        ) from error
    # When the engine is garbage-collected, a newer vLLM shuts down, and destroys the trainer's process group.
    if finalizer := getattr(llm.llm_engine.engine_core, "_finalizer", None):
        finalizer.detach()
    return llm
