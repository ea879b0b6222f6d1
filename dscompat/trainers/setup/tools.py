"""Loading the user's tools and environments, and checking them against the chat template."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from dscompat._support.errors import (
    ConfigError,
)
from dscompat._support.log import logger
from dscompat.config.common import Settings
from dscompat.config.methods import GRPOConfig, PPOConfig
from dscompat.data.formats.rows import EMPTY_QUESTION
from dscompat.data.tokenization.encoder import Encoder
from dscompat.models.loading.capabilities import get_context_length
from dscompat.models.loading.source import ModelSource
from dscompat.rewards import user_code
from dscompat.rewards.event_loop import EVENT_LOOP
from dscompat.rewards.inputs import encode_optional_prompt, get_columns
from dscompat.rollout.tools.chat import ToolChat
from dscompat.rollout.tools.environment import ToolEnvironment
from dscompat.rollout.tools.prompts import ToolPrompts
from dscompat.rollout.tools.toolbox import Toolbox
from dscompat.trainers.method_spec import MethodSpec
from dscompat.trainers.setup.dataset_sources import DatasetSources, parse_dataset
from dscompat.trainers.setup.datasets import build_chat_options, has_explicit_length_limit

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


RewardedConfig: TypeAlias = PPOConfig | GRPOConfig


class ToolInputs:
    """The loaded `tools` and `environment_factory`. In both, `file.py:name` may replace any object."""

    def __init__(
        self,
        tools: object,
        environment_factory: object,
        args: RewardedConfig,
        tokenizer: PreTrainedTokenizerBase,
        policy: ModelSource,
    ) -> None:
        self.files: list[Path] = []
        self.prompt_limit = _get_prompt_limit(args, policy)
        self._max_turns = args.max_tool_calling_iterations
        self._toolbox = Toolbox(
            self._load_tools(tools), self._load_factories(environment_factory), EVENT_LOOP, args.tool_timeout
        )
        self.environment_classes = self._toolbox.environment_classes

        encoder = Encoder(tokenizer, build_chat_options(args))
        may_truncate = has_explicit_length_limit(args) and args.truncation_mode != "drop"
        self._prompts = ToolPrompts(encoder, self.prompt_limit, args.truncation_mode if may_truncate else None)
        self._chat = ToolChat(encoder) if self._toolbox.tool_names else None
        for schemas in self._toolbox.schemas.values():
            self._prompts.check_schema_length(schemas)
        if self._chat is None:
            for notice in args._describe_unused("max_tool_calling_iterations", because="the environment has no tools"):
                logger.warning(notice)

    def create_environment(self) -> ToolEnvironment:
        return ToolEnvironment(self._toolbox, self._prompts, self._chat, self._max_turns, get_columns)

    def describe(self) -> list[str]:
        return [cls.__name__ for cls in self.environment_classes] + self._toolbox.tool_names

    def _load(self, argument: object, role: str) -> Any:
        if not isinstance(argument, str | os.PathLike):
            return argument
        location = os.fspath(argument)
        loaded, file = user_code.load_object(location, role)
        if loaded is None:
            raise ConfigError(f"The {role} {location}: {file.name} has no '{location.rpartition(':')[2]}'.")
        self.files.append(file)
        return loaded

    def _load_tools(self, argument: object) -> list[Any]:
        if argument is None:
            return []
        argument = self._load(argument, "tool")
        if isinstance(argument, list | tuple):
            return [tool for item in argument for tool in self._load_tools(item)]
        return [argument]

    def _load_factories(self, argument: object) -> dict[str | None, Any]:
        if argument is None:
            return {}
        argument = self._load(argument, "environment")
        if not isinstance(argument, Mapping):
            return {None: argument}
        if not argument:
            raise ConfigError("'environment_factory' is empty. Give a class, or a dictionary of classes by name.")
        return {str(name): self._load(factory, "environment") for name, factory in argument.items()}


def _get_prompt_limit(args: RewardedConfig, policy: ModelSource) -> int:
    """Return the longest prompt: the setting, but at most the context length minus `max_completion_length`."""
    context_length = get_context_length(policy.config) or 2**20
    available = max(1, context_length - args.max_completion_length)
    return int(min(args.max_prompt_length or args.max_length or available, available))


def adapt_to_environment(
    spec: MethodSpec, sources: DatasetSources, args: Settings, rows_per_step: int
) -> tuple[MethodSpec, DatasetSources]:
    """Make prompts optional, and add placeholder rows if there is no dataset. An environment can supply prompts."""
    if not sources.train:
        if args.max_steps <= 0:
            raise ConfigError("Without a dataset there are no epochs, so give 'max_steps'.")
        if args.val_size:
            raise ConfigError("'val_size' needs a dataset to hold rows out of.")
        sources = replace(sources, train=parse_dataset([{"prompt": EMPTY_QUESTION}] * rows_per_step, "train", args))
    return replace(spec, encode=encode_optional_prompt), sources
