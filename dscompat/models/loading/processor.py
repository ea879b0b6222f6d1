"""The processor of an image-text model: its chat template, and the files that are saved with the model."""

from __future__ import annotations

import copy
import hashlib
import json
import tempfile
from functools import cached_property
from pathlib import Path

from transformers import AutoProcessor, PreTrainedTokenizerBase, ProcessorMixin

from dscompat._support.errors import ModelError
from dscompat.config.common import Settings
from dscompat.data.tokenization.image_encoder import ImageEncoder, PixelLimits
from dscompat.models.loading.model_class import is_image_text_source
from dscompat.models.loading.source import ModelSource, find_model_file, wrap_load_errors
from dscompat.models.storage.weight_files import PROCESSOR_FILES

_MEDIA_TOKEN_ATTRIBUTES = ("image_token_id", "video_token_id", "audio_token_id")


class Processor:
    """The processor of `source`, or `processing_class` if that is a processor. Text-only models have none."""

    def __init__(
        self, source: ModelSource, processing_class: ProcessorMixin | PreTrainedTokenizerBase | None = None
    ) -> None:
        self._source = source
        self._user_processor = copy.deepcopy(processing_class) if isinstance(processing_class, ProcessorMixin) else None
        self._accepts_images = is_image_text_source(source)

    def _find_file(self, filename: str) -> Path | None:
        source = self._source
        if not self._accepts_images or not source.has_name:
            return None
        path = source.find_file(filename) or find_model_file(source.name, filename, source.options)
        return Path(path) if path else None

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The processor's files by name. They are copied, so the packages that loading them requires are not needed."""
        if self._user_processor is None:
            return {name: path.read_bytes() for name in PROCESSOR_FILES if (path := self._find_file(name))}
        with tempfile.TemporaryDirectory(prefix="dscompat-") as directory:
            self._user_processor.save_pretrained(directory)
            return {name: path.read_bytes() for name in PROCESSOR_FILES if (path := Path(directory, name)).exists()}

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The processor's chat template, if it is stored separately from the tokenizer's, which is often text-only."""
        if self._user_processor is not None:
            return self._user_processor.chat_template if self._accepts_images else None
        if self._find_file("chat_template.jinja") or not (path := self._find_file("chat_template.json")):
            return None
        with wrap_load_errors(str(path)):
            return json.loads(path.read_bytes())["chat_template"]

    def _load_processor(self) -> ProcessorMixin:
        source = self._source
        if self._user_processor is not None:
            processor = self._user_processor
        elif not self.files:
            raise ModelError(f"The rows have images, but {source.name} has no processor. Pass processing_class.")
        else:
            processor = source.load_component("processor", AutoProcessor, PROCESSOR_FILES)
        if not hasattr(processor, "image_processor"):
            raise ModelError(f"The rows have images, but the processor of {source.name} has no image_processor.")
        processor.tokenizer.pad_token = processor.tokenizer.pad_token or processor.tokenizer.eos_token
        return processor

    def build_image_encoder(self, args: Settings) -> ImageEncoder | None:
        """Return the image encoder, or None for a text-only model."""
        if not self._accepts_images:
            return None
        digest = hashlib.sha256(repr(self.files).encode()).hexdigest()
        reserved = {getattr(self._source.config, name, None) for name in _MEDIA_TOKEN_ATTRIBUTES}
        limits = PixelLimits(args.image_max_pixels, args.image_min_pixels)
        return ImageEncoder(
            self._load_processor,
            digest,
            limits,
            frozenset(token_id for token_id in reserved if isinstance(token_id, int)),
        )


class TokenizerFiles:
    """The files that are saved with a model for `AutoTokenizer` and `AutoProcessor`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, processor: Processor) -> None:
        self._tokenizer = tokenizer
        self._processor_files = processor.files

    def save_pretrained(self, directory: Path) -> None:
        self._tokenizer.save_pretrained(directory)
        for name, content in self._processor_files.items():
            (directory / name).write_bytes(content)
