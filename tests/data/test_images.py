"""Every supported image row format gives the same tokens and pixels as the model's processor."""

import base64
import json
import shutil

import datasets
import numpy as np
import pytest
import transformers
from PIL import Image

from dscompat import DataError
from dscompat.config.methods import SFTConfig
from dscompat.data.formats.messages import SWIFT_TAGS
from dscompat.data.io.sources import DatasetSource
from dscompat.data.tokenization.image_encoder import PixelLimits, load_image
from dscompat.export.resolution import resolve_model
from dscompat.models.loading.processor import Processor
from dscompat.trainers.algorithms.sft import SFT
from dscompat.trainers.setup.datasets import load_tokenizer
from tests import tiny, vision
from tests.data.tokenizing import build_datasets
from tests.tiny import make_messages

RED, BLUE = vision.make_image("red"), vision.make_image("blue", (16, 8))
ANSWER = make_messages("assistant", "two")
IMAGE = {"type": "image"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.save_model(tmp_path_factory.mktemp("idefics3"), "idefics3")


@pytest.fixture(autouse=True)
def _image_files(tmp_path):
    RED.save(tmp_path / "red.png")
    (tmp_path / "my pictures").mkdir()
    BLUE.save(tmp_path / "my pictures/blå.png")


def build_samples(model, dataset, **settings):
    args = SFTConfig(train_on="answers", **settings)
    source = resolve_model(model)
    images = Processor(source).build_image_encoder(args)
    train = build_datasets(dataset, None, load_tokenizer(source, None, args), SFT.get_spec(args), args, images).train
    return [train[index] for index in range(len(train))], images


def assert_matches_processor(model, dataset, conversation, **settings):
    (sample,), encoder = build_samples(model, dataset, **settings)
    processor = transformers.AutoProcessor.from_pretrained(model)
    expected = processor(text=processor.apply_chat_template(conversation), images=[RED, BLUE], return_tensors="pt")
    assert sample.prompt + sample.completions[0].ids == expected["input_ids"][0].tolist()
    assert encoder.process([sample.images])["pixel_values"].equal(expected["pixel_values"])
    return sample


def make_text_block(text):
    return {"type": "text", "text": text}


def to_data_url(image):
    return "data:image/png;base64," + base64.b64encode(vision.encode_image(image)).decode()


PATHS = ["red.png", "my pictures/blå.png"]
INTERLEAVED_MESSAGES = make_messages("user", [IMAGE, make_text_block("and"), IMAGE, make_text_block("?")]) + ANSWER
ROWS_BY_FORMAT = {
    "TRL": {"messages": INTERLEAVED_MESSAGES, "images": PATHS},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "<image>and<image>?"}, {"from": "gpt", "value": "two"}],
        "images": PATHS,
    },
    "alpaca": {"instruction": "<image>and<image>?", "output": "two", "Images": json.dumps(PATHS)},
    "Windows": {"query": "<image>and<image>?", "response": "two", "images": ["red.png ", "my pictures\\blå.png"]},
    "tags": {"query": "<img>red.png</img>and<img>my pictures/blå.png</img>?", "response": "two"},
    "blocks": {
        "messages": make_messages(
            "user",
            [IMAGE | {"image": PATHS[0]}, make_text_block("and"), IMAGE | {"path": PATHS[1]}, make_text_block("?")],
        )
        + ANSWER
    },
    "OpenAI": {
        "messages": make_messages(
            "user",
            [
                {"type": "image_url", "image_url": {"url": to_data_url(RED)}},
                make_text_block("and"),
                {"type": "image_url", "image_url": to_data_url(BLUE)},
                make_text_block("?"),
            ],
        )
        + ANSWER
    },
}


@pytest.mark.parametrize("format_name", ROWS_BY_FORMAT)
def test_file_row_matches_processor(format_name, model, tmp_path):
    assert_matches_processor(
        model, tiny.write_rows(tmp_path / "rows.jsonl", [ROWS_BY_FORMAT[format_name]]), INTERLEAVED_MESSAGES
    )


