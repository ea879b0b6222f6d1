"""The additional model inputs for rows that have images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dscompat._support.errors import DataError, ModelError
from dscompat.data.formats.row_images import TAG, Image
from dscompat.data.formats.value_parsing import InvalidFieldError
from dscompat.data.sample import Completion, Sample
from dscompat.data.tokenization.encoder import Encoder
from dscompat.data.tokenization.image_encoder import create_solid_image


class ImageInputs:
    """Builds the image inputs of one model with that model's processor."""

    def __init__(self, encoder: Encoder, name: str) -> None:
        if encoder.images is None:
            raise ModelError(f"The rows have images, but {name} is a text-only model.")
        self.reserved_ids = sorted(encoder.images.reserved_ids)
        self._encoder = encoder.images
        self._name = name
        question = {"role": "user", "content": f"{TAG}What is it?", "images": [create_solid_image("grey")]}
        try:
            sample = encoder.encode_prompt([question])
        except InvalidFieldError as error:
            raise ModelError(f"{name} cannot be trained on images: {error}.") from None
        inputs = self._encoder.process([sample.images])
        for key, value in inputs.items():
            is_per_token = getattr(value, "shape", ())[:2] == inputs["input_ids"].shape
            if is_per_token and key not in ("input_ids", "attention_mask") and not key.endswith("token_type_ids"):
                raise ModelError(
                    f"{name} cannot be trained on images: dscompat does not support its per-token input '{key}'."
                )
        # Appended to a micro-batch without images, so that every rank runs the vision tower.
        self.dummy_sample: Sample = replace(sample, completions=(Completion([], []),), find_contents=None)

    def build_inputs(self, ids: Tensor, rows: Sequence[tuple[Image, ...]], dtype: torch.dtype) -> dict[str, Any]:
        """Return the model inputs for the images in `rows`. `ids` has shape [rows, length] and is on the CPU."""
        try:
            inputs = self._encoder.process([images for images in rows if images])
        except InvalidFieldError as error:
            raise DataError(f"Cannot process the images for {self._name}: {error}.") from None
        processor_ids = inputs.pop("input_ids")
        inputs.pop("attention_mask", None)
        reserved = torch.tensor(self.reserved_ids)
        if torch.isin(processor_ids, reserved).sum() != torch.isin(ids, reserved).sum():
            raise DataError(
                f"The image token count of {self._name} differs from that of the rows. All models of "
                "a run must tokenize images identically, and the image files must not change."
            )
        for name, value in inputs.items():
            if name.endswith("token_type_ids"):  # marks the image tokens
                token_types = torch.as_tensor(value)
                inputs[name] = torch.isin(ids, processor_ids[token_types != 0]) * token_types.max()
            elif isinstance(value, Tensor) and value.is_floating_point():
                inputs[name] = value.to(dtype)
        return inputs
