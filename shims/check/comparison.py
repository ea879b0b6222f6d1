"""The cross-rank comparison of one optimizer step's samples, independent of DeepSpeed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from dscompat.shims.check.sample import Sample

_CLIPPING_TOLERANCE = 0.02  # some releases compute the norm in 16 bits
_MIN_ROUNDOFF = 1e-5  # fp32 kernels of a reduction may sum in any order
_MIN_UPDATE_IN_ROUNDOFFS = 256  # an update of this many rounding errors must change a weight


@dataclass
class Observation:
    """The values that one rank observed. Matrices are on the CPU, and vectors have one element per parameter."""

    computed_gradient: Tensor  # autograd's gradient, summed over micro-batches
    computed_squares: Tensor
    addition_count: int
    roundoff: float  # relative, of the coarsest dtype that a gradient passes through
    underflow: float  # absolute
    should_compare_gradient: Tensor  # vector
    is_frozen: Tensor  # vector
    optimizer_mask: Tensor  # the sampled elements that this rank's optimizer updates
    received_gradient: Tensor  # the gradient that the optimizer received
    received_squared_norm: float  # over all elements that this rank's optimizer updates, sampled or not
    is_norm_clipped: bool  # False if the optimizer receives updates that were computed after the clipping
    optimizer_fraction: float  # the fraction of all trained elements that this rank's optimizer updates
    learning_rates: Tensor  # vector
    master_before: Tensor
    master_after: Tensor
    master_epsilon: Tensor  # vector
    weight_mask: Tensor  # the sampled elements of the model's weights that this rank stores
    weights_before: Tensor
    weights_after: Tensor
    weight_epsilon: Tensor  # vector
    should_compare_start: bool  # False if the program set the master weights itself


def _sum_over_ranks(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    flat = torch.cat([tensor.double().flatten() for tensor in tensors]).to(device)
    dist.all_reduce(flat)
    parts = flat.cpu().split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _sum_rows(matrix: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, matrix, 0).sum(1)


def _describe_rows(sample: Sample, is_wrong: Tensor) -> tuple[int, str]:
    """Return the first row that `is_wrong` selects, and a description with its name and the count of other rows."""
    rows = is_wrong.nonzero().flatten().tolist()
    return rows[0], f"'{sample.names[rows[0]]}'" + (f" (and {len(rows) - 1} more)" if len(rows) > 1 else "")


def _compare_gradients(
    sample: Sample, observation: Observation, max_norm: float, device: torch.device
) -> Iterator[str]:
    world_size = dist.get_world_size()
    local_scalars = [
        observation.addition_count,
        observation.received_squared_norm,
        observation.optimizer_fraction,
        observation.underflow,
    ]
    scalars = torch.tensor(local_scalars, dtype=torch.float64, device="cpu")
    total, squares, skip_counts, scalars = _sum_over_ranks(
        [observation.computed_gradient, observation.computed_squares, ~observation.should_compare_gradient, scalars],
        device,
    )
    addition_count, squared_norm, replica_count, underflow = scalars.tolist()
    expected, received = total / world_size, observation.received_gradient.double()
    # Each addition rounds a partial sum, and the errors add up as a random walk.
    random_walk_factor = 3 * (addition_count / world_size + world_size + 2) ** 0.5
    roundoff = max(observation.roundoff, _MIN_ROUNDOFF)
    tolerance = random_walk_factor * (roundoff * (expected.abs() + squares.sqrt() / world_size) + underflow)
    products = (expected.square(), expected * received, received.square(), tolerance.square())
    expected_square, product, received_square, tolerance_square = _sum_over_ranks(
        [_sum_rows(matrix, observation.optimizer_mask) for matrix in products], device
    )
    is_compared = skip_counts == 0
    if (is_wrong := is_compared & ~received_square.isfinite()).any():
        yield f"the optimizer received a non-finite gradient for {_describe_rows(sample, is_wrong)[1]}"
        return
    factor, norm = 1.0, (squared_norm / replica_count) ** 0.5
    # A sample does not determine the norm before clipping. Any common factor up to 1 is therefore accepted if the
    # clipped norm is at the limit, or if DeepSpeed's norm includes gradients that are not compared.
    is_clipped = max_norm > 0 and (norm >= max_norm * (1 - _CLIPPING_TOLERANCE) or not is_compared.all())
    if is_clipped and (is_measurable := is_compared & (expected_square > tolerance_square)).any():
        factor = min(1.0, float((product / expected_square)[is_measurable].median())) or 1.0
    error = received_square - 2 * factor * product + factor**2 * expected_square
    if (is_wrong := is_compared & ~(error <= factor**2 * tolerance_square * (4 if is_clipped else 1))).any():
        row, names = _describe_rows(sample, is_wrong)
        scale = factor * expected_square[row].sqrt()
        yield (
            f"the optimizer received a wrong gradient for {names}: its ratio to the gradient that autograd computed "
            f"is {received_square[row].sqrt() / scale:.3g}, and its relative error is {error[row].sqrt() / scale:.3g}"
        )
    elif max_norm > 0 and observation.is_norm_clipped and norm > max_norm * (1 + _CLIPPING_TOLERANCE):
        yield f"the optimizer received a gradient of norm {norm:.3g}, {norm / max_norm:.3g} times gradient_clipping"


def _compare_weights(sample: Sample, observation: Observation, is_applied: bool, device: torch.device) -> Iterator[str]:
    masters = [
        torch.where(observation.optimizer_mask, matrix, 0)
        for matrix in (observation.master_before, observation.master_after)
    ]
    replica_counts, before, after, magnitude = _sum_over_ranks(
        [observation.optimizer_mask, *masters, observation.computed_gradient.abs()], device
    )

    def count_differences(weights: Tensor, master_sum: Tensor) -> Tensor:
        master = master_sum / replica_counts
        tolerance = observation.weight_epsilon[:, None] * master.abs() + torch.finfo(torch.float16).tiny / 512
        return _sum_rows((weights - master).abs() > tolerance, observation.weight_mask & (replica_counts > 0))

    def count_changes(old: Tensor, new: Tensor, mask: Tensor) -> Tensor:
        return _sum_rows(~old.isclose(new, rtol=0, atol=0, equal_nan=True), mask)

    min_update = observation.learning_rates[:, None] * observation.received_gradient.abs().clamp(max=1)
    must_change = (
        min_update
        > _MIN_UPDATE_IN_ROUNDOFFS * observation.master_epsilon[:, None] * observation.master_before.abs() + 1e-20
    )
    lost_writes, stale_weights, weight_changes, master_changes, expected_changes = _sum_over_ranks(
        [
            count_differences(observation.weights_before, before) * observation.should_compare_start,
            count_differences(observation.weights_after, after),
            count_changes(observation.weights_before, observation.weights_after, observation.weight_mask),
            count_changes(observation.master_before, observation.master_after, observation.optimizer_mask),
            _sum_rows(must_change, observation.optimizer_mask),
        ],
        device,
    )
    (unfrozen_count,) = _sum_over_ranks([~observation.is_frozen], device)
    is_frozen = (unfrozen_count == 0) & (magnitude.sum(1) == 0)
    problems = {
        "the master weights of {} differed from the model before the step, so a write is lost": lost_writes > 0,
        "the model's values of {} differ from those that the optimizer computed": stale_weights > 0,
        "the step changed {}, which is frozen": is_frozen & (weight_changes > 0),
        "the step did not change {}, although it has a gradient and a learning rate": (
            (expected_changes > 0) & (master_changes == 0)
        ),
    }
    for message, is_wrong in (
        problems if is_applied else {"the step was skipped, but changed {}": weight_changes > 0}
    ).items():
        if is_wrong.any():
            yield message.format(_describe_rows(sample, is_wrong)[1])


def find_mismatches(
    sample: Sample, observation: Observation, *, max_norm: float, is_applied: bool, device: torch.device
) -> list[str]:
    """Return a description of each mismatch in the observed step.

    Call it on all ranks; all get the same result. `device` is the device of the process group's backend.
    """
    gradients = _compare_gradients(sample, observation, max_norm, device) if is_applied else ()
    return [*gradients, *_compare_weights(sample, observation, is_applied, device)]
