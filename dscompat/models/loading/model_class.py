"""The selection of the transformers class that loads a model."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)

from dscompat._support.errors import ModelError
from dscompat.models.storage.weight_files import ADAPTER_WEIGHT_FILES, read_tensor_shapes

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

    from dscompat.models.loading.source import ModelSource

_TEXT_CLASS_LAYER_PATTERN = re.compile(r"((base_model|model)\.)+layers\.")


def get_text_class_name(config: PretrainedConfig) -> str | None:
    """Return the name of the family's text-only class, or None unless it also has a separate image-text class."""
    causal_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return (
        causal_name
        if causal_name != MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type, causal_name)
        else None
    )


def has_text_class_layout(weight_names: Iterable[str]) -> bool:
    """Return whether `weight_names` follow the module structure of a text-only class."""
    return any(map(_TEXT_CLASS_LAYER_PATTERN.match, weight_names))


def is_image_text(
    config: PretrainedConfig, adapter_names: Iterable[str] = (), architectures: list[str] | None = None
) -> bool:
    """Return whether to load the image-text class.

    The config decides, unless the adapter was trained on the family's text-only class.
    """
    if "AutoModelForImageTextToText" in (getattr(config, "auto_map", None) or ()):
        return True
    if config.model_type not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return False
    if (name := get_text_class_name(config)) is None:
        return True
    return name not in (architectures or config.architectures or ()) and not has_text_class_layout(adapter_names)


def is_image_text_source(source: ModelSource) -> bool:
    """Return whether `source` is loaded as an image-text model."""
    adapter = next(filter(None, map(source.find_file, ADAPTER_WEIGHT_FILES)), None) if source.adapter else None
    return is_image_text(
        source.config, read_tensor_shapes(adapter) if adapter else (), source.options.get("architectures")
    )


def needs_value_head_to_classify(source: ModelSource) -> bool:
    """Return whether `source` is an image-text model whose family has no sequence classification class."""
    return source.config.model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES and is_image_text_source(
        source
    )


def get_model_class(source: ModelSource, *, classifier: bool) -> type[PreTrainedModel]:
    """Return the class whose `from_pretrained` loads `source`."""
    config = source.config
    if classifier:
        return transformers.AutoModelForSequenceClassification
    auto_class = transformers.AutoModelForCausalLM
    mapping = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_image_text_source(source):
        if config.is_encoder_decoder:
            raise ModelError(f"{source.name} is an encoder-decoder model. dscompat trains decoders only.")
        auto_class = transformers.AutoModelForImageTextToText
        mapping = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    # A few families have a class that no auto class finds.
    class_name = (config.architectures or [""])[0]
    is_listed = class_name in (
        *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    )
    if is_listed and type(config) not in mapping and not getattr(config, "auto_map", None):
        return getattr(transformers, class_name)
    return auto_class


def format_load_expression(directory: str, class_name: str, base: str | None, num_labels: int | None) -> str:
    """Return a Python expression that loads the model in `directory`. `base` is an adapter's base model."""
    task = "CausalLM"
    if "SequenceClassification" in class_name:
        task = "SequenceClassification"
    elif class_name in ("ForImageTextToText", *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()):
        task = "ImageTextToText"
    if base is None:
        return f"transformers.AutoModelFor{task}.from_pretrained({directory!r})"
    if task == "ImageTextToText":  # PEFT's auto class would load only the language model
        return (
            f"peft.PeftModel.from_pretrained(transformers.AutoModelFor{task}.from_pretrained({base!r}), {directory!r})"
        )
    label_argument = f", num_labels={num_labels}" if task == "SequenceClassification" else ""
    return f"peft.AutoPeftModelFor{task}.from_pretrained({directory!r}{label_argument})"
