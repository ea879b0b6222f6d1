"""Showing what a job would do, without loading any weights."""

from __future__ import annotations

import math
import os
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import yaml

from dscompat._support import deepspeed_config
from dscompat._support.errors import (
    ConfigError,
)
from dscompat._support.json_values import convert_to_json
from dscompat._support.safe_text import REDACTED, escape_control_characters, get_first_line
from dscompat.cli.train import planning
from dscompat.cli.train.execute import (
    build_peft_config,
    check_trainable,
    get_job_model,
    get_trainer_class,
    list_job_sources,
)
from dscompat.config import deepspeed
from dscompat.config.common import Settings
from dscompat.config.methods import GKDConfig, GRPOConfig
from dscompat.data.sample import Completion
from dscompat.export.lazy_model import build_meta_model
from dscompat.models.loading.loader import silence_transformers
from dscompat.models.tuning import adapters, freezing, lora_init
from dscompat.models.wrapper import ModelWrapper
from dscompat.optim import factory
from dscompat.planning import advice
from dscompat.planning.plan import Plan
from dscompat.recipes.core.job import Job, ensure_list
from dscompat.shims import config_keys
from dscompat.trainers.algorithms import generation_batch, overlong
from dscompat.trainers.output.checkpoint_index import list_checkpoint_paths
from dscompat.trainers.reporting import loggers
from dscompat.trainers.schedule import StepSchedule
from dscompat.trainers.setup import components
from dscompat.trainers.setup.dataset_sources import parse_datasets
from dscompat.trainers.setup.datasets import Datasets
from dscompat.trainers.setup.inputs import AuxiliaryInputs, ModelInputs
from dscompat.trainers.setup.stored_run import apply_stored_defaults
from dscompat.trainers.setup.streaming import build_stream
from dscompat.trainers.setup.tools import adapt_to_environment
from dscompat.trainers.state import TrainerState

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DEFAULT_GPU_GIB = 80


def _mark_supervised_text(completion: Completion, tokenizer: PreTrainedTokenizerBase) -> str:
    text = ""
    for is_supervised, run in groupby(zip(completion.ids, completion.mask, strict=True), lambda pair: pair[1]):
        decoded = tokenizer.decode([token for token, _ in run])
        text += f"[[{decoded}]]" if is_supervised else decoded
    return text


def _check_deepspeed(
    source: str | os.PathLike[str] | dict[str, Any] | None, config: dict[str, Any], ranks: int
) -> None:
    # A preset is valid, so DeepSpeed need not be imported.
    if source is None or (isinstance(source, str) and source in deepspeed_config.PRESETS):
        return
    with deepspeed_config.add_error_context(source):
        config_keys.adapt_config(deepspeed_config.resolve_config(config, world_size=ranks))


def _check_resume(args: Settings) -> None:
    request = args.resume_from_checkpoint
    if request is True and not list_checkpoint_paths(Path(args.output_dir)):
        raise ConfigError(f"{args.output_dir} holds no checkpoint to resume from.")
    if isinstance(request, str) and not os.path.isdir(request):
        raise ConfigError(f"'resume_from_checkpoint' is {request}, which is not a directory.")


