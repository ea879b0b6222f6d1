"""A cache of the reference model's log-probabilities for fixed answers, filled in the first epoch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dscompat.data.batching.step import Step
from dscompat.data.sample import Sample
from dscompat.trainers.algorithms.base import Components

STATE_KEY = "reference_logps"


def compute_reference_logps(samples: list[Sample], step: Step, components: Components, state: dict[str, Any]) -> Tensor:
    """Return the reference log-probs of samples with two completions. Shape: [samples, 2]. Call on all ranks.

    The cache is in the algorithm's `state`, and therefore in checkpoints. Recomputing the values in different batches
    would change their last bits, so a resumed run would not be bit-identical.
    """

    def compute(batch: list[Sample]) -> Tensor:
        assert components.reference is not None
        return components.reference.forward(batch).sequence_logps.view(-1, 2)

    if not step.training or step.is_streamed:
        computed = components.batcher.map_no_grad("the reference", samples, step, compute)
        return torch.stack(computed) if computed else torch.zeros(0, 2)

    if state.get(STATE_KEY) is None:
        state[STATE_KEY] = torch.full((len(step.window), 2), torch.nan)
    cache = state[STATE_KEY]
    missing = [sample for sample in samples if cache[sample.index].isnan().any()]
    computed = components.batcher.map_no_grad("the reference", missing, step, compute)
    new_entries = [(sample.index, pair.tolist()) for sample, pair in zip(missing, computed, strict=True)]
    # The next epoch may assign a row to any rank.
    for index, pair in components.context.gather_local_batches("the reference's log-probs", new_entries):
        cache[index] = torch.tensor(pair)
    return cache[[sample.index for sample in samples]]
