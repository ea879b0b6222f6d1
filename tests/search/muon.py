"""Muon in plain PyTorch, by the formulas of Jordan et al. 2024, and the settings that select DeepSpeed's."""

from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import torch

RELEASES = "0.19.8+"  # earlier ones lack Muon, or `patch()` refuses it
LEARNING_RATE, MOMENTUM, EPSILON = 0.05, 0.5, 0.3
SETTINGS = {"lr": LEARNING_RATE, "momentum": MOMENTUM, "eps": EPSILON, "betas": (0.9, 0.999), "weight_decay": 0.0}
CONFIG = {"type": "Muon", "params": SETTINGS | {"torch_adam": True, "ns_method": "standard"}}


def orthogonalize(matrix):
    """Apply five Newton-Schulz iterations."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.7750 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix


class Muon(torch.optim.AdamW):
    """Muon for matrices other than the embedding, and AdamW for the remaining parameters."""

    def __init__(self, model):
        trainable = {name: param for name, param in model.named_parameters() if param.requires_grad}
        matrices = [param for name, param in trainable.items() if param.ndim == 2 and "embed" not in name]
        other_params = [param for name, param in trainable.items() if param.ndim == 1 or "embed" in name]
        super().__init__(
            [{"params": matrices}, {"params": other_params}], lr=LEARNING_RATE, eps=EPSILON, weight_decay=0.0
        )

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        for param in group["params"]:
            if param.grad is not None:
                state = self.state[param]
                state.setdefault("step", torch.tensor(0.0))  # AdamW's `load_state_dict` reads it
                momentum = state.setdefault("momentum", torch.zeros_like(param)).lerp_(param.grad, 1 - MOMENTUM)
                scale = max(1, param.size(0) / param.size(1)) ** 0.5
                param.sub_(orthogonalize(param.grad.lerp(momentum, MOMENTUM)), alpha=group["lr"] * scale)
                param.grad = None
        super().step()


@contextmanager
def orthogonalize_in_fp32():
    """Run DeepSpeed's iteration in fp32, because its default bf16 rounding would hide an error of several percent."""
    module = import_module("deepspeed.runtime.zero.muon.original_muon")
    if hasattr(torch.compiler, "set_stance"):
        eager_mode = torch.compiler.set_stance("force_eager")
    else:  # torch 2.5
        eager_mode = torch._dynamo.config.patch(disable=True)
    with mock.patch.object(module, "ns_compute_dtype", lambda method: torch.float32), eager_mode:
        yield
