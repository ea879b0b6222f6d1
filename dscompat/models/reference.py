"""The reference model, against which the policy is regularized."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

from dscompat.data.sample import Sample
from dscompat.models.runner.model_runner import ModelRunner, TokenOutputs
from dscompat.models.tuning import adapters


class AdapterReference:
    """A reference without separate base weights: the policy with its adapter disabled or replaced by a frozen copy."""

    def __init__(self, policy: ModelRunner) -> None:
        self._policy = policy

    def forward(self, samples: list[Sample], *, temperature: float = 1.0) -> TokenOutputs:
        """Return the reference's per-token outputs, as `ModelRunner.forward` does."""
        with adapters.use_reference_weights(self._policy.wrapper.model):
            return self._policy.forward(samples, temperature=temperature)

    def build_logits_getter(self, samples: list[Sample]) -> Callable[[slice], Tensor]:
        """Run `ModelRunner.build_logits_getter` on the reference.

        It is called within a micro-batch of the policy, so dropout is disabled for the duration of the call.
        """
        engine = self._policy.engine
        with ExitStack() as stack, torch.no_grad(), adapters.use_reference_weights(self._policy.wrapper.model):
            stack.callback(engine.train, self._policy.wrapper.training)
            engine.eval()
            return self._policy.build_logits_getter(samples)


Reference = ModelRunner | AdapterReference
