"""The interface between the training loop and a training method."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from torch import Tensor

from dscompat.config.common import Settings
from dscompat.data.batching.micro_batches import MicroBatcher
from dscompat.data.batching.step import Step
from dscompat.data.sample import Sample
from dscompat.distributed.context import DistributedContext
from dscompat.models.reference import Reference
from dscompat.models.runner.model_runner import ModelRunner
from dscompat.objectives.total import Total
from dscompat.rewards.manager import RewardManager
from dscompat.rollout.collector import RolloutCollector
from dscompat.trainers.method_spec import MethodSpec

if TYPE_CHECKING:  # `typing.TypeVar` has no `default` before Python 3.13
    import typing_extensions

    ConfigT = typing_extensions.TypeVar("ConfigT", bound=Settings, contravariant=True, default=Any)
else:
    ConfigT = TypeVar("ConfigT", bound=Settings, contravariant=True)


@dataclass(frozen=True)
class Components:
    """The objects of a run that an algorithm may use. Those that its MethodSpec does not require are None."""

    context: DistributedContext
    batcher: MicroBatcher
    policy: ModelRunner
    reference: Reference | None
    teacher: ModelRunner | None
    rewards: RewardManager | None
    rollouts: RolloutCollector | None
    teacher_rollouts: RolloutCollector | None
    vocab_size: int  # the vocabulary size that is common to the policy and the teacher
    max_length: int | None  # of a sample: the setting, or else the model's context length


class Algorithm(Protocol[ConfigT]):
    """A training method, generic in its config class. Each rank passes its local shard, which may be empty."""

    # Saved in checkpoints: tensors and JSON values that are the same on all ranks.
    state: dict[str, Any]

    def __init__(self, args: ConfigT, components: Components) -> None: ...

    @staticmethod
    def get_spec(args: ConfigT) -> MethodSpec:
        """Return the method's requirements. This is called before any model is loaded."""

    def prepare(self, samples: list[Sample], step: Step) -> list[list[Sample]]:
        """Convert the samples of a step to a list of samples for each update. Evaluation uses one update.

        Generation, rewards and all forward passes without gradients belong here.
        """

    def compute_denominators(self, samples: list[Sample]) -> dict[str, int]:
        """Return the contribution of `samples` to the denominator of each loss term. Terms are named `loss/...`."""

    def compute_loss(self, samples: list[Sample]) -> dict[str, Total]:
        """Return one micro-batch's loss terms and metrics. Every rank must run the same models, for any `samples`."""

    def run_preflight(self, samples: list[Sample]) -> Tensor:
        """Return a policy output from a forward pass with the peak memory use that `samples` can cause."""


class OnlineAlgorithm(Algorithm[ConfigT], Protocol[ConfigT]):
    """A method that generates completions. Rollouts may start several steps before `prepare` collects them."""

    def build_prompts(self, samples: list[Sample], step: Step) -> list[Sample]:
        """Return the prompts of the first rollout in `prepare`. They must not depend on the weights."""
