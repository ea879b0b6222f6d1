"""Loading the models of a run, and building the components that its algorithm uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dscompat._support import deepspeed_config
from dscompat._support.errors import (
    ConfigError,
)
from dscompat._support.log import logger
from dscompat.config import deepspeed as zero_config
from dscompat.config.common import SamplingSettings, Settings
from dscompat.config.methods import GKDConfig, GRPOConfig, PPOConfig
from dscompat.config.vllm import VllmSettings
from dscompat.data.batching.loader import Sampler
from dscompat.data.batching.micro_batches import MicroBatcher
from dscompat.data.batching.packing import pack_rows
from dscompat.distributed.context import DistributedContext
from dscompat.models.builder import ModelBuilder
from dscompat.models.image_inputs import ImageInputs
from dscompat.models.loading import capabilities, model_class
from dscompat.models.loading.generation_config import add_stop_tokens
from dscompat.models.loading.precision import choose_precision
from dscompat.models.loading.source import ModelSource
from dscompat.models.reference import AdapterReference, Reference
from dscompat.models.runner.model_runner import ModelRunner
from dscompat.models.tuning import adapters
from dscompat.models.wrapper import ModelWrapper
from dscompat.optim.factory import build_optimizer, build_scheduler_factory
from dscompat.rollout.collector import RolloutCollector
from dscompat.rollout.generator_factory import GeneratorFactory
from dscompat.trainers.algorithms.base import Components
from dscompat.trainers.method_spec import MethodSpec
from dscompat.trainers.schedule import StepSchedule
from dscompat.trainers.setup.datasets import Datasets
from dscompat.trainers.setup.inputs import ModelInputs, get_generated_length
from dscompat.trainers.setup.stored_run import find_checkpoint, list_trained_names

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler


def _get_max_sequence_length(args: Settings, spec: MethodSpec, longest_sample: int) -> int:
    """Return the most tokens that a model will process in one sequence."""
    if spec.generates:
        return longest_sample + get_generated_length(args, spec)
    if spec.mixes_rows:
        return min(2 * longest_sample, spec.max_length or 2 * longest_sample)
    return longest_sample


def count_rows_per_step(args: Settings, spec: MethodSpec, dp_size: int) -> int:
    samples_per_update = args.per_device_train_batch_size * args.gradient_accumulation_steps * dp_size
    if samples_per_update % spec.completions_per_row:
        raise ConfigError(
            f"'num_generations' is {spec.completions_per_row}, but it must divide the {samples_per_update} "
            "completions of an update: per_device_train_batch_size x gradient_accumulation_steps x ranks."
        )
    return samples_per_update * spec.batches_per_step // spec.completions_per_row


def build_sampler(size: int, args: Settings, spec: MethodSpec, per_step: int) -> Sampler:
    multiple = 1
    if args.dataloader_drop_last:
        multiple = per_step if spec.generates else per_step // args.gradient_accumulation_steps
    if size < multiple:
        raise ConfigError(
            f"'dataloader_drop_last' would drop all {size} {'packs' if args.packing else 'rows'}, as a batch takes "
            f"{multiple}. Leave it out, or use smaller batches."
        )
    return Sampler(size, per_step, args._data_seed, shuffle=args.shuffle_dataset, multiple=multiple)


def _check_settings_for_images(args: Settings, inputs: ModelInputs) -> None:
    if args.sequence_parallel_size > 1:
        raise ConfigError("The rows have images, so 'sequence_parallel_size' must be 1.")
    if isinstance(args, SamplingSettings) and not args.ds3_gather_for_generation:
        raise ConfigError("The rows have images, so 'ds3_gather_for_generation' must be true.")
    if inputs.tools is not None:
        raise ConfigError("The rows have images, which episodes with tools or an environment cannot have.")


def build_packs(datasets: Datasets, args: Settings, spec: MethodSpec) -> list[list[int]] | None:
    """Return the sample indices of each pack. None without `packing`, and for a stream, which is packed per step."""
    if args._pack_length is None:
        return None
    is_distilling_data = isinstance(args, GKDConfig) and args.lmbda == 0 and not args.seq_kd
    if (spec.generates and not is_distilling_data) or datasets.has_images or not args.padding_free:
        raise ConfigError("'packing' needs rows of text with their answers, and padding_free. Leave it out.")
    return None if datasets.is_streamed else pack_rows(datasets.train.lengths, args._pack_length)


def check_models(inputs: ModelInputs, args: Settings, spec: MethodSpec, datasets: Datasets, world_size: int) -> int:
    """Check the models' configs against the run before the weights load, and return the longest sequence length."""
    if datasets.has_images:
        _check_settings_for_images(args, inputs)
    if inputs.rewards is not None:
        inputs.rewards.check_columns(datasets.train)
    longest = _get_max_sequence_length(args, spec, inputs.get_max_prompt_length(datasets.max_sample_length))
    sources = inputs.get_language_models().values()
    for source in sources:
        capabilities.check_length(source.name, source.config, longest)
    capabilities.check_sequence_parallel(args.sequence_parallel_size, world_size, sources, longest)
    if args.sequence_parallel_size > 1 and not args.padding_free:
        raise ConfigError("'sequence_parallel_size' above 1 needs 'padding_free'.")
    return longest


