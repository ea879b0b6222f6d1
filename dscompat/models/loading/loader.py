"""The loading of model weights, directly into shards under ZeRO-3."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers.modeling_flash_attention_utils import lazy_import_flash_attention
from transformers.utils import logging

from dscompat import gather_params, zero_init
from dscompat._support import collectives
from dscompat._support.errors import CompatError, ModelError
from dscompat._support.log import logger
from dscompat._support.precision import DTYPES
from dscompat._support.safe_text import get_first_line
from dscompat.models.loading import model_class, quantization, vocabulary
from dscompat.models.loading.source import ModelSource, wrap_load_errors
from dscompat.models.storage.weight_files import VALUE_HEAD_FILE
from dscompat.models.wrapper import ModelWrapper
from dscompat.parameters import find_fp32_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_ATTENTION_PACKAGES = {
    "flash_attention_2": "flash_attn",
    "flash_attention_3": "flash_attn_interface",
    "flash_attention_4": "flash_attn",
}


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress transformers' progress bars and missing-weight warnings, which dscompat reports itself."""
    level = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_progress_bars:
            logging.enable_progress_bar()


def is_classifier(source: ModelSource) -> bool:
    """Return whether `source` is a sequence classifier."""
    if source.module is not None:
        return "SequenceClassification" in type(source.module).__name__
    return is_openrlhf_reward(source) or any(
        "SequenceClassification" in name for name in source.config.architectures or ()
    )


def is_openrlhf_reward(source: ModelSource) -> bool:
    """Return whether `source` is an OpenRLHF reward model.

    OpenRLHF saves a single-output classifier under the class name RewardModel, without `num_labels`.
    """
    return (
        source.module is None
        and source.config.architectures == ["RewardModel"]
        and not hasattr(source.config, "auto_map")
    )


def _initialize_head(params: list[nn.Parameter], seed: int) -> None:
    """Initialize from a separate generator. Sharded and unsharded loading advance the global generator differently."""
    generator = torch.Generator().manual_seed(seed)
    with gather_params(params, modifier_rank=0), torch.no_grad():
        for param in params:
            is_bias = param.dim() <= 1
            param.copy_(torch.randn(param.shape, generator=generator) * (0 if is_bias else 0.02))


def _find_attention_unavailable_reason(implementation: str) -> str | None:
    if not torch.cuda.is_available():
        return "needs an NVIDIA GPU"
    package = "kernels" if "/" in implementation else _ATTENTION_PACKAGES.get(implementation)
    if package is None:
        return None
    if find_spec(package) is None:
        return f"needs the package {package}"
    try:
        lazy_import_flash_attention(implementation)
    except Exception as error:  # a Hub kernel without a network, or a build for another torch
        return f"cannot be loaded ({get_first_line(error).rstrip('.')})"
    return None


def _remove_unusable_attention(options: dict[str, Any]) -> None:
    """Remove an unusable `attn_implementation` from `options`.

    It also applies to generation and padded batches, where transformers raises if it cannot run.
    """
    requested = options.get("attn_implementation")
    if not isinstance(requested, str) or requested in ("eager", "sdpa"):
        return
    if reason := _find_attention_unavailable_reason(requested):
        logger.warning(f"{requested} {reason}, so attention runs on torch's built-in kernels.")
    if reason or requested == "flex_attention":  # flex attention would recompile at each generation step
        del options["attn_implementation"]


def move_to_device(wrapper: ModelWrapper, device: torch.device, precision: str) -> None:
    """Move and cast the parameters as the engine will. Sharded parameters are empty and already have their dtype."""
    fp32_tensors = find_fp32_tensors(wrapper, DTYPES[precision])
    for param in wrapper.parameters():
        if param.numel():
            is_cast = param.is_floating_point() and param not in fp32_tensors
            param.data = param.data.to(device, DTYPES[precision] if is_cast else None)
    for buffer in wrapper.buffers():
        buffer.data = buffer.data.to(device)


