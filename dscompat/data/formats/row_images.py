"""Parsing of a row's images in any supported format, and their assignment to messages.

A message with `images` has one `<image>` placeholder in its content for each image.
"""

from __future__ import annotations

import base64
import binascii
import io
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from dscompat._support.safe_text import quote_value
from dscompat.data.formats.value_parsing import InvalidFieldError, is_empty, parse_structure

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

Image: TypeAlias = "str | bytes"  # a file's absolute path, or its content
TAG = "<image>"
BLOCK_TYPES = ("image", "image_url", "input_image")
_KEYS = ("bytes", "image", "path", "url", "image_url", "source", "data", "base64")  # keys that wrap an image
# The tag with which ms-swift and Qwen-VL embed a file in text. It does not match HTML's <img src=...>.
_FILE_TAG = re.compile(r"<img>\s?([^<>\s]+|[^<>\n]+\.\w{3,4})\s?</img>")
_MAX_PATH_LENGTH = 4096
_BASE64_STARTS = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")  # JPEG, PNG, GIF and WebP


def _is_pillow_image(value: object) -> TypeGuard[PillowImage]:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def encode_pillow_images(value: object) -> object:
    """Recursively replace Pillow images by the encoded form of `datasets`, which is hashable and serializable."""
    if _is_pillow_image(value):
        file = io.BytesIO()
        is_png_mode = value.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
        (value if is_png_mode else value.convert("RGB")).save(file, "PNG", compress_level=1, exif=value.getexif())
        return {"bytes": file.getvalue(), "path": None}
    if type(value) is dict:
        return {key: encode_pillow_images(item) for key, item in value.items()}
    return [encode_pillow_images(item) for item in value] if type(value) is list else value


def unwrap_image(wrapper: object) -> object:
    """Return the image in a content block or a `datasets` image object, or None if it is only a placeholder."""
    while isinstance(wrapper, Mapping):
        wrapper = next((wrapper[key] for key in _KEYS if not is_empty(wrapper.get(key))), None)
    return wrapper


def parse_image_list(column: object) -> list[object]:
    """Return the value of an image column as a list."""
    value = parse_structure(column)
    return [] if is_empty(value) else value if isinstance(value, list) else [value]


def _resolve_image(raw_image: object, directories: Sequence[Path]) -> Image:
    value = unwrap_image(raw_image)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str | os.PathLike):
        raise InvalidFieldError(f"an image must be a file's path or its bytes, not {quote_value(raw_image)}")
    text = os.fspath(value).strip()
    if text.startswith(("data:", *_BASE64_STARTS)):
        try:
            return base64.b64decode(text.rpartition(",")[2])
        except (binascii.Error, ValueError):
            raise InvalidFieldError(f"the image {quote_value(text)} is not valid base64") from None
    if text.lower().startswith(("http://", "https://")):
        raise InvalidFieldError(f"the image {quote_value(text)} is a URL. Download it, and use its local path")
    name = os.path.expanduser(text.removeprefix("file://"))[:_MAX_PATH_LENGTH]
    for directory in (*directories, Path()):
        for variant in (name, name.replace("\\", "/")):
            if os.path.isfile(directory / variant):
                return os.path.abspath(directory / variant)
    searched_directories = " or ".join(
        dict.fromkeys(os.path.abspath(directory) for directory in (*directories, Path()))
    )
    hint = "" if os.path.isabs(name) else f" in {searched_directories}. Set media_dir to search another directory"
    raise InvalidFieldError(f"the image {quote_value(text)} does not exist as a file{hint}")


def has_file_tag(text: str) -> bool:
    return "<img>" in text and _FILE_TAG.search(text) is not None


def _extract_inline_images(turn: dict[str, Any], *, has_column: bool) -> tuple[str, list[Any]]:
    """Return the turn's content and, for each placeholder in it, the image, or None for the image column's next one."""
    content = turn["content"]
    turn_images = turn.get("images") or []
    if has_file_tag(content) and not turn_images:
        turn_images = _FILE_TAG.findall(content)
        content = _FILE_TAG.sub(TAG, content)
    if not turn_images:
        return content, [None] * content.count(TAG) * has_column
    if TAG not in content:
        return TAG * len(turn_images) + content, turn_images
    if content.count(TAG) != len(turn_images):
        raise InvalidFieldError(f"a message has {len(turn_images)} images, but {content.count(TAG)} {TAG} placeholders")
    return content, turn_images


def assign_images(
    turns: list[dict[str, Any]],
    column: Sequence[object],
    directories: Sequence[Path],
    *,
    allow_missing_tags: bool = False,
) -> list[dict[str, Any]]:
    """Return `turns` with resolved `images`, assigning the images of `column` to the placeholders in order.

    Without any placeholder, the images are prepended to the first user turn, as in TRL. With `allow_missing_tags`,
    so are those that exceed the placeholders. Relative paths are resolved in `directories`, then in the working
    directory.
    """
    extracted = [_extract_inline_images(turn, has_column=bool(column)) for turn in turns]
    placeholder_count = sum(image is None for _, turn_images in extracted for image in turn_images)
    first_user_index = next((index for index, turn in enumerate(turns) if turn["role"] == "user"), None)
    unassigned_count = len(column) - placeholder_count
    if (
        unassigned_count > 0
        and first_user_index is not None
        and (allow_missing_tags or not any(turn_images for _, turn_images in extracted))
    ):
        content, turn_images = extracted[first_user_index]
        extracted[first_user_index] = (TAG * unassigned_count + content, [None] * unassigned_count + turn_images)
    elif unassigned_count:
        raise InvalidFieldError(
            f"the row has {len(column)} images, but its messages have {placeholder_count} {TAG} placeholders"
        )

    remaining = iter(column)
    result = []
    for turn, (content, turn_images) in zip(turns, extracted, strict=True):
        if turn_images and turn["role"] != "user":
            raise InvalidFieldError(
                f"a message with the role {turn['role']} has an image; only user messages can have images"
            )
        images = [_resolve_image(next(remaining) if image is None else image, directories) for image in turn_images]
        result.append({**turn, "content": content, "images": images} if images else turn)
    return result


def collect_images(turns: Sequence[Mapping[str, Any]]) -> tuple[Image, ...]:
    """Return the images of all `turns`, in order."""
    return tuple(image for turn in turns for image in turn.get("images", ()))
