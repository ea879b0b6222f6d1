"""The load-balancing loss of a mixture of experts."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dscompat._support.errors import ConfigError
from dscompat._support.log import logger
from dscompat.data.batching.collate import move_to_device
from dscompat.data.sample import Sample
from dscompat.models.attention.layout import Layout
from dscompat.models.loading.size import EXPERTS_PER_TOKEN_KEYS
from dscompat.models.wrapper import ModelWrapper

METRIC_NAME = "loss/router"


def _find_loss_function(wrapper: ModelWrapper) -> Callable[..., Tensor] | None:
    return getattr(sys.modules[type(wrapper.core).__module__], "load_balancing_loss_func", None)


def _get_experts_per_token(wrapper: ModelWrapper) -> int | None:
    objects = (wrapper.core, wrapper.text_config)
    counts = [getattr(candidate, key, None) for candidate in objects for key in EXPERTS_PER_TOKEN_KEYS]
    return next((count for count in counts if isinstance(count, int)), None)


class RouterLoss:
    """Applies the family's loss function per sequence, so the result is independent of micro-batches and ranks."""

    def __init__(self, wrapper: ModelWrapper, coefficient: float, name: str) -> None:
        self._coefficient = coefficient
        loss_function = _find_loss_function(wrapper)
        self._experts_per_token = _get_experts_per_token(wrapper)
        if loss_function is None or self._experts_per_token is None:
            raise ConfigError(f"transformers has no router loss for {name}. Set 'router_aux_loss_coef' to 0.")
        self._loss_function = loss_function

    def __call__(self, layers: Sequence[Tensor], batch: Layout, samples: list[Sample]) -> Tensor:
        """Return each sample's mean loss over its sequences. `layers` has [tokens, experts] router logits per layer."""
        losses = []
        for indices in batch.sequences:
            indices = move_to_device(indices, layers[0].device)
            logits = tuple(layer.index_select(0, indices).float() for layer in layers)
            losses.append(self._loss_function(logits, layers[0].shape[1], self._experts_per_token))
        by_sample = torch.stack(losses).split([len(sample.completions) for sample in samples])
        return self._coefficient * torch.stack([sample_losses.mean() for sample_losses in by_sample])


def build_router_loss(wrapper: ModelWrapper, coefficient: float | None, name: str) -> RouterLoss | None:
    """Return the router loss, or None if the model has no experts or the coefficient is 0.

    `coefficient` defaults to the value in the model's config, if transformers has the family's loss function.
    """
    config = wrapper.text_config
    if not any(re.search("expert|router|moe", key) for key, _ in wrapper.named_parameters()):
        if coefficient:
            logger.warning(f"'router_aux_loss_coef' has no effect, because {name} has no experts.")
        return None
    if (
        coefficient is None
        and _find_loss_function(wrapper)
        and hasattr(config, "output_router_logits")
        and _get_experts_per_token(wrapper)
    ):
        coefficient = getattr(config, "router_aux_loss_coef", None)
    return RouterLoss(wrapper, coefficient, name) if coefficient else None
