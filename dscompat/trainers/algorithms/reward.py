"""Reward model training."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dscompat.config.methods import RewardConfig
from dscompat.data.batching.collate import stack_field
from dscompat.data.batching.step import Step
from dscompat.data.formats.rows import Row
from dscompat.data.sample import Sample
from dscompat.data.tokenization.encoder import Encoder
from dscompat.objectives.preference import bradley_terry_loss
from dscompat.objectives.total import Total
from dscompat.trainers.algorithms.base import Components
from dscompat.trainers.method_spec import MethodSpec


def encode_pair_with_margin(row: Row, encoder: Encoder) -> list[Sample]:
    # A classifier never generates, and at inference it scores texts exactly as its template renders them.
    sample = encoder.encode_sample(*row.get_pair(), row=row, adds_end=False)
    return [sample.merge_fields(margin=row.get_margin())]


class RewardModeling:
    """Trains a classifier to score the chosen answer higher than the rejected one."""

    def __init__(self, args: RewardConfig, components: Components) -> None:
        self.state: dict[str, Any] = {}
        self._args = args
        self._policy = components.policy

    @staticmethod
    def get_spec(args: RewardConfig) -> MethodSpec:
        return MethodSpec(encode_pair_with_margin, args.max_length, head="classifier")

    def prepare(self, samples: list[Sample], step: Step) -> list[list[Sample]]:
        return [samples]

    def compute_denominators(self, samples: list[Sample]) -> dict[str, int]:
        return {"loss/pairs": len(samples)}

    def compute_loss(self, samples: list[Sample]) -> dict[str, Total]:
        rewards = self._policy.classify(samples).view(-1, 2)
        chosen, rejected = rewards.unbind(1)
        margins = stack_field(samples, "margin", rewards.device)
        return {
            "loss/pairs": bradley_terry_loss(rewards, margins, self._args.center_rewards_coefficient or 0),
            "accuracy": Total.of(chosen > rejected),
            "margin": Total.of(chosen - rejected),
            "mean_reward": Total.of(rewards),
        }

    def run_preflight(self, samples: list[Sample]) -> Tensor:
        return self._policy.classify(samples)
