"""Tiny image-text models with their families' real processors, and rows with images for them."""

import io
import random

import transformers
from PIL import Image

from tests import families, tiny

COLOURS = ("red", "green", "blue", "yellow")
_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}<end>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
_VISION_CONFIG = {"image_size": 8, "patch_size": 4}


def _build_tokenizer(directory, **tokens):
    tiny.save_tokenizer(directory, tiny.LETTERS + "Ċ")  # adds the newline token
    return transformers.AutoTokenizer.from_pretrained(directory, extra_special_tokens=tokens)


def _get_image_processor_class(name):
    """Return the variant of the image processor class `name` that does not need torchvision."""
    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)


def _build_llava(directory):
    tokenizer = _build_tokenizer(directory, image_token="<image>")
    image_processor = _get_image_processor_class("CLIPImageProcessor")(size={"shortest_edge": 8}, crop_size=8)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    config = {"image_token_index": tokenizer.image_token_id, "vision_feature_layer": -1}
    return transformers.LlavaProcessor(image_processor, tokenizer, **options), "<image>", config, _VISION_CONFIG


def _build_gemma3(directory):
    """Build Gemma 3's processor. Attention among the tokens of an image is bidirectional."""
    tokenizer = _build_tokenizer(directory, image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    processor = transformers.Gemma3Processor(
        _get_image_processor_class("Gemma3ImageProcessor")(size=8), tokenizer, image_seq_length=4
    )
    config = {f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("image", "boi", "eoi")}
    return processor, "<boi>", config | {"mm_tokens_per_image": 4}, _VISION_CONFIG


def _build_idefics3(directory):
    """Build Idefics3's processor. It splits an image into tiles, whose count depends on the image's shape."""
    tiles = {f"tile_{row}_{column}": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}
    tokenizer = _build_tokenizer(directory, image_token="<image>", global_image="<global-img>", **tiles)
    image_processor = _get_image_processor_class("Idefics3ImageProcessor")(
        size={"longest_edge": 16}, max_image_size={"longest_edge": 8}
    )
    processor = transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=1)
    return processor, "<image>", {"image_token_id": tokenizer.image_token_id}, _VISION_CONFIG


def _build_qwen2_5_vl(directory):
    """Build Qwen2.5-VL's processor. Positions are three-dimensional, and the token count depends on the image size."""
    tokenizer = _build_tokenizer(directory, image_token="<pixels>", video_token="<frames>", start="<see>")
    image_processor = _get_image_processor_class("Qwen2VLImageProcessor")(patch_size=4, min_pixels=64, max_pixels=1024)
    processor = QwenWithoutVideo(image_processor, tokenizer)
    names = {"image_token_id": "<pixels>", "video_token_id": "<frames>", "vision_start_token_id": "<see>"}
    config = {key: tokenizer.convert_tokens_to_ids(token) for key, token in names.items()}
    return processor, "<see><pixels>", config, {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}


class QwenWithoutVideo(transformers.Qwen2_5_VLProcessor):
    """Qwen2.5-VL's processor without the video processor, which needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None if argument is None else super().check_argument_for_proper_class(name, argument)

    def to_dict(self):
        return {"image_processor": self.image_processor.to_dict()}

    def save_pretrained(self, directory):
        self.image_processor.save_pretrained(directory)
        self.tokenizer.save_pretrained(directory)


_PROCESSOR_BUILDERS = {
    "llava": _build_llava,
    "gemma3": _build_gemma3,
    "idefics3": _build_idefics3,
    "qwen2_5_vl": _build_qwen2_5_vl,
}


def load_processor(directory):
    if transformers.AutoConfig.from_pretrained(directory).model_type != "qwen2_5_vl":
        return transformers.AutoProcessor.from_pretrained(directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    image_processor = _get_image_processor_class("Qwen2VLImageProcessor").from_pretrained(directory)
    return QwenWithoutVideo(image_processor, tokenizer, chat_template=tokenizer.chat_template)


def save_model(directory, name, seed=0):
    processor, placeholder, overrides, vision_config = _PROCESSOR_BUILDERS[name](directory)
    processor.chat_template = processor.tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", placeholder)
    families.build_model(name, "image-text", seed, vision_config=vision_config, **overrides).save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)


def make_image(colour, size=(16, 16)):
    image = Image.new("RGB", size, colour)
    image.paste("white", (0, 0, size[0] // 4, size[1] // 2))
    return image


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def make_rows(method, count=6):
    """Return rows in TRL's format. Two differ only in their image, one has two images, and some have none."""
    records = tiny.make_rows(method, count)
    rng = random.Random(0)
    for index, row in enumerate(records):
        sizes = [[(16, 16)], [(16, 16)], [], [(32, 16), (16, 16)], [], []][index % 6]
        row["images"] = [make_image(COLOURS[index] if index < 2 else rng.choice(COLOURS), size) for size in sizes]
    records[1]["prompt"] = records[0]["prompt"]
    return records
