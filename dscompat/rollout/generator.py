"""The interface of generation backends."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from dscompat.data.formats.row_images import Image

if TYPE_CHECKING:
    from dscompat.config.methods import GKDConfig, GRPOConfig, PPOConfig

    RolloutConfig: TypeAlias = PPOConfig | GRPOConfig | GKDConfig


class Request(NamedTuple):
    """One sequence to continue. `seed` determines its random numbers, independently of its rank and batch."""

    prompt: list[int]
    seed: tuple[int, ...]
    max_tokens: int
    images: tuple[Image, ...] = ()


class Generation(NamedTuple):
    """The result of a request."""

    ids: list[int]  # including the stop token, if any
    logps: list[float]  # per token, from logits that are modified only by a temperature
    finish_reason: str  # "stop" or "length"
    policy_version: int


class Generator(Protocol):
    """A backend that generates with a model's weights. Call each method on all ranks."""

    is_remote: bool  # if true, `generate` runs no collective, and any thread may call it at any time
    logps_temperature: float  # the temperature at which it reports log-probabilities
    is_fp32: bool  # whether both the backend and the trainer compute in fp32

    def update_weights(self, version: int) -> None:
        """Load the model's current weights as `version`, and wake up the backend."""

    def generate(self, requests: list[Request]) -> list[Generation]:
        """Generate for this rank's requests, which may be empty."""

    def sleep(self) -> None:
        """Free device memory until the next `update_weights`."""

    def close(self) -> None:
        """Release the backend. The next `update_weights` makes no assumption about the weights that it holds."""
