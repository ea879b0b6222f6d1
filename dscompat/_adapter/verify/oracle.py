"""The test model, its data, and the reference result of training it with plain PyTorch in one process."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dscompat._adapter.verify.cases import Case

STEP_COUNT = 3
LEARNING_RATE = 0.5  # for SGD; Adam would hide a gradient with the wrong scale


class TinyModel(nn.Module):
    """A three-layer classifier with odd sizes, so that its shards are padded."""

    def __init__(self, returns_logits: bool = False) -> None:
        super().__init__()
        self.first, self.optional, self.last = nn.Linear(7, 13), nn.Linear(13, 13), nn.Linear(13, 5)
        self.returns_logits = returns_logits
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for param in self.parameters():
                # These values are exact in 16 bits, so every precision starts from the same weights.
                param.copy_(torch.randint(-20, 21, param.shape, generator=generator) / 64)

    def forward(self, inputs: Tensor, targets: Tensor, skip_optional: bool, loss_weight: float) -> dict[str, Tensor]:
        hidden = torch.tanh(self.first(inputs))
        if not skip_optional:
            hidden = hidden + torch.tanh(self.optional(hidden))
        logits = self.last(hidden)
        loss = nn.functional.cross_entropy(logits.float(), targets) * loss_weight
        return {"loss": loss, "logits": logits} if self.returns_logits else {"loss": loss}


def count_passes(case: Case) -> int:
    """Return the number of backward passes per optimizer step."""
    return 2 if case.loop_style in ("two_backwards", "two_passes") else case.accumulation_steps


def build_batch(case: Case, step: int, index: int, rank: int) -> tuple[Tensor, Tensor, bool, float]:
    """Return the arguments of `TinyModel.forward` for micro-batch `index` of `step` on `rank`."""
    generator = torch.Generator().manual_seed(10_000 * step + 1000 * index + rank)
    skip_optional = case.has_unused_layer and (step == 1 or (step, index) in ((0, count_passes(case) - 1), (2, 0)))
    loss_weight = float("inf") if case.has_nonfinite_loss and (step, index, rank) == (1, 1, 0) else 1.0
    return (
        torch.randn(4, 7, generator=generator),
        torch.randint(5, (4,), generator=generator),
        skip_optional,
        loss_weight,
    )


def compute_expected_state(case: Case, world_size: int) -> dict[str, Tensor]:
    model = TinyModel()
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for step in range(STEP_COUNT):
        optimizer.zero_grad()
        for index in range(count_passes(case)):
            for rank in range(world_size):
                (
                    model(*build_batch(case, step, index, rank))["loss"] / (case.accumulation_steps * world_size)
                ).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), case.gradient_clipping or 1e30).isfinite():
            optimizer.step()
    return model.state_dict()


def compute_relative_error(case: Case, trained_state: dict[str, Tensor], world_size: int) -> float:
    """Return the relative error of the trained weights: |update - expected update| / |expected update|."""
    initial_state, expected_state = TinyModel().state_dict(), compute_expected_state(case, world_size)
    difference = torch.cat([(trained_state[name].float() - expected_state[name]).flatten() for name in expected_state])
    expected_update = torch.cat([(expected_state[name] - initial_state[name]).flatten() for name in expected_state])
    return float((difference.norm() / expected_update.norm()).nan_to_num(nan=torch.inf, posinf=torch.inf))
