"""Estimates of one rank's device and host memory. docs/performance.md compares them with measured runs."""

from __future__ import annotations

from collections import Counter

from dscompat.config.common import SamplingSettings
from dscompat.config.vllm import VllmSettings, uses_server
from dscompat.models.runner.chunked_logits import CHUNK_TOKENS
from dscompat.parameters import has_master_copy
from dscompat.planning.plan import EnginePlan, Plan, count_bytes

_DEFAULT_SUB_GROUP_SIZE = 10**9  # the elements that a ZeRO-3 optimizer updates at a time


def _count_trainable_elements(engine: EnginePlan) -> int:
    return sum(param.numel() for param in engine.trainable_params)


def _estimate_optimizer_bytes(plan: Plan) -> float:
    """Return the bytes of one rank's optimizer state and fp32 master weights."""
    policy = plan.engines["policy"]
    state_bytes = plan.args._optimizer_state_bytes_per_parameter
    master_bytes = (
        4 if policy.offloads_optimizer or has_master_copy(policy.stage, is_fp32=plan.element_size == 4) else 0
    )
    return (state_bytes + master_bytes) * _count_trainable_elements(policy) / (plan.world_size if policy.stage else 1)


def _estimate_persistent_memory(plan: Plan) -> Counter[str]:
    """Return the bytes that stay allocated on the device between steps, by category."""
    usage: Counter[str] = Counter()
    for role, engine in plan.engines.items():
        category = "weights" if role == "policy" else "other models"
        usage[category] += engine.quantization_scale_bytes + count_bytes(engine.fetch_plan.residents)
        if engine.stage == 3 and not engine.offloads_weights:
            usage[category] += count_bytes(engine.params) // plan.world_size
    policy = plan.engines["policy"]
    if not policy.offloads_optimizer:
        usage["optimizer"] = int(_estimate_optimizer_bytes(plan))
        if policy.stage == 3:
            usage["gradients"] = count_bytes(policy.trainable_params) // plan.world_size
    if policy.stage == 3:
        usage["gradients"] += plan.element_size * policy.reduce_bucket_size
    args = plan.args
    if isinstance(args, VllmSettings) and args.use_vllm and not uses_server(args):
        is_sleep_enabled = args.vllm_enable_sleep_mode if args.sleep_level is None else args.sleep_level
        usage["vLLM"] = 0 if is_sleep_enabled else int(args.vllm_gpu_memory_utilization * plan.device_bytes)
    return usage


def _estimate_gathered_bytes(engine: EnginePlan, plan: Plan) -> int:
    """Return the peak bytes of the weights gathered for a pass. A gather needs a buffer as large as its result."""
    unit_bytes = [count_bytes(set(unit) - engine.fetch_plan.residents) for unit in engine.fetch_plan.units]
    if not any(unit_bytes):
        return 0
    return min(sum(unit_bytes), max(engine.fetch_plan.budget * plan.element_size, max(unit_bytes))) + max(unit_bytes)


def _estimate_layer_activation_bytes(engine: EnginePlan, plan: Plan) -> float:
    """Return the bytes per token that one layer saves for the backward pass.

    These are the norms' inputs in fp32, attention's inputs and output, and the MLP's four intermediate tensors.
    """
    size = engine.size
    is_full_tuning = size.trainable_layer_params > size.active_layer_params / 2
    element_count = (
        (4 if is_full_tuning else 2) * size.hidden_size + 3 * size.query_width + 2 * size.key_width + 4 * size.mlp_width
    )
    return 8 * size.hidden_size + plan.element_size * element_count


def _estimate_activation_bytes(plan: Plan) -> float:
    policy = plan.engines["policy"]
    size = policy.size
    layer_bytes = _estimate_layer_activation_bytes(policy, plan)
    backward_bytes = 2 * plan.element_size * (size.mlp_width + size.hidden_size)
    if plan.args.gradient_checkpointing:
        bytes_per_token = size.layer_count * plan.element_size * size.hidden_size + layer_bytes + backward_bytes
    else:
        bytes_per_token = size.layer_count * layer_bytes + backward_bytes
    return bytes_per_token * plan.micro_batch.token_count / plan.args.sequence_parallel_size


def _estimate_logit_bytes(plan: Plan) -> float:
    """Return the bytes of the fp32 logits, their softmax and its gradient, and any teacher divergence terms."""
    size = plan.engines["policy"].size
    token_count = min(plan.micro_batch.scored_token_count, CHUNK_TOKENS)
    copy_count = 11 if "teacher" in plan.models else 3
    return 4 * copy_count * token_count * size.vocab_size