@pytest.mark.parametrize(
    "format_name", ["list", "Dataset", "parquet", pytest.param("two processes", marks=pytest.mark.ranks)]
)
def test_embedded_images_are_prepended_to_first_user_message(format_name, model, tmp_path, monkeypatch):
    monkeypatch.setenv("DSCOMPAT_CACHE", str(tmp_path / "cache"))  # a cache hit would skip the worker processes
    dataset = [{"prompt": "what?", "completion": "two", "images": [RED, BLUE]}]
    if format_name in ("Dataset", "parquet"):
        dataset = datasets.Dataset.from_list(dataset)
    if format_name == "parquet":
        dataset.to_parquet(tmp_path / "rows.parquet")
        dataset = tmp_path / "rows.parquet"
    conversation = make_messages("user", [IMAGE, IMAGE, make_text_block("what?")]) + ANSWER
    assert_matches_processor(model, dataset, conversation, dataset_num_proc=1 + (format_name == "two processes"))


def test_image_in_later_turn_is_not_supervised(model, tmp_path):
    turns = make_messages("user", "a") + ANSWER + make_messages("user", "b<image>") + ANSWER
    source = DatasetSource(
        tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": turns, "images": PATHS}]), tags=SWIFT_TAGS
    )
    conversation = (
        make_messages("user", [IMAGE, make_text_block("a")])
        + ANSWER
        + make_messages("user", [make_text_block("b"), IMAGE])
        + ANSWER
    )
    sample = assert_matches_processor(model, source, conversation)
    assert sample.supervised_token_count == 8

    (truncated,), _ = build_samples(model, source, max_length=sample.length - 2)
    assert truncated.completions[0].ids == sample.completions[0].ids[:-2]
    with pytest.raises(DataError, match="line 1: with its images the row has"):
        build_samples(model, source, max_length=len(sample.prompt) + 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": ["gone.png"]}, "the image 'gone.png' does not exist as a file in .*Set media_dir"),
        ({"images": ["rows.jsonl"]}, "rows.jsonl cannot be read: its format is not recognized"),
        ({"images": ["cut.png"]}, "cut.png cannot be read: "),
        ({"images": ["https://example.org/a.png"]}, "is a URL. Download it"),
        ({"images": [3]}, "an image must be a file's path or its bytes, not 3"),
        ({"images": [None]}, "an image must be a file's path or its bytes"),
        ({"images": PATHS}, "the row has 2 images, but its messages have 1 <image> placeholders"),
        ({"query": "<image><image>"}, "the row has 1 images, but its messages have 2 <image> placeholders"),
        ({"query": "a", "response": "<image>"}, "only user messages can have images"),
        ({"images": []}, "the row has no image, but its text has the model's token"),
        ({"videos": ["a.mp4"]}, "'videos' is set, but dscompat trains on text and images only"),
        ({"audios": ["a.wav"]}, "'audios' is set, but dscompat trains on text and images only"),
        ({"query": make_messages("user", [{"type": "video", "video": "a.mp4"}])}, "text and images only"),
        ({"rejected_images": PATHS}, "must have the same prompt"),
    ],
)
def test_invalid_image_row_error_names_line(changes, message, model, tmp_path):
    (tmp_path / "cut.png").write_bytes(vision.encode_image(Image.effect_noise((64, 64), 50))[:500])
    valid_row = {"query": "<image>a", "response": "b", "images": ["red.png"]}
    with pytest.raises(DataError, match=f"rows.jsonl, line 2: .*{message}"):
        build_samples(model, tiny.write_rows(tmp_path / "rows.jsonl", [valid_row, valid_row | changes]))


def test_load_image_normalizes_orientation_alpha_and_bit_depth():
    exif = Image.Exif()
    exif[0x0112] = 6  # EXIF orientation: rotate 90 degrees clockwise
    transparent = Image.new("RGBA", (2, 2), (0, 0, 0, 0))
    grey_16_bit = Image.fromarray(np.full((2, 2), 128 * 256, np.uint16))
    files = [
        vision.encode_image(BLUE.rotate(90, expand=True), exif=exif),
        vision.encode_image(transparent),
        vision.encode_image(grey_16_bit),
    ]
    upright, flattened, grey = (load_image(file, PixelLimits()) for file in files)
    assert upright.tobytes() == BLUE.tobytes()
    assert (flattened.getpixel((0, 0)), grey.getpixel((0, 0))) == ((255, 255, 255), (128, 128, 128))


def test_processor_chat_template_is_used_as_fallback(model, tmp_path):
    directory = shutil.copytree(model, tmp_path / "model")
    template = (directory / "chat_template.jinja").read_text()
    (directory / "chat_template.jinja").unlink()
    (directory / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert_matches_processor(
        str(directory), tiny.write_rows(tmp_path / "rows.jsonl", [ROWS_BY_FORMAT["TRL"]]), INTERLEAVED_MESSAGES
    )