def _load_model(
    auto_class: type[PreTrainedModel],
    name: str,
    zero: dict[str, Any],
    options: dict[str, Any],
    *,
    allow_missing_head: bool,
) -> tuple[PreTrainedModel, list[str]]:
    # In sharded loading only rank 0 reads the values, so it may be the only rank that fails.
    with zero_init(zero), silence_transformers(), collectives.raise_on_all_ranks(), wrap_load_errors(name):
        model, report = auto_class.from_pretrained(name, output_loading_info=True, **options)

    missing = sorted(report["missing_keys"])
    new_head_names = [
        key for key in missing if allow_missing_head and not key.startswith(f"{model.base_model_prefix}.")
    ]
    with collectives.raise_on_all_ranks():
        if missing_required := [key for key in missing if key not in new_head_names]:
            raise ModelError(
                f"{name} lacks {len(missing_required)} of the weights of a {type(model).__name__}, such as "
                f"'{missing_required[0]}'. They would be randomly initialized."
            )
        if mismatches := report["error_msgs"] or report["mismatched_keys"]:
            raise ModelError(f"{name} does not match its config: {next(iter(mismatches))}")
    return model, new_head_names


def load_pretrained(
    source: ModelSource,
    zero: dict[str, Any],
    precision: str,
    device: torch.device,
    *,
    classifier: bool,
    head_seed: int | None,
) -> tuple[PreTrainedModel, list[str]]:
    """Load `source`, and return the model and the names of its newly initialized weights. Call on all ranks.

    With `head_seed`, a missing classifier head is initialized from that seed. Any other missing weight is an error.
    """
    # By default transformers downloads kernels from the Hub whenever a model on a GPU changes its mode.
    if source.module is not None:
        if getattr(source.module, "use_kernels", False) and source.module.kernel_config is None:
            source.module.use_kernels = False
        return source.module, []
    auto_class = model_class.get_model_class(source, classifier=classifier)
    options = {"trust_remote_code": False, "use_kernels": False, **source.loading_options, "dtype": DTYPES[precision]}
    options.pop("torch_dtype", None)
    _remove_unusable_attention(options)
    if classifier and (is_openrlhf_reward(source) or not is_classifier(source)):
        options["num_labels"] = 1
    unsharded = zero | {"zero_optimization": {"stage": 0}}
    if quantization.resolve_quantization_options(options, source, DTYPES[precision]):
        # Each rank quantizes the full model, and the engine shards the result.
        zero = unsharded
        options["device_map"] = {"": device}
    if source.vocab_size and zero["zero_optimization"]["stage"] == 3:
        logger.warning(
            f"the embeddings of {source.name} are resized, so each rank loads the full model before it is sharded."
        )
        zero = unsharded

    load = partial(_load_model, auto_class, source.name, allow_missing_head=classifier and head_seed is not None)
    try:
        model, new_head_names = load(zero, options)
    except CompatError:
        if zero["zero_optimization"]["stage"] != 3:
            raise
        model, new_head_names = load(unsharded, options)  # some families read their weights' shapes as they load
        logger.warning(f"transformers cannot load {source.name} into shards, so each rank has loaded the full model.")
    if new_head_names and head_seed is not None:
        _initialize_head([model.get_parameter(name) for name in new_head_names], head_seed)
    return model, new_head_names + (vocabulary.resize_embeddings(model, source.vocab_size) if source.vocab_size else [])


def find_value_head_file(source: ModelSource) -> str | None:
    """Return the path of the value head that was saved with `source`, or None."""
    return source.find_file(VALUE_HEAD_FILE) or source.find_file("value_head.bin")


def load_value_head(wrapper: ModelWrapper, path: str) -> None:
    """Load the weights in `path` into `wrapper.v_head`."""
    assert wrapper.v_head is not None
    with wrap_load_errors(path):
        saved = load_file(path) if path.endswith("safetensors") else torch.load(path, "cpu", weights_only=True)
        weights = {name: saved[f"v_head.{name}"] for name in wrapper.v_head.state_dict()}
        wrapper.v_head.load_state_dict(weights)