def create_model_builder(
    inputs: ModelInputs, args: Settings, zero: dict[str, Any], context: DistributedContext, longest: int
) -> ModelBuilder:
    checkpoint = find_checkpoint(args)
    return ModelBuilder(
        args,
        context,
        zero,
        precision=choose_precision(args, inputs.policy, checkpoint.precision if checkpoint else None),
        model_count=len(inputs.get_all_models()),
        max_sequence_length=longest,
        checkpoint_weight_names=list_trained_names(checkpoint),
    )


def build_components(
    inputs: ModelInputs,
    args: Settings,
    spec: MethodSpec,
    schedule: StepSchedule,
    builder: ModelBuilder,
    context: DistributedContext,
    datasets: Datasets,
) -> Components:
    def build_image_inputs(source: ModelSource) -> ImageInputs | None:
        return inputs.build_image_inputs(source, args) if datasets.has_images else None

    policy = _build_policy(inputs, args, spec, schedule, builder, build_image_inputs(inputs.policy))
    if args.packing and not policy.uses_packing:
        raise ConfigError(f"{inputs.policy.name} runs on padded batches, so 'packing' would only add padding. Drop it.")
    adapter = getattr(policy.wrapper.model, "active_peft_config", None)
    if adapter and adapter.peft_type != "LORA" and isinstance(args, VllmSettings) and args.use_vllm:
        raise ConfigError("vLLM can be given only a LoRA adapter. Use that, or set use_vllm: false.")
    add_stop_tokens(policy.wrapper.core, datasets.stops.token_ids)
    if args.eos_token is not None:
        policy.wrapper.text_config.eos_token_id = inputs.tokenizer.eos_token_id

    reference: Reference | None = None
    if inputs.reference is not None:
        wrapper = builder.load_model("reference", inputs.reference, images=build_image_inputs(inputs.reference))
        reference = builder.build_engine("reference", wrapper)
    elif spec.needs_reference:
        reference = AdapterReference(policy)

    teacher = None
    vocab_size = inputs.policy.config.get_text_config().vocab_size
    if inputs.teacher is not None:
        zero = build_teacher_config(args, builder.zero)
        wrapper = builder.load_model("teacher", inputs.teacher, zero=zero, images=build_image_inputs(inputs.teacher))
        teacher = builder.build_engine("teacher", wrapper, zero=zero)
        vocab_size = min(vocab_size, inputs.teacher.config.get_text_config().vocab_size)

    if inputs.rewards is not None:
        inputs.rewards.load_models(builder, context, *datasets.all)

    rollouts = teacher_rollouts = None
    if spec.generates:
        assert isinstance(args, PPOConfig | GRPOConfig | GKDConfig)
        generators = GeneratorFactory(args, context, inputs.tokenizer, datasets.stops, vocab_size)
        other_runners = [reference] if isinstance(reference, ModelRunner) else []
        generator = generators.build_policy_generator(policy, inputs.policy, other_runners, datasets.max_sample_length)
        rollouts = RolloutCollector(
            generator,
            policy.engine,
            context,
            max_tokens=args.max_completion_length,
            max_staleness=args.max_staleness,
            rewards=inputs.rewards,
            environment_factory=inputs.get_environment_factory(),
        )
        if teacher is not None:
            teacher_rollouts = RolloutCollector(
                generators.build_local_generator(teacher),
                teacher.engine,
                context,
                max_tokens=args.max_completion_length,
                stream=1,
            )

    return Components(
        context=context,
        batcher=MicroBatcher(args, context, policy.estimate_logits_cost()),
        policy=policy,
        reference=reference,
        teacher=teacher,
        rewards=inputs.rewards,
        rollouts=rollouts,
        teacher_rollouts=teacher_rollouts,
        vocab_size=vocab_size,
        max_length=spec.max_length,
    )


