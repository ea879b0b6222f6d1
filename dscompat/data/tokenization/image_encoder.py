"""Image tokens and pixel tensors, computed with a model's processor."""

from __future__ import annotations

import io
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from dscompat._support.safe_text import get_first_line
from dscompat.data.formats.row_images import Image
from dscompat.data.formats.value_parsing import InvalidFieldError

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage
    from transformers import ProcessorMixin

_SEPARATOR = "zqxbetweenxqz"


@dataclass(frozen=True)
class PixelLimits:
    """Bounds on an image's pixel count. Images are resized to fit, keeping the aspect ratio, before processing."""

    max_pixels: int | None = None
    min_pixels: int | None = None


def load_image(image: Image, limits: PixelLimits) -> PillowImage:
    """Decode `image`, a path or encoded bytes, to an upright RGB image within `limits`."""
    from PIL import Image as Pillow
    from PIL import ImageOps

    try:
        with Pillow.open(image if isinstance(image, str) else io.BytesIO(image)) as file:
            decoded: PillowImage = ImageOps.exif_transpose(file)
    except Exception as error:  # Pillow's decoders have no common error class
        name = f"the image {image}" if isinstance(image, str) else "an image in the row"
        reason = (
            "its format is not recognized"
            if isinstance(error, Pillow.UnidentifiedImageError)
            else get_first_line(error)
        )
        raise InvalidFieldError(f"{name} cannot be read: {reason.rstrip('.')}") from None
    if decoded.mode.startswith("I"):  # 16-bit grayscale, which Pillow would clip to white
        decoded = decoded.point(lambda value: value / 256)
    if decoded.has_transparency_data:  # transparent pixels would keep their stored color, often black on black
        decoded = Pillow.alpha_composite(Pillow.new("RGBA", decoded.size, "white"), decoded.convert("RGBA"))
    pixels = decoded.width * decoded.height
    target_pixels = max(min(pixels, limits.max_pixels or pixels), limits.min_pixels or 0)
    if target_pixels != pixels:
        decoded = decoded.resize([max(1, int(side * math.sqrt(target_pixels / pixels))) for side in decoded.size])
    return decoded.convert("RGB")


def decode_stored_images(value: object) -> object:
    """Replace images in the storage format of `datasets` with Pillow images. Other values are unchanged."""
    if isinstance(value, list):
        return [decode_stored_images(item) for item in value]
    if isinstance(value, dict) and value.keys() <= {"bytes", "path"} and isinstance(value.get("bytes"), bytes):
        return load_image(value["bytes"], PixelLimits())
    return value


def create_solid_image(color: str) -> bytes:
    """Return a 64x64 PNG of one color."""
    from PIL import Image as Pillow

    file = io.BytesIO()
    Pillow.new("RGB", (64, 64), color).save(file, "PNG")
    return file.getvalue()


class ImageEncoder:
    """Wraps a model's processor, which is loaded lazily because it may need packages that text-only runs do not."""

    def __init__(
        self,
        load_processor: Callable[[], ProcessorMixin],
        digest: str,
        limits: PixelLimits,
        reserved_ids: frozenset[int],
    ) -> None:
        self.digest = f"{digest} {limits}"
        self.reserved_ids = reserved_ids  # token ids that the model replaces with image or video features
        self._load_processor = load_processor
        self._limits = limits
        # Prefetch threads use the processor, and its tokenizer changes its settings on each call.
        self._lock = threading.RLock()
        self.get_expansions = lru_cache(maxsize=16)(
            self._compute_expansions_with_lock
        )  # a row is rendered several times

    @cached_property
    def _processor(self) -> ProcessorMixin:
        return self._load_processor()

    @cached_property
    def placeholder(self) -> str:
        """The token that a chat template renders for an image, and that the processor expands."""
        names = [name for name in ("image_token", "boi_token") if getattr(self._processor, name, None)]
        last_error = InvalidFieldError(f"{type(self._processor).__name__} has no image placeholder token")
        for name in names:
            token = str(getattr(self._processor, name))
            try:
                self._process([(create_solid_image("grey"),)], token)
            except InvalidFieldError as error:
                last_error = error
            else:
                return token
        raise last_error

    def process(self, rows: Sequence[tuple[Image, ...]]) -> dict[str, Any]:
        """Return the processor's tensors for texts that contain only each row's images."""
        return self._process(rows, self.placeholder)

    def _process(self, rows: Sequence[tuple[Image, ...]], placeholder: str) -> dict[str, Any]:
        decoded_images = {image: load_image(image, self._limits) for row in rows for image in row}
        texts = [_SEPARATOR + (placeholder + _SEPARATOR) * len(row) for row in rows]
        images = [[decoded_images[image] for image in row] for row in rows]
        try:
            with self._lock:
                return dict(self._processor(text=texts, images=images, padding=True, return_tensors="pt"))
        except Exception as error:  # a processor is third-party code
            raise InvalidFieldError(
                f"the model's processor rejected the images: {get_first_line(error).rstrip('.')}"
            ) from None

    def _compute_expansions_with_lock(self, images: tuple[Image, ...]) -> list[str]:
        with self._lock:
            return self._compute_expansions(images)

    def _compute_expansions(self, images: tuple[Image, ...]) -> list[str]:
        """Return the text that replaces each image's placeholder. It may depend on the other images."""
        tokenizer = self._processor.tokenizer
        ids = self.process([images])["input_ids"][0].tolist()
        parts = tokenizer.decode(ids, clean_up_tokenization_spaces=False).split(_SEPARATOR)
        texts = [part.strip(" ") for part in parts[1:-1]]
        reencoded_ids = tokenizer.encode(
            _SEPARATOR + "".join(text + _SEPARATOR for text in texts), add_special_tokens=False
        )
        if len(texts) != len(images) or f"{reencoded_ids}"[1:-1] not in f"{ids}":
            raise InvalidFieldError(
                f"{type(self._processor).__name__} inserts image tokens in a way that dscompat does not support"
            )
        return texts
