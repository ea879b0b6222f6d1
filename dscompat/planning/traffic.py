"""Estimates of the weight and gradient collectives in one step, and of the bytes that each rank receives."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dscompat.planning.plan import EnginePlan, Plan, count_bytes

if TYPE_CHECKING:
    from torch import nn

_RESIDENT_BUCKET_SIZE = 2**24  # in elements


class Traffic(NamedTuple):
    """A count of collectives, and the size of their full tensors. A rank receives all but its local shard."""

    call_count: int
    byte_count: int


def _compute_traffic(repeat_count: int, units: Sequence[Collection[nn.Parameter]]) -> Traffic:
    """Return the traffic of `repeat_count` collectives for each of `units`."""
    return Traffic(repeat_count * len(units), repeat_count * sum(map(count_bytes, units)))


def _sum_traffic(parts: list[Traffic]) -> Traffic:
    return Traffic(sum(part.call_count for part in parts), sum(part.byte_count for part in parts))


def _split_into_buckets(params: list[nn.Parameter], bucket_size: int) -> list[list[nn.Parameter]]:
    buckets: list[list[nn.Parameter]] = []
    remaining_size = 0
    for param in params:
        if param.numel() > remaining_size:
            buckets.append([])
            remaining_size = bucket_size
        buckets[-1].append(param)
        remaining_size -= param.numel()
    return buckets


def _list_nonresident_units(engine: EnginePlan) -> list[set[nn.Parameter]]:
    return [params for unit in engine.fetch_plan.units if (params := set(unit) - engine.fetch_plan.residents)]


def _list_backward_units(policy: EnginePlan) -> list[set[nn.Parameter]]:
    """Return the units that the backward pass gathers.

    It needs no frozen embedding or output layer, and the last weights of the forward pass are still gathered.
    """
    layer_params = {param for layer in policy.wrapper.layers for param in layer.parameters()}
    units = []
    distance = 0
    for unit in reversed(_list_nonresident_units(policy)):
        is_needed = any(param.requires_grad or param in layer_params for param in unit)
        if is_needed and distance >= policy.fetch_plan.reuse_distance:
            units.append(unit)
        distance += (1 + is_needed) * sum(param.numel() for param in unit)
    return units


def estimate_gathers(plan: Plan) -> Traffic:
    """Return the weight all-gathers of one step."""
    policy = plan.engines["policy"]
    micro_batch_count = plan.updates_per_step * plan.args.gradient_accumulation_steps
    if policy.stage < 3:
        parts = [_compute_traffic(plan.updates_per_step if policy.stage else 0, [policy.trainable_params])]
    else:
        trainable_residents = [param for param in policy.trainable_params if param in policy.fetch_plan.residents]
        parts = [
            _compute_traffic(micro_batch_count, _list_nonresident_units(policy) + _list_backward_units(policy)),
            _compute_traffic(plan.updates_per_step, _split_into_buckets(trainable_residents, _RESIDENT_BUCKET_SIZE)),
        ]
        if plan.generation_batch_size:
            parts.append(_compute_traffic(1, [[param] for unit in _list_nonresident_units(policy) for param in unit]))
    parts += [
        _compute_traffic(count, _list_nonresident_units(plan.engines[role]))
        for role, count in plan.inference_pass_counts.items()
    ]
    return _sum_traffic(parts)


def estimate_reductions(plan: Plan) -> Traffic:
    """Return the gradient reductions of one step."""
    policy = plan.engines["policy"]
    round_count = plan.updates_per_step * (plan.args.gradient_accumulation_steps if policy.stage > 1 else 1)
    return _compute_traffic(round_count, _split_into_buckets(policy.trainable_params[::-1], policy.reduce_bucket_size))


def estimate_received_bytes(plan: Plan) -> float:
    """Return the bytes that a rank receives per step. Below stage 3, the all-reduce transfers gradients twice."""
    reduction_factor = 2 if plan.engines["policy"].stage < 3 else 1
    return (
        (estimate_gathers(plan).byte_count + reduction_factor * estimate_reductions(plan).byte_count)
        * (plan.world_size - 1)
        / plan.world_size
    )
