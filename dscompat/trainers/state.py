"""The progress of a run: the public TrainerState, and the mutable state of the loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from dscompat.data.sample import Completion, Sample
from dscompat.distributed.context import DistributedContext
from dscompat.distributed.metrics import MetricAccumulator
from dscompat.trainers.algorithms.base import Algorithm


@dataclass
class TrainerState(transformers.TrainerState):
    """The progress of a run, exposed as `trainer.state` and passed to reward functions as `trainer_state`."""

    epoch: float = 0.0
    log_history: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class PendingUpdates:
    """The updates of a prepared step that are not applied yet. A checkpoint between two updates stores them."""

    updates: list[list[Sample]]  # this rank's samples of each update
    metrics: MetricAccumulator  # of all ranks, so far
    scheduler_steps: int = 1  # after each update. It differs from 1 after a resume with another batch size

    def state_dict(self, context: DistributedContext) -> dict[str, Any]:
        """Gather all ranks' samples on rank 0, so that any rank count can resume. Call it on all ranks."""
        updates = []
        for samples in self.updates:
            stored = [_serialize_sample(sample) for sample in samples]
            updates.append(context.gather_on_main("an open step", stored))
        return {"updates": updates, "metrics": dict(self.metrics), "scheduler_steps": self.scheduler_steps}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], context: DistributedContext) -> PendingUpdates:
        updates = []
        for stored in state["updates"]:
            updates.append([_deserialize_sample(sample) for sample in context.select_local_batch(stored)])
        return cls(updates, MetricAccumulator(state["metrics"]), state.get("scheduler_steps", 1))


class LoopState:
    """The state that the training loop shares with the components that save, restore and stop it."""

    def __init__(self, build_algorithm: Callable[[], Algorithm]) -> None:
        self._build_algorithm = build_algorithm
        self.algorithm = build_algorithm()
        self.pending: PendingUpdates | None = None  # None between two steps
        self.is_stopped_early = False

    def reset_algorithm(self, algorithm_state: dict[str, Any]) -> None:
        """Replace the algorithm by a new instance with `algorithm_state`."""
        self.algorithm = self._build_algorithm()
        self.algorithm.state.update(algorithm_state)


def _serialize_sample(sample: Sample) -> dict[str, Any]:
    # Ids go into tensors, which keeps them out of the checkpoint's JSON.
    completions = []
    for completion in sample.completions:
        ids = torch.tensor(completion.ids)
        mask = torch.tensor(completion.mask)
        completions.append({"ids": ids, "mask": mask, "per_token": completion.per_token})
    prompt = torch.tensor(sample.prompt)
    stored = {"prompt": prompt, "completions": completions, "fields": sample.fields, "source": sample.source}
    if sample.images:
        stored["images"] = [
            image if isinstance(image, str) else torch.frombuffer(bytearray(image), dtype=torch.uint8)
            for image in sample.images
        ]
    return stored


def _deserialize_sample(stored: dict[str, Any]) -> Sample:
    completions = []
    for completion in stored["completions"]:
        completions.append(Completion(completion["ids"].tolist(), completion["mask"].tolist(), completion["per_token"]))
    images = tuple(image if isinstance(image, str) else image.numpy().tobytes() for image in stored.get("images", ()))
    return Sample(stored["prompt"].tolist(), tuple(completions), stored["fields"], stored["source"], images=images)
