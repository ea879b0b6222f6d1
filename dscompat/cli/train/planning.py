"""The Plan of a job, from which a dry run estimates its costs."""

from __future__ import annotations

import math
from typing import Any

import peft
import torch

from dscompat.config.common import SamplingSettings, Settings
from dscompat.config.methods import GKDConfig
from dscompat.data.batching.packing import select_largest_batch
from dscompat.models.loading import model_class
from dscompat.models.loading.precision import get_default_precision, get_requested_precision
from dscompat.models.loading.source import ModelSource
from dscompat.planning.plan import MicroBatchSize, ModelPlan, Plan
from dscompat.trainers.method_spec import MethodSpec
from dscompat.trainers.setup.components import build_teacher_config
from dscompat.trainers.setup.datasets import Datasets, has_explicit_length_limit
from dscompat.trainers.setup.inputs import ModelInputs


def _get_quantization_bits(source: ModelSource) -> int | None:
    quantization = source.options.get("quantization_config") or getattr(source.config, "quantization_config", None)
    values = quantization if isinstance(quantization, dict) else source.options
    return next((bits for bits in (4, 8) if values.get(f"load_in_{bits}bit")), None)


def _plan_model(
    source: ModelSource,
    *,
    lora: peft.PeftConfig | None = None,
    zero: dict[str, Any] | None = None,
    is_classifier: bool = False,
) -> ModelPlan:
    class_name = "ImageTextToText" if model_class.is_image_text_source(source) else "CausalLM"
    if is_classifier and class_name == "CausalLM":
        class_name = "SequenceClassification"
    if source.adapter:
        lora = peft.PeftConfig.from_pretrained(source.adapter, **source.adapter_options)
        lora.inference_mode = False
    trust_remote_code = bool(source.options.get("trust_remote_code"))
    return ModelPlan(source.config, class_name, _get_quantization_bits(source), lora, zero, trust_remote_code)


def plan_models(inputs: ModelInputs, args: Settings, spec: MethodSpec, zero: dict[str, Any]) -> dict[str, ModelPlan]:
    models = {"policy": _plan_model(inputs.policy, lora=inputs.peft_config, is_classifier=spec.head == "classifier")}
    if inputs.reference:
        models["reference"] = _plan_model(inputs.reference)
    if inputs.teacher:
        models["teacher"] = _plan_model(inputs.teacher, zero=build_teacher_config(args, zero))
    reward_models = inputs.rewards.model_sources if inputs.rewards else {}
    return models | {role: _plan_model(source, is_classifier=True) for role, source in reward_models.items()}


def find_largest_micro_batch(datasets: Datasets, args: Settings, spec: MethodSpec) -> MicroBatchSize:
    """Return the micro-batch that the preflight runs. A stream's rows may all be as long as max_length allows."""
    samples = [datasets.train[index] for index in select_largest_batch(datasets.train.lengths, args)]
    count = len(samples) if args.packing else args.per_device_train_batch_size
    longest = (
        datasets.max_sample_length if datasets.is_streamed and has_explicit_length_limit(args) else samples[0].length
    )
    scale = longest / samples[0].length * count / len(samples)
    if spec.generates and isinstance(args, SamplingSettings):
        prompts = round(scale * sum(len(sample.prompt) for sample in samples))
        # GKD may train on the data's answers too.
        answers = max(
            count * args.max_completion_length, round(scale * sum(sample.token_count for sample in samples)) - prompts
        )
        return MicroBatchSize(prompts + answers, answers, longest + args.max_completion_length)
    tokens = sum(sample.token_count for sample in samples)
    if datasets.has_images or not args.padding_free:
        tokens = samples[0].length * sum(len(sample.completions) for sample in samples)
    scored = sum(sample.supervised_token_count for sample in samples)
    return MicroBatchSize(round(scale * tokens), round(scale * scored), longest)


def build_plan(
    inputs: ModelInputs, args: Settings, spec: MethodSpec, zero: dict[str, Any], ranks: int, micro_batch: MicroBatchSize
) -> Plan:
    models = plan_models(inputs, args, spec, zero)
    micro_batches = args.gradient_accumulation_steps * spec.batches_per_step
    rounds = math.ceil(micro_batches / 2)  # without gradients, twice the rows fit
    passes = dict.fromkeys(models, rounds)
    is_policy_the_reference = spec.needs_reference and "reference" not in models
    passes["policy"] = rounds * (is_policy_the_reference + (spec.mixes_rows or spec.head == "value"))
    if "teacher" in models:
        passes["teacher"] = micro_batches

    generated = math.ceil(micro_batches * args.per_device_train_batch_size / args.sequence_parallel_size)
    if isinstance(args, SamplingSettings):
        generated = min(generated, args.rollout_batch_size or generated)
    if not spec.generates or (isinstance(args, GKDConfig) and args.lmbda == 0):
        generated = 0
    updates = spec.batches_per_step * spec.passes_per_step
    default_precision = get_default_precision() if torch.cuda.is_available() else "bf16"  # a plan is for GPUs
    precision = get_requested_precision(args, inputs.policy) or default_precision
    return Plan(models, args, zero, precision, ranks, micro_batch, passes, updates, generated)
