"""The construction of a run's models and their engines."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from dscompat import initialize
from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.config import deepspeed as zero_config
from dscompat.config.common import Settings
from dscompat.distributed.context import DistributedContext
from dscompat.models.attention import backend_selection
from dscompat.models.image_inputs import ImageInputs
from dscompat.models.loading import capabilities, loader, model_class, ownership, quantization, vocabulary
from dscompat.models.loading.source import ModelSource
from dscompat.models.runner import liger, probe, router
from dscompat.models.runner.model_runner import ModelRunner
from dscompat.models.storage import base_fingerprint
from dscompat.models.storage.stored_checkpoint import get_base_weight_name
from dscompat.models.storage.weight_files import BASE_FINGERPRINT_FILE
from dscompat.models.tuning import adapters, freezing, fused_lora, lora_init, multimodal_components
from dscompat.models.wrapper import ModelWrapper
from dscompat.parameters import Fingerprint, compute_fingerprint, find_differing_weight

if TYPE_CHECKING:
    from peft import PeftConfig
    from torch.optim.lr_scheduler import LRScheduler
    from transformers import PreTrainedModel

HeadType = Literal["lm", "value", "classifier"]  # "value" adds a value head to the language model


def _check_base_fingerprint(source: ModelSource, weights: Fingerprint) -> None:
    """Raise if the base model of an adapter has changed. A base model with a different name is not compared."""
    if not (source.adapter and (path := source.find_file(BASE_FINGERPRINT_FILE))):
        return
    record = base_fingerprint.read_fingerprint(Path(path))
    names = sorted(record["weights"].keys() & weights.keys()) if record["base"] == source.repository.name else []
    expected, actual = ({name: fingerprint[name] for name in names} for fingerprint in (record["weights"], weights))
    if changed := find_differing_weight(expected, actual):
        raise base_fingerprint.build_mismatch_error(source.adapter, source.name, changed)


class ModelBuilder:
    """Loads each model of a run, builds its engine, and records the fingerprint of its weights by role."""

    def __init__(
        self,
        args: Settings,
        context: DistributedContext,
        zero: dict[str, Any],
        *,
        precision: str,
        model_count: int,
        max_sequence_length: int,
        checkpoint_weight_names: list[str],
    ) -> None:
        """Store the settings that all models of the run use.

        `checkpoint_weight_names` are the trained weights of a checkpoint that the run may resume from. They stay
        trainable by default.
        """
        self._checkpoint_weight_names = [get_base_weight_name(name) for name in checkpoint_weight_names]
        self.fingerprints: dict[str, Fingerprint] = {}
        self.base_fingerprint: Fingerprint = {}  # of the policy without its adapter
        self.ownership = ownership.Ownership()  # of the policy
        self.runners: list[ModelRunner] = []
        self._args = args
        self._context = context
        self.zero = zero
        self.precision = precision
        self._model_count = model_count
        self._max_sequence_length = max_sequence_length
        self._sources: dict[ModelWrapper, ModelSource] = {}

    def load_model(
        self,
        role: str,
        source: ModelSource,
        *,
        head: HeadType = "lm",
        peft_config: PeftConfig | None = None,
        zero: dict[str, Any] | None = None,
        images: ImageInputs | None = None,
        new_token_ids: Sequence[int] = (),
    ) -> ModelWrapper:
        """Load `source`, attach its adapter and head, and freeze the parameters that do not train.

        Call on all ranks, and pass the result to `build_engine`. Only the `role` "policy" is trainable.
        """
        args = self._args
        trainable = role == "policy"
        self._context.watchdog.begin_activity("start", f"loading the {role}")
        zero = zero_config.apply_precision(zero or self.zero, self.precision)
        head_seed = args.seed if trainable or source.adapter else None
        model, new_names = loader.load_pretrained(
            source, zero, self.precision, self._context.device, classifier=head == "classifier", head_seed=head_seed
        )
        is_quantized = quantization.prepare_layers(model, source.name)
        if trainable and is_quantized and peft_config is None and not source.has_adapter:
            raise ConfigError(
                f"{source.name} is quantized, so only an adapter can be trained. Set lora_rank or peft_config."
            )
        base_params = set(model.parameters())
        loaded = {name: param for name, param in model.named_parameters() if name not in new_names}
        base_names = [name for name, param in loaded.items() if param.is_floating_point()]
        if new_token_ids and peft_config is not None and not source.has_adapter:
            peft_config = vocabulary.add_trainable_tokens(peft_config, model, list(new_token_ids))

        task = "SEQ_CLS" if head == "classifier" else "CAUSAL_LM"
        list_frozen_names = (
            self._list_frozen_components(model, source, has_images=images is not None) if trainable else []
        )
        multimodal_components.freeze_components(model, list_frozen_names)
        model = adapters.attach_adapter(
            model, source, peft_config, trainable=trainable, task=task, seed=args.seed, frozen_modules=list_frozen_names
        )
        if peft_config is not None and not source.has_adapter:
            adapters.remove_unloadable_layers(model, self._checkpoint_weight_names)
            if init_method := lora_init.get_init_method(peft_config):
                lora_init.initialize_adapter(model, init_method, self._context.device)
                logger.info(
                    f"{init_method} does not modify the base model in dscompat, so the adapter has twice the "
                    f"rank: {2 * peft_config.r}."
                )
        if source.adapter:
            loaded |= {name: param for name, param in model.named_parameters() if param not in base_params}
        owner = ownership.claim_model(model)
        wrapper = ModelWrapper(model, value_head=head == "value")
        wrapper.images = images
        if trainable:
            freezing.freeze_parameters(wrapper, args)
        if new_token_ids and not vocabulary.has_trainable_embeddings(wrapper.core):
            raise ConfigError(
                "'new_special_tokens' requires trainable embeddings, but the input or output "
                "embeddings are frozen. Unfreeze them, or merge the adapter with `dscompat export` "
                "and train a new one."
            )
        if wrapper.v_head is not None and (path := loader.find_value_head_file(source)):
            loader.load_value_head(wrapper, path)
            loaded |= dict(wrapper.v_head.named_parameters("v_head"))
        self.fingerprints[role] = compute_fingerprint(loaded.items())
        base_weights = {get_base_weight_name(name): self.fingerprints[role][name] for name in base_names}
        _check_base_fingerprint(source, base_weights)
        if trainable:
            self.base_fingerprint, self.ownership = base_weights, owner

        if args.use_liger_kernel:
            loader.move_to_device(wrapper, self._context.device, self.precision)
            liger.apply_verified_kernels(
                wrapper, role, self._context.device, partial(self._context.all_gather, "Liger's check")
            )
        if args.padding_free:  # with padding_free=False, only the model's original code runs
            fused_lora.install_fused_forward(wrapper.checkpointable_layers)
        if args.disable_dropout:
            if getattr(peft_config, "lora_dropout", 0):
                logger.warning("'lora_dropout' has no effect unless disable_dropout is false.")
            wrapper.disable_dropout()
        is_checkpointed = any(getattr(layer, "gradient_checkpointing", False) for layer in wrapper.layers)
        if trainable and (args.gradient_checkpointing or is_checkpointed):
            wrapper.enable_gradient_checkpointing()
        self._sources[wrapper] = source
        return wrapper

    def _list_frozen_components(self, model: PreTrainedModel, source: ModelSource, *, has_images: bool) -> list[str]:
        if source.has_adapter:
            reason = "the adapter defines its target modules"
        elif not model_class.is_image_text_source(source):
            reason = "the model is text-only"
        else:
            return multimodal_components.list_frozen_names(
                model, self._args, self._checkpoint_weight_names, has_images=has_images
            )
        for notice in self._args._describe_unused(*multimodal_components.FREEZE_SETTINGS, because=reason):
            logger.warning(notice)
        return []

    def build_engine(
        self,
        role: str,
        wrapper: ModelWrapper,
        *,
        zero: dict[str, Any] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler_factory: LRScheduler | Callable[[torch.optim.Optimizer], LRScheduler] | None = None,
        sequence_parallel: bool = True,
    ) -> ModelRunner:
        """Probe a `wrapper` from `load_model`, select its attention backend and create its engine.

        Call on all ranks.
        """
        source = self._sources.pop(wrapper)
        sp_group = self._context.sp_group if sequence_parallel else None
        probe_result = self._run_probe(role, wrapper, source)
        backend = None
        if probe_result.padding_reason is None:
            device = self._context.device
            is_flex = source.attn_implementation == "flex_attention"  # the model is not loaded with it
            implementation = "flex_attention" if is_flex else wrapper.text_config._attn_implementation
            candidates = backend_selection.list_candidates(implementation, device)
            backend = backend_selection.select_backend(candidates, set(probe_result.attention_layers), device)
        elif sp_group is not None:
            raise ConfigError(f"'sequence_parallel_size' must be 1 for the {role}: {probe_result.padding_reason}.")
        elif self._args.padding_free and sequence_parallel:
            logger.warning(f"the {role} runs on padded batches, which is slower: {probe_result.padding_reason}.")
        router_loss = None
        if role == "policy":
            router_loss = router.build_router_loss(wrapper, self._args.router_aux_loss_coef, source.name)

        zero = zero_config.apply_precision(zero or self.zero, self.precision)
        offload = zero["zero_optimization"].get("offload_param") or {}
        is_offloaded = offload.get("device", "none") != "none"
        keep_resident = self._args.keep_weights_resident and (role == "policy" or not is_offloaded)
        if keep_resident:
            zero = zero_config.divide_live_parameter_budget(zero, self._model_count)
        with redirect_stdout(io.StringIO()):  # DeepSpeed prints its statistics
            engine = initialize(
                wrapper,
                zero,
                optimizer=optimizer,
                lr_scheduler=scheduler_factory,
                trainable=role == "policy",
                blocks=wrapper.list_blocks(),
                keep_resident=keep_resident,
                check="strict",
            )

        if role == "policy":
            engine.declare_uniform_backwards()  # a rank without images or rows runs a dummy sample
        self._register_progress_hooks(wrapper)
        if engine.zero_stage == 3:
            ownership.guard_sharded_weights(wrapper.model)
        if engine.zero_stage == 3 or sp_group is not None:  # its forward pass contains collectives
            self._register_forward_checks(role, wrapper)
        self.runners.append(ModelRunner(engine, probe_result, backend, sp_group=sp_group, router_loss=router_loss))
        return self.runners[-1]

    def _run_probe(self, role: str, wrapper: ModelWrapper, source: ModelSource) -> probe.ProbeResult:
        padding_reason = capabilities.get_packing_unsupported_reason(wrapper.config, self._max_sequence_length)
        if source.attn_implementation == "eager" and self._args.sequence_parallel_size > 1:
            logger.warning(
                f"eager attention has no effect on the {role}, because sequence parallelism needs packed rows."
            )
        elif source.attn_implementation == "eager":
            padding_reason = "attn_implementation is 'eager'"
        if wrapper.images is not None:
            padding_reason = "the rows have images"
        if not self._args.padding_free:
            padding_reason = "'padding_free' is false"
        device = self._context.device
        loader.move_to_device(wrapper, device, self.precision)
        probe_result = probe.probe_model(wrapper, source.name, device, padding_reason)
        if role == "teacher" and type(wrapper.head) is not nn.Linear:
            probe_result = replace(probe_result, logit_map=None, padding_reason="its output layer is wrapped")
        # Rounding may differ between devices, but all ranks must take the same code path.
        return self._context.broadcast("the probe result", probe_result)

    def _register_forward_checks(self, role: str, wrapper: ModelWrapper) -> None:
        context = self._context

        def check_forward(*_: object) -> None:
            if context.should_check_forwards:
                context.verify_pass(f"a forward of the {role}")

        wrapper.register_forward_pre_hook(check_forward, prepend=True)
        wrapper.model.register_forward_pre_hook(check_forward, prepend=True)

    def _register_progress_hooks(self, wrapper: ModelWrapper) -> None:
        """Notify the watchdog after each layer's forward and backward pass."""
        tick = self._context.watchdog.record_progress

        def report_progress(layer: nn.Module, inputs: object, output: object) -> None:
            tick()
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(tick)

        for layer in wrapper.layers:
            layer.register_forward_hook(report_progress)
