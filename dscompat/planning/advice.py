"""The memory report of a dry run, with suggested setting changes and the estimated memory after each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import peft

from dscompat._support import deepspeed_config
from dscompat.config.fields import replace_defaults
from dscompat.models.loading.capabilities import get_head_count
from dscompat.planning import traffic
from dscompat.planning.memory import estimate_device_memory, estimate_host_memory
from dscompat.planning.plan import MicroBatchSize, Plan

GIB = 2**30
_USABLE_MEMORY_FRACTION = 0.9  # the rest is for CUDA, NCCL and allocator fragmentation
# Returns the description of a setting change and the changed plan, or None if the change does not apply.
_PlanChange = Callable[[Plan], tuple[str, Plan] | None]


def _replace_args(plan: Plan, **values: object) -> Plan:
    return replace(plan, args=replace_defaults(plan.args, **values))


def _divide_micro_batch(plan: Plan, factor: int) -> Plan:
    token_count, scored_token_count, max_length = plan.micro_batch
    return replace(
        plan,
        micro_batch=MicroBatchSize(max(token_count // factor, max_length), scored_token_count // factor, max_length),
    )


def _use_stage_3(plan: Plan) -> tuple[str, Plan] | None:
    if plan.engines["policy"].stage == 3 or plan.world_size == 1:
        return None
    return "deepspeed: zero3", replace(plan, deepspeed_config=deepspeed_config.read_config("zero3"))


def _enable_gradient_checkpointing(plan: Plan) -> tuple[str, Plan] | None:
    return "gradient_checkpointing: true", _replace_args(plan, gradient_checkpointing=True)


def _reduce_batch_size(plan: Plan) -> tuple[str, Plan] | None:
    size = plan.args.per_device_train_batch_size
    accumulation_steps = size * plan.args.gradient_accumulation_steps
    plan = _replace_args(plan, per_device_train_batch_size=1, gradient_accumulation_steps=accumulation_steps)
    description = f"per_device_train_batch_size: 1, gradient_accumulation_steps: {accumulation_steps}"
    return description, _divide_micro_batch(plan, size)


def _reduce_rollout_batch_size(plan: Plan) -> tuple[str, Plan] | None:
    size = plan.generation_batch_size // 4
    return (f"rollout_batch_size: {size}", replace(plan, generation_batch_size=size)) if size else None


def _disable_generation_gather(plan: Plan) -> tuple[str, Plan] | None:
    if not plan.generation_batch_size:
        return None
    return "ds3_gather_for_generation: false, or use_vllm", _replace_args(plan, ds3_gather_for_generation=False)


def _double_sequence_parallel_size(plan: Plan) -> tuple[str, Plan] | None:
    size = 2 * plan.args.sequence_parallel_size
    head_count = get_head_count(plan.models["policy"].config) or 1
    if plan.world_size % size or head_count % size:
        return None
    return f"sequence_parallel_size: {size}", _replace_args(plan, sequence_parallel_size=size)


def _enable_offload(plan: Plan) -> tuple[str, Plan] | None:
    return "deepspeed: zero3_offload", replace(plan, deepspeed_config=deepspeed_config.read_config("zero3_offload"))


def _enable_lora(plan: Plan) -> tuple[str, Plan] | None:
    policy = plan.models["policy"]
    if policy.lora is not None:
        return None
    models = {role: model for role, model in plan.models.items() if role != "reference"}
    models["policy"] = replace(policy, lora=peft.LoraConfig(r=16, target_modules="all-linear"))
    return "lora_rank: 16", replace(plan, models=models, inference_pass_counts={})


def _enable_4bit_quantization(plan: Plan) -> tuple[str, Plan] | None:
    policy = plan.models["policy"]
    if policy.lora is None:
        return None
    return "load_in_4bit: true", replace(plan, models=plan.models | {"policy": replace(policy, bits=4)})


def _double_world_size(plan: Plan) -> tuple[str, Plan] | None:
    return f"{2 * plan.world_size} GPUs", replace(plan, world_size=2 * plan.world_size)


# Changes that affect neither the result nor the speed come first.
_CHANGES: tuple[_PlanChange, ...] = (
    _use_stage_3,
    _reduce_batch_size,
    _enable_gradient_checkpointing,
    _reduce_rollout_batch_size,
    _double_sequence_parallel_size,
    _disable_generation_gather,
    _enable_offload,
    _enable_lora,
    _enable_4bit_quantization,
    _double_world_size,
)


def _estimate_total_bytes(plan: Plan) -> float:
    return sum(estimate_device_memory(plan).values())


def _format_usage(usage: dict[str, float]) -> str:
    ordered = sorted(usage.items(), key=lambda item: -item[1])
    details = ", ".join(f"{name} {size / GIB:.3g}" for name, size in ordered if size > ordered[0][1] / 100)
    return f"{sum(usage.values()) / GIB:.3g} GiB ({details})"


def _suggest_memory_reductions(plan: Plan, usable_bytes: float) -> list[str]:
    """Return one line per change until the plan needs at most `usable_bytes`. The changes are cumulative."""
    lines: list[str] = []
    remaining_changes = list(_CHANGES)
    while (total_bytes := _estimate_total_bytes(plan)) > usable_bytes:
        for change in remaining_changes:
            result = change(plan)
            if result and _estimate_total_bytes(result[1]) < 0.97 * total_bytes:
                break
        else:
            return [*lines, "  This is not sufficient. Reduce max_length, or use more GPUs or a smaller model."]
        description, plan = result
        remaining_changes.remove(change)
        lines.append(f"  {description} -> {_estimate_total_bytes(plan) / GIB:.3g} GiB")
    return lines


def format_cost_report(plan: Plan) -> list[str]:
    """Return the lines of the cost report, with suggested changes if the run does not fit in `plan.device_bytes`."""
    gathers, reductions = traffic.estimate_gathers(plan), traffic.estimate_reductions(plan)
    lines = [
        f"Estimated memory per GPU at world size {plan.world_size}: {_format_usage(estimate_device_memory(plan))}.",
        f"The estimate is for a micro-batch of {plan.micro_batch.token_count:,} tokens, the largest of the run.",
        f"Estimated host memory per rank: {_format_usage(estimate_host_memory(plan))}.",
    ]
    if plan.world_size > 1:
        received_gib = traffic.estimate_received_bytes(plan) / GIB
        call_count = gathers.call_count + reductions.call_count
        lines.append(f"A step has {call_count:,} collectives, in which each rank receives {received_gib:.3g} GiB.")
    usable_bytes = _USABLE_MEMORY_FRACTION * plan.device_bytes
    reserved_fraction = 1 - _USABLE_MEMORY_FRACTION
    gpu = f"a GPU of {plan.device_bytes / GIB:.3g} GiB (gpu_memory), with {reserved_fraction:.0%} reserved for CUDA"
    if _estimate_total_bytes(plan) <= usable_bytes:
        return [*lines, f"It fits {gpu}."]
    lines.append(f"It does not fit {gpu}. Make these changes together:")
    return lines + _suggest_memory_reductions(plan, usable_bytes)
