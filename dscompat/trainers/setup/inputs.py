"""A trainer's model arguments, resolved and checked as far as is possible without loading weights."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dscompat._support.errors import (
    ConfigError,
)
from dscompat._support.log import logger
from dscompat.config import rope as rope_config
from dscompat.config.common import ReferenceModelSettings, SamplingSettings, Settings
from dscompat.config.fields import was_given
from dscompat.config.methods import GKDConfig, GRPOConfig, PPOConfig
from dscompat.config.vllm import VllmSettings
from dscompat.data.tokenization.encoder import Encoder
from dscompat.export.resolution import ModelArgument, resolve_auxiliary_model, resolve_model
from dscompat.models.image_inputs import ImageInputs
from dscompat.models.loading import capabilities, rope, vocabulary
from dscompat.models.loading.processor import Processor, TokenizerFiles
from dscompat.models.loading.source import ModelSource, check_same_vocabulary
from dscompat.models.tuning import adapters
from dscompat.optim import factory
from dscompat.rewards.manager import RewardManager
from dscompat.rollout.environment import Environment, SingleTurn
from dscompat.trainers.method_spec import MethodSpec
from dscompat.trainers.setup.datasets import load_tokenizer
from dscompat.trainers.setup.stored_run import apply_stored_class
from dscompat.trainers.setup.tools import ToolInputs
from dscompat.trainers.state import TrainerState

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import BitsAndBytesConfig, PreTrainedTokenizerBase, ProcessorMixin


@dataclass(frozen=True)
class AuxiliaryInputs:
    """The constructor arguments that only some trainers take."""

    reference: ModelArgument | None = None
    teacher: ModelArgument | None = None
    rewards: Sequence[object] = ()
    tools: object = None
    environment_factory: object = None
    reward_tokenizers: Sequence[PreTrainedTokenizerBase] = ()


class ModelInputs:
    """The tokenizer, the rewards, and the source of each model that the run will load."""

    def __init__(
        self,
        model: ModelArgument,
        auxiliary: AuxiliaryInputs,
        args: Settings,
        spec: MethodSpec,
        state: TrainerState,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None,
        peft_config: PeftConfig | None,
        quantization_config: BitsAndBytesConfig | None,
        custom_optimizer: factory.CustomOptimizer,
    ) -> None:
        options = args.model_init_kwargs
        self.policy = apply_stored_class(_apply_quantization(resolve_model(model, options), quantization_config), args)
        self.tokenizer = load_tokenizer(self.policy, processing_class, args)
        self.has_adapter = peft_config is not None or self.policy.has_adapter
        self.policy = self._apply_overrides(self.policy, args, spec)
        self.new_token_ids = self._list_new_token_ids(args, processing_class)
        self._processor = Processor(self.policy, processing_class)
        self.image_encoder = self._processor.build_image_encoder(args)
        self.tokenizer_files = TokenizerFiles(self.tokenizer, self._processor)
        self.peft_config = peft_config
        self.custom_optimizer = custom_optimizer
        factory.check_optimizer(args, custom_optimizer, self.policy, has_new_adapter=peft_config is not None)
        if peft_config is not None:
            adapters.check_peft_config(peft_config, is_new=True)

        self.reference: ModelSource | None = None
        if spec.needs_reference:
            self.reference = _resolve_reference(
                auxiliary.reference, self.policy, self.tokenizer, args, has_new_adapter=peft_config is not None
            )
            self.reference = self.reference and apply_stored_class(self.reference, args)
            if auxiliary.reference is not None and self.reference:
                self.reference = self._apply_overrides(self.reference, args, spec)
        elif auxiliary.reference is not None:
            raise ConfigError("'ref_model' is given, but with these settings the loss has no reference.")
        elif (
            isinstance(args, ReferenceModelSettings)
            and args.ref_model_init_kwargs
            and was_given(args, "ref_model_init_kwargs")
        ):
            logger.warning(
                "'ref_model_init_kwargs' has no effect, because with these settings the loss has no reference."
            )

        self.teacher: ModelSource | None = None
        if auxiliary.teacher is not None and isinstance(args, GKDConfig):
            teacher = resolve_auxiliary_model(auxiliary.teacher, options, self.policy, args.teacher_model_init_kwargs)
            self.teacher = apply_stored_class(teacher, args)
            check_same_vocabulary("teacher", self.teacher, self.tokenizer)
            if args.new_special_tokens:
                vocabulary.extend_vocab_size(self.teacher, len(self.tokenizer), "a teacher would know nothing of them")

        self.rewards: RewardManager | None = None
        self.tools: ToolInputs | None = None
        self._auxiliary = auxiliary
        self._state = state

    def _apply_overrides(self, source: ModelSource, args: Settings, spec: MethodSpec) -> ModelSource:
        """Return `source` with `rope_scaling` and `new_special_tokens` applied."""
        uses_vllm = isinstance(args, VllmSettings) and args.use_vllm
        if args.rope_scaling:
            longest = spec.max_length and spec.max_length + get_generated_length(args, spec)
            source = rope.apply_rope_scaling(source, rope_config.parse_rope_scaling(args.rope_scaling), longest)
            if source.text_config_changes and uses_vllm:
                raise ConfigError("vLLM would run without 'rope_scaling'. Put that in the model's config.json instead.")
        if args.new_special_tokens:
            unsupported_reason = (
                "an adapter would not load on it again" if self.has_adapter or source.has_adapter else None
            )
            source = vocabulary.extend_vocab_size(
                source, len(self.tokenizer), "vLLM loads it too" if uses_vllm else unsupported_reason
            )
        return source

    def _list_new_token_ids(
        self, args: Settings, processing_class: PreTrainedTokenizerBase | ProcessorMixin | None
    ) -> list[int]:
        """Return the tokens whose embeddings must train. An adapter that is continued has trained those it knows."""
        tokens = [] if args._has_legacy_defaults else args.new_special_tokens or []
        if tokens and self.policy.has_adapter:
            known_tokenizer = getattr(processing_class, "tokenizer", processing_class) or self.policy.load_tokenizer()
            tokens = [token for token in tokens if token not in known_tokenizer.get_vocab()]
        return [int(self.tokenizer.convert_tokens_to_ids(token)) for token in tokens]

    def limit_to_context(self, spec: MethodSpec, args: Settings) -> MethodSpec:
        """Return `spec` with the models' context length as its `max_length`, unless the user has chosen one."""
        lengths = [capabilities.get_context_length(source.config) for source in self.get_language_models().values()]
        length = min(filter(None, lengths), default=None)
        if spec.max_length is not None or was_given(args, "max_length") or length is None:
            return spec
        if length > get_generated_length(args, spec):
            length -= get_generated_length(args, spec)
        return replace(spec, max_length=length)

    def resolve_rewards(self, args: Settings) -> None:
        """Load the rewards and tools. This imports user files, which may expect initialized ranks and devices."""
        assert isinstance(args, PPOConfig | GRPOConfig)
        auxiliary = self._auxiliary
        if auxiliary.tools or auxiliary.environment_factory is not None:
            self.tools = ToolInputs(auxiliary.tools, auxiliary.environment_factory, args, self.tokenizer, self.policy)
        if self.tools is None:
            for notice in args._describe_unused(
                "max_tool_calling_iterations", "tool_timeout", because="there are no tools"
            ):
                logger.warning(notice)
        classes = self.tools.environment_classes if self.tools else []
        self.rewards = RewardManager(
            list(auxiliary.rewards), args, self.tokenizer, self._state, classes, auxiliary.reward_tokenizers
        )

    def build_image_inputs(self, source: ModelSource, args: Settings) -> ImageInputs:
        """Return the image inputs of a language model. One that was built in memory uses the policy's processor."""
        is_shared = source.name == self.policy.name or not source.has_name
        images = self.image_encoder if is_shared else Processor(source).build_image_encoder(args)
        return ImageInputs(Encoder(self.tokenizer, images=images), source.name)

    def get_environment_factory(self) -> Callable[[], Environment]:
        """Return the factory of the environments that respond to the policy during rollouts."""
        return SingleTurn if self.tools is None else self.tools.create_environment

    def get_max_prompt_length(self, max_dataset_length: int) -> int:
        """Return the longest prompt, including what tools and environments add after tokenization."""
        return max_dataset_length if self.tools is None else max(max_dataset_length, self.tools.prompt_limit)

    def get_language_models(self) -> dict[str, ModelSource]:
        """Return the models that read the policy's tokens, by role."""
        sources = {"policy": self.policy, "reference": self.reference, "teacher": self.teacher}
        return {role: source for role, source in sources.items() if source is not None}

    def get_all_models(self) -> dict[str, ModelSource]:
        reward_models = self.rewards.model_sources if self.rewards else {}
        return self.get_language_models() | reward_models

    def list_local_paths(self) -> list[Path]:
        paths = [
            directory for source in self.get_all_models().values() for directory in source.list_local_directories()
        ]
        return paths + self.list_code_files()

    def list_code_files(self) -> list[Path]:
        return (self.rewards.files if self.rewards else []) + (self.tools.files if self.tools else [])