class DryRun:
    """Runs the checks that precede a run's weight loading, and those that are possible on the meta device."""

    def __init__(self, job: Job, args: Settings, ranks: int) -> None:
        source = args.deepspeed
        args, self._zero = deepspeed.reconcile_deepspeed_config(apply_stored_defaults(args), ranks)
        self._job = job
        self._args = args
        self._ranks = ranks
        _check_deepspeed(source, self._zero, ranks)
        if isinstance(args, GKDConfig) and (teacher_source := args.teacher_deepspeed):
            _check_deepspeed(teacher_source, deepspeed_config.read_config(teacher_source), ranks)
        _check_resume(args)
        loggers.check_packages_installed(args)
        check_trainable(job, args)

        rewards = ensure_list(job.reward)
        with generation_batch.override_world_size(ranks):
            if isinstance(args, GRPOConfig):
                rewards = overlong.resolve_overlong_reward(rewards, args)
                generation_batch.check_rollout_size(args)
            self._spec = get_trainer_class(job)._get_algorithm_class(args).get_spec(args)
        auxiliary = AuxiliaryInputs(
            job.reference, job.teacher_model, rewards, ensure_list(job.tools), job.environment_factory
        )
        self._inputs = ModelInputs(
            get_job_model(job),
            auxiliary,
            args,
            self._spec,
            TrainerState(),
            processing_class=None,
            peft_config=build_peft_config(job, args),
            quantization_config=None,
            custom_optimizer=factory.CustomOptimizer(),
        )
        self._spec = self._inputs.limit_to_context(self._spec, args)
        if self._spec.needs_rewards:
            self._inputs.resolve_rewards(args)
        self._rows_per_step = components.count_rows_per_step(
            args, self._spec, max(1, ranks // args.sequence_parallel_size)
        )
        self._read_data()
        components.check_models(self._inputs, args, self._spec, self._datasets, ranks)
        if "scheduler" not in self._zero:
            factory.build_scheduler_factory(args, *self._schedule.count_scheduler_updates())
        self._check_trained_parameters()

    def _read_data(self) -> None:
        job, args, inputs = self._job, self._args, self._inputs
        train = list_job_sources(job.dataset, job, "train")
        self._sources = sources = parse_datasets(train, list_job_sources(job.eval_dataset, job, "test"), args)
        if job.environment_factory:
            self._spec, sources = adapt_to_environment(self._spec, sources, args, self._rows_per_step)
        stream = build_stream(sources.train, args, self._spec)
        first_rows = stream.read_first_rows() if stream else None
        self._datasets = Datasets(sources, inputs.tokenizer, self._spec, args, inputs.image_encoder, first_rows)
        size = len(components.build_packs(self._datasets, args, self._spec) or self._datasets.train)
        sampler = components.build_sampler(size, args, self._spec, self._rows_per_step)
        self._schedule = StepSchedule(args, self._spec, None if stream else sampler)

    def _check_trained_parameters(self) -> None:
        args, source = self._args, self._inputs.policy
        if source.adapter:
            return
        plan = planning.plan_models(self._inputs, args, self._spec, self._zero)["policy"]
        if plan.bits and plan.lora is None:
            raise ConfigError(f"{source.name} is quantized, so only an adapter can train. Give lora_rank.")
        if plan.bits and (init_method := lora_init.get_init_method(plan.lora)):
            raise ConfigError(f"{init_method} needs unquantized linear layers, and {source.name} is quantized.")
        with silence_transformers(), torch.device("meta"):
            try:
                model = build_meta_model(plan.config, plan.class_name, plan.trust_remote_code)
            except Exception:  # remote code may not build on the meta device
                return
            if plan.lora is not None:
                adapters.check_targets(model, plan.lora, source)
                return
            wrapper = ModelWrapper(model)
        freezing.freeze_parameters(wrapper, args)
        factory.build_optimizer(wrapper, args, factory.CustomOptimizer(), source)

    def show(self) -> None:
        example = self._format_example()
        print(self._format_settings())
        print(
            escape_control_characters(
                "".join(f"# {line}\n" for line in [self._describe_steps(), *self._describe_costs()])
            )
        )
        print(escape_control_characters(example), end="")

    def _describe_steps(self) -> str:
        args, spec = self._args, self._spec
        factors = (
            args.per_device_train_batch_size,
            args.gradient_accumulation_steps,
            max(1, self._ranks // args.sequence_parallel_size),
        )
        unit = "packs" if args.packing else "completions" if spec.needs_rewards else "rows"
        updates = spec.batches_per_step * spec.passes_per_step
        steps = f"{self._schedule.step_count:,} steps" + (
            f", each with {updates} optimizer steps" if updates > 1 else ""
        )
        parts = "{} in a micro-batch x {} accumulated x {} ranks".format(*factors)
        return f"The run has {steps}. The global batch is {math.prod(factors):,} {unit}: {parts}."

    def plan(self) -> Plan:
        job, args = self._job, self._args
        micro_batch = planning.find_largest_micro_batch(self._datasets, args, self._spec)
        plan = planning.build_plan(self._inputs, args, self._spec, self._zero, self._ranks, micro_batch)
        device_bytes = int((job.gpu_memory or _DEFAULT_GPU_GIB) * advice.GIB)
        if job.gpu_memory is None and torch.cuda.is_available():
            device_bytes = torch.cuda.get_device_properties(0).total_memory
        return replace(plan, device_bytes=device_bytes)

    def _format_settings(self) -> str:
        settings = {
            **asdict(self._job),
            "dataset": [source.name for source in self._sources.train],
            "eval_dataset": [source.name for source in self._sources.all_evaluation],
            "env": dict.fromkeys(self._job.env or (), REDACTED) or None,
            "nproc": self._ranks,
            **asdict(self._args),
            "deepspeed": self._zero,
        }
        shown = {key: value for key, value in convert_to_json(settings).items() if value not in (None, [])}
        return str(yaml.safe_dump(shown, sort_keys=False))

    def _describe_costs(self) -> list[str]:
        try:
            return advice.format_cost_report(self.plan())
        except Exception as error:  # remote code may not build on the meta device, and the other output is still useful
            return [f"The memory cannot be estimated: {get_first_line(error)}"]

    def _format_example(self) -> str:
        tokenizer, tools = self._inputs.tokenizer, self._inputs.tools
        sample = self._datasets.train[0]
        if tools is not None:
            sample = replace(sample, prompt=tools.create_environment().reset(sample)())
        text = f"# The first example ({sample.source}). Supervised tokens are between [[ and ]].\n"
        for completion in sample.completions or (Completion([], []),):
            text += f"{tokenizer.decode(sample.prompt)}{_mark_supervised_text(completion, tokenizer)}\n\n"
        return text
