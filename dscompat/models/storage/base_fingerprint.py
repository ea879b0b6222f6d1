"""The adapter_base.json file: a fingerprint of the base weights that an adapter was trained on."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TypedDict

import torch

from dscompat._support.errors import CheckpointError, ModelError
from dscompat.models.storage.weight_files import BASE_FINGERPRINT_FILE, WeightFiles
from dscompat.parameters import Fingerprint, sample_elements, sum_bits

_FORMAT_VERSION = 1


class FingerprintRecord(TypedDict):
    """The name of an adapter's base model and the fingerprint of its weights."""

    base: str | None
    weights: Fingerprint


def serialize_fingerprint(base_name: str | None, weights: Fingerprint) -> bytes:
    """Return the content of adapter_base.json."""
    return json.dumps({"format_version": _FORMAT_VERSION, "base": base_name, "weights": weights}).encode()


def read_fingerprint(path: Path) -> FingerprintRecord:
    """Read and validate the adapter_base.json file at `path`."""
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] == _FORMAT_VERSION:
            return {"base": record["base"], "weights": dict(record["weights"])}
    except (ValueError, LookupError, TypeError):
        pass
    raise CheckpointError(f"{path} is damaged, or was written by a newer dscompat.")


def find_changed_weight(weights: Fingerprint, files: WeightFiles) -> str | None:
    """Return the name of a weight that has other values in `files`, at any precision that it may be loaded in."""
    for name, expected in weights.items():
        if name not in files.shapes or "bits" not in expected or not (stored := files.read(name)).is_floating_point():
            continue
        sampled = sample_elements(stored.reshape(-1), 0, stored.numel())
        roundings = (sampled, sampled.half(), sampled.bfloat16().half())
        bit_sums = [sum_bits(values.to(torch.bfloat16)) for values in roundings]
        if list(stored.shape) != expected["shape"] or expected["bits"] not in bit_sums:
            return name
    return None


def build_mismatch_error(adapter: str | Path, base_name: str, weight_name: str) -> ModelError:
    """Return the error for an adapter whose base model differs in `weight_name`."""
    return ModelError(
        f"{adapter} was trained on different weights from those of {base_name}: "
        f"'{weight_name}' differs. Pass the model that it was trained on. To apply the "
        f"adapter to other weights, use a copy without {BASE_FINGERPRINT_FILE}."
    )
