"""The settings of multi-turn rollouts."""

from __future__ import annotations

from dataclasses import dataclass

from dscompat.config.fields import BaseConfig, setting


@dataclass(kw_only=True)
class ToolSettings(BaseConfig):
    """The settings of tools and environments."""

    max_tool_calling_iterations: int | None = setting(
        None, "Execute tool calls in at most this many turns. By default only max_completion_length limits them.", ge=0
    )
    tool_timeout: float = setting(
        60, "Set the timeout in seconds for the tool calls of one turn, and for an environment's reset.", gt=0
    )