def _estimate_temporary_gradient_bytes(plan: Plan) -> float:
    policy = plan.engines["policy"]
    total_bytes = count_bytes(policy.trainable_params)
    if policy.stage < 2:
        return total_bytes
    largest_bytes = max(param.nbytes for param in policy.trainable_params)
    if policy.stage == 3:  # a unit's gradients, and the buffer in which they are reduced
        return 2 * max(count_bytes(param for param in unit if param.requires_grad) for unit in policy.fetch_plan.units)
    bucket_bytes = min(total_bytes, plan.element_size * policy.reduce_bucket_size)
    return (0 if policy.offloads_optimizer else total_bytes / plan.world_size) + bucket_bytes + 2 * largest_bytes


def _estimate_training_memory(plan: Plan) -> dict[str, float]:
    usage = {
        "activations": _estimate_activation_bytes(plan),
        "logits": _estimate_logit_bytes(plan),
        "gradients": _estimate_temporary_gradient_bytes(plan),
    }
    usage["gathered weights"] = max(_estimate_gathered_bytes(engine, plan) for engine in plan.engines.values())
    if teacher := plan.engines.get("teacher"):  # its output layer is kept for the student's backward
        usage["logits"] += plan.element_size * teacher.size.hidden_size * teacher.size.vocab_size
    return usage


def _estimate_optimizer_step_memory(plan: Plan) -> dict[str, float]:
    """Return the temporary bytes of the optimizer step, which needs the gradients in fp32."""
    policy = plan.engines["policy"]
    if policy.offloads_optimizer:
        return {}
    local_element_count = _count_trainable_elements(policy) / (plan.world_size if policy.stage else 1)
    if policy.stage == 3:
        return {
            "gradients": 4 * min(local_element_count, policy.zero_config.get("sub_group_size", _DEFAULT_SUB_GROUP_SIZE))
        }
    return {
        "gradients": (plan.element_size + (4 if policy.stage or plan.element_size < 4 else 0)) * local_element_count
    }


def _estimate_generation_memory(plan: Plan) -> dict[str, float]:
    args = plan.args
    policy = plan.engines["policy"]
    if not plan.generation_batch_size or (isinstance(args, VllmSettings) and args.use_vllm):
        return {}
    gathered_bytes = _estimate_gathered_bytes(policy, plan)
    if isinstance(args, SamplingSettings) and args.ds3_gather_for_generation:
        gathered_bytes = count_bytes(set(policy.params) - policy.fetch_plan.residents)
    size = policy.size
    cache_bytes = (
        2
        * size.layer_count
        * size.key_width
        * plan.element_size
        * plan.generation_batch_size
        * plan.micro_batch.max_sequence_length
    )
    return {"gathered weights": gathered_bytes, "KV cache": cache_bytes}


def _estimate_loading_memory(plan: Plan) -> dict[str, float]:
    """Return the temporary bytes of loading. Each rank quantizes an entire model before it is sharded."""
    model_bytes = [count_bytes(engine.params) for role, engine in plan.engines.items() if plan.models[role].bits]
    return {"gathered weights": max(model_bytes, default=0)} if plan.engines["policy"].stage == 3 else {}


def estimate_device_memory(plan: Plan) -> dict[str, float]:
    """Return one rank's device memory in bytes, by category, in the phase with the highest total."""
    phases = (
        _estimate_training_memory(plan),
        _estimate_optimizer_step_memory(plan),
        _estimate_generation_memory(plan),
        _estimate_loading_memory(plan),
    )
    peak = max(phases, key=lambda phase: sum(phase.values()))
    usage: dict[str, float] = dict(_estimate_persistent_memory(plan))
    for category, byte_count in peak.items():
        usage[category] = usage.get(category, 0) + byte_count
    return {category: byte_count for category, byte_count in usage.items() if byte_count}


def estimate_host_memory(plan: Plan) -> dict[str, float]:
    """Return one rank's host memory in bytes, by category, excluding Python and its libraries.

    The shard of the model that is being saved is held by rank 0 only.
    """
    policy = plan.engines["policy"]
    args = plan.args
    local_element_count = _count_trainable_elements(policy) / (plan.world_size if policy.stage else 1)
    usage = {
        "offloaded weights": sum(
            count_bytes(engine.params) / plan.world_size for engine in plan.engines.values() if engine.offloads_weights
        )
    }
    if policy.offloads_optimizer:
        usage["offloaded optimizer"] = _estimate_optimizer_bytes(plan) + (4 + plan.element_size) * local_element_count
    if args.async_save and args.save_strategy != "no" and not args.save_only_model:
        usage["checkpoint copy"] = (4 + args._optimizer_state_bytes_per_parameter) * local_element_count
    largest_bytes = max(
        count_bytes(param for param in unit if param.requires_grad)
        for unit in policy.fetch_plan.units or [policy.trainable_params[:1]]
    )
    is_adapter = plan.models["policy"].lora is not None
    shard_bytes = (
        count_bytes(policy.trainable_params)
        if is_adapter
        else min(count_bytes(policy.params), max(args._max_shard_bytes, largest_bytes))
    )
    usage["model shard"] = 2 * shard_bytes
    return {category: byte_count for category, byte_count in usage.items() if byte_count}