def build_teacher_config(args: Settings, policy_config: dict[str, Any]) -> dict[str, Any]:
    """Return the DeepSpeed config of GKD's teacher. The default is `policy_config`."""
    assert isinstance(args, GKDConfig)
    config = deepspeed_config.read_config(args.teacher_deepspeed or policy_config)
    if args.offload_teacher_model:
        config["zero_optimization"].update(stage=3, offload_param={"device": "cpu"})
    return config


def _build_policy(
    inputs: ModelInputs,
    args: Settings,
    spec: MethodSpec,
    schedule: StepSchedule,
    builder: ModelBuilder,
    images: ImageInputs | None,
) -> ModelRunner:
    custom = inputs.custom_optimizer
    zero, _ = plan_scheduler(args, builder.zero, schedule, [])  # validates the arguments before the model loads

    head = spec.head
    if head == "classifier" and model_class.needs_value_head_to_classify(inputs.policy):
        logger.warning(f"transformers has no classifier for {inputs.policy.name}, so a value head gives the reward.")
        head = "value"
    wrapper = builder.load_model(
        "policy",
        inputs.policy,
        head=head,
        peft_config=inputs.peft_config,
        images=images,
        new_token_ids=inputs.new_token_ids,
    )
    if head == "classifier":
        _prepare_classifier(wrapper, inputs)
    if spec.needs_reference and inputs.reference is None and inputs.policy.has_adapter:
        adapters.add_reference_adapter(wrapper.model)
    is_from_config = "optimizer" in zero and not any(custom)
    optimizer = None if is_from_config else build_optimizer(wrapper, args, custom, inputs.policy)
    rates = [group["lr"] for group in optimizer.param_groups if group["params"]] if optimizer else []
    zero, factory = plan_scheduler(args, builder.zero, schedule, rates)
    scheduler = custom.scheduler or factory
    return builder.build_engine("policy", wrapper, zero=zero, optimizer=optimizer, scheduler_factory=scheduler)


def plan_scheduler(
    args: Settings, zero: dict[str, Any], schedule: StepSchedule, group_rates: list[float]
) -> tuple[dict[str, Any], Callable[[Optimizer], LRScheduler] | None]:
    """Return the completed DeepSpeed config, and a scheduler factory unless that config has a scheduler."""
    updates, warmup_updates = schedule.count_scheduler_updates()
    zero = zero_config.resolve_auto_schedule(zero, args, updates, warmup_updates)
    if "scheduler" not in zero:
        return zero, build_scheduler_factory(args, updates, warmup_updates)
    zero_config.scale_scheduler_rates(zero["scheduler"], group_rates, args.learning_rate)
    return zero, None


def _prepare_classifier(wrapper: ModelWrapper, inputs: ModelInputs) -> None:
    if not wrapper.is_classifier or wrapper.config.num_labels != 1:
        raise ConfigError(f"{inputs.policy.name} must be a sequence classifier with num_labels=1, or a name.")
    tokenizer = inputs.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    wrapper.pad_token_id = tokenizer.pad_token_id
