"""Building a run in the order that detects errors earliest: inputs, ranks, data, then weights."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from peft import PeftModel

from dscompat._support.errors import (
    CheckpointError,
    TrainingError,
)
from dscompat._support.log import logger
from dscompat._support.managed_directory import ManagedDirectory
from dscompat.checkpoints import NodeReplicas
from dscompat.config import deepspeed as zero_config
from dscompat.config.common import SamplingSettings, Settings
from dscompat.config.vllm import VllmSettings
from dscompat.data.batching.loader import BatchSource, DatasetBatches
from dscompat.data.batching.step import MAX_LOOKBACK
from dscompat.data.batching.stream_batches import StreamBatches
from dscompat.distributed.context import DistributedContext
from dscompat.distributed.shared_directory import find_replica_writers
from dscompat.distributed.watchdog import Watchdog, format_ranks
from dscompat.export import adapter_base
from dscompat.export.auxiliary_files import AuxiliaryFiles, list_unloaded_keys
from dscompat.export.model_metadata import build_model_metadata
from dscompat.models.storage import base_fingerprint
from dscompat.models.storage.weight_files import Repository, resolve_if_directory
from dscompat.trainers.method_spec import MethodSpec
from dscompat.trainers.output import directory_checks
from dscompat.trainers.reporting import loggers
from dscompat.trainers.schedule import StepSchedule, tracks_best_model
from dscompat.trainers.setup import fingerprint, rank_consistency
from dscompat.trainers.setup.components import (
    build_components,
    build_packs,
    build_sampler,
    check_models,
    count_rows_per_step,
    create_model_builder,
    plan_scheduler,
)
from dscompat.trainers.setup.dataset_sources import DatasetSources
from dscompat.trainers.setup.datasets import Datasets
from dscompat.trainers.setup.inputs import ModelInputs, list_settings_paths
from dscompat.trainers.setup.streaming import build_stream
from dscompat.trainers.setup.tools import adapt_to_environment
from dscompat.trainers.state import TrainerState

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Run:
    """The components of a run that are fixed after construction. `args` includes the DeepSpeed config's values."""

    def __init__(self, args: Settings, spec: MethodSpec, inputs: ModelInputs, sources: DatasetSources) -> None:
        self.args = args
        self.spec = spec = inputs.limit_to_context(spec, args)
        self._holds_lock = False
        self._is_generating = False

        # Nothing is written before the output directory is known not to overlap the inputs.
        self._inputs = inputs
        self._dataset_paths = sources.local_paths
        self.directory = ManagedDirectory(Path(args.output_dir))
        self.check_no_input_overlap(self.directory.path)
        directory_checks.check_writable(self.directory.path)
        loggers.check_packages_installed(args)

        self.watchdog = Watchdog(args.stall_seconds)
        with self.enable_watchdog():
            self.context = DistributedContext(self.watchdog, args.sequence_parallel_size, args.ddp_timeout)
            args, zero = zero_config.reconcile_deepspeed_config(args, self.context.world_size)
            self.args = args
            rank_consistency.check_same_setup(self.context, args, zero, inputs)
            self._writers: dict[Path, tuple[int, ...]] = {}
            self.replicas = self.get_replicas(self.directory.path)
            if spec.needs_rewards:
                inputs.resolve_rewards(args)
                self.check_no_input_overlap(self.directory.path)

            self.watchdog.begin_activity("start", "reading the data")
            self.rows_per_step = count_rows_per_step(args, spec, self.context.dp_size)
            if inputs.tools is not None and inputs.tools.environment_classes:
                spec, sources = adapt_to_environment(spec, sources, args, self.rows_per_step)
            self._read_data(spec, sources)
            rank_consistency.check_same_inputs(self.context, self.datasets, inputs)
            longest = check_models(inputs, args, spec, self.datasets, self.context.world_size)
            needs_stored_base = (
                inputs.policy.module is not None and inputs.has_adapter and not inputs.policy.has_adapter
            )
            self.base_directory = self._store_base(adapter_base.store_loaded_model) if needs_stored_base else None
            self.builder = create_model_builder(inputs, args, zero, self.context, longest)
            self.components = build_components(
                inputs, args, spec, self.schedule, self.builder, self.context, self.datasets
            )
            if inputs.has_adapter and inputs.policy.module is None:
                store = partial(adapter_base.store_named_model, weights=self.builder.base_fingerprint)
                self.base_directory = self._store_base(store)
        torch.manual_seed(args.seed + self.context.rank)

        model = self.components.policy.wrapper.model
        self.auxiliary_files = self._collect_auxiliary_files(model)
        self.model_description = build_model_metadata(
            model, inputs.policy, self.auxiliary_files, self.builder.precision
        )
        self._dataset_names = {
            "train": [source.name for source in sources.train],
            "eval": [source.name for source in sources.all_evaluation],
        }
        self.hub_datasets = [source.name for source in sources.train if source.local_path is None]
        self._fixed_fingerprints = {
            "data": fingerprint.compute_data_fingerprint(self.datasets.train, inputs.tokenizer),
            "evaluation_data": {name: dataset.compute_digest() for name, dataset in self.datasets.eval_sets.items()},
            "models": fingerprint.compute_model_fingerprints(inputs, self.builder),
            "adapter": fingerprint.compute_adapter_fingerprint(model),
            "uses_reference": spec.needs_reference,
        }

    def _store_base(self, store: Callable[..., Path | None]) -> Path | None:
        """Return the directory in output_dir to which `store` has written the adapter's base model, if it has."""
        directory = None
        with self.context.disable_timeout():
            with self.context.raise_on_all_ranks("Saving the adapter's base model"):
                if self.replicas.is_writer:
                    directory = store(self._inputs.policy, output_directory=self.directory.path)
            return self.context.broadcast("the base model's directory", directory)

    def _collect_auxiliary_files(self, model: PreTrainedModel | PeftModel) -> AuxiliaryFiles:
        """Collect the files that are saved with the weights, and set an adapter's base to the loaded model."""
        source, tokenizer_files = self._inputs.policy, self._inputs.tokenizer_files
        base = source.repository if source.has_name else None
        if not isinstance(model, PeftModel):
            return AuxiliaryFiles(tokenizer_files, base, list_unloaded_keys(base, model), None)
        if self.base_directory is not None:
            base = Repository(str(self.base_directory), source.options)
        elif hasattr(source.module, "peft_config") and (name := model.active_peft_config.base_model_name_or_path):
            base = Repository(resolve_if_directory(name), {"revision": model.active_peft_config.revision})
        if base is not None:
            model.active_peft_config.base_model_name_or_path = base.name
            model.active_peft_config.revision = None if Path(base.name).is_dir() else base.options["revision"]
        record = base_fingerprint.serialize_fingerprint(base.name if base else None, self.builder.base_fingerprint)
        return AuxiliaryFiles(tokenizer_files, base, [], record)

    def _read_data(self, spec: MethodSpec, sources: DatasetSources) -> None:
        args, context, inputs = self.args, self.context, self._inputs
        stream = build_stream(sources.train, args, spec)
        first_rows = None
        with context.disable_timeout():
            if stream is not None:
                with context.raise_on_all_ranks("Reading the data"):
                    first_rows = stream.read_first_rows() if context.is_main else None
                first_rows = context.broadcast("the first rows", first_rows)
            with context.raise_on_all_ranks("Reading the data"):
                datasets = Datasets(sources, inputs.tokenizer, spec, args, inputs.image_encoder, first_rows)
        self.datasets = datasets

        packs = build_packs(datasets, args, spec)
        if stream is None:
            sampler = build_sampler(len(packs or datasets.train), args, spec, self.rows_per_step)
            self.batches: BatchSource = DatasetBatches(datasets.train, sampler, context, packs)
            self.schedule = StepSchedule(args, spec, sampler)
            return
        self.batches = StreamBatches(
            stream,
            datasets.encode_streamed,
            context,
            datasets.report.log_if_changed,
            items_per_step=self.rows_per_step,
            pack_length=args._pack_length,
            lookback=MAX_LOOKBACK if spec.mixes_rows else 0,
            max_rewind_steps=(args.max_staleness if isinstance(args, VllmSettings) else 0) + 2,
        )
        self.schedule = StepSchedule(args, spec, None)

    def update_state(self, state: TrainerState) -> None:
        """Set the fields of `state` that follow from the schedule and the rank."""
        state.max_steps = self.schedule.step_count
        state.num_train_epochs = self.schedule.epoch_count
        state.train_batch_size = self.args.per_device_train_batch_size
        state.is_world_process_zero = self.context.is_main
        state.is_local_process_zero = os.environ.get("LOCAL_RANK", "0") == "0"
        for name in ("logging_steps", "save_steps", "eval_steps"):
            setattr(state, name, self.schedule.convert_to_steps(getattr(self.args, name) or self.args.logging_steps))

    def resume_schedule(self, state: dict[str, Any]) -> None:
        """Adjust the step count and the scheduler to the checkpoint `state`, once its data position is loaded."""
        rows_before = self.schedule.scheduled_rows
        scheduled_rows = state.get("scheduled_rows", state["settings"].get("rows per step"))
        self.schedule.resume_at(state["step"] + bool(state["open_step"]), scheduled_rows)
        if self.schedule.scheduled_rows != rows_before and self._inputs.custom_optimizer.scheduler is None:
            engine = self.components.policy.engine
            zero, factory = plan_scheduler(self.args, self.builder.zero, self.schedule, engine.initial_learning_rates)
            engine.rebuild_scheduler(zero.get("scheduler"), factory)

    def log_stream_totals(self) -> None:
        if isinstance(self.batches, StreamBatches):
            self.datasets.report.log_totals(self.batches.stats, "this run has read ")

    def get_replicas(self, directory: Path) -> NodeReplicas:
        """Return the ranks that write a copy of `directory`. Call it on all ranks."""
        if not self.args.save_on_each_node:
            return NodeReplicas()
        if directory not in self._writers:
            self._writers[directory] = tuple(find_replica_writers(self.context, directory))
        return NodeReplicas(self._writers[directory], self.context.get_checkpoint_group(self._writers[directory]))

    def check_shared_directory(self) -> None:
        """Check that all ranks see the same output directory, before the first save fails. Call it on all ranks."""
        args = self.args
        if args.save_on_each_node or args.save_only_model:
            return
        if isolated_ranks := find_replica_writers(self.context, self.directory.path)[1:]:
            problem = f"output_dir {self.directory.path} differs between rank 0 and {format_ranks(isolated_ranks)}"
            advice = "Put it on a file system that all nodes share, or set save_on_each_node: true."
            if args.save_strategy != "no" or tracks_best_model(args):
                raise CheckpointError(f"{problem}, so no checkpoint could be saved. {advice}")
            logger.warning(f"{problem}, so the run cannot save a checkpoint if it is stopped. {advice}")

    def compute_fingerprint(self) -> dict[str, Any]:
        """Return the fingerprints by which a resume checks that a checkpoint belongs to this run."""
        settings = fingerprint.compute_settings_fingerprint(self.args, self._inputs, self.builder, self.rows_per_step)
        return {**self._fixed_fingerprints, "settings": settings}

    def get_resolved_settings(self) -> dict[str, Any]:
        """Return the content of run_settings.json."""
        model = self.components.policy.wrapper.model
        lora = model.active_peft_config.to_dict() if hasattr(model, "peft_config") else None
        return {
            "models": {role: source.label for role, source in self._inputs.get_all_models().items()},
            "rewards": self._inputs.rewards.describe_rewards() if self._inputs.rewards else [],
            "datasets": self._dataset_names,
            "dialect": self.args._dialect or "dscompat",
            "settings": asdict(self.args),
            "lora": lora,
            "deepspeed": self.builder.zero,
            "precision": self.builder.precision,
            "world_size": self.context.world_size,
            "rows_per_step": self.rows_per_step,
            "steps": self.schedule.step_count,
        }

    def estimate_saved_bytes(self) -> tuple[int, int]:
        """Return the approximate sizes of a checkpoint and of the final model."""
        trained_count = self.components.policy.engine.num_parameters(trainable_only=True)
        metadata_bytes = sum(len(file) for files in self.model_description["files"].values() for file in files.values())
        checkpoint_bytes_per_weight = 4 + self.args._optimizer_state_bytes_per_parameter
        model_bytes_per_weight = 4 if self.builder.precision == "fp32" else 2
        return (
            checkpoint_bytes_per_weight * trained_count + metadata_bytes,
            model_bytes_per_weight * trained_count + metadata_bytes,
        )

    def is_output_directory(self, directory: str | os.PathLike[str] | None) -> bool:
        """Return whether `directory` is the run's output directory. None stands for it."""
        return not directory or Path(directory).expanduser().resolve() == self.directory.path.resolve()

    def check_no_input_overlap(self, directory: Path) -> None:
        directory_checks.check_no_input_overlap(
            directory, self._inputs.list_local_paths() + list_settings_paths(self.args), self._dataset_paths
        )

    @contextmanager
    def enable_generation(self) -> Iterator[None]:
        """Close the rollout generators when the outermost block exits, because their weights may then become stale."""
        if self._is_generating:
            yield
            return
        self._is_generating = True
        try:
            yield
        finally:
            self._is_generating = False
            for rollouts in (self.components.rollouts, self.components.teacher_rollouts):
                if rollouts is not None:
                    rollouts.close()

    @contextmanager
    def enable_watchdog(self) -> Iterator[None]:
        """Report stalls within the block, and replace an out-of-memory traceback by advice."""
        with self.watchdog.monitor_run():
            try:
                yield
            except (MemoryError, RuntimeError) as error:
                patterns = ("out of memory", "can't allocate memory")
                if isinstance(error, MemoryError) or any(pattern in str(error) for pattern in patterns):
                    raise self._make_out_of_memory_error() from None
                raise

    @contextmanager
    def lock_directory(self, directory: Path) -> Iterator[None]:
        """Keep other runs from writing to `directory` within the block. Call it on all ranks."""
        is_output_directory = self.is_output_directory(directory)
        if is_output_directory and self._holds_lock:
            yield
            return
        replicas = self.get_replicas(directory)
        with ExitStack() as stack:
            with self.context.raise_on_all_ranks(f"Locking {directory}"):
                if replicas.is_writer:
                    stack.enter_context(directory_checks.lock_directory(directory))
            if is_output_directory:
                self._holds_lock = True
                stack.callback(setattr, self, "_holds_lock", False)
            yield

    def _make_out_of_memory_error(self) -> TrainingError:
        settings = ["per_device_train_batch_size (raising gradient_accumulation_steps)", "max_length"]
        if isinstance(self.args, SamplingSettings):
            settings += ["max_completion_length", "rollout_batch_size"]
        gather_advice = (
            "ds3_gather_for_generation: false, "
            if isinstance(self.args, SamplingSettings) and self.args.ds3_gather_for_generation
            else ""
        )
        return TrainingError(
            f"Out of memory at {self.watchdog.location}. Lower {', '.join(settings)}, per_device_eval_batch_size or "
            f"the DeepSpeed config's stage3_max_live_parameters; or use {gather_advice}gradient_checkpointing, "
            "sequence_parallel_size, or zero3_offload. `dscompat train --dry-run` estimates what each would save."
        )