def _apply_quantization(source: ModelSource, quantization_config: BitsAndBytesConfig | None) -> ModelSource:
    if quantization_config is None:
        return source
    if source.module is not None:
        raise ConfigError("'quantization_config' is given, but the model is loaded already. Pass its name.")
    if "quantization_config" in source.options:
        raise ConfigError("'quantization_config' is both an argument and in 'model_init_kwargs'. Keep one.")
    return replace(source, options=source.options | {"quantization_config": quantization_config})


def get_generated_length(args: Settings, spec: MethodSpec) -> int:
    """Return the most tokens that generation appends to a prompt."""
    return args.max_completion_length if spec.generates and isinstance(args, SamplingSettings) else 0


def list_settings_paths(args: Settings) -> list[Path]:
    """Return the existing files that settings refer to."""
    values = (args.chat_template_path, args.deepspeed, args.teacher_deepspeed if isinstance(args, GKDConfig) else None)
    return [Path(value) for value in values if isinstance(value, str | os.PathLike) and Path(value).is_file()]


def _resolve_reference(
    ref_model: ModelArgument | None,
    policy: ModelSource,
    tokenizer: PreTrainedTokenizerBase,
    args: Settings,
    *,
    has_new_adapter: bool,
) -> ModelSource | None:
    """Return the model to load as the reference, or None if the policy without its adapter is the reference."""
    reference_options = args.ref_model_init_kwargs if isinstance(args, ReferenceModelSettings) else None
    if ref_model is not None:
        source = resolve_auxiliary_model(ref_model, args.model_init_kwargs, policy, reference_options)
        if source.module is not None and source.module is policy.module:
            raise ConfigError("'ref_model' is the policy itself. Leave it out, and a frozen copy is used.")
        check_same_vocabulary("reference", source, tokenizer)
        return source
    if reference_options and policy.module is None:
        return replace(policy, options=policy.options | reference_options)
    if reference_options:
        raise ConfigError("'ref_model_init_kwargs' needs a model to load. Give its name as ref_model.")
    if has_new_adapter or policy.has_adapter:
        return None
    if policy.module is None:
        return policy
    if any(param.numel() == 0 for param in policy.module.parameters()):
        raise ConfigError("A model that is already sharded cannot be copied. Pass its name, or a ref_model.")
    return replace(policy, module=copy.deepcopy(policy.module))
