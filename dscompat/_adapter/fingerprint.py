"""Model fingerprints: samples of the weights that do not depend on sharding or on where the weights came from."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dscompat._support import collectives
from dscompat._support.errors import CompatError
from dscompat.shims.runtime import training_state
from dscompat.shims.runtime.engines import is_sharded

Fingerprint = dict[str, dict[str, Any]]
"""A JSON-serializable summary of each weight, by name.

Each entry has `shape`. Unless the weight is on NVMe, it also has `bits` and `magnitude` (the sums of the sampled
elements' bf16 bit patterns and absolute values) and `fp16` (whether the weight's dtype is float16).
"""
_SAMPLED_ELEMENTS = 2048  # per weight


def _summarize_local_sample(param: Tensor) -> tuple[int, float] | None:
    """Return the sums of the bf16 bit patterns and of the magnitudes over this rank's part of the sample."""
    try:
        shard, start = training_state.get_working_slice(param if is_sharded(param) else param.contiguous())
    except CompatError:  # the parameter is offloaded to NVMe
        return None
    if not is_sharded(param) and collectives.get_rank() > 0:  # rank 0 samples the replicated parameter
        return None
    return _summarize_sample(sample_elements(shard, start, training_state.get_full_shape(param).numel()))


def sample_elements(shard: Tensor, start: int, size: int) -> Tensor:
    """Select the elements of a weight's shard that belong to its fingerprint.

    Args:
        shard: A contiguous slice of the flattened weight.
        start: The index of the slice's first element in the flattened weight.
        size: The number of elements of the full weight.

    Returns:
        A view of the sampled elements of `shard`.
    """
    stride = (size // _SAMPLED_ELEMENTS) | 1  # odd, so that the sample does not stay in one column
    return shard[-start % stride :: stride]


def sum_bits(values: Tensor) -> int:
    """Sum the bit patterns of a tensor, as an exact checksum that does not depend on the order of the elements.

    Args:
        values: The tensor, whose memory is read as signed 16-bit integers.

    Returns:
        The sum of those integers.
    """
    return int(values.contiguous().view(torch.int16).sum())


def _summarize_sample(sampled: Tensor) -> tuple[int, float]:
    # Rounding to bf16 gives the same result whether the model was loaded in fp32 or in bf16.
    values = sampled.to("cpu", torch.bfloat16)
    return sum_bits(values), float(values.double().abs().sum())


def compute_tensor_fingerprint(tensor: Tensor) -> dict[str, Any]:
    """Compute the fingerprint of one unsharded weight, without a collective.

    Args:
        tensor: The full weight.

    Returns:
        The `shape` and `bits` entries that `compute_fingerprint` returns for this weight.
    """
    bits, _ = _summarize_sample(sample_elements(tensor.detach().reshape(-1), 0, tensor.numel()))
    return {"shape": list(tensor.shape), "bits": bits}


def compute_fingerprint(named_params: Iterable[tuple[str, Tensor]]) -> Fingerprint:
    """Compute the fingerprint of a model's weights, without gathering them. Call it on all ranks.

    Args:
        named_params: Pairs of a name and a sharded or unsharded parameter, as from `named_parameters()`.

    Returns:
        The fingerprint, which is the same on all ranks.
    """
    params = dict(named_params)
    samples_by_rank = collectives.all_gather_values(
        {name: _summarize_local_sample(param) for name, param in params.items()}
    )
    fingerprint: Fingerprint = {}
    for name, param in params.items():
        summaries = [summary for samples in samples_by_rank if (summary := samples[name]) is not None]
        fingerprint[name] = {"shape": list(training_state.get_full_shape(param))}
        if summaries:
            fingerprint[name]["bits"] = sum(bits for bits, _ in summaries)
            fingerprint[name]["magnitude"] = sum(magnitude for _, magnitude in summaries)
            fingerprint[name]["fp16"] = param.dtype == torch.float16
    return fingerprint


def _is_same_weight(first: dict[str, Any], second: dict[str, Any]) -> bool:
    if first["shape"] != second["shape"]:
        return False
    if "bits" not in first or "bits" not in second:
        return True
    if first["fp16"] != second["fp16"]:  # fp16 and bf16 round differently
        return math.isclose(first["magnitude"], second["magnitude"], rel_tol=2**-7, abs_tol=1e-3)
    return bool(first["bits"] == second["bits"])


def find_differing_weight(first: Fingerprint, second: Fingerprint) -> str | None:
    """Compare two results of `compute_fingerprint`.

    Weights on NVMe are compared by shape only, and an fp16 weight is compared with other dtypes within a tolerance.

    Args:
        first: The fingerprint of one model.
        second: The fingerprint of the other model.

    Returns:
        The name of a weight that differs or that only one model has, or None if the models match.
    """
    if unmatched_names := first.keys() ^ second.keys():
        return min(unmatched_names)
    return next((name for name in first if not _is_same_weight(first[name], second[name])), None)
